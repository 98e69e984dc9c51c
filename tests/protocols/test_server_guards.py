"""The key, the stated limits, and the words of errors."""

import gc
import json
import socket
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import fastapi
import pytest

from tests.support.fake_upstream import until
from tests.support.scripted import ScriptedBackend
from tests.support.served import serving, wait_until
from trueroll.core import BackendError
from trueroll.server import Limits

GENERATE = "/inference/v1/generate"
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
HEALTH = {"/health", "/health_generate", "/liveness", "/ready"}
OPERATOR = (
    "/pause",
    "/resume",
    "/reset_prefix_cache",
    "/update_weight_version",
    "/update_weights",
    "/pause_generation",
    "/continue_generation",
    "/flush_cache",
    "/update_weights_from_disk",
    "/v1/load_lora_adapter",
    "/load_lora_adapter",
    "/v1/unload_lora_adapter",
    "/unload_lora_adapter",
)


def scripted(**info):
    return ScriptedBackend(lambda request, index: [5, 6, 7, 2], **info)


def tokens(**sampling):
    return {"token_ids": [1, 3], "sampling_params": sampling}


def batch(prompts, **sampling):
    return {"input_ids": [[1]] * prompts, "sampling_params": sampling}


@pytest.fixture(scope="module")
def server(smol_tokenizer):
    with serving(scripted(max_model_len=64), smol_tokenizer, return_sampling_mask=True) as server:
        yield server


def test_the_key_guards_every_route_but_health(smol_tokenizer):
    with serving(scripted(), smol_tokenizer, api_key="sesame") as server:
        paths = server.get("/openapi.json", headers={"x-api-key": "sesame"})["paths"]
        routes = [(method, path) for path, methods in paths.items() for method in methods]
        routes += [
            ("get", "/openapi.json"),
            ("get", "/episodes/e/v1/models"),
            ("post", "/episodes/e/tokenize"),
        ]
        assert len(routes) > 35
        for method, path in routes:
            for headers in ({}, {"Authorization": "Bearer sesam"}, {"x-api-key": "é".encode()}):
                response = server.http.request(method, path, headers=headers)
                assert response.status_code == (200 if path in HEALTH else 401), path
            response = server.http.request(method, path, headers={"Authorization": "bearer sesame"})
            assert response.status_code != 401
            assert "sesame" not in response.text
        assert "sesame" not in repr(server.service.settings)


@pytest.mark.parametrize("path", OPERATOR)
def test_weight_routes_need_a_key_off_loopback_and_from_web_pages(server, path):
    assert server.http.post(path, headers={"Origin": "null"}).status_code == 403
    assert server.http.post(path).status_code in (400, 404)  # It needs a body, or weights, which this lacks.


def test_a_server_told_of_a_public_host_samples_but_takes_no_weights():
    with serving(scripted(), host="0.0.0.0") as server:  # The setting only: it listens on loopback.
        assert {server.http.post(path).status_code for path in OPERATOR} == {403}
        assert server.post(GENERATE, tokens())["choices"][0]["token_ids"] == [5, 6, 7, 2]


@pytest.mark.parametrize(
    "content",
    [b"{", b"[]", b"null", b'{"token_ids": [NaN]}', b'{"a": "\\ud800"}', b"\xff\xfe{\0}\0", b"[" * 5000],
)
def test_a_body_that_is_no_json_object_is_refused(server, content):
    response = server.http.post(GENERATE, content=content)
    assert response.status_code == 400
    assert response.json()["error"]["type"] == "BadRequestError"


def test_a_body_is_json_whatever_its_label_and_despite_a_byte_order_mark(server):
    content = b"\xef\xbb\xbf" + json.dumps(tokens()).encode()
    response = server.http.post(GENERATE, content=content, headers={"content-type": "text/plain"})
    assert response.json()["choices"][0]["token_ids"] == [5, 6, 7, 2]


