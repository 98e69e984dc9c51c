"""Rewards for a rollout: a built-in rule, or the user's `module:function`."""

import inspect
import json
import math
import operator
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from importlib.util import find_spec
from typing import Any

from trueroll.collect.answers import kind_of, matches
from trueroll.collect.answers.quantities import as_quantity, plain_characters, plain_text, quantities
from trueroll.collect.answers.statements import final_statement, gold_answer
from trueroll.collect.answers.text import whole_words
from trueroll.collect.calls import RolloutCalls, SignalUseError, load_object, without_signals
from trueroll.collect.conventions import OWN, Attempt, Verdict, convention_of, verdict
from trueroll.collect.processes import RewardProcesses
from trueroll.collect.ranking import RankingCheck
from trueroll.collect.tasks import REQUEST
from trueroll.core import DataError, MissingExtraError, RequestError
from trueroll.core.items import Json, to_messages
from trueroll.core.params import refusal
from trueroll.rollouts.reading import last_text

# What stands for a number in some locale or spreadsheet. As text, it would match no reply.
_ALMOST_NUMBER = re.compile(
    r"""[-+–]?\d{1,3}(?:[.\s'’]\d{3})+(?:[.,]\d+)?  # 1.000.000, 1 234,5
    | [-+–]?\d+,\d+ | \(\d+(?:\.\d+)?\) | \d[\d.,]*- | –\d[\d.,]*  # 3,5, (7), 7-
    | \#(?:N/A|[A-Z/0]+[!?]) | NaN | nan""",
    re.VERBOSE,
)
_LONGEST_TEXT_ANSWER = 40  # In words. A longer cell is a worked solution, which no reply would repeat.


def exact(reply: str, answer: str) -> bool:
    return unicodedata.normalize("NFC", reply).strip() == unicodedata.normalize("NFC", answer).strip()


def contains(reply: str, answer: str) -> bool:
    return bool(whole_words(plain_characters(answer.casefold())).search(plain_characters(reply.casefold())))


def last_number(reply: str, answer: str) -> bool:
    numbers, gold = quantities(plain_text(reply)), as_quantity(gold_answer(answer))
    return bool(numbers) and gold is not None and gold.equals(numbers[-1])


_RULES: dict[str, Callable[[str, str], bool]] = {
    "exact": exact,
    "contains": contains,
    "last-number": last_number,
}


def _answers(task: Json) -> list[str]:
    """A list of answers means that any of them is right."""
    given = task.get("answer")
    values = [] if given is None else given if isinstance(given, list) else [given]
    return [spelling for value in values for spelling in _spellings(value)]


def _spellings(value: object) -> list[str]:
    """A JSON number keeps no spelling: 0.00002 is read as 2e-05, and 18 in a column of floats as 18.0."""
    if isinstance(value, str) and value.strip():
        return [value]
    if isinstance(value, int):
        return [json.dumps(value)]
    if isinstance(value, float) and math.isfinite(value):
        return [f"{Decimal(repr(value)).normalize():f}", repr(value)]
    raise DataError(
        f"the answer is {value!r:.60}, but a built-in reward needs text, a number or a list of those "
        "(--reward module:function takes anything)"
    )


