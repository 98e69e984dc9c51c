"""Faults and load on the servers with /reset and /step. tests/peers runs the real ones."""

import asyncio
import threading
from contextlib import contextmanager

import pytest
from aiohttp import web

from tests.support.collecting import call, speaking

TEXT_ACTION = {"properties": {"metadata": {}, "move": {"type": "string"}}, "required": ["move"]}


@contextmanager
def serving_routes(*routes):
    loop, app = asyncio.new_event_loop(), web.Application()
    app.add_routes(routes)
    runner = web.AppRunner(app)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def answering(body, status=200):
    async def answer(_request):
        return web.json_response(body, status=status)

    return answer


def openenv(step, sessions=1, action=TEXT_ACTION, heartbeat=None):
    """`step(action, count)` is the server's message after a session's `count`-th action."""
    in_use = set()

    async def session(request):
        socket, steps = web.WebSocketResponse(heartbeat=heartbeat), 0
        await socket.prepare(request)
        if len(in_use) == sessions:
            full = {"code": "CAPACITY_REACHED", "max_sessions": max(sessions, 1)}
            await socket.send_json({"type": "error", "data": full})
            return socket
        in_use.add(id(socket))
        async for message in socket:
            if (body := message.json())["type"] == "close":
                break
            steps += body["type"] == "step"
            opening = {"data": {"observation": {"board": str(body.get("data")), "metadata": {"secret": 1}}}}
            await socket.send_json(step(body["data"], steps) if body["type"] == "step" else opening)
        in_use.remove(id(socket))
        return socket

    return serving_routes(web.get("/schema", answering({"action": action})), web.get("/ws", session))


def two_moves(action, count):
    return {"data": {"observation": {"last": action, "hint": None}, "reward": 0.25, "done": count == 2}}


def test_rollouts_queue_for_the_sessions_that_a_server_allows(collect):
    with openenv(two_moves, sessions=2) as url:
        ran = collect([{"seed": 5}], speaking(lambda *_: "e4"), "--env", url, "-n", 12, "--retries", 0)
    assert (ran.code, [row["reward"] for row in ran.rows]) == (0, [0.5] * 12)
    assert ran.rows[0]["responses_create_params"]["input"][0]["content"] == "{'seed': 5}"
    assert ran.rows[0]["response"]["output"][1]["content"] == '{"last": {"move": "e4"}}'


def test_a_server_that_other_clients_fill_fails_in_time(collect):
    with openenv(two_moves, sessions=0) as url:
        ran = collect([{"seed": 5}], speaking(str), "--env", url, "-n", 2, "--retries", 0, "--timeout", 0.3)
    assert ["no free session" in row["_ng_failure_message"] for row in ran.failures] == [True, True]


def test_pings_are_answered_while_the_model_samples(collect):
    backend = speaking(lambda *_: "e4")
    complete = backend.complete

    async def slowly(request):
        await asyncio.sleep(1)
        return await complete(request)

    backend.complete = slowly
    with openenv(lambda *_: two_moves(None, 2), heartbeat=0.5) as url:
        assert collect([{"seed": 5}], backend, "--env", url, "--retries", 0).code == 0


def test_a_wrong_action_goes_back_to_the_model_and_a_crash_is_no_reward(collect):
    def step(action, _count):
        if "column" not in action:
            faults = [{"loc": ["column"], "msg": "Field required"}]
            return {"type": "error", "data": {"code": "VALIDATION_ERROR", "errors": faults}}
        if action["column"]:
            return {"type": "error", "data": {"code": "EXECUTION_ERROR", "message": "It broke."}}
        return two_moves(action, 2)

    def say(prompt, index):
        return call("step", f'{{"column": {index}}}' if "Field required" in prompt else "{}")

    with openenv(step, action={"properties": {"column": {"type": "integer"}}}) as url:
        ran = collect([{"seed": 5}], speaking(say), "--env", url, "-n", 2, "--retries", 0, template="qwen2_5")
    assert [(row["reward"], row["terminated"]) for row in ran.rows] == [(0.25, True)]
    assert "It broke." in ran.failures[0]["_ng_failure_message"]


@pytest.mark.parametrize(
    ("step", "rewards"),
    [
        (answering({"observation": "Again.", "reward": 2}), [6]),
        (answering({"reward": 2}), [6]),
        (answering({"reward": 2, "terminated": True}), [2]),
        (answering({"terminated": True}), []),
        (answering({"reward": 2}, status=500), []),
    ],
)
def test_gyms_steps_add_up_and_its_session_is_closed_whatever_happens(collect, step, rewards):
    closed = []

    async def close(request):
        closed.append(request)
        return web.json_response({})

    reset = answering({"observation": "Begin.", "info": {"supports_explicit_close": True}})
    with serving_routes(web.post("/reset", reset), web.post("/step", step), web.post("/close", close)) as url:
        ran = collect(
            [{"level": 1}], speaking(lambda *_: "Up."), "--env", url, "--max-turns", 3, "--retries", 0
        )
    assert ([row["reward"] for row in ran.rows] if ran.path.exists() else [], len(closed)) == (rewards, 1)
