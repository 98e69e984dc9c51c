"""What a row of NeMo Gym's holds is kept or refused, never dropped."""

import pytest

from tests.support.collecting import write_jsonl
from tests.support.rows import gym_row
from trueroll.core import DataError, SamplingParams
from trueroll.rollouts import Rollout, read_exported, read_rollouts
from trueroll.train import RolloutBatch

TURN = ([1, 3], [2], [-0.5])
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


def user(*parts, **fields):
    return {"role": "user", "content": [{"type": "input_text", "text": "What is it?"}, *parts], **fields}


@pytest.mark.parametrize("in_output", [False, True])
@pytest.mark.parametrize(
    ("item", "named"),
    [
        (user(IMAGE), "input_image"),
        (user({"type": "input_file", "file_id": "f"}), "input_file"),
        (user({"type": "input_audio", "input_audio": {}}), "input_audio"),
        (user({"image_url": "a.png"}), "image_url"),
        (user(images=["a.png"]), "images"),
        ({"type": "function_call_output", "call_id": "c", "output": [IMAGE]}, "input_image"),
        ({"type": "computer_call_output", "output": {"type": "computer_screenshot"}}, "computer_screenshot"),
        ({"type": "image_generation_call", "result": "AAAA"}, "image_generation_call"),
    ],
)
def test_content_that_is_not_text_is_refused_by_name_and_still_read(
    tmp_path, trueroll, item, named, in_output
):
    row = gym_row(TURN, prompt=[user()])
    (row["response"]["output"] if in_output else row["responses_create_params"]["input"]).insert(0, item)
    path, out = write_jsonl(tmp_path / "r.jsonl", [gym_row(TURN), row]), tmp_path / "r.parquet"
    for command in (["export", path, "--out", out], ["verify", path]):
        status, _, error = trueroll(*command)
        assert (status, "line 2" in error, repr(named) in error, out.exists()) == (2, True, True, False)
    with pytest.raises(DataError, match=named):
        RolloutBatch.from_rollouts([row], params=SamplingParams())
    assert list(read_rollouts(path))[1].row == row
    assert trueroll("view", path)[0] == 0


def test_a_tools_text_that_speaks_of_an_image_is_text():
    result = {"type": "function_call_output", "call_id": "c", "output": '{"type": "input_image"}'}
    row = gym_row(TURN, prompt=[user(), result, {"type": "file_search_call"}])
    assert Rollout.from_row(row).non_text is None


def test_replies_without_ids_are_left_out_of_an_export_only_on_request(tmp_path, trueroll):
    never_replied = gym_row() | {"response": {"output": [{"role": "assistant", "content": ""}]}}
    path, out = write_jsonl(tmp_path / "r.jsonl", [gym_row(TURN), never_replied, gym_row()]), tmp_path / "out"
    status, _, error = trueroll("export", path, "--out", out)
    assert (status, "line 3" in error, out.exists()) == (2, True, False)
    status, printed, _ = trueroll("export", path, "--out", out, "--skip-without-ids")
    assert (status, "left out 2" in printed) == (0, True)


@pytest.mark.parametrize(
    ("given", "index", "group"), [(3.0, 3, "3"), ("3", 3, "3"), ("sum-3", None, "sum-3"), (0.5, None, None)]
)
def test_a_task_index_in_another_form_still_groups_its_rollouts(tmp_path, trueroll, given, index, group):
    path = write_jsonl(tmp_path / "r.jsonl", [gym_row(TURN) | {"_ng_task_index": given}])
    assert trueroll("export", path, "--out", tmp_path / "out")[0] == 0
    [rollout] = read_exported(tmp_path / "out")
    assert (rollout.task_index, rollout.group) == (index, group)
    assert rollout.row.get("_ng_task_index") == (given if index is None else None)
