"""A store gives back what it was given, grows with the tokens, and is read by every command."""

import gzip
import json
import math
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.collecting import read_jsonl
from tests.support.turns import turn_after
from trueroll.core import DataError, Mask, Routing
from trueroll.rollouts import Recorder, episode_rows, read_exported, read_rollouts
from trueroll.rollouts.score import Score


def stored_rows(turns):
    with Recorder() as recorder:
        for turn in turns:
            recorder.add_turn("e", turn)
        spool = recorder.rows(recorder.store.episode("e")).spool
        with closing(spool):
            return list(map(json.loads, b"".join(spool.chunks()).splitlines()))


def plain_rows(turns):
    return json.loads(json.dumps(episode_rows(turns, episode="e")))


def write_record(path, names):
    with Recorder(path) as recorder:
        for name in names:
            recorder.add_turn(name, first := turn_after(None, 0))
            recorder.add_turn(name, turn_after(first, 1))
            recorder.update_score(name, Score(1.0, {"big": 2**70}, name))
            recorder.finish(name)
    return path


def with_routing(turn, experts, encoding):
    fed = len(turn.prompt_token_ids) + len(turn.token_ids) - 1
    return replace(
        turn, routed_experts=Routing(experts[:fed]).encode(encoding), routing_shape=experts.shape[1:]
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(-1, 20), st.integers(0, 12)), min_size=1, max_size=10))
def test_any_tree_gives_the_rows_that_its_turns_give(shape):
    turns = []
    for number, (parent, kept) in enumerate(shape):
        turn = turn_after(turns[parent % number] if number and parent >= 0 else None, number)
        turns.append(turn if kept > 8 else replace(turn, prompt_token_ids=(*turn.prompt_token_ids[:kept], 9)))
    assert stored_rows(turns) == plain_rows(turns)


@pytest.mark.parametrize(
    "fields",
    [
        {"mask": None, "logprobs": [-0.1, -1e-300, -0.0]},
        {"mask": Mask.from_rows([[100], [], [2, 5, 2**31 - 1]])},
        {"mask": Mask.from_rows([range(2000), [101], range(2000)])},
        {"token_ids": [], "logprobs": [], "mask": Mask.from_rows([])},
        {"routed_experts": "opaque"},
        {"routed_experts": {"data": "AQID", "shape": [3, 1, 1]}},
        {"items": [{"type": "message", "role": "assistant", "content": "\ud800", "number": 2**70}]},
    ],
)
def test_a_turn_comes_back_as_it_was_given(fields):
    turns = [replace(turn_after(None, 0), **fields)]
    assert json.dumps(stored_rows(turns), sort_keys=True) == json.dumps(plain_rows(turns), sort_keys=True)


@pytest.mark.parametrize("encoding", ["npy", "int32", "object", "nrlre1", "lists"])
@pytest.mark.parametrize(("dtype", "highest"), [("uint8", 256), ("int16", 512)])
def test_routing_comes_back_in_its_encoding_even_where_it_differs_from_the_parents(encoding, dtype, highest):
    chance = np.random.default_rng(0)
    experts, turns = chance.integers(highest, size=(40, 3, 2)).astype(dtype), []
    for number, parent in enumerate([None, 0, 1, 1, 3, 4]):
        experts = experts.copy()
        experts[chance.integers(8)] = number
        turn = turn_after(None if parent is None else turns[parent], number)
        turns.append(turn if number == 3 else with_routing(turn, experts, encoding))
    assert stored_rows(turns) == plain_rows(turns)


def test_a_store_grows_with_the_tokens(tmp_path):
    experts = np.random.default_rng(0).integers(128, size=(40_000, 4, 2), dtype="u1")
    sizes = []
    for count in (40, 160):
        with Recorder(path := tmp_path / f"{count}.db") as recorder:
            turn = None
            for number in range(count):
                turn = turn_after(turn, number)
                turn = replace(turn, prompt_token_ids=(*turn.prompt_token_ids, *range(200)))
                recorder.add_turn("e", with_routing(turn, experts, "npy"))
        sizes.append(path.stat().st_size)
    assert sizes[1] < 4 * sizes[0]


def test_a_store_exports_the_rows_that_a_jsonl_record_gets(tmp_path, trueroll):
    store, rows = (write_record(tmp_path / name, "ab") for name in ("run.db", "run.jsonl"))
    assert trueroll("export", store, "--out", tmp_path / "out.jsonl")[:2] == (
        0,
        f"Wrote 2 rows to {tmp_path}/out.jsonl.\n",
    )
    assert (tmp_path / "out.jsonl").read_bytes() == rows.read_bytes()
    assert list(read_rollouts(store)) == list(read_rollouts(rows))


def test_a_store_that_was_copied_without_its_log_says_so(tmp_path):
    notes = []
    with Recorder(path := write_record(tmp_path / "run.db", "a")) as recorder:
        recorder.add_turn("b", turn_after(None, 0))
        copy = shutil.copy(path, tmp_path / "copy.db")
    episodes = [rollout.episode for rollout in read_rollouts(copy, on_note=notes.append)]
    assert episodes == ["a", "b"] or "may lack its latest turns" in notes[0]


