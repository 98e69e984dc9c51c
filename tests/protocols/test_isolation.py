"""One client's request cannot end, stall or crowd out another's."""

import asyncio
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support.routes import GENERATE, MESSAGES
from tests.support.scripted import NoControl, ScriptedBackend
from tests.support.served import serving, wait_until
from trueroll.control.operations import Report, Result
from trueroll.server import Limits

CHAT = "/v1/chat/completions"


class Pausable(ScriptedBackend):
    """Until `aborts` pauses have come, a request yields `partial` and then waits for the next to abort it."""

    def __init__(self, script, partial, aborts, **info):
        super().__init__(script, **info)
        self.partial, self.aborts = partial, aborts
        self.waiting = []
        self.control = PauseControl(self)

    async def stream(self, request):
        if self.aborts:
            self.waiting.append(paused := asyncio.Event())
            await paused.wait()
            yield self.piece(request, request.sample_index, self.partial, 0, "abort")
        else:
            async for piece in super().stream(request):
                yield piece


class PauseControl(NoControl):
    def __init__(self, backend):
        super().__init__()
        self.backend = backend

    async def _perform(self, operation):
        self.backend.aborts -= 1
        self.backend.waiting.pop().set()
        return Report([Result("backend", True, "Done.")])


@pytest.mark.parametrize(
    ("partial", "fields", "ids"),
    [
        ([], {}, [8, 2]),
        ([7], {}, [7] * 40 + [8, 2]),
        ([7], {"presence_penalty": 1}, [8, 2]),  # An upstream cannot go on with it, so it starts again.
        ([7], {"presence_penalty": 1, "stop": "never"}, [8, 2]),
    ],
)
def test_no_number_of_pauses_ends_a_chat(smol_tokenizer, partial, fields, ids):
    backend = Pausable([[8, 2]], partial, aborts=40)
    with ThreadPoolExecutor(1) as pool, serving(backend, smol_tokenizer) as server:
        chat = pool.submit(server.post, CHAT, {"messages": MESSAGES, "return_token_ids": True} | fields)
        while backend.aborts and not chat.done():
            wait_until(lambda: backend.waiting or chat.done())
            server.post("/pause_generation")
        [choice] = chat.result()["choices"]
    assert (choice["finish_reason"], choice["token_ids"]) == ("stop", ids)


class Endless(ScriptedBackend):
    async def stream(self, request):
        self.requests.append(request)
        while len(request.prompt_ids) == 1:
            await asyncio.sleep(0.001)
            yield self.piece(request, 0, [40000] * 2000, 0, None)
        yield self.piece(request, 0, [2], 0, "stop")


def test_a_client_that_never_reads_loses_its_places_in_the_queue(caplog):
    backend, limits = Endless([]), replace(Limits(), queued_samples=1, unread_seconds=0.2)
    body = json.dumps({"token_ids": [1], "stream": True, "sampling_params": {"logprobs": 0}})
    other = {"token_ids": [1, 1], "sampling_params": {}}
    with (
        serving(backend, limits=limits) as server,
        socket.create_connection(("127.0.0.1", server.port)) as idle,
    ):
        idle.sendall(f"POST {GENERATE} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: backend.requests)
        wait_until(lambda: server.http.post(GENERATE, json=other).status_code == 200)
    assert "read nothing of its reply" in caplog.text


def test_nesting_is_counted_outside_strings_however_they_are_escaped():
    rng = random.Random(0)

    def text():
        return "".join(rng.choices('[]{}"\\né', k=rng.randrange(8)))

    def nested(depth):
        if depth == 0:
            return text()
        members = [nested(depth - 1), text(), nested(min(depth - 1, 1))]
        rng.shuffle(members)
        return members if rng.random() < 0.5 else {f"{at}{text()}": one for at, one in enumerate(members)}

    with serving(ScriptedBackend([]), limits=replace(Limits(), nesting=4)) as server:
        for _ in range(100):
            depth = rng.randrange(1, 8)
            response = server.http.post("/abort_requests", json={"other": nested(depth - 1)})
            assert (response.status_code, "nests" in response.text) == (
                (400, True) if depth > 4 else (200, False)
            )


@pytest.mark.parametrize(("count", "cause"), [(2**22, "context length"), (2**22 + 1, "at most 4194304")])
def test_the_limit_on_a_list_of_ids_is_exact(count, cause):
    with serving(ScriptedBackend([])) as server:
        response = server.http.post(GENERATE, content=b'{"token_ids": [1' + b",1" * (count - 1) + b"]}")
    assert (response.status_code, cause in response.text) == (400, True)
