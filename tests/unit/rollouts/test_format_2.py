"""Stores as users keep them. Never write these fixtures again."""

import shutil
from pathlib import Path

import numpy as np

from tests.support.chat_models import assistant, user
from tests.support.tiny import write_tiny_model
from trueroll.episodes import Episodes
from trueroll.rollouts import Recorder, read_rollouts

STORE = Path(__file__).with_name("format-2.db")
OPEN_STORE = STORE.with_name("format-2-open.db")


def test_the_store_holds_the_episodes_of_format_1_and_replays_bit_for_bit(tmp_path, trueroll, tiny_model):
    rollouts, as_rows = (
        list(read_rollouts(path)) for path in (STORE, STORE.with_name("format-1-served.jsonl"))
    )
    assert [rollout.turns for rollout in rollouts] == [rollout.turns for rollout in as_rows]
    assert [(r.episode, r.interrupted, r.reward, r.row["note"]) for r in rollouts[1:4]] == [
        ("served", False, 0.5, "kept"),
        ("served", False, None, "kept"),
        ("open", True, 0.5, "kept"),
    ]
    later = write_tiny_model(tmp_path, seed=1)
    code, printed, _ = trueroll("verify", STORE, "--model", tiny_model, "--model", f"1={later}")
    assert (code, "24 logprobs, 18 masks, 24 seeded draws" in printed) == (0, True)


def test_stored_routing_and_wide_masks_open():
    _, routed = read_rollouts(OPEN_STORE)
    assert routed.turns[0].mask.tolist() == [list(range(2000)), [101], [2, 3]]
    experts = np.arange(28).reshape(7, 2, 2).tolist()
    assert [turn.routing.ids.tolist() for turn in routed.turns] == [experts[:3], experts]


def test_an_agent_goes_on_from_a_stored_open_episode(smol, tmp_path):
    with Recorder(shutil.copy(OPEN_STORE, tmp_path)) as recorder:
        prompt = Episodes(smol, recorder).begin([user("Q"), assistant("under"), user("R")], episode="chat")
    assert (prompt.fork, prompt.token_ids[: prompt.prefix_length][-3:]) == (None, (419, 1223, 2))
