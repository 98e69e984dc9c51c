"""What trainers read besides their weight sync. tests/peers/test_trainers.py runs their own clients."""

import base64

import numpy as np
import pytest

from tests.support.commands import run_main
from tests.support.engines import prompt, seeded, small_engine
from tests.support.families import family_folder
from tests.support.served import serving
from trueroll import Engine

PROMPT = prompt(9)


def test_chat_with_input_ids_and_meta_info_gives_the_numbers_of_generate(tiny_chat_model):
    settings = {"temperature": 0.6, "top_p": 0.8, "top_k": 20}
    native = settings | {"sampling_seed": 3, "max_new_tokens": 6}
    chat = settings | {"seed": 3, "max_tokens": 6, "messages": [{"role": "user", "content": "Hi"}]}
    chat |= {"input_ids": PROMPT, "logprobs": True, "return_meta_info": True, "no_stop_trim": False}
    with Engine(tiny_chat_model, threads=1) as engine, serving(engine, engine.tokenizer) as server:
        wanted = server.post(
            "/generate", {"input_ids": PROMPT, "sampling_params": native, "return_logprob": True}
        )
        meta = server.post("/v1/chat/completions", chat)["choices"][0]["meta_info"]
        assert len(meta["output_token_logprobs"]) == 6
        assert meta == {name: wanted["meta_info"][name] for name in meta}
        for bad in (
            {"stream": True},
            {"input_ids": []},
            {"input_ids": [10**6]},
            {"nvext": {"token_data": [5]}},
        ):
            assert server.http.post("/v1/chat/completions", json=chat | bad).status_code == 400


@pytest.mark.slow
def test_skyrl_gets_the_routing_in_its_narrowest_dtype():
    body = {"token_ids": PROMPT, "sampling_params": {"max_tokens": 4, "seed": 5, "logprobs": 0}}
    with (
        small_engine(family_folder("qwen3_moe"), enable_return_routed_experts=True) as engine,
        serving(engine) as server,
    ):
        (wanted,) = engine.generate([PROMPT], seeded(max_tokens=4, top_k=0, top_p=1.0, ignore_eos=False))
        (choice,) = server.post("/skyrl/v1/generate", body)["choices"]
        assert server.get("/server_info")["enable_return_routed_experts"] is True
    packed = choice["routed_experts"]
    ids = np.frombuffer(base64.b64decode(packed["data"]), packed["dtype"]).reshape(packed["shape"])
    assert (choice["token_ids"], packed["dtype"]) == (wanted.token_ids, "uint8")
    assert ids.tolist() == wanted.routing.ids.tolist()


@pytest.mark.parametrize(("trusted", "status"), [(False, 403), (True, 200)])
def test_only_a_trusted_network_may_change_weights_with_no_key(tiny_model, trusted, status):
    with small_engine(tiny_model) as engine, serving(engine, host="0.0.0.0", trust_network=trusted) as server:
        assert server.http.post("/begin_weight_update").status_code == status
        assert server.http.post("/begin_weight_update", headers={"Origin": "null"}).status_code == 403


@pytest.mark.parametrize(
    "flags",
    [
        ("--weight-transfer-config", "nccl"),
        ("--weight-transfer-config", '{"backend": "ipc"}'),
        ("--trust-network", "--api-key=k"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(tiny_model, flags, capsys):
    status, *printed = run_main(capsys, "serve", tiny_model, "--port=0", *flags)
    assert status != 0
    assert flags[0] in "".join(printed)
