"""Each defect is planted in front of a real trueroll server, and audit names it and nothing else."""

import asyncio
import json
import socket

import pytest
from aiohttp import web

from tests.support.faulty import (
    BUNDLE,
    Fault,
    drop_last_token,
    editing,
    fault,
    proxied,
    random_seed,
    rescore,
)
from tests.support.rows import run
from tests.support.served import serving
from tests.support.tiny import write_tiny_model
from trueroll import Engine
from trueroll.audit import server as audit
from trueroll.audit.checks import CHECKS
from trueroll.episodes import Episodes
from trueroll.sampling import AdapterLogitsProcessor


class Terse(AdapterLogitsProcessor):
    """Makes a random model end its turn, and keeps the audit's replies short."""

    def new_req_logits_processor(self, params):
        def end(output_ids, row):
            row[2] += 100 * (len(output_ids) == 4)
            return row

        return None if params.ignore_eos else end


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    sizes = {"hidden_size": 24, "num_hidden_layers": 1}
    model = write_tiny_model(tmp_path_factory.mktemp("audited"), tokenizer=True, **sizes)
    with (
        Engine(model, threads=1, logits_processors=[Terse]) as engine,
        serving(engine, engine.tokenizer, Episodes(engine.tokenizer), return_sampling_mask=True) as server,
    ):
        yield server


def audited(server, planted, **options):
    async def go():
        async with proxied(server.url, planted) as url:
            return await audit.audit_server(url, **options)

    return asyncio.run(go())


def defects(report):
    return {finding.defect: finding.status for finding in report.findings if finding.defect}


def test_a_clean_server_raises_no_alarm_and_is_only_asked_to_generate(server):
    report = audited(server, watcher := Fault())
    assert (report.kind, [finding.status for finding in report.findings]) == ("trueroll", ["pass"] * 10)
    posts = [(path, body) for method, path, body in watcher.seen if method != "GET"]
    assert {path for path, _ in posts} == {"/v1/chat/completions", "/inference/v1/generate"}
    assert max(body.get("sampling_params", body)["max_tokens"] for _, body in posts) <= 48
    assert report.requests == len(watcher.seen) < 70


def no_ids(self, choice, body):
    choice.pop("token_ids", None)
    for entry in choice["logprobs"]["content"]:
        entry["token"] = "x"
    for name in BUNDLE:
        choice.get("message", {}).pop(name, None)


def eos_dropped(self, path, reply, body):
    for choice in reply.get("choices", ()):
        if choice["finish_reason"] == "stop":
            drop_last_token(choice)
            reply["usage"]["completion_tokens"] -= self.hidden_from_usage


def cached(self, choice, body):
    earlier = [seen.get("token_ids") for _, _, seen in self.seen[:-1] if seen]
    rescore(choice, lambda x: x - 1e-3 * (body.get("token_ids", ()) in earlier))


def cloned(self, path, reply, body):
    if choices := reply.get("choices"):
        reply["choices"] = choices[:1] * len(choices)


def seed_plus_index(self, path, reply, body):
    if len(choices := reply.get("choices", ())) > 1:
        self.pool = getattr(self, "pool", []) + choices
        start = body["sampling_params"]["seed"] - 100
        reply["choices"] = self.pool[start : start + 4]


def forgetful(self, body, settings):
    """Another system prompt on later turns: their ids cannot extend the first turn's."""
    if len(messages := body.get("messages", ())) > 1:
        messages[:] = [{key: message[key] for key in ("role", "content")} for message in messages]
        messages[1]["content"] = messages[1]["content"].swapcase()


def null_loses(self, choice, body):
    if body.get("top_logprobs", 0) is None:
        choice["logprobs"] = choice["message"]["generation_log_probs"] = None


def wrong_mask(self, choice, body):
    if choice.get("sampling_mask"):
        choice["sampling_mask"][-1].remove(choice["token_ids"][-1])


