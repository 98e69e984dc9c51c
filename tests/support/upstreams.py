"""trueroll's own server as an upstream, a pool over such servers, and a cable to cut between them."""

import asyncio
from contextlib import asynccontextmanager, contextmanager
from unittest.mock import patch

from tests.support.engines import settled
from tests.support.fake_upstream import request
from tests.support.served import serving
from trueroll import Engine
from trueroll.episodes import Episodes
from trueroll.gateway import ServedModel, UpstreamPool
from trueroll.gateway.clients.probe import KINDS
from trueroll.gateway.clients.vllm import CompletionsClient


@contextmanager
def upstream(model, mode="processed_logprobs"):
    with (
        Engine(model, threads=1, logprobs_mode=mode) as engine,
        serving(
            engine,
            engine.tokenizer,
            Episodes(engine.tokenizer),
            return_sampling_mask=mode == "processed_logprobs",
        ) as server,
    ):
        yield server


@asynccontextmanager
async def gateway(kind, *servers):
    """`kind` may also be "completions": a vLLM without its generate route, which our server always has."""
    engine = servers[0].backend
    model = ServedModel.load(engine.info.model, engine.tokenizer)
    with patch.dict(KINDS, completions=(CompletionsClient,)):
        pool = await UpstreamPool.open([one.url for one in servers], model, kind=kind)
    try:
        yield pool
    finally:
        await pool.aclose()


async def key_homed_at(pool, server):
    """The affinity key of an episode that this pool has sent to `server`. Idle upstreams take turns."""
    for turn in range(len(pool.control.upstreams())):
        before = server.backend.stats().generated_tokens
        await pool.complete(
            request(
                [20 + turn], max_tokens=1, affinity_key=f"episode {turn}", convention=pool.info.convention
            )
        )
        if (await settled(server.backend)).generated_tokens > before:
            return f"episode {turn}"
    raise AssertionError(f"No episode went to {server.url}.")


class Cable:
    """A TCP relay to a server, which can be cut or moved to another server."""

    def __init__(self, server):
        self.backend, self._far_url = server.backend, server.url
        self._writers, self._links = set(), []

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        for writer in self._writers:
            writer.close()

    async def plug_into(self, server):
        """As a restart would, it drops the open connections. Returns once their clients have hung up."""
        self.backend, self._far_url = server.backend, server.url
        for writer in self._writers:
            writer.write_eof()
        await asyncio.gather(*self._links)

    async def _connect(self, reader, writer):
        async def carry(source, sink):
            self._writers.add(sink)
            try:
                while data := await source.read(65536):
                    sink.write(data)
            finally:
                self._writers.remove(sink)
                sink.close()

        far_reader, far_writer = await asyncio.open_connection(
            "127.0.0.1", int(self._far_url.rpartition(":")[2])
        )
        link = asyncio.gather(carry(reader, far_writer), carry(far_reader, writer), return_exceptions=True)
        self._links.append(link)
        await link
