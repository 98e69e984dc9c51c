"""How a reward function is called: as trueroll, verl or TRL calls one. Its parameters' names tell which."""

import inspect
import json
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from trueroll.collect.tasks import REQUEST
from trueroll.core import DataError, RequestError
from trueroll.core.items import Json
from trueroll.rollouts.jsonfile import dumps

Verdict = tuple[float | None, Json]  # The reward, and further keys for the row.

_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERL_BATCH = ("data_sources", "solution_strs", "ground_truths", "extra_infos")
_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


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


@dataclass(frozen=True)
class Convention:
    name: str
    values: Callable[[Attempt], Json]  # What the function is offered of one attempt, by name.
    keywords: Collection[str] | None = None  # The names that it takes. None: it takes the values in order.
    takes_any: bool = False  # It has **kwargs.
    is_batched: bool = False  # It takes a list of each value, and returns a list of rewards.
    columns: Collection[str] = ()  # The task's columns that it cannot do without.

    def check(self, task: Json) -> None:
        """Refuse a task that lacks what the function needs."""
        if self.name == "verl" and _ground_truth(task) is None and "reward_model" not in task:
            raise DataError("it has no reward_model.ground_truth or answer, which a verl reward is given")
        for name in self.columns:
            if name not in task:
                columns = ", ".join(key for key in task if key != REQUEST)[:200] or "none"
                raise DataError(f"the TRL reward needs the column {name!r}, and the task's are: {columns}")

    def score(self, function: Callable[..., Any], attempts: list[Attempt]) -> Any:
        """A verdict for each attempt, or a coroutine that gives them. Only a batch has more than one."""
        logged: Json = {}
        rows = [self.values(attempt) for attempt in attempts]
        offered = {name: [row[name] for row in rows] for name in rows[0]} if self.is_batched else rows[0]
        if self.name == "TRL":
            offered |= _trainer_hooks(logged, len(attempts))
        if self.keywords is None:
            result = function(*offered.values())
        else:
            names = offered if self.takes_any else offered.keys() & self.keywords
            result = function(**{name: offered[name] for name in names})

        def verdicts(result: Any) -> list[Verdict]:
            results = _checked_list(result, len(attempts)) if self.is_batched else [result]
            notes = {"reward_extra_info": _as_json(logged)} if logged else {}
            return [(reward, extra | notes) for reward, extra in map(verdict, results)]

        async def awaited() -> list[Verdict]:
            return verdicts(await result)

        return awaited() if inspect.isawaitable(result) else verdicts(result)


def _own_values(attempt: Attempt) -> Json:
    return {"reply": attempt.reply, "task": attempt.task}


OWN = Convention("(reply, task)", _own_values)


def convention_of(function: Callable[..., Any], name: str) -> Convention:
    try:
        signature = inspect.signature(function)
    except ValueError:  # Written in C.
        return OWN
    convention = None if inspect.isclass(function) else _fitting_convention(signature)
    if convention is None:
        raise RequestError(
            f"--reward {name} takes {signature}. Name a function of (reply, task), of verl's (data_source, "
            "solution_str, ground_truth, extra_info) or of TRL's (completions, **kwargs)."
        )
    return convention


def _fitting_convention(signature: inspect.Signature) -> Convention | None:
    parameters = signature.parameters.values()
    named = [spec for spec in parameters if spec.kind not in (spec.VAR_POSITIONAL, spec.VAR_KEYWORD)]
    names = [spec.name for spec in named]
    required = {spec.name for spec in named if spec.default is spec.empty}
    takes_any = any(spec.kind is spec.VAR_KEYWORD for spec in parameters)
    takes_two = _takes_two(signature)
    if names[1:2] == ["task"] and takes_two:
        return OWN
    if "completions" in names or "completion_ids" in names:
        annotation = signature.parameters["completions"].annotation if "completions" in names else ""
        values = partial(_trl_values, str(annotation).lower().replace("typing.", ""))
        columns = sorted(required.difference(_TRL))
        return Convention("TRL", values, names, takes_any, is_batched=True, columns=columns)
    if names[1:2] == ["ground_truth"] and takes_two:
        return Convention("verl", _verl_scorer_values)
    if "solution_str" in names and required.issubset(_VERL):
        return Convention("verl", partial(_verl_values, _VERL), names, takes_any)
    if "solution_strs" in names and required.issubset(_VERL_BATCH):
        return Convention("verl", partial(_verl_values, _VERL_BATCH), names, takes_any, is_batched=True)
    return OWN if takes_two else None


def _takes_two(signature: inspect.Signature) -> bool:
    try:
        signature.bind("reply", "task")
    except TypeError:
        return False
    return True


def _verl_values(names: tuple[str, ...], attempt: Attempt) -> Json:
    task = attempt.task
    added_by_verl: Json = {"num_turns": None, "rollout_reward_scores": {}}
    extra_info = added_by_verl | (task.get("extra_info") or {})
    values = task.get("data_source"), attempt.completion_text, _ground_truth(task), extra_info
    return dict(zip(names, values, strict=True))


def _verl_scorer_values(attempt: Attempt) -> Json:
    """verl's scorers for single data sets take the text, under any name, and then `ground_truth`."""
    return {"text": attempt.completion_text, "ground_truth": _ground_truth(attempt.task)}


def _trl_values(annotation: str, attempt: Attempt) -> Json:
    """A completion has the prompt's form, unless the annotation of `completions` names another."""
    prompt = attempt.prompt
    if isinstance(prompt, str) and "[list[" in annotation:
        prompt = [{"role": "user", "content": prompt}]
    as_text = isinstance(prompt, str) or annotation == "list[str]"
    completion = attempt.completion_text if as_text else attempt.completion
    columns = {name: value for name, value in attempt.task.items() if name != REQUEST}
    return columns | {"prompts": prompt, "completions": completion, "completion_ids": attempt.completion_ids}


def _trainer_hooks(logged: Json, count: int) -> Json:
    def log_extra(column: str, values: Any) -> None:
        logged[column] = _checked_list(values, count)[0]

    def log_metric(name: str, value: Any) -> None:
        logged[name] = value

    return {"trainer_state": None, "log_extra": log_extra, "log_metric": log_metric}


def _ground_truth(task: Json) -> Any:
    spec = task.get("reward_model")
    return spec["ground_truth"] if isinstance(spec, dict) and "ground_truth" in spec else task.get("answer")


def _checked_list(results: Any, count: int) -> Any:
    if isinstance(results, str | Mapping) or not hasattr(results, "__len__") or len(results) != count:
        raise DataError(f"the reward gave {results!r:.60}; return a list of one entry for each completion")
    return results