def test_every_command_takes_stores_and_several_files(tmp_path, trueroll):
    (folder := tmp_path / "run").mkdir()
    files = [write_record(folder / "g1.db", "ab"), write_record(folder / "g2.jsonl", "c")]
    with Recorder(folder / "g3.jsonl") as recorder:
        recorder.add_turn("d", turn_after(None, 0))
        everything = sorted(folder.iterdir())  # As a shell gives `run/*`: with the store beside g3.jsonl.
        for paths in (everything, folder, folder / "g*", [*files, folder]):
            read = [(rollout.line, rollout.episode) for rollout in read_rollouts(paths)]
            assert read == [(1, "a"), (2, "b"), (3, "c"), (4, "d")]
    code, printed, _ = trueroll("verify", *files, "--json")
    assert (code, json.loads(printed)["rows"]) == (0, 3)
    assert trueroll("export", *files, "--out", tmp_path / "out.jsonl")[0] == 0
    assert [row["big"] for row in read_jsonl(tmp_path / "out.jsonl")] == [2**70] * 3
    assert trueroll("export", *files, "--out", tmp_path / "out.parquet")[0] == 0
    assert [rollout.episode for rollout in read_exported(tmp_path / "out.parquet")] == list("abc")
    assert "Wrote 4 rollouts" in trueroll("view", folder / "g*", "--no-open")[1]
    report = json.loads(trueroll("compare", files[0], folder, "--json")[1])
    assert (report["a"]["episodes"], report["b"]["episodes"]) == (2, 4)
    assert "stands for no .jsonl or .db file" in trueroll("verify", folder / "h*")[2]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 4", "has format 4, and this release reads up to 3"),
        ("DELETE FROM turns WHERE id = 0", "lacks some of its turns"),
        ("UPDATE turns SET details = '{}'", "is damaged"),
        ("UPDATE turns SET mask_ids = x'00'", "is damaged"),
        ("UPDATE turns SET parent = 1 WHERE id = 1", "is damaged"),
        ("DROP TABLE texts", "Cannot read"),
    ],
)
def test_a_newer_or_damaged_store_is_refused(tmp_path, statement, message):
    with closing(
        sqlite3.connect(path := write_record(tmp_path / "r.db", "a"), isolation_level=None)
    ) as connection:
        connection.execute(statement)
    with pytest.raises(DataError, match=message):
        list(read_rollouts(path))


def test_a_folder_stands_for_its_compressed_rollouts_too_and_for_each_once(tmp_path):
    for name in ("a", "b", "b_failures"):
        plain = write_record(tmp_path / f"{name}.jsonl", [name])
        plain.with_suffix(".jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    (tmp_path / "b.jsonl").unlink()
    assert [rollout.episode for rollout in read_rollouts(tmp_path)] == ["a", "b"]


def test_several_exports_are_read_as_one(tmp_path, trueroll):
    files = [tmp_path / f"{names}.parquet" for names in ("ab", "c")]
    for file in files:
        assert trueroll("export", write_record(file.with_suffix(".db"), file.stem), "--out", file)[0] == 0
    for paths in (files, tmp_path, tmp_path / "*.parquet"):
        read = [(rollout.line, rollout.episode) for rollout in read_exported(paths)]
        assert read == [(1, "a"), (2, "b"), (3, "c")]


@pytest.mark.parametrize("name", ["rows.jsonl.gz", "rows.ndjson", "copy.sqlite"])
def test_export_puts_no_parquet_under_the_name_of_another_format(tmp_path, trueroll, name):
    code, _, said = trueroll("export", write_record(tmp_path / "r.db", "a"), "--out", tmp_path / name)
    assert (code, "Name a .parquet or .jsonl file" in said) == (2, True)


def test_an_export_to_jsonl_keeps_numbers_that_are_not_finite(tmp_path, trueroll):
    [row] = plain_rows([turn_after(None, 0)])
    row["response"]["output"][-1]["generation_log_probs"][0] = row["margin"] = -math.inf
    (path := tmp_path / "r.jsonl").write_text(json.dumps(row) + "\n")
    assert trueroll("export", path, "--out", tmp_path / "out.jsonl")[0] == 0
    assert json.loads((tmp_path / "out.jsonl").read_text()) == row


def test_a_store_that_is_cut_short_or_compressed_is_refused(tmp_path):
    whole = write_record(path := tmp_path / "r.db", "a").read_bytes()
    path.write_bytes(whole[:-1])
    for use in (Recorder, lambda path: list(read_rollouts(path))):
        with pytest.raises(DataError, match="is cut short"):
            use(path)
    path.write_bytes(gzip.compress(whole))
    with pytest.raises(DataError, match="is a store that is compressed"):
        list(read_rollouts(path))