class Rule:
    """A built-in reward: 1 if the reply has the task's answer, else 0."""

    def __init__(self, name: str) -> None:
        self.name = name.replace("_", "-")
        if self.name not in ("auto", *_RULES, "math-verify"):
            raise RequestError(
                f"--reward is {name!r}; set it to auto, {', '.join(_RULES)}, math-verify or module:function."
            )
        if self.name == "math-verify" and find_spec("math_verify") is None:
            raise MissingExtraError("--reward math-verify", "math")
        self.finds_marks = self.name in ("auto", "math-verify")
        self._kinds: set[str] = set()  # Of the answers that were checked.
        function = "same_expression" if self.name == "auto" else "verify_reply"
        self.processes = RewardProcesses(f"trueroll.collect.math_worker:{function}")

    @property
    def description(self) -> str:
        kinds = ", ".join(sorted(self._kinds)).replace("expression", "expression by math-verify")
        return f"auto (final answer: {kinds})" if kinds else self.name

    def check(self, task: Json) -> None:
        """Refuse an answer that no reply could match."""
        for answer in _answers(task):
            gold = gold_answer(answer)
            if self.name == "last-number" and as_quantity(gold) is None:
                raise DataError(f"the answer is {answer!r:.40}, and last-number needs a number like 1234.5")
            if self.name == "auto":
                self._check_kind(gold)

    def _check_kind(self, gold: str) -> None:
        kind = kind_of(gold)
        if kind != "number" and _ALMOST_NUMBER.fullmatch(gold):
            raise DataError(
                f"the answer {gold!r:.40} may stand for a number; write numbers as in -1234.5, or give "
                "--reward contains if it is text"
            )
        if len(re.findall(r"(?<!\S)[^\W\d]{2,}", gold)) > _LONGEST_TEXT_ANSWER:
            raise DataError(
                f"the answer {gold!r:.40} is a long text with no final answer in \\boxed{{}} or after ####; "
                "mark one, or give a --reward, or another --answer-column (none takes no answer)"
            )
        if kind == "expression" and kind not in self._kinds and find_spec("math_verify") is None:
            raise MissingExtraError(f"Comparing replies with the answer {gold!r:.40}", "math")
        self._kinds.add(kind)

    async def score(self, reply: str, task: Json, timeout: float) -> Verdict:
        answers = _answers(task)
        if not answers:
            return verdict(None)
        right = await self._is_right(reply, answers, task, timeout)
        if self.name != "auto":
            return verdict(right)
        return float(right), {"reward_extra_info": {"unmarked": not final_statement(reply).marked}}

    async def _is_right(self, reply: str, answers: list[str], task: Json, timeout: float) -> bool:
        if self.name in _RULES:
            return any(_RULES[self.name](reply, answer) for answer in answers)
        golds = list(map(gold_answer, answers))
        for_math_verify = [gold for gold in golds if self.name != "auto" or kind_of(gold) == "expression"]
        # The last user message. Those before it may be worked examples, with numbers of their own.
        prompt = last_text(to_messages(task[REQUEST]["input"]), "user")
        if any(matches(reply, gold, prompt) for gold in golds if gold not in for_math_verify):
            return True
        if not for_math_verify:
            return False
        return bool(await self.processes.call(operator.call, reply, for_math_verify, timeout=timeout))


def _name_of(function: Any) -> str:
    if not callable(function):
        raise refusal("reward", function, "a function, module:function or the name of a built-in reward")
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}"


class RewardFunction:
    """The user's function. A plain one runs in a reward process, unless it needs this process's state."""

    def __init__(self, reward: str | Callable[..., Any], beside_environment: bool = False) -> None:
        """`reward` is `module:function`, or the function itself, which no other process could load."""
        self._is_named = isinstance(reward, str)
        self.name = name = reward if isinstance(reward, str) else _name_of(reward)
        self._function = load_object(name, "--reward") if isinstance(reward, str) else reward
        self._convention = convention_of(self._function, name)
        self.description = f"{name}, called as {self._convention.name}"
        self.processes = RewardProcesses(name)
        self._ranking_check = RankingCheck(name)
        # It may read what the environment left in a global. verl's and TRL's know of no environment.
        self._on_thread = not self._is_named or (beside_environment and self._convention is OWN)

    def check(self, task: Json) -> None:
        self._convention.check(task)

    async def score(self, attempt: Attempt, calls: RolloutCalls) -> Verdict:
        [(reward, extra)] = await self._call([attempt], calls)
        if self._convention.is_batched:
            await self._ranking_check.observe(attempt, reward, partial(self._call, calls=calls))
        return reward, extra

    async def _call(self, attempts: list[Attempt], calls: RolloutCalls) -> list[Verdict]:
        function, score = self._function, self._convention.score
        if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
            return await calls.wait(score(function, attempts), self.name)
        if self._on_thread:
            try:
                return await calls.call(without_signals(score, self.name), function, attempts)
            except SignalUseError:
                if not self._is_named:
                    raise
                self._on_thread = False
        return await self.processes.call(score, attempts, timeout=calls.timeout)
