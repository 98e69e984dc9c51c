"""An upstream that misbehaves on demand. It speaks vLLM's generate route, or answers with canned replies."""

import asyncio
import functools
import json
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web

from tests.support.clock import let_loop_settle
from trueroll.core import Request, SamplingParams
from trueroll.gateway import PoolLimits, ServedModel, UpstreamPool
from trueroll.gateway.clients.base import Profile
from trueroll.gateway.clients.connection import Connection

GENERATE = "/inference/v1/generate"
MODEL = ServedModel(name="m", vocab_size=49152, eos_token_ids=(2,))
PROMPT = [5, 6, 7]


def run(test=None, *, seconds=60):
    """Runs an async test."""
    if test is None:
        return functools.partial(run, seconds=seconds)

    @functools.wraps(test)
    def wrapper(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), seconds))

    return wrapper


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def request(prompt=PROMPT, /, **fields):
    names = fields.keys() & SamplingParams.__dataclass_fields__.keys()
    settings = {"max_tokens": 8} | {name: fields.pop(name) for name in names}
    return Request(prompt, SamplingParams(**settings), **fields)


def expected(count=8, start=3):
    """The fake's ids and logprobs depend on the position alone, so a lost or doubled token shows."""
    positions = range(start, start + count)
    return [100 + position for position in positions], [-position / 64 for position in positions]


class Fake:
    """`faults` are used up in turn, one for each generate request.

    A fault is an HTTP status, or (after this many tokens, what): "cut", "close", "hang", "error", an
    asyncio.Event to wait for, or a function that spoils that token's choice.
    `routes` maps other paths to a reply: JSON, a web.Response, a list of events, or a function of the body,
    which may be async.
    """

    def __init__(self, routes=None, version="default"):
        self.routes = {"/v1/models": {"data": [{"id": "m", "max_model_len": 512}]}, "/health": {}}
        self.routes |= routes or {}
        self.version = version
        self.faults, self.bodies, self.calls, self.headers = [], [], [], []
        self.open = 0
        self.hanging = False
        self.port = 0

    async def __aenter__(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.001)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _handle(self, http):
        body = await http.json() if http.can_read_body else None
        self.headers.append(http.headers)
        if http.path != "/health":
            self.calls.append((http.path_qs, body))
        if http.path == GENERATE and GENERATE not in self.routes:
            self.open += 1
            try:
                return await self._generate(http, body)
            finally:
                self.open -= 1
        reply = self.routes.get(http.path)
        reply = reply(body) if callable(reply) else reply
        if asyncio.iscoroutine(reply):
            reply = await reply
        if reply is None:
            return web.json_response({"detail": "Not Found"}, status=404)
        if isinstance(reply, list):
            text = "".join(f"data: {one if one == '[DONE]' else json.dumps(one)}\n\n" for one in reply)
            return web.Response(text=text, content_type="text/event-stream")
        return reply if isinstance(reply, web.Response) else web.json_response(reply)

    async def _generate(self, http, body):
        self.bodies.append(body)
        fault = self.faults.pop(0) if self.faults else (None, None)
        if isinstance(fault, int):
            return web.json_response({"error": {"message": "Not now.", "code": fault}}, status=fault)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(http)
        ids, logprobs = expected(body["sampling_params"]["max_tokens"], len(body["token_ids"]))
        spans = []
        for position, (token, logprob) in enumerate(zip(ids, logprobs, strict=True)):
            what = fault[1] if position == fault[0] else None
            if what == "cut":
                await response.write(b'data: {"choices": [{"token_ids": [9')
                await let_loop_settle()  # aiohttp drops what is still unread when a connection breaks.
                http.transport.close()
            if what == "error":
                await response.write(b'data: {"error": {"message": "The engine died.", "code": 500}}\n\n')
            if what in ("cut", "close", "error"):
                return response
            if what == "hang" or isinstance(what, asyncio.Event):
                self.hanging = what == "hang"
                await (asyncio.Event() if what == "hang" else what).wait()
            start = spans.pop()["start"] if spans and spans[-1]["version"] == self.version else position
            spans.append({"version": self.version, "start": start, "end": position + 1})
            entry = {"token_id": token, "logprob": logprob}
            choice = {"index": 0, "token_ids": [token], "logprobs": {"content": [entry]}}
            if position == len(ids) - 1:
                choice |= {"finish_reason": "length", "weight_versions": self.version and spans}
            if callable(what):
                what(choice)
            await response.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
        await response.write(b"data: [DONE]\n\n")
        return response


@asynccontextmanager
async def pool_of(*fakes, model=MODEL, options=None, **limits):
    """A pool over these fakes, whose records of the start-up probes are cleared."""
    async with AsyncExitStack() as stack:
        for fake in fakes:
            await stack.enter_async_context(fake)
        limits = PoolLimits(**{"backoff": 0.001, "health_interval": 60} | limits)
        pool = await UpstreamPool.open([fake.url for fake in fakes], model, limits=limits, **options or {})
        stack.push_async_callback(pool.aclose)
        for fake in fakes:
            fake.bodies.clear()
            fake.calls.clear()
        yield pool


@asynccontextmanager
async def client_of(kind, reply, routes=None, **profile):
    """A client of this class, not probed, and the fake that gives `reply` on its route."""
    async with Fake({kind.dialect.path: reply} | (routes or {})) as fake:
        connection = Connection(fake.url)
        try:
            yield kind(connection, Profile(**{"model": "m", "vocab_size": 49152} | profile)), fake
        finally:
            await connection.aclose()


def body_of(kind, asked, **profile):
    client = kind(None, Profile(model="m", vocab_size=100, **profile))
    client.check(asked)
    return client.body(client.expect(asked))


def sglang_event(ids, count, finish=None):
    meta = {
        "completion_tokens": count,
        "finish_reason": finish,
        "weight_version": "7",
        "output_token_logprobs": [[-token / 8, token, None] for token in ids],
        "output_token_sampling_mask": [[token, 3] for token in ids],
        "output_token_sampling_logprobs": [-token / 16 for token in ids],
    }
    return {"output_ids": ids, "meta_info": meta}
