"""Rows, the reader, the flat view and the export."""

import base64
import copy
import json
import os
import shutil
import zlib
from dataclasses import replace
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.collecting import read_jsonl, write_jsonl
from tests.support.tiny import write_tiny_model
from tests.support.turns import places, turn_after
from trueroll.core import DataError, Grammar, Mask, SamplingParams, WeightSpan
from trueroll.rollouts import Recorder, Rollout, episode_rows, flatten, masks, read_rollouts
from trueroll.rollouts.format1 import Journal
from trueroll.rollouts.jsonfile import dumps, loads

FIXTURE = Path(__file__).with_name("format-1.jsonl")
SERVED = FIXTURE.with_name("format-1-served.jsonl")
LATE = FIXTURE.with_name("format-1-late.jsonl")


def stored(turns, **options):
    return [Rollout.from_row(loads(dumps(row))) for row in episode_rows(turns, episode="e", **options)]


def two_turn_row():
    first = turn_after(None, 0)
    return episode_rows([first, turn_after(first, 1)], episode="e", reward=1.0)[0]


def test_all_that_a_replay_needs_survives_the_file():
    params = SamplingParams(
        seed=2**64 - 1,
        logprobs_mode="unfiltered_logprobs",
        temperature=0.7,
        logit_bias={3: -1.5},
        grammar=Grammar("regex", "a+"),
        convention="sglang",
        extra_args={"budget": 4},
        stop=["x"],
    )
    turn = replace(
        turn_after(None, 0),
        logprobs=np.float32([-1e-38, -0.1, -0.0]).tolist(),
        params=params,
        sample_index=7,
        output_start=1,
        stop_reason="x",
        weight_versions=(WeightSpan("1", 0, 1, "aa"), WeightSpan("2", 1, 3, "bb")),
        logits_processors=("a:B",),
        warnings=("template_ignores_tools",),
        routed_experts="opaque",
    )
    [[back]] = (rollout.turns for rollout in stored([turn]))
    assert replace(back, items=turn.items) == turn
    assert np.float32(back.logprobs).tobytes() == np.float32(turn.logprobs).tobytes()


@given(st.lists(st.tuples(st.integers(-1, 20), st.booleans()), min_size=1, max_size=12))
def test_rows_are_contiguous_and_train_each_sampled_token_once(shape):
    turns = []
    for number, (parent, extends) in enumerate(shape):
        turn = turn_after(turns[parent % number] if number and parent >= 0 else None, number)
        turns.append(turn if extends else replace(turn, prompt_token_ids=(9, number)))
    rollouts = stored(turns)
    assert not any(rollout.breaks for rollout in rollouts)
    trained = [token for r in rollouts for flat in flatten(r) for token in flat.token_ids[flat.loss_mask]]
    assert sorted(trained) == sorted(token for turn in turns for token in turn.token_ids)
    for turn in (turn for rollout in rollouts for turn in rollout.turns if turn.parent is not None):
        assert turn.extends(turns[turn.parent]) or turn.fork == "prefix_mismatch"


def test_a_dropped_retry_is_marked_and_shared_turns_stay_with_the_main_line():
    root = turn_after(None, 0)
    dropped, kept = turn_after(root, 1), turn_after(root, 2)
    main, retry = stored([root, dropped, kept, turn_after(kept, 3)])
    assert ([turn.id for turn in main.turns], main.unused) == ([0, 2, 3], False)
    assert ([turn.id for turn in retry.turns], retry.unused, len(retry.output)) == ([1], True, 3)
    assert [(row.unused, row.reward) for row in stored([root, dropped, kept], reward=1)] == [
        (False, 1),
        (True, None),
    ]


def test_the_flat_view_aligns_everything_with_the_ids():
    [flat] = flatten(Rollout.from_row(two_turn_row()))
    assert flat.token_ids.tolist() == [1, 100, 101, 2, 1, 110, 111, 2]
    assert flat.loss_mask.tolist() == [0, 1, 1, 1, 0, 1, 1, 1]
    assert flat.logprobs.tolist() == [0, -0.5, -0.25, -0.125] * 2
    assert flat.mask.tolist() == [[], [0, 100], [0, 101], [0, 2], [], [0, 110], [0, 111], [0, 2]]
    assert [span[1:3] for span in flat.weight_versions] == [(1, 4), (5, 8)]


def test_a_logprob_that_is_not_finite_never_reaches_a_trainer():
    row = two_turn_row()
    row["response"]["output"][0]["generation_log_probs"] = [0.0, float("nan"), 0.0]
    with pytest.raises(DataError, match="line 4 has a logprob that is not finite"):
        flatten(Rollout.from_row(row, 4))