def test_an_oversize_body_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        size = Limits().body_bytes + 1
        connection.sendall(f"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: {size}\r\n\r\n".encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def nested(depth):
    return {"a": nested(depth - 1)} if depth > 1 else {}


def test_each_limit_admits_its_value_and_refuses_the_next():
    limits = Limits(body_bytes=500, nesting=8, objects=20, arrays=20, keys=20, quotes=50, values=40)
    limits = replace(
        limits, n=4, samples_per_call=6, prompt_tokens=30, listed_ids=10, mask_ids=16, alternatives=8
    )
    padding = 500 - len(json.dumps(tokens() | {"pad": ""}))
    cases = [
        (GENERATE, lambda over: tokens() | {"pad": "x" * (padding + over)}, 413, "500 bytes"),
        (GENERATE, lambda over: tokens() | {"pad": nested(7 + over)}, 400, "8 levels"),
        (GENERATE, lambda over: tokens() | {"pad": [*range(20), nested(6 + over)]}, 400, "8 levels"),
        (GENERATE, lambda over: tokens() | {"pad": [[]] * (18 + over)}, 413, "over 20 '['"),
        (GENERATE, lambda over: tokens() | {"pad": [{}] * (18 + over)}, 413, "over 20 '{'"),
        (GENERATE, lambda over: tokens() | dict.fromkeys(range(18 + over)), 413, "over 20 ':'"),
        (GENERATE, lambda over: tokens() | {"pad": [""] * (22 + over)}, 413, "over 50"),
        (GENERATE, lambda over: tokens() | {"pad": [0] * (38 + over)}, 413, "over 40 ','"),
        (GENERATE, lambda over: tokens(n=3) | {"token_ids": [1] * (10 + over)}, 400, "over 30 tokens"),
        ("/generate", lambda over: batch(5 + over, stop_token_ids=[8, 9]), 400, "over 10 ids"),
        (GENERATE, lambda over: tokens(n=4 + over), 400, "at most 4"),
        ("/generate", lambda over: {"input_ids": [[1]] * (6 + over)}, 400, "limit is 6"),
        (GENERATE, lambda over: tokens(top_k=2, n=2 + over), 400, "over 16 ids"),
        (GENERATE, lambda over: tokens(logprobs=1, n=2 + over), 400, "greater than max allowed"),
        (GENERATE, lambda over: tokens(prompt_logprobs=8 + over), 400, "greater than max allowed"),
        (GENERATE, lambda over: tokens(prompt_logprobs=4, n=2 + over), 400, "greater than max allowed"),
    ]
    with serving(scripted(), limits=limits, return_sampling_mask=True) as server:
        for path, body, status, words in cases:
            within, over = (json.dumps(body(extra)).encode() for extra in (0, 1))
            assert server.http.post(path, content=within).status_code == 200, words
            for content in (over, iter([over])):  # With a Content-Length, and in chunks.
                response = server.http.post(path, content=content)
                assert (response.status_code, words in response.text) == (status, True), response.text


def test_endless_headers_are_refused_and_a_long_body_is_not_taken_for_them():
    with serving(scripted(), limits=Limits(header_bytes=1000)) as server:
        for _ in range(20):  # On one connection.
            assert server.http.get("/health").status_code == 200
        assert server.post(GENERATE, tokens() | {"pad": "x" * 10**6})["choices"]
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(b"GET /health HTTP/1.1\r\nX-Pad: " + b"x" * 1000)
            assert b"headers are over 1000 bytes" in connection.recv(4096)


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/generate", batch(2) | {"rid": "x" * 4097}, "rid"),
        ("/generate", batch(2) | {"cache_salt": "x" * 4097}, "cache_salt"),
        (GENERATE, tokens() | {"request_id": "x" * 4097}, "request_id"),
        ("/v1/responses", {"input": CHAT["messages"] * 16385}, "input"),
        ("/v1/messages", {"messages": CHAT["messages"] * 16385}, "messages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_too_long_a_name_or_history_is_refused(server, path, body, field):
    message = server.http.post(path, json=body).json()["error"]["message"]
    assert message.startswith(f"{field}: ") and "at most" in message


def test_a_batch_shares_its_settings_and_is_given_up_at_its_first_overflow(server, monkeypatch):
    server.post("/generate", batch(3, logit_bias={"5": 1}, max_new_tokens=1))
    assert len({id(request.params) for request in server.backend.requests[-3:]}) == 1
    encoded = []
    monkeypatch.setattr(
        server.service.tokenizer, "encode", lambda text, **_: encoded.append(text) or [1] * 65
    )
    for path, field in (("/generate", "text"), ("/v1/completions", "prompt")):
        assert "maximum context length" in server.http.post(path, json={field: ["a", "b"]}).text
    assert encoded == ["a", "a"]


def test_too_many_alternatives_for_one_step_are_refused_before_any_is_computed(server):
    before = len(server.backend.requests)
    assert server.http.post(GENERATE, json=tokens(n=256, logprobs=-1)).json()["error"]["param"] == "logprobs"
    assert len(server.backend.requests) == before


def test_too_many_or_too_long_stop_strings_are_refused(server):
    for stop in (["x"] * 257, ["x" * 4097]):
        assert server.http.post(GENERATE, json=tokens(stop=stop)).json()["error"]["param"] == "stop"


def test_a_million_bad_ids_make_one_short_error(server):
    for path, field in ((GENERATE, "token_ids"), ("/generate", "input_ids")):
        response = server.http.post(path, json={field: ["x"] * 10**6})
        assert response.json()["error"]["message"] == f"{field}.0: Input should be a valid integer."


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (GENERATE, {"token_ids": ["x"]}),
        (GENERATE, tokens(bad_words=["x"])),
        (GENERATE, tokens(top_k=2, n=3)),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a" * 10**6}]}),
    ],
)
def test_a_refused_body_is_freed_without_a_collection(smol_tokenizer, monkeypatch, path, body):
    held, remember = weakref.WeakSet(), fastapi.Request.__init__
    monkeypatch.setattr(
        fastapi.Request, "__init__", lambda *args, **named: held.add(args[0]) or remember(*args, **named)
    )
    backend = scripted(max_model_len=64)
    with serving(backend, smol_tokenizer, return_sampling_mask=True, limits=Limits(mask_ids=16)) as server:
        gc.disable()
        try:
            assert server.http.post(path, json=body).status_code == 400
            wait_until(lambda: not held)
        finally:
            gc.enable()


