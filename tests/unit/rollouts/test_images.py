"""Stores, rows and exports give back each turn's images, and hold no more copies than they need."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.collecting import read_jsonl, write_jsonl
from tests.support.image_turns import PLACEHOLDER, showing, turn_seeing
from tests.support.images import picture, png
from tests.support.rows import tokens_of
from tests.support.turns import INFO, turn_after
from tests.unit.rollouts.test_store import plain_rows, stored_rows
from trueroll.core import DataError, ImageSpan, Sample, SamplingParams
from trueroll.core.parts import data_url
from trueroll.rollouts import (
    Recorder,
    Rollout,
    Turn,
    episode_rows,
    flatten,
    parquet,
    read_exported,
    read_rollouts,
)
from trueroll.rollouts.compare import Run, compare
from trueroll.rollouts.images import encoded

A, B, C = (png(seed) for seed in range(3))


def two_turns(first=A, second=B):
    return [opening := turn_seeing(None, 0, first), turn_seeing(opening, 1, second)]


def with_image(turn, place, image):
    spans = list(turn.images)
    spans[place] = spans[place]._replace(image=image)
    return replace(turn, images=tuple(spans))


def record(path, **episodes):
    with Recorder(path) as recorder:
        for name, turns in episodes.items():
            for turn in turns:
                recorder.add_turn(name, turn)
            recorder.finish(name)
    return path


def sql(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


@pytest.mark.parametrize("images", [(), (ImageSpan(A, 1, 3),)])
def test_a_turn_records_the_ban_of_placeholders_only_with_images(images):
    fields = {"token_ids": [2], "logprobs": [0.0], "logprobs_mode": "raw_logprobs"}
    sample = Sample(prompt_token_ids=[1, PLACEHOLDER, PLACEHOLDER], prompt_images=images, **fields)
    turn = Turn.of(
        sample, SamplingParams(banned_token_ids=[5]), replace(INFO, placeholder_ids=(PLACEHOLDER,))
    )
    assert (turn.images, turn.params.banned_token_ids) == (images, (5, PLACEHOLDER) if images else (5,))


@pytest.mark.parametrize("change", ["image", "pixels", "dropped"])
def test_the_same_ids_with_other_images_are_never_one_sequence(change):
    first, second = two_turns()
    assert second.extends(first) and len(stored_rows([first, second])) == 1
    earlier, later = second.images
    changed = {
        "image": [earlier._replace(image=C)],
        "pixels": [earlier._replace(pixels_digest="x")],
        "dropped": [],
    }
    second = replace(second, images=(*changed[change], later))
    rows = stored_rows([first, second])
    assert [row["trueroll"]["turns"][0]["fork"] for row in rows] == [None, "prefix_mismatch"]
    flats = flatten(Rollout(row={}, turns=[first, second], input=[], output=[], reward=None))
    assert [flat.images for flat in flats] == [first.images, second.images]


def test_a_reply_to_another_image_is_no_retry():
    turns = [turn_seeing(None, 0, A), turn_seeing(None, 1, B), turn_seeing(None, 2, B)]
    assert {r["trueroll"]["turns"][0]["id"] for r in stored_rows(turns) if r["trueroll"]["unused"]} == {1}


@given(
    st.lists(st.tuples(st.integers(-1, 9), st.lists(st.sampled_from([A, B]), max_size=2), st.integers(0, 5)))
)
def test_any_tree_with_images_comes_back_from_a_store_and_from_its_rows(shape):
    turns = []
    for number, (parent, images, swapped) in enumerate(shape[:8] or [(0, [], 0)]):
        turn = turn_seeing(turns[parent % number] if number and parent >= 0 else None, number, *images)
        turns.append(with_image(turn, swapped, C) if swapped < len(turn.images) else turn)
    rows = stored_rows(turns)
    assert rows == plain_rows(turns)
    read = {turn.id: turn.images for row in rows for turn in Rollout.from_row(row).turns}
    assert read == {turn.id: turn.images for turn in turns}


def test_a_store_keeps_each_image_once_until_its_last_episode_goes(tmp_path):
    path = record(tmp_path / "r.db", one=two_turns(A, A), two=two_turns(A, B))
    stored = path.read_bytes()
    assert [stored.count(image.data[:200]) for image in (A, B)] == [1, 1]
    assert encoded(A)[:200].encode() not in stored
    assert sql(path, "SELECT count(*) FROM image_spans") == [(4,)]  # A turn does not repeat its parent's.
    with Recorder(path) as recorder:
        store = recorder.store
        assert store.turn_bytes("two") - store.turn_bytes("one") == len(B.data)
        for name, left in (("two", [(A.data,)]), ("one", [])):
            with recorder.transaction():
                store.delete_episode(store.episode(name).number)
            assert store.query("SELECT data FROM images") == left


def test_a_store_of_format_2_stays_so_until_its_first_image(tmp_path):
    path = Path(shutil.copy(Path(__file__).with_name("format-2.db"), tmp_path))
    before = [rollout.row for rollout in read_rollouts(path)]
    record(path, text=[turn_after(None, 0)])
    with Recorder(path) as recorder, pytest.raises(KeyboardInterrupt), recorder.transaction():
        recorder.add_turn("undone", turn_seeing(None, 0, C))
        raise KeyboardInterrupt
    assert sql(path, "PRAGMA user_version") == [(2,)]
    *earlier, text, seen = read_rollouts(record(path, seen=two_turns()))
    assert sql(path, "PRAGMA user_version") == [(3,)]
    assert [rollout.row for rollout in earlier] == before
    assert [rollout.row["trueroll"]["format"] for rollout in (text, seen)] == [1, 3]
    assert seen.turns[1].images == two_turns()[1].images


@pytest.mark.parametrize(
    ("statement", "said"),
    [("DELETE FROM images", "is missing"), ("UPDATE images SET data = x'00'", "was changed")],
)
def test_damage_to_a_stores_image_is_named(tmp_path, trueroll, statement, said):
    sql(path := record(tmp_path / "r.db", e=two_turns()), statement)
    status, _, error = trueroll("export", path, "--out", tmp_path / "r.jsonl")
    assert (status, f"the image with the SHA-256 '{A.digest}' {said}" in " ".join(error.split())) == (2, True)


def test_a_row_holds_an_image_once_whether_or_not_an_item_does(tmp_path, trueroll):
    trueroll("export", record(tmp_path / "r.db", e=two_turns()), "--out", tmp_path / "exported.jsonl")
    by_path = {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "a.png"}]}]}
    [row] = read_jsonl(record(tmp_path / "r.jsonl", e=two_turns()))
    assert read_jsonl(tmp_path / "exported.jsonl") == [row]
    assert row["responses_create_params"]["input"] == [showing(A)]
    for each in (row, *episode_rows(two_turns(), episode="e", request=by_path)):
        assert [json.dumps(each).count(encoded(image)) for image in (A, B)] == [1, 1]
        assert [span.image for span in flatten(Rollout.from_row(each))[0].images] == [A, B]


def _change_image(row):
    row["responses_create_params"]["input"][0]["content"][1]["image_url"] = data_url(C)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (_change_image, "the image at prompt positions 1 to 4 is missing or was changed"),
        (lambda row: row["responses_create_params"].update(input="Look."), "is missing or was changed"),
        (lambda row: tokens_of(row, 1).pop("prompt_images"), "an image is missing"),
        (lambda row: tokens_of(row)["prompt_images"][0].update(end=99), "lie outside its prompt"),
        (lambda row: tokens_of(row)["prompt_images"][0].update(start="1"), "lacks its sha256, its start"),
        (lambda row: tokens_of(row)["prompt_images"][0].update(sha256="", data="é="), "is missing"),
        (lambda row: tokens_of(row).update(prompt_images=3), "where the format has a list"),
    ],
)
def test_damage_to_a_rows_images_is_named(damage, said):
    [row] = plain_rows(two_turns())
    damage(row)
    with pytest.raises(DataError, match=said):
        Rollout.from_row(row)


@pytest.mark.parametrize("group_bytes", [1, 2**23])
def test_parquet_has_images_that_datasets_opens(tmp_path, monkeypatch, group_bytes):
    from datasets import Dataset

    monkeypatch.setattr(parquet, "_GROUP_BYTES", group_bytes)
    episodes = [[turn_after(None, 0)], two_turns(), [turn_after(None, 1)]]
    path = write_jsonl(tmp_path / "r.jsonl", [plain_rows(turns)[0] for turns in episodes])
    parquet.write_parquet(read_rollouts(path), out := tmp_path / "r.parquet")
    read = [[(turn.images, turn.token_ids) for turn in rollout.turns] for rollout in read_exported(out)]
    assert read == [[(turn.images, turn.token_ids) for turn in turns] for turns in episodes]
    table = Dataset.from_parquet(str(out), cache_dir=str(tmp_path / "cache"))
    shown = [[image.tobytes() for image in row["images"]] for row in table]
    assert shown == [[], [picture(0).tobytes(), picture(1).tobytes()], []]


def test_the_rows_of_a_parquet_group_share_an_images_bytes(tmp_path):
    large = png(0, 900, 900)  # Too large for the compression to find its repeats.
    rollout = Rollout.from_row(plain_rows([turn_seeing(None, 0, large)])[0])
    parquet.write_parquet([rollout] * 4, tmp_path / "r.parquet")
    assert (tmp_path / "r.parquet").stat().st_size < 1.1 * len(large.data)


def test_compare_tells_tasks_and_prompts_apart_by_their_images():
    def run(*turns):
        [row] = plain_rows(turns)
        return Run("run", [Rollout.from_row(row | {"_ng_task_index": 0})])

    with pytest.raises(DataError, match="Task 0 has other images"):
        compare(run(*two_turns(A)), run(*two_turns(C)))
    [found] = compare(run(*two_turns(A, B)), run(*two_turns(A, C)))["equal_seeds"]["earliest"]
    assert (found["turn"], found["cause"]) == (1, "prompt")