def test_the_stored_file_of_format_1_opens():
    """Written by `trueroll collect`. Never write it again: it stands for the files that users keep."""
    rollouts = list(read_rollouts(FIXTURE))
    assert [(r.reward, r.text, r.truncated) for r in rollouts] == [
        (1, "7 + 5 is 12.", False),
        (0, "To add 7 and 5, I will first calculate", True),
        (1, "2.", False),
        (None, "Hello!", True),
    ]
    [first], [wide] = rollouts[0].turns, rollouts[3].turns
    settings = {"max_tokens": 12, "top_k": 5, "top_p": 0.95, "logprobs_mode": "processed_logprobs"}
    assert first.params == SamplingParams(seed=3051931488724851722, **settings)
    assert (first.token_ids[0], first.logprobs[0]) == (39, -1.0406060218811035)
    assert (first.mask.row(0).tolist(), first.dtype, first.bit_exact) == (
        [39, 49, 57, 2068],
        "bfloat16",
        True,
    )
    assert [
        (len(ids), token in ids) for token, ids in zip(wide.token_ids, wide.mask.tolist(), strict=True)
    ] == [(1100, True)] * 2
    [flat] = flatten(rollouts[2])
    assert (len(flat.turns), len(flat.token_ids), flat.loss_mask.sum(), len(flat.mask.ids)) == (4, 139, 23, 0)


def test_the_stored_episodes_of_format_1_open_and_replay_bit_for_bit(tmp_path, trueroll, tiny_model):
    """One episode, finished and still open, with a tool call, a dropped retry, a fork and two versions."""
    rollouts = list(read_rollouts(SERVED))
    shape = [([0, 2], False, None), ([3], False, "reasoning_dropped"), ([1], True, None)]
    assert [([t.id for t in r.turns], r.unused, r.turns[-1].fork) for r in rollouts] == shape * 2
    assert [(r.episode, r.interrupted, r.reward, r.row["note"]) for r in rollouts[2:4]] == [
        ("served", False, 0.5, "kept"),
        ("open", True, 0.5, "kept"),
    ]
    later = write_tiny_model(tmp_path, seed=1)
    code, printed, _ = trueroll("verify", SERVED, "--model", tiny_model, "--model", f"1={later}")
    assert (code, "24 logprobs, 18 masks, 24 seeded draws" in printed) == (0, True)


def test_the_stored_rows_of_arithmetic_2_replay_bit_for_bit(trueroll, tiny_chat_model):
    """Written by `trueroll collect --dtype int16`, and never to be written again."""
    stored = FIXTURE.with_name("format-1-int16.jsonl")
    assert {(t.dtype, t.arithmetic) for r in read_rollouts(stored) for t in r.turns} == {("int16", 2)}
    code, printed, _ = trueroll("verify", stored, "--model", tiny_chat_model)
    assert (code, "24 logprobs, 24 masks, 24 seeded draws" in printed) == (0, True)


def copy_of(fixture, folder):
    shutil.copytree(f"{fixture}.open", folder / f"{fixture.name}.open")
    return Path(shutil.copy(fixture, folder))


def scores(rollouts):
    return [(r.episode, r.reward, r.group, r.extra, [turn.reward for turn in r.turns]) for r in rollouts]


def test_the_late_rewards_of_format_1_are_read_and_then_moved_into_the_file(tmp_path, trueroll, tiny_model):
    """Left by a recorder that was killed. The id "twice" was used twice."""
    expected = [
        ("twice", 1, None, {}, [None]),
        ("twice", 1 / 3, "g", {"judge": "j"}, [None]),
        ("unscored", 0.5, None, {}, [-1]),
        ("open", None, None, {}, [None]),
    ]
    assert scores(read_rollouts(LATE)) == expected
    with Recorder(path := copy_of(LATE, tmp_path)):
        assert scores(map(Rollout.from_row, read_jsonl(path))) == expected[:3]
    assert (scores(map(Rollout.from_row, read_jsonl(path))), os.listdir(tmp_path)) == (expected, [path.name])
    assert trueroll("verify", path, "--model", tiny_model)[0] == 0


def test_a_late_reward_of_format_1_whose_rows_were_removed_goes_to_no_new_episode(tmp_path):
    (path := copy_of(LATE, tmp_path)).unlink()
    with pytest.raises(DataError, match="a reward for the episode 'twice'"):
        Recorder(path)


