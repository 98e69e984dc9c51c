"""The model's side of a task: messages in, recorded turns out."""

import asyncio
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

from trueroll.chat import Tokenizer, add_text, next_prompt
from trueroll.chat.turn import ChatTurn
from trueroll.collect.options import RunOptions
from trueroll.collect.tasks import Task
from trueroll.collect.timeouts import loop_use
from trueroll.core import BackendError, BackendInfo, Request, Sample
from trueroll.core.items import Json, to_chat_tools
from trueroll.core.messages import read_message
from trueroll.core.parts import holds_image
from trueroll.rollouts import Turn


class Reply(NamedTuple):
    turn: Turn
    message: Json
    sample: Sample


class Sampler(Protocol):
    """The part of a Backend that a policy uses."""

    @property
    def info(self) -> BackendInfo: ...

    async def complete(self, request: Request) -> list[Sample]: ...


def turn_seed(run_seed: int, task_index: int, turn: int, own_seed: int | None = None) -> int:
    """The repeat is no part of it: it is the sample index, so a task's repeats can be one request."""
    key = f"{run_seed}/{task_index}/{turn}" + ("" if own_seed is None else f"/{own_seed}")
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "big") >> 1


def affinity_key(run: RunOptions, task: Task) -> str:
    """A task's rollouts share their first prompt, so they share an upstream."""
    return f"{run.seed}/{task.index}"


class Policy:
    def __init__(
        self, backend: Sampler, tokenizer: Tokenizer, run: RunOptions, task: Task, tools: Sequence[Json]
    ) -> None:
        """`tools` are the environment's. They join the task's own, which win where names are equal."""
        self._backend, self.tokenizer, self.run, self.task = backend, tokenizer, run, task
        self._prefill, self._environment_tools = task.prefill, tools
        declared = to_chat_tools([*tools, *task.request.get("tools", ())])
        self.tools = {tool["function"]["name"]: tool for tool in declared}
        self._call = replace(task.options.call, tools=list(self.tools.values()))
        self._params = replace(task.options.params, **{"convention": backend.info.convention, **run.sampling})

    def on(self, task: Task) -> "Policy":
        """For the task as an environment's `reset` has completed it."""
        return Policy(self._backend, self.tokenizer, self.run, task, self._environment_tools)

    async def reply(
        self, messages: list[Json], repeats: range, parent: Turn | None = None, new: int = 0
    ) -> list[Reply]:
        """One reply per repeat, from one request. The last `new` messages came after the parent's reply."""
        assert self.run.seed is not None
        if self._prefill is None:
            call = replace(self._call, messages=messages)
        elif parent is None:
            call = replace(self._call, messages=messages, continue_final_message=True)
        else:
            end = len(self.task.messages)
            joined = read_message(self._prefill).continued_by(read_message(messages[end]))
            call = replace(self._call, messages=[*messages[: end - 1], joined, *messages[end + 1 :]])
        number = 0 if parent is None else parent.id + 1
        seed = turn_seed(self.run.seed, self.task.index, number, self._params.seed)
        params = replace(self._params, n=len(repeats), seed=seed)
        chat = ChatTurn(call, params, self.tokenizer, self._backend.info)

        make_prompt = partial(
            next_prompt,
            self.tokenizer,
            call.messages,
            call.tools,
            previous=None if parent is None else (*parent.prompt_token_ids, *parent.token_ids),
            reasoning=self.run.reasoning,
            image_limits=self.run.image_limits,
            **call.template_options(),
        )
        has_images = any(map(holds_image, messages))  # To decode them would hold up the other rollouts.
        prompt = await asyncio.to_thread(make_prompt) if has_images else make_prompt()
        request = chat.request(
            prompt.token_ids,
            prompt.prefix_length,
            images=prompt.images,
            sample_index=repeats.start,
            affinity_key=affinity_key(self.run, self.task),
            return_routed_experts=self.run.routed_experts,
        )
        samples = await self._complete(request)
        finished = [sample.index for sample in samples if sample.finish_reason in ("stop", "length")]
        if finished != list(repeats):
            raise BackendError("The backend aborted the request.")

        named = replace(request, request_id=str(seed))  # Tool-call ids derive from this name.
        replies = []
        for sample in (add_text(sample, self.tokenizer, request) for sample in samples):
            parser = chat.parser(named)
            parser.feed(sample)
            message = parser.message
            turn = Turn.of(
                sample,
                request.params,
                self._backend.info,
                reply=message,
                context=() if parent is None else messages[len(messages) - new :],
                id=number,
                parent=None if parent is None else parent.id,
                fork=prompt.fork,
                warnings=(*prompt.warnings, *chat.warnings, *parser.warnings),
            )
            replies.append(Reply(turn, message, sample))
        return replies

    async def _complete(self, request: Request) -> list[Sample]:
        """An upstream's time-out can expire while a reward blocks the loop. It is then asked again."""
        while True:
            overruns = loop_use.overruns
            try:
                return await self._backend.complete(request)
            except BackendError:
                if loop_use.overruns == overruns:
                    raise
