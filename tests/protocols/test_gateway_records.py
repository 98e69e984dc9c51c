"""A real gateway before a server that has an adapter and routed experts."""

import base64
import io
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from tests.support.experts import SHAPE, experts, sent
from tests.support.served import serve_process, serving
from tests.support.tiny import write_tiny_model
from trueroll import Engine
from trueroll.rollouts import flatten, read_rollouts

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 6, "seed": 1, "ignore_eos": True}


class Mixture(Engine):
    """The engine, posing as a mixture of experts with the adapter `sql`."""

    encoding = "npy"

    async def complete(self, request):
        samples = await super().complete(replace(request, lora_name=None, return_routed_experts=False))
        return [self.routed(sample) for sample in samples]

    async def stream(self, request):
        for sample in await self.complete(request):
            yield sample

    def routed(self, sample):
        fed = len(sample.prompt_token_ids) + len(sample.token_ids) - 1
        return replace(sample, routed_experts=sent(experts(fed), self.encoding))


@contextmanager
def gateway(folder, kind):
    model = write_tiny_model(folder / "model", tokenizer=True)
    with Mixture(model, threads=1) as engine:
        engine.encoding = {"vllm": "npy", "sglang": "int32"}[kind]
        config = folder / "model" / "config.json"
        moe = f'{{"num_experts_per_tok": {SHAPE[1]},' + config.read_text()[1:]
        config.write_text(moe.replace('"num_hidden_layers": 2', f'"num_hidden_layers": {SHAPE[0]}'))
        with serving(engine, engine.tokenizer, served_model_names=(model, "sql")) as upstream:
            flags = ["--upstream", upstream.url, "--upstream-kind", kind, "--record", str(folder / "r.jsonl")]
            with serve_process(model, *flags, "--logprobs-mode", "processed_logprobs") as (_, http, _):
                yield http


def test_an_agents_own_model_name_means_the_base_but_a_lost_adapters_does_not(tmp_path):
    with gateway(tmp_path, "vllm") as http:
        reply = posted(http, "/v1/chat/completions", CHAT | {"model": "gpt-4o"})
        assert reply["model"] == str(tmp_path / "model")
        assert reply["choices"][0]["episode"]["warnings"] == ["base_model_answered"]
        assert http.post("/v1/completions", json={"prompt": [5], "model": "gpt-4o"}).status_code == 400
        assert http.post(
            "/v1/load_lora_adapter", json={"lora_name": "lost", "lora_path": str(tmp_path)}
        ).is_error
        refused = http.post("/v1/chat/completions", json=CHAT | {"model": "lost"})
        assert refused.is_error and "lost" in refused.text


def posted(http, path, body):
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_clients_get_their_own_encoding_and_the_record_keeps_the_truth(tmp_path, kind):
    def from_npy(text):
        return np.load(io.BytesIO(base64.b64decode(text))).tolist()

    with gateway(tmp_path, kind) as http:
        asked = {"return_routed_experts": True, "return_token_ids": True}
        native = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 4, "ignore_eos": True}}
        meta = posted(http, "/generate", native | {"return_routed_experts": True})["meta_info"]
        assert meta["routed_experts"] == sent(experts(6), "int32")

        whole = posted(http, "/episodes/base/v1/chat/completions", CHAT | asked)
        fed = whole["usage"]["total_tokens"] - 1
        assert from_npy(whole["choices"][0]["routed_experts"]) == experts(fed).tolist()

        stop = whole["choices"][0]["message"]["content"][:2]
        cut = posted(http, "/episodes/sql/v1/chat/completions", CHAT | asked | {"model": "sql", "stop": stop})
        cut_fed = cut["usage"]["total_tokens"] - 1
        assert cut_fed < fed
        assert from_npy(cut["choices"][0]["routed_experts"]) == experts(cut_fed).tolist()
        for episode in ("base", "sql"):
            posted(http, f"/episodes/{episode}/close", {})

    base, adapted = read_rollouts(tmp_path / "r.jsonl")
    assert (base.turns[0].lora_name, adapted.turns[0].lora_name) == (None, "sql")
    assert adapted.row["response"]["model"] == "sql"
    for rollout, positions in ((base, fed), (adapted, cut_fed)):
        assert flatten(rollout)[0].routed_experts[:-1].tolist() == experts(positions).tolist()