@pytest.mark.parametrize("written", [None, 0, 40, 10**6], ids=["open", "begun", "torn", "whole"])
def test_a_journal_of_format_1_enters_the_file_once_wherever_its_server_was_killed(tmp_path, written):
    expected = [rollout.turns for rollout in read_rollouts(SERVED)]
    path = copy_of(SERVED, tmp_path)
    [journal] = tmp_path.glob("*.open/*")
    if written is not None:
        rows, start = b"".join(map(dumps, Journal.read(journal).rows())), path.stat().st_size
        journal.write_bytes(journal.read_bytes() + dumps({"span": [start, start + len(rows)]}))
        path.write_bytes(path.read_bytes() + rows[:written])
    assert [rollout.turns for rollout in read_rollouts(path)] == expected
    journal_bytes = journal.read_bytes()
    with Recorder(path):
        assert [rollout.turns for rollout in read_rollouts(path)] == expected
        again = shutil.copytree(tmp_path, tmp_path / "again") / path.name
    # As if the kill had come before the journal was removed.
    (folder := Path(f"{again}.open")).mkdir()
    (folder / journal.name).write_bytes(journal_bytes)
    assert [rollout.turns for rollout in read_rollouts(again)] == expected
    Recorder(again).close()
    assert [Rollout.from_row(row).turns for row in read_jsonl(again)] == expected
    assert again.read_bytes() == path.read_bytes()


def test_what_is_written_today_holds_all_that_format_1_did():
    journal = Journal.read(*SERVED.parent.glob("*-served.jsonl.open/*.journal"))
    written = episode_rows(journal.turns, episode="served", **vars(journal.score))
    kept = read_jsonl(SERVED)
    kept[2]["reward"], kept[2]["trueroll"]["scored"] = None, False  # The unused row is now masked.
    for path in places(kept):
        before, now = (reduce(getitem, path, rows) for rows in (kept, written))
        assert isinstance(before, dict | list) or before == now, path


def test_a_setting_that_a_row_leaves_out_keeps_its_meaning():
    """Rows hold only the settings that are not neutral, so these defaults are part of the format."""
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "min_tokens": 0, "convention": "vllm"}
    neutral |= {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0, "ignore_eos": False}
    assert SamplingParams(**neutral, return_sampling_mask=True).to_json() == {}


def test_an_unknown_key_is_ignored_but_an_unknown_setting_is_not():
    row = two_turn_row()
    row["trueroll"]["later"] = row["trueroll"]["turns"][0]["later"] = 1
    assert len(Rollout.from_row(row).turns) == 2
    row["trueroll"]["turns"][0]["settings"]["typical_p"] = 0.5
    with pytest.raises(DataError, match="does not know the sampling setting 'typical_p'"):
        Rollout.from_row(row)


def test_a_foreign_row_with_a_break_is_two_sequences():
    row = two_turn_row()
    del row["trueroll"]
    row["response"]["output"][-1]["prompt_token_ids"][1] = 99
    rollout = Rollout.from_row(row)
    assert (rollout.breaks, [int(flat.loss_mask.sum()) for flat in flatten(rollout)]) == ([1], [3, 3])


def test_wide_masks_are_small_and_whole_in_records_and_parquet(tmp_path, trueroll):
    wide = np.delete(np.arange(151_000), np.random.RandomState(0).choice(151_000, 4000))
    turn = replace(turn_after(None, 0), mask=Mask.from_rows([wide, [5, 101], wide]))
    path = write_jsonl(tmp_path / "r.jsonl", episode_rows([turn], episode="e"))
    assert path.stat().st_size < 10_000
    assert next(read_rollouts(path)).turns[0].mask == turn.mask
    assert trueroll("export", path, "--out", tmp_path / "r.parquet")[0] == 0
    [row] = pq.read_table(tmp_path / "r.parquet").to_pylist()
    bitmap = np.frombuffer(zlib.decompress(row["wide_masks"][3]), np.uint8)
    assert row["sampling_mask"] == [[], None, [5, 101], None]
    assert np.array_equal(np.flatnonzero(np.unpackbits(bitmap, bitorder="little")), wide)
    assert (tmp_path / "r.parquet").stat().st_size < 30_000


def test_masks_past_the_limit_are_refused():
    full = base64.b64encode(zlib.compress(b"\xff" * 2**19)).decode()
    with pytest.raises(DataError, match="more than 68719476736 ids"):
        masks.mask_from_json({"sets": [full], "rows": [0] * 20_000})


