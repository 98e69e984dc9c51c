"""What holds on all generation routes alike."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import pytest

from tests.support.faults import Faults
from tests.support.routes import GENERATE, MESSAGES, ROUTES, joined, outcome_of, request_for
from tests.support.served import serving, wait_until
from trueroll import Engine, SamplingParams

# One filter at a time, since SGLang combines two in its own way.
SEEDED = {"max_tokens": 12, "seed": 7, "temperature": 0.9, "top_p": 0.9, "ignore_eos": True}


def test_one_seeded_request_is_the_same_on_every_route_alone_and_among_64_others(smol_server):
    server, prompt = smol_server, smol_server.service.tokenizer.render(MESSAGES)
    [sample] = server.backend.generate(prompt, SamplingParams(**SEEDED))
    wanted = (sample.token_ids, sample.logprobs)

    def ask(path, **changes):
        return outcome_of(path, server.post(path, request_for(path, prompt, **SEEDED | changes)))

    for path in ROUTES:
        assert ask(path) == wanted, path
    with ThreadPoolExecutor(70) as pool:
        server.post("/pause")  # So that all 70 are in the engine at once.
        try:
            others = [
                pool.submit(ask, path, seed=100 + number, max_tokens=3 + number % 10)
                for number, path in zip(range(64), cycle(ROUTES))
            ]
            ours = [pool.submit(ask, path) for path in ROUTES]
            wait_until(lambda: server.backend.stats().waiting == 70)
        finally:
            server.post("/resume")
        assert [one.result() for one in ours] == [wanted] * 6
        assert len({tuple(one.result()[0]) for one in others}) > 30


def test_the_manuals_first_request_gets_the_reply_that_it_shows(smol_server):
    page = (Path(__file__).parents[2] / "docs/guides/serve.md").read_text(encoding="utf-8")
    body, shown = map(json.loads, re.search(r"-d '(.*?)'.*?```json(.*?)```", page, re.DOTALL).groups())
    [choice] = smol_server.post(GENERATE, body)["choices"]
    for entry in choice["logprobs"]["content"]:
        del entry["top_logprobs"]
    assert {name: choice[name] for name in shown} == shown


@pytest.fixture(scope="module")
def server(tiny_chat_model):
    with (
        Engine(tiny_chat_model, threads=1, logits_processors=[Faults]) as engine,
        serving(engine, engine.tokenizer, return_sampling_mask=True) as server,
    ):
        yield server


def request(server, path, fault=None, **changes):
    settings = SEEDED | {"top_k": 5, "top_p": 1.0, "extra_args": {"fault": fault}} | changes
    return request_for(path, server.service.tokenizer.render(MESSAGES), **settings)


@pytest.mark.parametrize("path", ROUTES)
def test_the_joined_stream_has_the_plain_replys_ids_and_bits(server, path):
    body = request(server, path)
    streamed = joined(path, server.events(path, body))
    assert outcome_of(path, streamed) == outcome_of(path, server.post(path, body))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_a_client_that_leaves_frees_its_pages(server, path, stream):
    engine, start = server.backend, server.backend.stats().generated_tokens
    body = json.dumps(request(server, path, "slow", max_tokens=1900) | {"stream": stream})
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_until(lambda: engine.stats().generated_tokens > start + 1)
        assert engine.stats().kv_tokens_used > 0
    wait_until(lambda: engine.stats().running == engine.stats().kv_tokens_used == 0)
    assert engine.stats().generated_tokens < start + 1900


@pytest.mark.parametrize(("fault", "status"), [("raise", 500), ("empty", 400)])
def test_a_request_whose_processor_fails_it_fails_alone(server, fault, status):
    alone = outcome_of(GENERATE, server.post(GENERATE, request(server, GENERATE)))
    with ThreadPoolExecutor(12) as pool:
        server.post("/pause")
        try:
            bad = [pool.submit(server.http.post, path, json=request(server, path, fault)) for path in ROUTES]
            good = [pool.submit(server.post, path, request(server, path)) for path in ROUTES]
            wait_until(lambda: server.backend.stats().waiting == 12)
        finally:
            server.post("/resume")
        assert [one.result().status_code for one in bad] == [status] * 6
        assert [outcome_of(path, one.result()) for path, one in zip(ROUTES, good, strict=True)] == [alone] * 6
    assert server.http.get("/health").status_code == 200


def test_when_the_engine_dies_requests_and_health_fail_at_once(tiny_chat_model, monkeypatch):
    with (
        Engine(tiny_chat_model, threads=1, logits_processors=[Faults]) as engine,
        serving(engine, engine.tokenizer) as server,
        ThreadPoolExecutor(6) as pool,
    ):
        bodies = {path: request(server, path, "slow", max_tokens=1900) for path in ROUTES}
        running = [pool.submit(server.http.post, path, json=body) for path, body in bodies.items()]
        wait_until(lambda: engine.stats().running == 6)
        monkeypatch.setattr(engine.model.device, "forward", lambda *args: 1 / 0)
        assert [one.result().status_code for one in running] == [500] * 6
        assert server.http.get("/health").status_code == 503
        for path, body in bodies.items():
            response = server.http.post(path, json=body)
            assert (response.status_code, "The engine has stopped" in response.text) == (503, True)
