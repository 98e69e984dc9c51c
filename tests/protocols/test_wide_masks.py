"""Wide masks through the server: what counts against a reply, the budget, episodes and records."""

import pytest

from tests.support.served import serving, wait_until
from trueroll import Engine
from trueroll.core.mask_budget import MaskAccount
from trueroll.episodes import Episodes
from trueroll.rollouts import Recorder, flatten, read_rollouts
from trueroll.server.settings import Limits

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "seed": 1}
NEAR_FULL = {"min_p": 1e-6, "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def engine(tiny_chat_model):
    with Engine(tiny_chat_model, threads=1, mask_memory_mb=64) as engine:
        yield engine


def json_string(tokens):
    schema = {"type": "string", "minLength": 20 * tokens}
    answer_format = {"type": "json_schema", "json_schema": {"name": "text", "schema": schema}}
    return HELLO | {"response_format": answer_format, "max_tokens": tokens}


def generate(tokens):
    return {"token_ids": [5, 6], "sampling_params": NEAR_FULL | {"max_tokens": tokens}}


def test_an_800_token_json_string_is_recorded(engine, tmp_path):
    pytest.importorskip("llguidance")
    path = tmp_path / "rollouts.jsonl"
    with Recorder(path) as recorder:
        episodes = Episodes(engine.tokenizer, recorder)
        with serving(engine, engine.tokenizer, episodes, recording=True) as server:
            server.post("/episodes/open/v1/chat/completions", HELLO | {"max_tokens": 2})
            reply = server.post("/episodes/e/v1/chat/completions", json_string(800))
            assert reply["usage"]["completion_tokens"] == 800
            assert server.post("/episodes/open/reward", {"reward": 1})["reward"] == 1
            server.post("/episodes/e/close", {})
    (turn,) = next(rollout for rollout in read_rollouts(path) if rollout.episode == "e").turns
    assert turn.mask.id_count > Limits().mask_ids
    assert turn.mask.nbytes < turn.mask.id_count / 8
    assert engine.score(turn.prompt_token_ids, turn.token_ids[:20], turn.params).mask == turn.mask.head(20)
    (flat,) = flatten(next(rollout for rollout in read_rollouts(path) if rollout.episode == "e"))
    assert flat.mask.packed_rows[-800:] == turn.mask.packed_rows


@pytest.mark.parametrize("stream", [False, True])
def test_only_the_masks_that_are_sent_count_against_a_reply(engine, stream):
    limits = Limits(mask_ids=1000)
    with serving(engine, engine.tokenizer, limits=limits, return_sampling_mask=True) as server:
        chat = HELLO | NEAR_FULL | {"max_tokens": 4, "stream": stream}
        assert server.http.post("/episodes/e/v1/chat/completions", json=chat).status_code == 200
        assert (
            len(server.get("/episodes/e")["rows"][0]["response"]["output"][-1]["sampling_mask"]["rows"]) == 4
        )
        native = {"input_ids": [5], "sampling_params": {"min_p": 1e-6}, "return_sampling_mask": True}
        for path, body in (("/inference/v1/generate", generate(4)), ("/generate", native)):
            refusal = server.http.post(path, json=body | {"stream": stream})
            assert refusal.status_code == 400 and "over 1000 ids" in refusal.text


def test_replies_share_the_engines_budget(engine):
    budget, path = engine.mask_budget, "/inference/v1/generate"
    with serving(engine, engine.tokenizer, return_sampling_mask=True) as server:
        too_large = server.http.post(path, json=generate(200))
        assert too_large.status_code == 400 and "--mask-memory-mb" in too_large.text

        others = MaskAccount(budget)
        wait_until(lambda: budget.used == 0)
        others.take(budget.limit * 7 // 8)
        try:
            crowded = server.http.post(path, json=generate(2))
            assert (crowded.status_code, crowded.headers["retry-after"]) == (503, "1")
            server.post("/episodes/e/v1/chat/completions", HELLO | NEAR_FULL | {"max_tokens": 8})
        finally:
            others.close()

        (choice,) = server.post(path, generate(2))["choices"]
        assert min(map(len, choice["sampling_mask"])) > 40_000
        wait_until(lambda: budget.used == 0)


def test_an_episode_too_large_for_memory_evicts_only_itself(engine):
    with serving(engine, engine.tokenizer, Episodes(engine.tokenizer, memory_mb=0.1)) as server:
        server.post("/episodes/small/v1/chat/completions", HELLO | {"max_tokens": 2})
        wide = HELLO | {"top_k": 1000, "max_tokens": 40, "ignore_eos": True}
        server.post("/episodes/large/v1/chat/completions", wide)
        assert [server.http.get(f"/episodes/{name}").status_code for name in ("small", "large")] == [200, 410]
