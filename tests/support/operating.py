"""An operator's calls on a pool: as operations, or through a server."""

import asyncio
from contextlib import asynccontextmanager
from urllib.parse import parse_qs

import aiohttp

from tests.support.fake_upstream import until
from trueroll.control import bodies, routes
from trueroll.control import operations as op
from trueroll.episodes import Episodes
from trueroll.server import Runner, Service, Settings, bind


async def call(pool, path, **fields):
    """Returns the report."""
    path, _, query = path.partition("?")
    model = routes.ROUTES[path].body
    in_query = {name: values if name == "tags" else values[-1] for name, values in parse_qs(query).items()}
    body = model.model_validate(in_query if issubclass(model, bodies.Query) else fields)
    return await pool.control.apply(routes.read(op.Call(path, fields, query=query), body))


async def _results(pool, operation):
    return (await pool.control.apply(operation)).results


def pause(pool, mode="abort"):
    return _results(pool, op.Pause(mode=mode))


def resume(pool):
    return _results(pool, op.Resume())


def reset_prefix_cache(pool, **fields):
    return _results(pool, op.ResetCache(**fields))


def set_weight_version(pool, version):
    return _results(pool, op.SetVersion(version=version))


def vouch_for(pool, urls, version):
    return _results(pool, op.SetVersion(version=version, vouched=tuple(urls)))


def load_weights(pool, path, version=None):
    return _results(pool, op.LoadWeights(path=path, version=version))


@asynccontextmanager
async def client_for(pool, tokenizer=None, port=0, **settings):
    """A server for this pool on the running loop. Yields a function that gives a call's status and JSON."""
    with bind("127.0.0.1", port) as listener:
        episodes = tokenizer and Episodes(tokenizer)
        service = Service(pool, tokenizer, episodes, Settings(**settings), pool.control)
        runner = Runner(service, listener, drain_timeout=0)
        serving = asyncio.create_task(runner.serve([listener]))
        await until(lambda: runner.started)
        try:
            async with aiohttp.ClientSession(runner.url) as session:

                async def send(path, method="POST", **options):
                    async with session.request(method, path, **options) as response:
                        return response.status, await response.json(content_type=None)

                send.url = runner.url
                yield send
        finally:
            runner.stop()
            await serving
