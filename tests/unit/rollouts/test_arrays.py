"""Rows that are read as arrays give what rows that are read as lists give, and are refused as those are."""

import json
import random
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.random_rows import random_rows
from tests.support.rows import gym_row
from tests.support.turns import turn_after
from trueroll.core import DataError, Mask
from trueroll.rollouts import Recorder, Rollout, flatten, read_exported, read_rollouts
from trueroll.rollouts.exported import from_exported
from trueroll.rollouts.masks import mask_from_json
from trueroll.rollouts.parquet import write_parquet

FIXTURES = sorted(Path(__file__).parent.glob("format-1*.jsonl"))


def listed(rollout):
    """All that a rollout holds, with the token fields as lists."""
    turns = [
        replace(
            turn,
            prompt_token_ids=list(turn.prompt_token_ids),
            token_ids=list(turn.token_ids),
            logprobs=[logprob.hex() for logprob in turn.logprobs],
        )
        for turn in rollout.turns
    ]
    return replace(rollout, row=rollout.extra, output=[], turns=turns), rollout.breaks


def read(path, arrays):
    errors = []
    rollouts = read_rollouts(path, arrays=arrays, on_error=lambda *error: errors.append(error))
    return list(map(listed, rollouts)), errors


def save(path, rows, separators=(",", ":")):
    path.write_text("".join(json.dumps(row, separators=separators) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_rows_read_the_same_as_arrays(tmp_path, separators):
    rows = [row for seed in range(10) for row in random_rows(seed)]
    for path in (save(tmp_path / "r.jsonl", rows, separators), *FIXTURES):
        rollouts, errors = read(path, arrays=True)
        assert (rollouts, errors) == read(path, arrays=False)
        assert rollouts and not errors
    turns = [turn for rollout in read_rollouts(tmp_path / "r.jsonl", arrays=True) for turn in rollout.turns]
    assert any(isinstance(turn.prompt_token_ids, memoryview) for turn in turns)


def test_damaged_numbers_are_read_or_refused_as_they_are_in_lists(tmp_path):
    row = gym_row(([7, 10], [1, 305], [-1.5, 0.0]), ([7, 10, 1, 305, 0], [12345678], [-2.0]))
    first, second = row["response"]["output"]
    first["sampling_mask"], second["sampling_mask"] = [[0, 1, 20], [305]], [[9, 12345678]]
    line = json.dumps(row, separators=(",", ":"))
    places = [place for place, char in enumerate(line) if char in "0123456789[],"]
    damage = ["", *'09,[]-. e"}:/é', "true", "null", "],[", "[]", "2147483648"]
    chance, lines = random.Random(0), []
    for place in places:
        lines += [line[:place] + text + line[place + cut :] for text in damage for cut in (0, 1)]
    for _ in range(1000):
        chars = list(line)
        for place in chance.sample(places[-60:], 2):
            chars[place] = chance.choice(damage)
        lines.append("".join(chars))
    (path := tmp_path / "r.jsonl").write_text("\n".join([line, *lines, ""]), encoding="utf-8")
    rollouts, errors = read(path, arrays=True)
    assert (rollouts, errors) == read(path, arrays=False)
    assert len(rollouts) > 100 and len(errors) > 100


@pytest.mark.parametrize("wrong", [True, False, -1, 2**31, 2**64, 1.0, "1", None])
@pytest.mark.parametrize("field", ["prompt_token_ids", "generation_token_ids", "sampling_mask"])
def test_nothing_but_a_token_id_is_taken_for_one(tmp_path, trueroll, field, wrong):
    row = gym_row(([1, 2], [3, 4], [-1.0, -1.0]))
    row["response"]["output"][0][field] = [[3], [4, wrong]] if field == "sampling_mask" else [3, wrong]
    status, _, error = trueroll("export", save(tmp_path / "r.jsonl", [row]), "--out", tmp_path / "out")
    assert (status, field in error) == (2, True)


@pytest.mark.parametrize("wrong", [True, False, "1", None, float("nan"), -1e39])
def test_nothing_but_a_finite_number_is_exported_as_a_logprob(tmp_path, trueroll, wrong):
    path = save(tmp_path / "r.jsonl", [gym_row(([1], [3, 4], [-1.0, wrong]))])
    status, _, error = trueroll("export", path, "--out", tmp_path / "out")
    assert (status, "line 1" in error, (tmp_path / "out").exists()) == (2, True, False)


def test_a_mask_in_arrays_answers_as_a_packed_one():
    rows = [[1, 5], [], [2, 2, 9], [0]]
    packed = Mask.from_rows(rows)
    assert mask_from_json(rows).occurrences([5, 5, 2, 1]).tolist() == [1, 0, 2, 0]
    mask = mask_from_json(rows)
    assert (len(mask), mask.id_count, mask.head(3).tolist()) == (4, 6, rows[:3])
    assert (mask, mask.nbytes, mask.ids.tolist()) == (packed, packed.nbytes, packed.ids.tolist())


@pytest.mark.parametrize("seed", range(10))
def test_an_export_holds_its_flat_rows_and_reads_the_same_as_arrays(tmp_path, seed):
    path, out = save(tmp_path / "r.jsonl", random_rows(seed, 20)), tmp_path / "r.parquet"
    write_parquet(read_rollouts(path, arrays=True), out)
    records = pq.read_table(out).to_pylist()
    flats = [flat for rollout in read_rollouts(path) for flat in flatten(rollout)]
    for record, flat in zip(records, flats, strict=True):
        assert record["input_ids"] == flat.token_ids.tolist()
        assert (record["loss_mask"], record["logprobs"]) == (flat.loss_mask.tolist(), flat.logprobs.tolist())
        assert record["sampling_mask"] == [ids if len(ids) < 1024 else None for ids in flat.mask.tolist()]
        experts = flat.routed_experts
        assert record["routed_experts"] == (None if experts is None else experts.tolist())
    expected = [listed(from_exported(record, line)) for line, record in enumerate(records, 1)]
    assert list(map(listed, read_exported(out, arrays=True))) == expected
    assert list(map(listed, read_exported(out))) == expected


def test_an_export_that_was_saved_again_in_other_types_reads_the_same(tmp_path):
    write_parquet(map(Rollout.from_row, random_rows(0)), out := tmp_path / "r.parquet")
    pq.write_table(pa.Table.from_pylist(pq.read_table(out).to_pylist()), other := tmp_path / "other.parquet")
    assert list(map(listed, read_exported(other, arrays=True))) == list(map(listed, read_exported(out)))


@pytest.mark.parametrize(
    "damage",
    [
        {"input_ids": [1, -2, 3]},
        {"input_ids": [1, None, 3]},
        {"input_ids": [1, 2]},
        {"input_ids": None},
        {"logprobs": [0, None, -1]},
        {"logprobs": [0, -1]},
        {"sampling_mask": [[], [2]]},
        {"sampling_mask": [[], [2], None]},
        {"sampling_mask": [[], [2], [None]]},
        {"routed_experts": [[[1, 2], [3]], [[1, 2, 3], [4, 5]], [[1, 2], [3, 4]]]},
    ],
)
def test_a_damaged_export_is_refused(tmp_path, damage):
    write_parquet([Rollout.from_row(gym_row(([1], [2, 3], [-1.0, -1.0])))], out := tmp_path / "r.parquet")
    table = pq.read_table(out)
    pq.write_table(pa.Table.from_pylist([table.to_pylist()[0] | damage], table.schema), out)
    with pytest.raises(DataError, match="Cannot read"):
        list(read_exported(out, arrays=True))


def test_a_large_export_is_written_a_part_at_a_time(tmp_path):
    rollout = Rollout.from_row(gym_row((range(200_000), [1], [-1.0])))
    assert write_parquet([rollout] * 8, out := tmp_path / "r.parquet") == (8, 0)
    assert pq.ParquetFile(out).num_row_groups > 1
    assert [len(each.turns[0].prompt_token_ids) for each in read_exported(out, arrays=True)] == [200_000] * 8


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"mask": None, "routed_experts": [[[1, 2]], [[3, 4]], [[5, 6]]]},
        {"mask": Mask.from_rows([[100], [], [7, 2, 2**31 - 1]])},
        {"mask": Mask.from_rows([[], [], []])},
        {"mask": Mask.from_rows([range(2000), [101], range(2000)])},
        {"mask": Mask.from_rows([range(2000, 0, -1)] * 3)},
        {"mask": Mask.from_rows([[-1], [101], [2]])},
        {"token_ids": [100, -1, 2]},
        {"token_ids": [], "logprobs": [], "mask": Mask.from_rows([])},
    ],
)
def test_a_store_reads_as_its_jsonl_file_does_in_lists_and_in_arrays(tmp_path, fields):
    first = replace(turn_after(None, 0), **fields)
    for name in ("r.db", "r.jsonl"):
        with Recorder(tmp_path / name) as recorder:
            for turn in (first, turn_after(first, 1), turn_after(first, 2)):
                recorder.add_turn("e", turn)
            recorder.finish("e")
    expected = read(tmp_path / "r.jsonl", arrays=False)
    assert [read(tmp_path / "r.db", arrays) for arrays in (False, True)] == [expected, expected]


def test_a_long_episode_is_read_from_its_store_without_becoming_text(tmp_path):
    with Recorder(path := tmp_path / "r.db") as recorder:
        turn = None
        for number in range(50):
            turn = turn_after(turn, number)
            turn = replace(turn, prompt_token_ids=(*turn.prompt_token_ids, *range(100_000, 101_000)))
            recorder.add_turn("e", turn)
    tracemalloc.start()
    try:
        [rollout] = read_rollouts(path, arrays=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 7 * sum(len(turn.prompt_token_ids) for turn in rollout.turns)  # An id's text has 7 bytes.