class Gated(ScriptedBackend):
    open = False

    async def stream(self, request):
        self.requests.append(request)
        await until(lambda: self.open)
        async for piece in super().stream(request):
            yield piece


def test_a_full_queue_answers_503_until_it_has_room():
    backend = Gated(lambda request, index: [2])
    with serving(backend, limits=Limits(queued_samples=3)) as server, ThreadPoolExecutor() as pool:
        first = pool.submit(server.post, GENERATE, tokens(n=2))
        wait_until(lambda: backend.requests)
        refused = server.http.post(GENERATE, json=tokens(n=2))
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        backend.open = True
        assert len(first.result()["choices"]) == 2
        assert len(server.post(GENERATE, tokens(n=3))["choices"]) == 3


BAIT = "max_tokens and context length"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (GENERATE, tokens(max_tokens=-1)),
        (GENERATE, tokens(max_tokens="many")),
        (GENERATE, tokens(max_tokens=2, min_tokens=3)),
        (GENERATE, tokens(logit_bias={BAIT: 1})),
        (GENERATE, tokens(logit_bias={BAIT: BAIT})),
        (GENERATE, tokens(stop=[BAIT, ""])),
        (GENERATE, tokens() | {"model": BAIT}),
        ("/generate", {"input_ids": [1], "sampling_params": {"max_tokens": 5}}),
        ("/tokenize", {"messages": [{"role": BAIT, "content": BAIT}]}),
        ("/v1/completions", {"prompt": [1], "max_tokens": -1}),
        ("/v1/chat/completions", CHAT | {"max_tokens": -1}),
        ("/v1/chat/completions", CHAT | {"tool_choice": BAIT}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": BAIT}]}]}),
        ("/v1/responses", {"input": [{"type": BAIT}]}),
        ("/v1/messages", CHAT | {"max_tokens": -1}),
    ],
)
def test_only_overflow_has_the_words_that_gym_reads_as_overflow(server, path, body):
    response = server.http.post(path, json=body)
    assert response.status_code == (404 if "model" in body else 400)
    assert "max_tokens" not in response.text
    assert "context length" not in response.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (GENERATE, {"token_ids": [1] * 64}),
        ("/generate", {"input_ids": [1] * 64}),
        ("/generate", {"input_ids": [1] * 60, "sampling_params": {"max_new_tokens": 5}}),
        ("/v1/completions", {"prompt": [1] * 64}),
        ("/v1/completions", {"prompt": "a " * 10**6}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a " * 64}]}),
        ("/v1/responses", {"input": "a " * 64}),
    ],
)
def test_overflow_has_the_words_that_gym_and_nemo_rl_look_for(server, path, body, stream):
    response = server.http.post(path, json=body | {"stream": stream})
    assert response.status_code == 400
    assert "maximum context length is 64 tokens" in response.text


class Breaking(ScriptedBackend):
    async def stream(self, request):
        async for piece in super().stream(request):
            if piece.token_ids == [7]:
                raise BackendError("The upstream left.") if request.params.seed else KeyError("private")
            yield piece


@pytest.mark.parametrize(("seed", "words"), [(1, "The upstream left."), (0, "KeyError")])
def test_a_failure_is_a_500_or_the_last_event_of_a_stream(seed, words):
    with serving(Breaking(lambda request, index: [5, 6, 7, 2])) as server:
        response = server.http.post(GENERATE, json=tokens(seed=seed))
        assert response.status_code == 500
        assert words in response.text
        assert "private" not in response.text
        *chunks, last = server.events(GENERATE, tokens(seed=seed))
        assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == [5, 6]
        assert last == response.json()


def test_an_unknown_route_has_an_error_body(server):
    assert server.http.get("/nowhere").json()["error"]["code"] == 404
    assert server.http.get(GENERATE).status_code == 405
