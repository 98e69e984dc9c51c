"""How a reward function is called: as trueroll, verl or TRL calls one. Its parameters' names tell which."""

import inspect
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from trueroll.collect.tasks import REQUEST
from trueroll.core import DataError, RequestError
from trueroll.core.items import Json
from trueroll.rollouts.jsonfile import dumps

Verdict = tuple[float | None, Json]  # The reward, and further keys for the row.


@dataclass(frozen=True)
class Attempt:
    """What a reward may see of one rollout."""

    task: Json
    prompt: str | list[Json]  # Text, if the task file had text.
    reply: str  # The last one, without its reasoning.
    completion: list[Json]  # The messages after the prompt, with their reasoning left in the text.
    completion_text: str
    completion_ids: list[int]


def verdict(result: Any) -> Verdict:
    extra: Json = {}
    if isinstance(result, Mapping) and "reward" in result:
        extra = _as_json(result)
        result = None if result.get("mask_sample") is True else result["reward"]
    elif isinstance(result, Mapping) and "score" in result:
        extra = {"reward_extra_info": _as_json(result)}
        result = result["score"]
    if getattr(result, "ndim", None) == 0:  # A scalar of numpy or torch.
        result = result.item()
    if result is not None and not (isinstance(result, Real) and math.isfinite(result)):
        raise DataError(
            f"the reward is {result!r:.60}; return a finite number, None or a dict with `reward` or `score`"
        )
    return None if result is None else float(result), extra


def _as_json(result: Mapping[str, Any]) -> Json:
    """So what no row can hold fails this rollout alone."""
    return json.loads(dumps(dict(result)))


class Convention:
    """trueroll's own: `function(reply, task)`."""

    name = "(reply, task)"
    is_batched = False  # Whether the function takes lists, and returns a list of rewards.

    def __init__(self, signature: inspect.Signature | None) -> None:
        parameters = signature.parameters.values() if signature else ()
        named = [spec for spec in parameters if spec.kind not in (spec.VAR_POSITIONAL, spec.VAR_KEYWORD)]
        self.names = [spec.name for spec in named]
        self.required = [spec.name for spec in named if spec.default is spec.empty]
        self.takes_any = any(spec.kind is spec.VAR_KEYWORD for spec in parameters)

    def check(self, task: Json) -> None:
        """Refuse a task that lacks what the function needs."""

    def call(self, function: Callable[..., Any], attempts: list[Attempt], logged: Json) -> Any:
        return function(attempts[0].reply, attempts[0].task)

    def score(self, function: Callable[..., Any], attempts: list[Attempt]) -> Any:
        """A verdict for each attempt, or a coroutine that gives them. Only a batch has more than one."""
        logged: Json = {}
        result = self.call(function, attempts, logged)

        def verdicts(result: Any) -> list[Verdict]:
            results = _checked_list(result, len(attempts)) if self.is_batched else [result]
            notes = {"reward_extra_info": _as_json(logged)} if logged else {}
            return [(reward, extra | notes) for reward, extra in map(verdict, results)]

        async def awaited() -> list[Verdict]:
            return verdicts(await result)

        return awaited() if inspect.isawaitable(result) else verdicts(result)

    def accepted(self, offered: Json) -> Json:
        return {name: value for name, value in offered.items() if self.takes_any or name in self.names}


class Verl(Convention):
    name = "verl"
    keywords = ("data_source", "solution_str", "ground_truth", "extra_info")

    def check(self, task: Json) -> None:
        if _ground_truth(task) is None and "reward_model" not in task:
            raise DataError("it has no reward_model.ground_truth or answer, which a verl reward is given")

    def values(self, attempt: Attempt) -> tuple[Any, ...]:
        task = attempt.task
        added_by_verl: Json = {"num_turns": None, "rollout_reward_scores": {}}
        extra_info = added_by_verl | (task.get("extra_info") or {})
        return task.get("data_source"), attempt.completion_text, _ground_truth(task), extra_info

    def call(self, function: Callable[..., Any], attempts: list[Attempt], logged: Json) -> Any:
        return function(**self.accepted(dict(zip(self.keywords, self.values(attempts[0]), strict=True))))


