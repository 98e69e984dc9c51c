"""Each trainer's own client code attaches, samples, syncs weights and samples again. See trainers/."""

import json
import os
import random
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.engines import small_engine
from tests.support.families import write_family
from tests.support.isolated import loopback_only, running
from tests.support.served import serve_process
from tests.support.tiny import write_tiny_model
from trueroll import SamplingParams
from trueroll.control.operations import TensorSpec
from trueroll.engine.transfer import layout
from trueroll.engine.transfer.literals import nccl_id

PYTHON = os.environ.get("TRUEROLL_TRAINERS_PYTHON")
pytestmark = pytest.mark.skipif(
    not (PYTHON and os.environ.get("TRUEROLL_TRAINERS_SOURCES") and sys.platform == "linux"),
    reason="Set TRUEROLL_TRAINERS_PYTHON and TRUEROLL_TRAINERS_SOURCES.",
)
SCRIPTS = Path(__file__).parent / "trainers"
GLOO = "--weight-transfer-config", '{"backend": "gloo"}'


def run(script, log, *arguments):
    command = [PYTHON, SCRIPTS / f"run_{script}.py", *arguments]
    settings = {"PYTHONPATH": str(SCRIPTS), "RAY_USAGE_STATS_ENABLED": "0", "GLOO_SOCKET_IFNAME": "lo"}
    with running(command, log, HOME=str(log.parent), **settings) as process:
        assert process.wait() == 0, log.read_text()[-5000:]
    return json.loads(log.read_text().partition("FINDINGS")[2].splitlines()[0])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [write_tiny_model(tmp_path_factory.mktemp("model"), seed=seed, tokenizer=True) for seed in (0, 1)]


@pytest.mark.parametrize(
    ("trainer", "engines"),
    [
        *((name, 1) for name in ("slime", "miles", "skyrl", "prime_rl")),
        *((name, 2) for name in ("slime", "skyrl", "prime_rl")),
    ],
)
def test_after_a_sync_it_samples_what_a_fresh_engine_does(trainer, engines, folders, tmp_path):
    old, new = folders
    with loopback_only(), ExitStack() as stack:
        fresh = serve(stack, new)
        front, synced = serve_pool(stack, old, engines, "--allow-upstream-code")  # For /collective_rpc.
        found = run(trainer, tmp_path / "log", url(front), url(fresh), old, new)
        assert len(found["after"][0]) == len(found["after"][1]) == 8
        assert found["before"] != found["after"] == found["fresh"]
        assert {fingerprint(engine) for engine in synced} == {fingerprint(fresh)}


@pytest.mark.parametrize("engines", [1, 2])
def test_trl_and_vllm_sync_three_times_in_a_row_with_all_weights_and_with_lora(engines, tmp_path):
    base = write_family(tmp_path / "base", "glm4_moe", tokenizer=True)  # Its routers have buffers.
    with loopback_only(), ExitStack() as stack:
        front, synced = serve_pool(stack, base, engines)
        found = run("trl", tmp_path / "log", url(front), base, tmp_path)
        served = {fingerprint(engine) for engine in synced}
    assert len(found["ways"]) == 8
    for way, steps in found["ways"].items():
        assert len({json.dumps(sampled) for _, sampled in steps}) == 3, way
        for folder, sampled in steps:
            with small_engine(folder) as fresh:
                (sample,) = fresh.generate(found["prompt"], SamplingParams(**found["settings"]))
                last_fingerprint = fresh.fingerprint()
            assert sampled == [sample.token_ids, sample.logprobs], folder
    assert served == {last_fingerprint}


def serve(stack, model, *flags):
    served = serve_process(model, "--served-model-name", "policy", *flags, GLOO_SOCKET_IFNAME="lo")
    process, http, _ = stack.enter_context(served)
    threading.Thread(target=process.stderr.read, daemon=True).start()  # A full pipe would stop the server.
    return http


def serve_pool(stack, model, engines, *gateway_flags):
    """The server that a trainer calls, and the engines. Several have a gateway before them."""
    synced = [serve(stack, model, *GLOO) for _ in range(engines)]
    upstreams = [f"--upstream={url(engine)}" for engine in synced]
    return serve(stack, model, *upstreams, *gateway_flags) if engines > 1 else synced[0], synced


def url(http):
    return str(http.base_url).rstrip("/")


def fingerprint(http):
    return http.get("/server_info").json()["trueroll"]["backend"]["fingerprint"]


@pytest.mark.parametrize(("version", "lay_out"), [("0.26", layout.concatenated), ("0.36", layout.chunked)])
def test_we_expect_the_broadcasts_that_vllm_makes(version, lay_out, tmp_path):
    draw = random.Random(0)
    cases = [(draw.choices(range(1, 90), k=draw.randint(1, 9)), draw.randint(16, 200)) for _ in range(300)]
    with loopback_only():
        found = run("vllm", tmp_path / "log", version, json.dumps(cases))
    for (lengths, limit), sizes in zip(cases, found["sizes"], strict=True):
        planned = lay_out([TensorSpec("name", "bfloat16", [length]) for length in lengths], limit)
        assert [end - start for start, end in planned.broadcasts] == sizes
    assert nccl_id(bytes.fromhex(found["pickled_id"])) == bytes(range(128))