def test_datasets_loads_the_export(tmp_path, trueroll):
    datasets = pytest.importorskip("datasets")
    assert trueroll("export", FIXTURE, "--out", tmp_path / "r.parquet")[0] == 0
    loaded = datasets.Dataset.from_parquet(str(tmp_path / "r.parquet"), cache_dir=str(tmp_path))
    flats = [flat for rollout in read_rollouts(FIXTURE) for flat in flatten(rollout)]
    for row, flat in zip(loaded, flats, strict=True):
        assert (row["input_ids"], row["loss_mask"]) == (flat.token_ids.tolist(), flat.loss_mask.tolist())
        assert (row["logprobs"], row["reward"]) == (flat.logprobs.tolist(), flat.reward)
        assert [tuple(span.values()) for span in row["weight_versions"]] == flat.weight_versions


def test_export_overwrites_nothing_unasked_and_leaves_no_half_file(tmp_path, trueroll):
    path = write_jsonl(tmp_path / "r.jsonl", [two_turn_row(), {"prompt": "a"}])
    (out := tmp_path / "r.parquet").write_text("mine")
    assert "already exists" in trueroll("export", path, "--out", out)[2]
    assert "line 2: the row has no `response`" in trueroll("export", path, "--out", out, "--overwrite")[2]
    write_jsonl(path, [{"response": {"output": []}}])
    assert "has token ids" in trueroll("export", path, "--out", out, "--overwrite")[2]
    assert (out.read_text(), len(list(tmp_path.iterdir()))) == ("mine", 2)


def test_parquet_and_jsonl_are_not_taken_for_each_other(tmp_path, trueroll, collect):
    assert "export writes Parquet" in trueroll("export", FIXTURE, "--out", tmp_path / "r.csv")[2]
    assert "collect writes plain JSONL" in collect([{"prompt": "a"}], None, out="r.parquet").err
    assert trueroll("export", FIXTURE, "--out", tmp_path / "r.parquet")[0] == 0
    assert "is Parquet. Give the JSONL" in trueroll("verify", tmp_path / "r.parquet")[2]


def test_a_newer_format_is_refused_even_by_a_lenient_reader(tmp_path):
    row = two_turn_row()
    row["trueroll"]["format"] = 4
    with pytest.raises(DataError, match=r"line 1: the row has format 4.*Upgrade trueroll"):
        list(read_rollouts(write_jsonl(tmp_path / "r.jsonl", [row]), on_error=print))


def test_a_broken_row_is_named_and_a_torn_last_one_is_noted(tmp_path):
    short = two_turn_row()
    short["response"]["output"][0]["generation_log_probs"] = [0.0]
    line = dumps(two_turn_row())
    (path := tmp_path / "r.jsonl").write_bytes(dumps(short) + line[:50] + b"\n" + line + line[:50])
    errors, notes = [], []
    [rollout] = read_rollouts(path, on_error=lambda *error: errors.append(error), on_note=notes.append)
    assert (rollout.line, errors[0], errors[1][0]) == (3, (1, "a turn has 3 token ids but 1 logprobs"), 2)
    assert notes == [f"{path}, line 4: skipped the last row, which is cut short."]
    with pytest.raises(DataError, match="line 1: a turn has 3"):
        list(read_rollouts(path))


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "r.jsonl").write_bytes(
        FIXTURE.read_text("utf-8").replace("\n", "\r\n\r\n").encode("utf-8-sig")
    )
    assert [r.row for r in read_rollouts(tmp_path / "r.jsonl")] == [r.row for r in read_rollouts(FIXTURE)]


def test_a_wrong_value_anywhere_in_a_row_is_read_or_refused_but_never_a_crash():
    row, refused = two_turn_row(), 0
    wrong = [None, True, -1, 10**400, 0.5, "x", [], [[]], [{}], {}, {"sets": ["AA=="], "rows": [0, 0, 0]}]
    for *path, key in places(row):
        for value in wrong:
            target = changed = copy.deepcopy(row)
            for step in path:
                target = target[step]
            target[key] = value
            try:
                flats = flatten(rollout := Rollout.from_row(changed))
            except DataError:
                refused += 1
            else:
                assert isinstance(rollout.text, str)
                assert all(len(flat.mask) == len(flat.token_ids) for flat in flats)
    assert refused > 500


def test_every_gym_rollout_file_is_read(shared_data):
    paths = list((shared_data / "nemo-gym").glob("*rollouts*.jsonl"))
    assert len(paths) >= 6
    for path in paths:
        for rollout, line in zip(read_rollouts(path), path.read_bytes().splitlines(), strict=True):
            assert rollout.reward == json.loads(line).get("reward")
            assert len(rollout.turns) == line.count(b'"generation_token_ids"')
            assert (rollout.failure is not None) == ("failures" in path.name)
            assert not rollout.breaks
