"""`policy.sync(url)` gives a server the very weights that `policy.sync(engine)` gives an engine."""

import asyncio
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch

from tests.support.engines import Hold, prompt, seeded
from tests.support.families import FAMILIES, family_folder
from tests.support.scripted import ScriptedBackend
from tests.support.served import serve_process, serving
from tests.support.training import load, start, with_lora
from trueroll import Request
from trueroll.core import BackendError, ModelError, RequestError
from trueroll.models import ModelConfig
from trueroll.train import ExactPolicy


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr("trueroll.train.remote._BUCKET_BYTES", 40_000)


@pytest.fixture
def server(tiny_model):
    with start(tiny_model) as engine, serving(engine) as server:
        yield server


def adapted_policy(folder, dtype=None):
    return ExactPolicy(with_lora(load(folder)), dtype, threads=1)


def fingerprint_of(policy, folder):
    with start(folder) as engine:
        before = engine.info.fingerprint
        assert policy.sync(engine) == "default+1"
        assert engine.info.fingerprint != before
        return engine.info.fingerprint


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_next"])
def test_a_server_gets_the_weights_that_an_engine_gets(family):
    folder = family_folder(family)
    policy = ExactPolicy(with_lora(load(folder), target_modules=["q_proj", "o_proj"]), threads=1)
    with start(folder) as engine, serving(engine) as server:
        assert policy.sync(server.url, version="a b&c+d") == "a b&c+d"
        assert engine.info.fingerprint == fingerprint_of(policy, folder)


def test_it_returns_the_label_that_the_weights_got(tiny_model, server):
    first, second = adapted_policy(tiny_model), ExactPolicy(load(tiny_model), threads=1)
    with start(tiny_model) as engine:
        for target in (engine, server.url):
            labels = [first.sync(target, version="7"), second.sync(target, version="7"), first.sync(target)]
            assert labels == ["7", "7+1", "7+2"]


@pytest.mark.parametrize(
    ("dtype", "config", "cause"),
    [
        ("float32", {}, "computes in int16 and the policy in float32"),
        ("int16", {"rms_norm_eps": 0.1}, "has rms_norm_eps = 0.1, but the running model has"),
        ("int16", {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}}, "rope_frequencies"),
    ],
)
def test_another_dtype_or_architecture_is_refused_as_by_an_engine(tiny_model, server, dtype, config, cause):
    policy = ExactPolicy(load(tiny_model, **config), dtype, threads=1)
    for target in (server.backend, server.url):
        with pytest.raises(ModelError, match=cause):
            policy.sync(target)
    assert server.backend.info.weight_version == "default"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_and_its_transformers_model_have_one_summary(family):
    folder = family_folder(family)
    assert ExactPolicy(load(folder), threads=1).config.summary() == ModelConfig.load(folder).summary()


@pytest.mark.parametrize(("running", "reason"), [("abort", "abort"), ("recompute", "length")])
def test_running_requests_follow_the_mode(tiny_model, server, running, reason):
    engine, policy = server.backend, adapted_policy(tiny_model)

    async def interrupted():
        hold = Hold.after_tokens(engine, 3)
        task = asyncio.create_task(engine.complete(Request(prompt(9), seeded(max_tokens=8))))
        await hold.wait()
        await asyncio.to_thread(policy.sync, server.url, version="1", running=running)
        return await task

    (sample,) = asyncio.run(interrupted())
    assert sample.finish_reason == reason


def test_weights_that_the_server_refuses_leave_the_old_ones(tiny_model, server):
    policy, before = ExactPolicy(load(tiny_model), threads=1), server.backend.info
    with torch.no_grad():
        policy.model.model.norm.weight[0] = torch.nan
    with pytest.raises(RequestError, match=r"model\.norm\.weight"):
        policy.sync(server.url, version="1")
    for wrong in ({"version": 1}, {"running": "never"}):
        with pytest.raises(RequestError, match="set it to"):
            policy.sync(server.url, **wrong)
    assert server.backend.info == before


def test_the_key_comes_from_the_environment(tiny_model, monkeypatch):
    policy = adapted_policy(tiny_model)
    monkeypatch.delenv("TRUEROLL_UPSTREAM_API_KEY", raising=False)
    with start(tiny_model) as engine, serving(engine, api_key="sesame") as server:
        with pytest.raises(BackendError, match="TRUEROLL_UPSTREAM_API_KEY"):
            policy.sync(server.url)
        monkeypatch.setenv("TRUEROLL_UPSTREAM_API_KEY", "sesame")
        assert policy.sync(server.url, version="1") == "1"


def test_a_server_without_our_engine_is_refused_with_the_way_out(tiny_model):
    with (
        serving(ScriptedBackend([], kind="vllm")) as server,
        pytest.raises(RequestError, match="update_weights_from_disk"),
    ):
        adapted_policy(tiny_model).sync(server.url)


@pytest.mark.slow
def test_a_gateway_passes_the_weights_to_all_of_its_engines(tiny_model):
    policy = adapted_policy(tiny_model)
    with ExitStack() as stack:
        engines = [stack.enter_context(start(tiny_model)) for _ in range(2)]
        flags = [f"--upstream={stack.enter_context(serving(engine)).url}" for engine in engines]
        _, http, _ = stack.enter_context(serve_process(tiny_model, "--skip-tokenizer-init", *flags))
        url = str(http.base_url)
        with pytest.raises(ModelError, match="rms_norm_eps"):
            ExactPolicy(load(tiny_model, rms_norm_eps=0.1), threads=1).sync(url)
        with pytest.raises(RequestError, match="recompute for a gateway"):
            policy.sync(url, running="keep")

        # A sync that fails after its first bucket leaves the gateway sampling from the old weights.
        first_bucket = safetensors.torch.save(
            {"model.norm.weight": policy.merged_weights()["model.norm.weight"]}
        )
        with (
            mock.patch("safetensors.torch.save", side_effect=[first_bucket, MemoryError]),
            pytest.raises(MemoryError),
        ):
            policy.sync(url, version="1")
        assert sampled_version(http) == "default"

        assert policy.sync(url, version="1") == sampled_version(http) == "1"
        assert {engine.info.fingerprint for engine in engines} == {fingerprint_of(policy, tiny_model)}
        http.post("/pause?mode=wait").raise_for_status()
        assert ExactPolicy(load(tiny_model), threads=1).sync(url, version="2") == "2"
        http.post("/resume").raise_for_status()
        assert sampled_version(http) == "2"


def sampled_version(http):
    body = {"token_ids": prompt(9), "sampling_params": {"max_tokens": 2}}
    (choice,) = http.post("/inference/v1/generate", json=body, timeout=30).json()["choices"]
    (span,) = choice["weight_versions"]
    return span["version"]


@pytest.mark.slow
def test_two_fsdp2_ranks_send_once_and_share_every_outcome(tiny_model, server, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.support.sync_ranks", tiny_model, server.url, tmp_path / "group"]
    engine = server.backend
    with ExitStack() as stack:
        updates = stack.enter_context(mock.patch.object(engine, "_swap", wraps=engine._swap))
        ranks = []
        for rank in "01":
            ranks.append(subprocess.Popen([*command, rank], env=environment, cwd=Path(__file__).parents[2]))
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    assert updates.call_count == 2
    assert engine.info.fingerprint == fingerprint_of(adapted_policy(tiny_model), tiny_model)
