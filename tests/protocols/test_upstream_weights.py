"""trueroll's own server as an upstream shows a fingerprint, which no label or restart can fake."""

import json
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.collecting import Ran, read_jsonl, write_jsonl
from tests.support.fake_upstream import run
from tests.support.operating import set_weight_version
from tests.support.served import serving
from tests.support.tiny import write_tiny_model
from tests.support.upstreams import Cable, gateway, upstream
from trueroll.core import BackendError


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("other"), seed=1, tokenizer=True)


def load(server, path, **fields):
    server.post("/update_weights_from_disk", {"model_path": str(path)} | fields)


@contextmanager
def gateway_over(*servers):
    """A gateway's HTTP server. Its pool must be opened on the server's own loop."""
    engine = servers[0].backend
    with serving(engine, engine.tokenizer) as front:
        opened = gateway("vllm", *servers)
        pool = front.service.backend = front.run(opened.__aenter__())
        front.service.control = front.service.gateway = pool.control
        try:
            yield front
        finally:
            front.run(opened.__aexit__(None, None, None))


def replies(front):
    def reply(first):
        body = {"token_ids": [first], "sampling_params": {"seed": 0, "top_k": 9, "max_tokens": 4}}
        (choice,) = front.post("/inference/v1/generate", body)["choices"]
        return choice["token_ids"], choice["weight_versions"][0]["version"]

    return [reply(first) for first in range(20, 26)]


def test_the_routes_tell_the_truth_about_a_restart_and_an_update_mends_it(tiny_chat_model, other_model):
    with ExitStack() as stack:
        servers = [stack.enter_context(upstream(tiny_chat_model)) for _ in range(2)]
        front = stack.enter_context(gateway_over(*servers))
        load(front, other_model, weight_version="7")
        right = replies(servers[1])

        front.post("/pause")
        load(servers[0], tiny_chat_model, weight_version="default")
        front.post("/resume")
        assert replies(front) == right
        info = front.get("/weight_info")
        assert info["weight_version"] == "7" and front.http.get("/health").status_code == 200
        assert [(one["weight_version"], bool(one["problem"])) for one in info["upstreams"]] == [
            ("default", True),
            ("7", False),
        ]
        for vouched in (None, [servers[0].url]):
            answer = front.http.post("/update_weight_version", json={"new_version": 7, "upstreams": vouched})
            assert [one["success"] for one in answer.json()["results"]] == [False, True]
        assert answer.status_code == 400 and servers[0].backend.info.weight_version == "default"

        load(servers[1], tiny_chat_model, weight_version="default")
        front.post("/resume")
        assert front.http.get("/health").status_code == 503
        assert front.get("/weight_info")["weight_version"] == "unknown"
        load(front, other_model, weight_version="7")
        assert replies(front) == right
        assert not any(one["problem"] for one in front.get("/weight_info")["upstreams"])


@run
async def test_other_weights_under_one_label_are_refused_at_the_start(tiny_chat_model, other_model):
    with (
        upstream(tiny_chat_model) as first,
        upstream(other_model) as second,
        pytest.raises(BackendError, match="fingerprints differ"),
    ):
        async with gateway("vllm", first, second):
            pass


@run
async def test_a_restart_with_other_weights_under_the_same_label_is_left_out(tiny_chat_model, other_model):
    with upstream(tiny_chat_model) as first, upstream(other_model) as stranger:
        async with Cable(first) as cable, gateway("vllm", cable, first) as pool:
            await cable.plug_into(stranger)
            assert [one.success for one in await set_weight_version(pool, "1")] == [False, True]


@pytest.fixture
def collect(trueroll, tiny_chat_model, tmp_path):
    tasks = tmp_path / "tasks.jsonl"
    write_jsonl(tasks, [{"prompt": f"Say {number}."} for number in range(4)])

    def collect(server, *flags):
        settings = ["--max-tokens", 3, "--top-k", 9, "--seed", 0, "--upstream", server.url, *flags]
        ran = trueroll("collect", tasks, "--model", tiny_chat_model, "--out", collect.out, *settings)
        return Ran(*ran, collect.out)

    collect.out = tmp_path / "out.jsonl"
    return collect


@pytest.mark.parametrize("evidence", ["fingerprint", "scores"])
def test_collect_resumes_only_with_the_same_weights(collect, tiny_chat_model, other_model, evidence):
    with ExitStack() as stack:
        servers = [stack.enter_context(upstream(model)) for model in (tiny_chat_model, other_model)]
        if evidence == "scores":  # A gateway has no fingerprint to show.
            servers = [stack.enter_context(gateway_over(server)) for server in servers]
        same, other = servers
        assert collect(same).code == 0
        whole = collect.out.read_bytes()
        collect.out.write_bytes(half := b"".join(whole.splitlines(keepends=True)[:2]))
        refused = collect(other, "--resume")
        assert (refused.code, collect.out.read_bytes()) == (2, half)
        assert f"by their {evidence}" in " ".join(refused.err.split())
        assert (collect(same, "--resume").code, collect.out.read_bytes()) == (0, whole)


def test_a_file_that_holds_no_evidence_resumes_with_a_warning(collect, tiny_chat_model, caplog):
    with upstream(tiny_chat_model) as server:
        collect(server)
        row = read_jsonl(collect.out)[0]
        del row["trueroll"]["run"]["upstream_weights"]
        collect.out.write_text(json.dumps(row) + "\n")
        assert collect(server, "--resume").code == 0
    assert [one["trueroll"]["run"] for one in read_jsonl(collect.out)] == [row["trueroll"]["run"]] * 4
    assert "label alone" in caplog.text


@pytest.mark.parametrize("version", [None, "7"])
def test_collect_stops_when_the_weights_change_under_it(
    collect, tiny_chat_model, other_model, tmp_path, version
):
    reward = tmp_path / f"swap_{version}.py"
    with upstream(tiny_chat_model) as server:
        body = {"model_path": str(other_model), "weight_version": version}
        url = f"{server.url}/update_weights_from_disk"
        reward.write_text(
            "import httpx2\n\ndef score(reply, task):\n"
            f"    httpx2.post({url!r}, json={body}, trust_env=False, timeout=60)\n"
            "    return 1.0\n"
        )
        ran = collect(server, "--concurrency", 1, "--reward", f"{reward}:score")
    assert ran.code == 2 and "No healthy upstream has the weights" in ran.err, ran.err
    assert len(ran.rows) == 1
