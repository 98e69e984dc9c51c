"""Our engine's routing: that it is the model's, and that each protocol's client can read it."""

import asyncio
import base64
import io

import numpy as np
import pytest

from tests.support.engines import Hold, prompt, seeded, small_engine
from tests.support.families import family_folder, save_with_transformers, write_family
from tests.support.served import serving
from trueroll import Request, Sample
from trueroll.core import RequestError

pytestmark = pytest.mark.slow

FAMILY = "qwen3_moe"  # Of three layers, the middle one has no experts.
IDS = prompt(70)
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def server():
    with (
        small_engine(family_folder(FAMILY), enable_return_routed_experts=True) as engine,
        serving(engine) as one,
    ):
        yield one


@pytest.fixture(scope="module")
def expected(server):
    return server.backend.generate(IDS, seeded(**GREEDY, max_tokens=6))[0].routing.ids


def from_npy(text):
    return np.load(io.BytesIO(base64.b64decode(text))).tolist()


def from_bytes(text, dtype=np.int32):
    return np.frombuffer(base64.b64decode(text), dtype).reshape(-1, 3, 3).tolist()


def test_it_is_what_transformers_chooses_in_every_layer_for_every_token_fed(tmp_path):
    import torch

    theirs = save_with_transformers(tmp_path, FAMILY)
    with small_engine(str(tmp_path), dtype="float32", enable_return_routed_experts=True) as engine:
        (sample,) = engine.generate(IDS, seeded(max_tokens=6))
        assert (engine.info.returns_routed_experts, engine.info.routing_shape) == (True, (3, 3))
    logits = theirs(torch.tensor([IDS + sample.token_ids[:-1]]), output_router_logits=True).router_logits
    first, last = (one.topk(3).indices.sort().values for one in logits)
    assert sample.routing.ids.tolist() == torch.stack([first, torch.zeros_like(first), last], 1).tolist()


@pytest.mark.parametrize("start", [0, 33, 70])
@pytest.mark.parametrize("stream", [False, True])
def test_each_protocol_has_its_own_encoding_and_start(server, expected, stream, start):
    def last(path, body):
        return server.events(path, body)[-1] if stream else server.post(path, body)

    rest, settings = (
        expected[start:].tolist(),
        GREEDY | {"max_tokens": 6, "routed_experts_prompt_start": start},
    )
    reply = last("/inference/v1/generate", {"token_ids": IDS, "sampling_params": settings})
    assert from_npy(reply["choices"][0]["routed_experts"]) == rest

    asked = {"return_routed_experts": True, "nvext": {"extra_fields": ["routed_experts"]}}
    reply = last("/v1/completions", settings | asked | {"prompt": IDS})
    assert from_npy(reply["choices"][0]["routed_experts"]) == rest
    assert from_bytes(reply["sglext"]["routed_experts"]) == expected.tolist()
    sent = reply["nvext"]["routed_experts"]
    assert (from_bytes(sent["data"], sent["dtype"]), sent["start"]) == (rest, start)

    body = {
        "input_ids": IDS,
        "sampling_params": GREEDY | {"max_new_tokens": 6},
        "return_routed_experts": True,
    }
    reply = last("/generate", body | {"routed_experts_start_len": start})
    assert from_bytes(reply["meta_info"]["routed_experts"]) == rest


@pytest.mark.parametrize("start", [-2, 71])
def test_a_start_outside_the_prompt_is_refused(server, start):
    body = {"input_ids": IDS, "sampling_params": {"max_new_tokens": 1}, "routed_experts_start_len": start}
    response = server.http.post("/generate", json=body)
    assert response.status_code == 400
    assert f"routed_experts_start_len is {start}" in response.text


def test_a_stream_has_it_once_in_each_samples_last_piece(server):
    async def pieces():
        return [piece async for piece in server.backend.stream(request)]

    request = Request(IDS, seeded(n=3))
    streamed = asyncio.run(pieces())
    assert all((piece.routed_experts is None) == (piece.finish_reason is None) for piece in streamed)
    whole = server.backend.generate(request)
    assert [one.routing for one in Sample.gather(streamed)] == [one.routing for one in whole]


def test_a_chat_that_is_resumed_after_a_pause_has_all_of_it(tmp_path):
    async def interrupted():
        hold = Hold.after_tokens(engine, 3)
        reply = asyncio.create_task(asyncio.to_thread(server.post, "/v1/chat/completions", body))
        await hold.wait()
        server.post("/pause?mode=abort")
        server.post("/resume")
        return await reply

    body = GREEDY | {
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 9,
        "return_token_ids": True,
    }
    with (
        small_engine(
            write_family(tmp_path, FAMILY, tokenizer=True),
            enable_return_routed_experts=True,
            skip_tokenizer_init=False,
        ) as engine,
        serving(engine, engine.tokenizer) as server,
    ):
        (choice,) = asyncio.run(interrupted())["choices"]
        message = choice["message"]
        scored = engine.score(message["prompt_token_ids"], message["generation_token_ids"])
    assert len(choice["token_ids"]) == 9
    assert (
        from_npy(choice["routed_experts"])
        == from_npy(message["routed_experts"])
        == scored.routing.ids.tolist()
    )


def test_it_needs_both_experts_and_the_flag(tiny_model):
    with pytest.raises(RequestError, match=r"enable_return_routed_experts.*no experts"):
        small_engine(tiny_model, enable_return_routed_experts=True)
    with small_engine(family_folder(FAMILY)) as engine:
        assert engine.generate(IDS, seeded(max_tokens=1))[0].routed_experts is None
        with pytest.raises(RequestError, match="--enable-return-routed-experts"):
            engine.generate(Request(IDS, seeded(), return_routed_experts=True))