class VerlBatch(Verl):
    is_batched = True
    keywords = ("data_sources", "solution_strs", "ground_truths", "extra_infos")

    def call(self, function: Callable[..., Any], attempts: list[Attempt], logged: Json) -> Any:
        columns = map(list, zip(*map(self.values, attempts), strict=True))
        return function(**self.accepted(dict(zip(self.keywords, columns, strict=True))))


class VerlScorer(Verl):
    """verl's scorers for single data sets take the text, under any name, and then `ground_truth`."""

    def call(self, function: Callable[..., Any], attempts: list[Attempt], logged: Json) -> Any:
        return function(attempts[0].completion_text, _ground_truth(attempts[0].task))


class Trl(Convention):
    name = "TRL"
    is_batched = True
    keywords = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")

    def __init__(self, signature: inspect.Signature) -> None:
        super().__init__(signature)
        completions = signature.parameters.get("completions")
        annotation = str(completions.annotation).lower() if completions else ""
        self.wants_messages = "[list[" in annotation.replace("typing.", "")
        self.wants_text = annotation.replace("typing.", "") == "list[str]"

    def check(self, task: Json) -> None:
        for name in self.required:
            if name not in self.keywords and name not in task:
                columns = ", ".join(key for key in task if key != REQUEST)[:200] or "none"
                raise DataError(f"the TRL reward needs the column {name!r}, and the task's are: {columns}")

    def call(self, function: Callable[..., Any], attempts: list[Attempt], logged: Json) -> Any:
        prompt = attempts[0].prompt
        as_text = self.wants_text or (isinstance(prompt, str) and not self.wants_messages)
        if isinstance(prompt, str) and not as_text:
            prompt = [{"role": "user", "content": prompt}]

        def log_extra(column: str, values: Any) -> None:
            logged[column] = _checked_list(values, len(attempts))[0]

        names = [name for name in attempts[0].task if name != REQUEST]
        columns = {name: [attempt.task[name] for attempt in attempts] for name in names}
        given = {
            "prompts": [prompt] * len(attempts),
            "completions": [
                attempt.completion_text if as_text else attempt.completion for attempt in attempts
            ],
            "completion_ids": [attempt.completion_ids for attempt in attempts],
            "trainer_state": None,
            "log_extra": log_extra,
            "log_metric": lambda name, value: logged.update({name: value}),
        }
        return function(**self.accepted(columns | given))


def convention_of(function: Callable[..., Any], name: str) -> Convention:
    try:
        signature = inspect.signature(function)
    except ValueError:  # Written in C.
        return Convention(None)
    convention = None if inspect.isclass(function) else _fitting_convention(signature)
    if convention is None:
        raise RequestError(
            f"--reward {name} takes {signature}. Name a function of (reply, task), of verl's (data_source, "
            "solution_str, ground_truth, extra_info) or of TRL's (completions, **kwargs)."
        )
    return convention


def _fitting_convention(signature: inspect.Signature) -> Convention | None:
    own = Convention(signature)
    second, takes_two = own.names[1:2], _binds(signature, "reply", "task")
    if second == ["task"] and takes_two:
        return own
    if {"completions", "completion_ids"} & set(own.names):
        return Trl(signature) if _binds(signature, **dict.fromkeys(own.names)) else None
    if second == ["ground_truth"] and takes_two:
        return VerlScorer(signature)
    for verl in (Verl(signature), VerlBatch(signature)):
        if verl.keywords[1] in own.names and _binds(signature, **verl.accepted(dict.fromkeys(verl.keywords))):
            return verl
    return own if takes_two else None


def _binds(signature: inspect.Signature, /, *arguments: Any, **keywords: Any) -> bool:
    try:
        signature.bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def _ground_truth(task: Json) -> Any:
    spec = task.get("reward_model")
    return spec["ground_truth"] if isinstance(spec, dict) and "ground_truth" in spec else task.get("answer")


def _checked_list(results: Any, count: int) -> Any:
    if isinstance(results, str | Mapping) or not hasattr(results, "__len__") or len(results) != count:
        raise DataError(f"the reward gave {results!r:.60}; return a list of one entry for each completion")
    return results