PLANTED = {
    "no_token_ids": ("token ids", "fail", fault(choice=no_ids)),
    "misaligned_logprobs": (
        "token ids",
        "fail",
        fault(choice=lambda _, c, b: c["logprobs"]["content"].pop()),
    ),
    "eos_dropped": ("end of turn", "fail", fault(reply=eos_dropped, hidden_from_usage=0)),
    "eos_dropped, usage too": ("end of turn", "fail", fault(reply=eos_dropped, hidden_from_usage=1)),
    "no_logprobs": ("logprobs", "fail", fault(choice=lambda _, choice, b: choice.update(logprobs=None))),
    "logits": ("logprobs", "fail", fault(choice=lambda _, choice, b: rescore(choice, lambda x: x + 20))),
    "raw_logprobs": ("logprobs", "warn", editing(lambda s: s.update(temperature=1, top_p=1, top_k=-1))),
    "unfiltered_logprobs": ("logprobs", "warn", editing(lambda s: s.update(top_p=1, top_k=-1))),
    "raw_logprobs, no alternatives": (
        "logprobs",
        "warn",
        editing(lambda s: s.update(temperature=1, top_p=1, top_k=-1, seed=0, logprobs=0)),
    ),
    "no_masks": ("masks", "warn", fault(choice=lambda _, choice, b: choice.pop("sampling_mask", None))),
    "wrong_masks": ("masks", "fail", fault(choice=wrong_mask)),
    "batch_dependent": (
        "batch",
        "warn",
        fault(choice=lambda self, choice, b: rescore(choice, lambda x: x - 1e-6 * self.running)),
    ),
    "cache_dependent": ("cache", "warn", fault(choice=cached)),
    "clones": ("seeds", "fail", fault(reply=cloned)),
    "unseeded_clones": ("seeds", "fail", editing(lambda settings: settings.setdefault("seed", 42))),
    "adjacent_seeds": ("seeds", "warn", fault(reply=seed_plus_index)),
    "seed_ignored": ("seeds", "warn", editing(random_seed)),
    "null_loses_logprobs": ("null field", "fail", fault(choice=null_loses)),
    "not_contiguous": ("two turns", "fail", fault(request=forgetful)),
    "server_error, ids as text": (
        "token ids",
        "fail",
        fault(choice=lambda _, choice, b: len(choice["token_ids"]) > 1 and choice.update(token_ids=["1"])),
    ),
    "server_error": (
        "seeds",
        "fail",
        fault(refuse=lambda _, r, body: web.Response(status=500) if '"n"' in json.dumps(body) else None),
    ),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_defect_is_named_with_a_fix(server, name, monkeypatch):
    check, status, planted = PLANTED[name]
    if name not in ("no_token_ids", "batch_dependent", "cache_dependent", "seed_ignored"):
        # Those four take away what other checks compare, so they get the whole audit.
        monkeypatch.setattr(audit, "CHECKS", {check: CHECKS[check]})
    report = audited(server, planted())
    (found,) = [finding for finding in report.findings if finding.check == check]
    assert (found.defect, found.status) == (name.partition(",")[0], status) and found.fix
    assert defects(report).keys() - {found.defect} == ({"no_masks"} if name == "no_token_ids" else set())


@pytest.mark.parametrize(
    "hidden", [{"temperature": 0.7, "top_k": 20}, {"top_p": 0.8}, {"min_p": 0.3}], ids=str
)
def test_hidden_defaults_are_named_one_by_one(server, hidden, monkeypatch):
    monkeypatch.setattr(audit, "CHECKS", {"defaults": CHECKS["defaults"]})
    (found,) = audited(server, editing(lambda s: s.update(hidden | s))(), kind="vllm").findings
    assert (found.defect, found.status) == ("hidden_defaults", "fail") and "--generation-config" in found.fix
    assert [part.split()[0] for part in found.evidence.partition(": ")[2].split(", ")] == list(hidden)


def posing_as(owner, **hooks):
    def reply(self, path, reply, body):
        if path == "/version":
            reply.pop("trueroll")
        if path in ("/model_info", "/get_model_info"):
            reply.clear()
        if path == "/v1/models":
            reply["data"][0]["owned_by"] = owner

    return fault(reply=reply, **hooks)()


def refusing(test, message="no"):
    return lambda self, request, body: (
        web.json_response(message, status=400) if body and test(request, body) else None
    )


@pytest.mark.parametrize(
    ("planted", "kind", "route", "found"),
    [
        (posing_as("sglang"), "sglang", "/generate", {}),
        (posing_as("nvidia"), "dynamo", "/v1/completions", {"no_masks": "warn"}),
        (
            posing_as("vllm", refuse=refusing(lambda request, _: "inference" in request.path)),
            "vllm",
            "/v1/completions",
            {"no_masks": "warn"},
        ),
        (
            posing_as(
                "vllm",
                refuse=refusing(
                    lambda _, body: body.get("sampling_params", body).get("top_k", 0) <= 0,
                    "sampling distribution replay requires top_k > 0",
                ),
            ),
            "vllm",
            "/inference/v1/generate",
            {},
        ),
        (
            posing_as("someone", refuse=refusing(lambda _, body: "top_k" in body)),
            "chat",
            "/v1/chat/completions",
            {"no_token_ids": "fail", "no_masks": "warn"},
        ),
    ],
    ids=["sglang", "dynamo", "vllm without generate", "vllm with masks", "strict chat"],
)
def test_each_kind_of_server_is_audited_on_its_own_route(server, planted, kind, route, found):
    report = audited(server, planted)
    assert (report.kind, defects(report)) == (kind, found)
    assert report.findings[0].evidence.removeprefix("Returned by ").startswith(route)
    assert report.count("skip") == (2 if kind == "chat" else 0)


def test_the_command_exits_by_its_findings(server, capsys, monkeypatch):
    monkeypatch.setattr(audit, "CHECKS", {name: CHECKS[name] for name in ("token ids", "masks")})
    status, printed = run(capsys, "audit", server.url + "/v1")
    assert status == 0 and "PASS  masks" in printed and "2 passed, 0 warned, 0 failed" in printed
    assert run(capsys, "audit", server.url, "--kind", "chat")[0] == 0
    status, printed = run(capsys, "audit", server.url, "--kind", "chat", "--strict", "--json")
    assert (status, json.loads(printed)["findings"][1]["defect"]) == (1, "no_masks")
    proxy = proxied(server.url, fault(choice=no_ids)())
    try:
        status, printed = run(capsys, "audit", server.run(proxy.__aenter__()), "--kind", "chat")
    finally:
        server.run(proxy.__aexit__(None, None, None))
    assert status == 1 and "FAIL  token ids" in printed and "Fix:" in printed


def test_a_server_without_a_tokenizer_and_with_a_key(engine, capsys):
    with serving(engine, api_key="sesame-1", return_sampling_mask=True) as server:
        status, printed = run(capsys, "audit", server.url, "--api-key", "sesame-2")
        assert status == 2 and "--api-key" in printed and "sesame" not in printed
        status, printed = run(capsys, "audit", server.url, "--api-key", "sesame-1")
    assert status == 0 and "8 passed, 0 warned, 0 failed, 2 skipped" in printed and "sesame" not in printed


def test_what_is_no_server_gets_a_message(server, capsys):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert run(capsys, "audit", url)[0] == 2
        silent.listen()
        status, printed = run(capsys, "audit", url, "--timeout", 0.05)
        assert status == 2 and "did not answer" in printed
    assert "generates on no route" in run(capsys, "audit", server.url + "/elsewhere")[1]
    assert "a model that the server lists" in run(capsys, "audit", server.url, "--model", "other")[1]
