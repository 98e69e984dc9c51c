"""A run: enough tasks in flight to fill the backend's batch, each rollout retried until it has a row."""

import hashlib
import logging
import secrets
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TypeVar

from trueroll.chat import Tokenizer
from trueroll.collect.agent import Agent, stamps
from trueroll.collect.options import RunOptions
from trueroll.collect.output import Output
from trueroll.collect.policy import Policy, Reply, affinity_key
from trueroll.collect.ranking import RankingRewardError
from trueroll.collect.resuming import RunRecord
from trueroll.collect.retries import all_of, retrying
from trueroll.collect.summary import Summary
from trueroll.collect.tasks import Task, TaskFile
from trueroll.collect.world import World
from trueroll.core import Backend, BackendError, TruerollError
from trueroll.core.items import Json
from trueroll.host.threads import describe

_log = logging.getLogger("trueroll")
_GIVE_UP_AFTER = 256  # Failed rollouts, in a new run in which none has succeeded.
_SHOWN_FAILURES = 5
T = TypeVar("T")


class GaveUpError(BackendError):
    """So many rollouts failed, and none succeeded, that the run has stopped."""


class Collector:
    """Checks what it can before a model is loaded; `run` takes the backend."""

    def __init__(
        self,
        tasks: TaskFile,
        output: Output,
        world: World,
        options: RunOptions,
        allow_code_change: bool = False,
    ) -> None:
        seed = options.seed
        if seed is None:
            seed = (output.earlier_run or {}).get("seed", secrets.randbelow(2**32))
        self.options = replace(options, seed=seed)
        self.summary = Summary(options.n)
        self.total = tasks.count * options.n
        self._tasks, self._output, self._world = tasks, output, world
        self.first_error: Exception | None = None  # Of a rollout's last attempt.
        self._shown: set[str] = set()
        settings = {
            "tasks": tasks.digest,
            "n": options.n,
            "seed": seed,
            "sampling": dict(options.sampling),
            "reward": world.reward.name if world.reward_given else None,
            "env": world.name,
            "max_turns": options.max_turns,
            "reasoning": options.reasoning,
        }
        if options.routed_experts or "routed_experts" in (output.earlier_run or ()):
            settings["routed_experts"] = options.routed_experts
        self._run = RunRecord(output)
        self._run.require(settings)
        self._run.require_code(world.code_files(), allow_code_change)

    async def run(self, backend: Backend, tokenizer: Tokenizer) -> Summary:
        self._backend, self._tokenizer = backend, tokenizer
        if self._tasks.with_images:
            tokenizer.require_image_processor()
        self._run.require(_model_settings(backend, tokenizer))
        self._run.require_tower(backend.info.image_fingerprint)
        if (evidence := backend.pin_weights()) is not None:
            self._run.require_upstream_weights(evidence)
        self._output.begin(self.summary)
        pending = enumerate(self._unfinished())
        in_flight = self.options.concurrency or 4 * backend.info.max_num_seqs
        count = min(max(in_flight // self.options.n, 1), self._tasks.count)
        started = time.perf_counter()
        try:
            await all_of([self._work(pending) for _ in range(count)])
        finally:
            self.summary.seconds = time.perf_counter() - started
        return self.summary

    def _unfinished(self) -> Iterator[tuple[Task, list[int]]]:
        for task in self._tasks:
            repeats = [repeat for repeat in range(self.options.n) if not self._output.has(task.index, repeat)]
            if repeats:
                yield task, repeats

    async def _work(self, pending: Iterator[tuple[int, tuple[Task, list[int]]]]) -> None:
        for place, (task, repeats) in pending:
            rows: list[Json] = []
            for _, run in groupby(enumerate(repeats), lambda entry: entry[1] - entry[0]):
                adjacent = [repeat for _, repeat in run]
                for rollout in await self._group(task, range(adjacent[0], adjacent[-1] + 1)):
                    rows += rollout
            self._backend.close_episode(affinity_key(self.options, task))
            self._output.add(place, rows)

    async def _group(self, task: Task, repeats: range) -> list[list[Json]]:
        """The first turn is one request, so the prompt is prefilled once. Then the rollouts part.

        After a `reset` each rollout has its own prompt, and equal ones meet in the prefix cache.
        """

        async def begin() -> tuple[Policy, Sequence[Reply | None]]:
            policy = Policy(self._backend, self._tokenizer, self.options, task, self._world.tools)
            if self._world.resets(task):
                return policy, [None] * len(repeats)
            return policy, await policy.reply(task.messages, repeats)

        async def finish(policy: Policy, repeat: int, first: Reply | None) -> list[Json]:
            async def attempt() -> list[Json]:
                played = await Agent(self._world, policy, repeat).play(first)
                return played.rows({"run": self._run.entries})

            if rows := await self._retrying(attempt, task, range(repeat, repeat + 1)):
                self.summary.add(rows)
            return rows or []

        if (begun := await self._retrying(begin, task, repeats)) is None:
            return []
        policy, firsts = begun
        return await all_of([finish(policy, *start) for start in zip(repeats, firsts, strict=True)])

    async def _retrying(self, attempt: Callable[[], Awaitable[T]], task: Task, repeats: range) -> T | None:
        def on_error(error: Exception, number: int, is_last: bool) -> None:
            if isinstance(error, RankingRewardError):
                raise error
            if reason := self._backend.failure():
                raise BackendError(f"{reason.rstrip('.')}. Add --resume to go on from here.") from None
            self._record(error, task, repeats, number, is_last)

        if (result := await retrying(attempt, self.options.retries, on_error)) is not None:
            return result
        self.summary.failed += len(repeats)
        if self.summary.failed >= _GIVE_UP_AFTER and not self.summary.rollouts and not self._output.resuming:
            raise GaveUpError(
                f"The first {self.summary.failed} rollouts all failed; see {self._output.failures_path}. "
                "Remove the cause, or add --resume to try every task all the same."
            )
        return None

    def _record(self, error: Exception, task: Task, repeats: range, attempt: int, last: bool) -> None:
        ours = isinstance(error, TruerollError)
        message = str(error) if ours else describe(error)
        if last and self.first_error is None:
            self.first_error = error
        if last and message not in self._shown and len(self._shown) < _SHOWN_FAILURES:
            self._shown.add(message)
            _log.warning("%s: %s", task.place, message)
        failure = {
            "_ng_attempt_index": attempt,
            "_ng_failure_class": "agent_run_error",
            "_ng_failure_type": type(error).__name__,
            "_ng_failure_message": message,
            "_ng_failure_traceback": None if ours else "".join(traceback.format_exception(error)),
        }
        for repeat in repeats:
            self._output.add_failure(task.row | stamps(task, repeat) | failure)


def _model_settings(backend: Backend, tokenizer: Tokenizer) -> Json:
    """What else decides a row. Thread counts, batch sizes and addresses do not."""
    info = backend.info
    templates = tokenizer.template().source + tokenizer.template([{"type": "function"}]).source
    return {
        "model": info.model,
        "backend": info.kind,
        "dtype": info.dtype,  # A refusal names the first change, and this one changes the next two.
        "arithmetic": info.arithmetic,
        "weights": info.fingerprint or info.weight_version,
        "logprobs_mode": None if info.bit_exact else info.logprobs_mode,
        "logits_processors": info.logits_processors,
        "max_model_len": info.max_model_len,
        "chat_template": hashlib.sha256(templates.encode()).hexdigest()[:16],
        "parse_control_tokens": tokenizer.parse_control_tokens,
    }
