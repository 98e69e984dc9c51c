"""Seeded rollout rows of every shape: several turns, forks, masks, routed experts and missing fields."""

import json

import numpy as np

from trueroll.core import Mask, Routing, SamplingParams, WeightSpan
from trueroll.rollouts import Turn, episode_rows


def random_rows(seed, episodes=6):
    random = np.random.default_rng(seed)
    routed = random.random() < 0.4
    rows = []
    for number in range(episodes):
        turns, context = [], []
        for turn_id in range(random.integers(1, 5)):
            if random.random() < 0.15:
                context = []
            context = context + _ids(random, random.integers(1, 9)).tolist()
            turns.append(_turn(random, turn_id, context, routed))
            context = context + turns[-1].token_ids
        reward = None if random.random() < 0.2 else random.random()
        extra = {"sampling_mask": [[1, 2]], "prompt_token_ids": [3]} if random.random() < 0.2 else {"a": "é"}
        rows += episode_rows(turns, episode=str(number), reward=reward, group=str(number % 2), extra=extra)
    rows = json.loads(json.dumps(rows))
    for row in rows:
        if random.random() < 0.2:  # As NeMo Gym writes it.
            del row["trueroll"]
        for item in row["response"]["output"]:
            if isinstance(item.get("sampling_mask"), list) and random.random() < 0.2:
                item["sampling_mask"] = [ids[::-1] for ids in item["sampling_mask"]]
    return rows


def _ids(random, count):
    """Distinct and ascending, of up to ten digits."""
    digits = random.integers(1, 10 if random.random() < 0.1 else 7, count)
    return np.unique(random.integers(0, 2 * 10**digits))


def _turn(random, turn_id, prompt, routed):
    length = int(random.integers(0, 7))
    sets = [_ids(random, random.integers(1, 6)) for _ in range(length)]
    if length and random.random() < 0.1:
        sets[0] = np.arange(0, 3000, 2)
    settings = [{"top_k": 2000}, {"top_k": 5, "repetition_penalty": 1.1}, {"temperature": 0}, {}]
    params = SamplingParams(**settings[random.integers(4)], seed=turn_id)
    experts = random.integers(0, 300, (len(prompt) + length - 1, 2, 3), np.int16)
    logprobs = -random.standard_exponential(length) * (random.random(length) < 0.8)
    return Turn(
        prompt_token_ids=prompt,
        token_ids=[int(random.choice(ids)) for ids in sets],
        logprobs=logprobs.tolist(),
        mask=Mask.from_rows(sets) if params.top_k else None,
        routed_experts=Routing(experts).encode() if routed and random.random() < 0.9 else None,
        items=[{"type": "message", "role": "assistant", "content": '{"sampling_mask":[[4]]}'}],
        id=turn_id,
        parent=turn_id - 1 if turn_id else None,
        reward=0.5 if random.random() < 0.2 else None,
        params=params,
        weight_versions=[WeightSpan("1", 0, length)] if length else [],
        stale_kv_start=length // 2 if random.random() < 0.2 else None,
    )
