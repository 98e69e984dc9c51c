"""Async code that blocks past --timeout fails its own attempt, and no other rollout's."""

import asyncio
import textwrap
import time

import anyio
import pytest

from tests.support.collecting import speaking
from trueroll.collect import Environment
from trueroll.core import BackendError

TASK = {"prompt": "Count."}
LIMITS = ("--timeout", 0.5, "--retries", 0)


def says_index():
    return speaking(lambda _, index: str(index))


def outcome(ran):
    """The rewards by rollout, and the rollouts that failed for their time."""
    assert all("took over 0.5 s" in row["_ng_failure_message"] for row in ran.failures)
    rewards = {row["_ng_rollout_index"]: row["reward"] for row in ran.rows}
    return ran.code, rewards, [row["_ng_rollout_index"] for row in ran.failures]


@pytest.mark.parametrize(
    "fault",
    [
        "time.sleep(600)",
        "while True: pass",
        "with suppress(BaseException): time.sleep(600)",
        "with suppress(BaseException): await asyncio.sleep(600)",
        "await asyncio.gather(block(), block())",
        "await asyncio.wait_for(block(), 900)",
    ],
)
def test_an_async_reward_that_blocks_fails_alone(collect, tmp_path, fault):
    """The others wait for a judge under a limit of their own, and would score 0 if that expired."""
    source = f"""
        import asyncio, time
        from contextlib import suppress

        async def block():
            time.sleep(600)

        async def score(reply, task):
            if reply == "1":
                {fault}
                return 1
            try:
                async with asyncio.timeout(0.4):
                    for _ in range(3):
                        await asyncio.sleep(0.001)
            except TimeoutError:
                return 0
            return 1
    """
    (path := tmp_path / "judge.py").write_text(textwrap.dedent(source))
    ran = collect([TASK], says_index(), "-n", 3, "--reward", f"{path}:score", *LIMITS)
    assert outcome(ran) == (1, {0: 1, 2: 1}, [1])


@pytest.mark.parametrize("method", ["start", "step", "reward", "close"])
def test_an_async_method_that_blocks_fails_alone(collect, env, method):
    class Blocking(Environment):
        def reward(self, messages):
            time.sleep(0.01)
            return 1

    async def blocks(self, *_):
        time.sleep(600 if self.task["_ng_rollout_index"] == 1 else 0)
        return 1 if method == "reward" else None

    setattr(Blocking, method, blocks)
    assert outcome(collect([TASK], says_index(), "-n", 3, *env(Blocking), *LIMITS)) == (1, {0: 1, 2: 1}, [1])


def test_a_call_is_not_charged_for_the_time_that_others_held_the_loop(collect, env):
    """Together they take twice the limit. They also share a semaphore and use anyio, as httpx does."""
    slots = asyncio.Semaphore(4)

    class Slow(Environment):
        async def reward(self, messages):
            async with slots, anyio.create_task_group() as group:
                group.start_soon(asyncio.sleep, 600)
                await asyncio.sleep(0)
                time.sleep(0.1)
                group.cancel_scope.cancel()
            return 1

    ran = collect([TASK], says_index(), "-n", 10, *env(Slow), *LIMITS)
    assert (ran.code, [row["reward"] for row in ran.rows]) == (0, [1] * 10)


def test_a_request_that_timed_out_during_an_overrun_is_sent_again(collect, env):
    backend, blocked = says_index(), asyncio.Event()
    complete = backend.complete

    async def times_out(request):
        if request.affinity_key == "0/1" and not blocked.is_set():
            await blocked.wait()
            raise BackendError("The upstream did not answer in time.")
        return await complete(request)

    class Blocking(Environment):
        async def reward(self, messages):
            if self.task["_ng_task_index"] == 0:
                blocked.set()
                time.sleep(600)
            return 1

    backend.complete = times_out
    ran = collect([TASK, TASK], backend, *env(Blocking), *LIMITS)
    assert [[row["_ng_task_index"] for row in rows] for rows in (ran.rows, ran.failures)] == [[1], [0]]
