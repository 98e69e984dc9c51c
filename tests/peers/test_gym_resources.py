"""collect against NeMo Gym 0.7's own servers and types. TRUEROLL_GYM_PYTHON names a Python that has it."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.collecting import read_jsonl, write_jsonl
from tests.support.image_turns import showing, turn_seeing
from tests.support.images import png
from tests.support.isolated import offline
from tests.support.turns import turn_after
from trueroll.core import Mask
from trueroll.core.items import to_flat_tools, to_items, to_messages
from trueroll.rollouts import episode_rows, read_rollouts

GYM_PYTHON = os.environ.get("TRUEROLL_GYM_PYTHON")
ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.skipif(not GYM_PYTHON, reason="set TRUEROLL_GYM_PYTHON"), pytest.mark.timeout(900)]

VALIDATE = """
import json, sys
from nemo_gym.base_resources_server import BaseVerifyRequest, BaseVerifyResponse
for line in open(sys.argv[1]):
    row = json.loads(line)
    try:
        typed = (BaseVerifyRequest if row["reward"] is None else BaseVerifyResponse).model_validate(row)
    except ValueError as error:
        print(json.dumps(str(error)))
    else:
        ids = (getattr(item, "generation_token_ids", None) for item in typed.response.output)
        print(json.dumps([turn for turn in ids if turn]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gym")
    offline(sys.executable, "-m", "tests.peers.gym_resources_peer", GYM_PYTHON, folder)
    return folder


def essence(rollout):
    said = [
        (message["role"], message["content"], [call["function"] for call in message.get("tool_calls", ())])
        for message in to_messages(rollout.output)
    ]
    tokens = [(turn.prompt_token_ids, turn.token_ids, turn.logprobs) for turn in rollout.turns]
    return said, tokens, rollout.reward, rollout.truncated


@pytest.mark.parametrize(
    ("name", "rewards"),
    [("counter", [1, 1, 0, 1, 0, 0, 1]), ("workplace", [1, 0] * 5), ("steps", [1, 0] * 2)],
)
def test_tool_results_tokens_and_rewards_are_those_of_gyms_own_agent(folder, name, rewards):
    theirs = list(read_rollouts(folder / f"{name}.gym.jsonl"))
    ours = list(read_rollouts(folder / f"{name}.ours.jsonl"))
    assert ([rollout.reward for rollout in theirs], len(ours)) == (rewards, 3 * len(theirs))
    for rollout in ours:
        assert essence(rollout) == essence(theirs[rollout.task_index])


def test_gyms_own_types_validate_our_rows_and_keep_their_tokens(folder):
    call = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
    history = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": "Well.", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "1"}]},
    ]
    root = replace(
        turn_after(None, 0),
        context=to_items(history),
        items=to_items([{"role": "assistant", "reasoning": "So"}]),
    )
    wide = replace(
        turn_after(root, 1), mask=Mask.from_rows([range(5000)] * 3), tools=to_flat_tools([{"name": "f"}])
    )
    rows = episode_rows([root, wide, turn_after(root, 2)], episode="unscored")
    screenshot = {"role": "tool", "tool_call_id": "c", "content": showing(png(1))["content"]}
    seeing = turn_seeing(None, 0, png(0))
    shown = replace(turn_seeing(seeing, 1, png(1)), context=to_items([screenshot]))
    rows += episode_rows([seeing, shown], episode="images", reward=1.0)
    for path in (*folder.glob("*.ours.jsonl"), *ROOT.glob("tests/unit/rollouts/format-*.jsonl")):
        rows += read_jsonl(path)
    control = rows[-1] | {"response": rows[-1]["response"] | {"created_at": None}}
    path = write_jsonl(folder / "all.jsonl", [*rows, control])
    *seen, refusal = map(json.loads, offline(GYM_PYTHON, "-c", VALIDATE, path).splitlines()[-len(rows) - 1 :])
    assert seen == [[turn.token_ids for turn in rollout.turns] for rollout in read_rollouts(path)][:-1]
    assert "created_at" in refusal
