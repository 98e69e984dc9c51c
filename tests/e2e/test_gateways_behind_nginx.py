"""Two `serve --peer` processes behind examples/nginx.conf, one of which is killed."""

import asyncio
import os
import shutil
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from urllib.parse import quote

import aiohttp
import psutil
import pytest

from tests.support.fake_upstream import run, until
from tests.support.in_place import BUCKET, HALVES, InPlace, bucket, ok, sample, whole_update
from tests.support.isolated import loopback_only
from tests.support.nginx import GATEWAY_PORTS, NGINX, PORT, nginx
from tests.support.served import serve_process
from tests.support.tiny import write_tiny_model

LOAD = "/update_weights_from_disk"
pytestmark = pytest.mark.skipif(
    not (NGINX and shutil.which("ip") and os.geteuid() == 0), reason="needs nginx, iproute2 and root"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tied"), tokenizer=True, tie_word_embeddings=True)


@pytest.fixture(autouse=True)
def isolated(model):
    with loopback_only():
        yield


class Service:
    """`front` sends through nginx, and `direct[i]` to one gateway."""

    def __init__(self, model, folder, upstream, session, stack):
        self._model, self._folder, self.upstream, self._stack = model, folder, upstream, stack
        self.processes = {}

        def sender(port):
            async def send(path, method="POST", **options):
                async with session.request(method, f"http://127.0.0.1:{port}{path}", **options) as response:
                    return response.status, await response.json(content_type=None)

            return send

        self.front, self.direct = sender(PORT), list(map(sender, GATEWAY_PORTS))

    async def start(self, index):
        flags = ["--upstream", self.upstream.url, "--port", str(GATEWAY_PORTS[index])]
        flags += ["--record", str(self._folder / f"{index}.db"), "--upstream-model", "m"]
        flags += [f"--peer=http://127.0.0.1:{port}" for port in GATEWAY_PORTS]
        server = serve_process(str(self._model), *flags)
        self.processes[index] = (await asyncio.to_thread(self._stack.enter_context, server))[0]

    def kill(self, index):
        self.processes[index].kill()
        self.processes[index].wait()


@asynccontextmanager
async def two_gateways(model, folder):
    async with AsyncExitStack() as stack:
        upstream = await stack.enter_async_context(InPlace())
        session = await stack.enter_async_context(aiohttp.ClientSession())
        service = Service(model, folder, upstream, session, stack.enter_context(ExitStack()))
        await asyncio.gather(service.start(0), service.start(1))
        stack.enter_context(nginx())
        yield service


async def turn(send, messages, path="/v1/chat/completions", **options):
    asked = [*messages, {"role": "user", "content": f"Question {len(messages)}."}]
    status, reply = await send(path, json={"model": "m", "messages": asked, "max_tokens": 1}, **options)
    if status == 200:
        messages[:] = [*asked, {"role": "assistant", "content": reply["choices"][0]["message"]["content"]}]
    return status, reply


def url_of(episode):
    return f"/episodes/{quote(episode, safe='')}"


@run(seconds=200)
async def test_an_episode_stays_whole_while_its_gateway_is_killed_and_the_weights_change(model, tmp_path):
    async with two_gateways(model, tmp_path) as service:
        front = service.front
        chats = {name: [] for name in [*(f"task/{index}" for index in range(12)), "a/v1", "b/close", "c d"]}

        async def next_turns(names):
            return {
                name: (await turn(front, chats[name], f"{url_of(name)}/v1/chat/completions"))[0]
                for name in names
            }

        assert set((await next_turns(chats)).values()) == {200}
        for name, messages in chats.items():
            assert (await turn(front, messages, headers={"X-Session-ID": name}))[0] == 200
        homed = {episode["id"] for episode in (await service.direct[0]("/episodes", "GET"))[1]["data"]}
        assert 0 < len(homed) < len(chats)

        service.kill(0)
        await whole_update(front, 1)
        assert await next_turns(chats) == {name: 503 if name in homed else 200 for name in chats}
        await service.start(0)
        assert set((await next_turns(homed)).values()) == {200}

        for name in chats:
            closed = await ok(front, f"{url_of(name)}/close", reward=1.0)
            assert [turn["contiguous"] for turn in closed["turns"]] == [False, True, True]
            (row,) = closed["rows"]
            outputs = [item for item in row["response"]["output"] if "generation_token_ids" in item]
            assert [item["generation_token_ids"] for item in outputs] == [[1000], [1000], [1001]]
        assert [await sample(send) for send in service.direct] == [(1001, "1")] * 2


@run(seconds=200)
async def test_chats_that_name_no_episode_are_recognised_and_can_be_closed(model, tmp_path):
    async with two_gateways(model, tmp_path) as service:
        for index in range(8):
            messages = [{"role": "system", "content": f"You are agent {index}."}]
            for _ in range(2):
                _, reply = await turn(service.front, messages)
            closed = await ok(
                service.front, f"{url_of(reply['choices'][0]['episode']['id'])}/close", reward=1.0
            )
            assert [turn["contiguous"] for turn in closed["turns"]] == [False, True]


@run(seconds=200)
async def test_a_gateway_that_is_killed_in_a_call_leaves_no_half_update_served(model, tmp_path):
    async with two_gateways(model, tmp_path) as service:
        (leader, survivor), upstream = service.direct, service.upstream
        write = upstream.routes[BUCKET]

        async def write_and_hang(body):
            write(body)
            await asyncio.Event().wait()

        upstream.routes[BUCKET] = write_and_hang
        await ok(leader, "/pause")
        sending = asyncio.create_task(bucket(leader, 0, 1, weight_version="1"))
        await until(lambda: upstream.tensors[HALVES[0][0]] == 1)
        service.kill(0)
        with pytest.raises(aiohttp.ClientError):
            await sending
        upstream.routes[BUCKET] = write

        waiting = asyncio.create_task(sample(survivor))
        assert not (await asyncio.wait([waiting], timeout=2))[0]
        assert (await service.front("/resume"))[0] == 400
        assert await waiting == 503
        await whole_update(service.front, 2)
        assert await sample(service.front) == (1002, "2")


async def overtake_a_stopped_leader(service, step):
    """The leader is stopped in its load of `step`, and the survivor loads the next step.

    Returns the leader's answer, or None if it was woken early, as when the machine's jobs are suspended and
    continued. It may then finish its call in good time.
    """
    (leader, survivor), upstream = service.direct, service.upstream
    pause, process = upstream.routes["/pause"], psutil.Process(service.processes[0].pid)

    def pause_and_stop_the_leader(body):
        upstream.routes["/pause"] = pause
        process.suspend()
        return pause(body)

    upstream.routes["/pause"] = pause_and_stop_the_leader
    stale = asyncio.create_task(leader(LOAD, json={"model_path": f"/{step}", "weight_version": str(step)}))
    try:
        await until(lambda: upstream.routes["/pause"] is pause or stale.done())
        assert upstream.routes["/pause"] is pause, stale.result()
        await ok(survivor, LOAD, model_path=f"/{step + 1}", weight_version=str(step + 1))
        stood_still = process.status() == psutil.STATUS_STOPPED
    finally:
        process.resume()
    answer = await stale
    assert [await sample(send) for send in service.direct] == [(1001 + step, str(step + 1))] * 2
    return answer if stood_still else None


@run(seconds=200)
async def test_a_gateway_that_stood_still_in_a_call_does_not_load_over_later_weights(model, tmp_path):
    async with two_gateways(model, tmp_path) as service:
        for step in (1, 3, 5, 7):
            if answer := await overtake_a_stopped_leader(service, step):
                break
        else:
            pytest.fail("Something else woke the stopped gateway each time.")
        status, reply = answer
        assert status != 200 and "stood still" in str(reply)
