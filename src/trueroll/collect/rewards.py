"""Rewards for a rollout's last reply: built in, or the user's `module:function`."""

import asyncio
import json
import math
import re
import sys
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from importlib.util import find_spec
from typing import Any

from trueroll.collect.calls import Worker, load_object
from trueroll.core import DataError, MissingExtraError, RequestError
from trueroll.core.items import Json

# A minus belongs to the number unless it joins two things: "3-4" ends in 4.
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+/0*[1-9]\d*(?![.]\d)|\d+(?:\.\d+)?|(?<![\w.])\.\d+)",
    re.ASCII,
)
_SCIENTIFIC = re.compile(r"[-+]?\d+(?:\.\d+)?[eE][-+]?\d{1,3}", re.ASCII)
# What stands for a number in some locale or spreadsheet. As text, it would match no reply.
_ALMOST_NUMBER = re.compile(
    r"""[-+–]?\d{1,3}(?:[.\s'’]\d{3})+(?:[.,]\d+)?  # 1.000.000, 1 234,5
    | [-+–]?\d+,\d+ | \(\d+(?:\.\d+)?\) | \d[\d.,]*- | –\d[\d.,]*  # 3,5, (7), 7-
    | \#(?:N/A|[A-Z/0]+[!?]) | NaN | nan""",
    re.VERBOSE,
)
_PLAIN = str.maketrans("−－．’‘“”０１２３４５６７８９", "--.''\"\"0123456789")


def _value(number: str) -> Fraction:
    top, _, bottom = number.replace(",", "").partition("/")
    return Fraction(Decimal(top)) / Fraction(Decimal(bottom or 1))


def as_number(answer: str) -> Fraction | None:
    """An answer that is one number, or that ends in GSM8K's "#### number"."""
    text = answer.rpartition("####")[2].strip().translate(_PLAIN).removeprefix("+")
    return _value(text) if _NUMBER.fullmatch(text) or _SCIENTIFIC.fullmatch(text) else None


def _composed(text: str) -> str:
    """An accent is one character or two, depending on where the text was typed."""
    return unicodedata.normalize("NFC", text)


def exact(reply: str, answer: str) -> bool:
    return _composed(reply).strip() == _composed(answer).strip()


def contains(reply: str, answer: str) -> bool:
    """As whole words, in any letter case: "Paris" is not in "comparison"."""
    words = _composed(answer.casefold()).translate(_PLAIN).split()
    # Scripts from Thai on are mostly written without spaces, so their words have no edges.
    edges = [char.isalnum() and char < "\u0e00" for char in (words[0][0], words[-1][-1])]
    pattern = r"(?<!\w)" * edges[0] + r"\s+".join(map(re.escape, words)) + r"(?!\w)" * edges[1]
    return re.search(pattern, _composed(reply.casefold()).translate(_PLAIN)) is not None


def last_number(reply: str, answer: str) -> bool:
    numbers = _NUMBER.findall(reply.translate(_PLAIN))
    return bool(numbers) and _value(numbers[-1]) == as_number(answer)


def auto(reply: str, answer: str) -> bool:
    return (contains if as_number(answer) is None else last_number)(reply, answer)


_RULES: dict[str, Callable[[str, str], bool]] = {
    "auto": auto,
    "exact": exact,
    "contains": contains,
    "last-number": last_number,
}


def _is_answer(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, str | int) and bool(str(value).strip())


def _answers(task: Json) -> list[str]:
    """A list of answers means that any of them is right."""
    given = task.get("answer")
    values = [] if given is None else given if isinstance(given, list) else [given]
    if not all(map(_is_answer, values)):
        raise DataError(
            f"the answer is {given!r:.60}, but a built-in reward needs text, a number or a list of those "
            "(--reward module:function takes anything)"
        )
    return [value if isinstance(value, str) else json.dumps(value) for value in values]


class Reward:
    """`name` is a built-in, or `module:function` for a `function(reply, task)`."""

    def __init__(self, name: str) -> None:
        self._function = load_object(name, "--reward") if ":" in name else None
        self.name = name if self._function else name.replace("_", "-")
        self.needs_answer = self._function is None
        self._math = _MathVerify() if self.name == "math-verify" else None
        if self.needs_answer and self._math is None and self.name not in _RULES:
            raise RequestError(
                f"--reward is {name!r}; set it to {', '.join(_RULES)}, math-verify or module:function."
            )

    def check(self, task: Json) -> None:
        """Refuse an answer that no reply could match."""
        for answer in _answers(task) if self.needs_answer else ():
            if as_number(answer) is not None:
                continue
            if self.name == "last-number":
                raise DataError(f"the answer is {answer!r:.40}, and last-number needs a number like 1234.5")
            if self.name == "auto" and _ALMOST_NUMBER.fullmatch(answer.strip()):
                raise DataError(
                    f"the answer {answer!r:.40} may stand for a number; write numbers as in -1234.5, or give "
                    "--reward contains if it is text"
                )

    async def __call__(self, reply: str, task: Json, worker: Worker) -> Any:
        if self._function is not None:
            return await worker.call(self._function, reply, task)
        if not (answers := _answers(task)):
            return None
        if self._math is not None:
            return await self._math.verify(reply, answers)
        return any(_RULES[self.name](reply, answer) for answer in answers)

    async def aclose(self) -> None:
        if self._math is not None:
            await self._math.aclose()


class _MathVerify:
    """math-verify times itself out with signals, so it needs the main thread of a process of its own."""

    def __init__(self) -> None:
        if find_spec("math_verify") is None:
            raise MissingExtraError("--reward math-verify", "math")
        self._lock = asyncio.Lock()
        self._process: Any = None

    async def verify(self, reply: str, answers: list[str]) -> bool:
        async with self._lock:
            if self._process is None:
                command = (sys.executable, "-P", "-m", "trueroll.collect.math_worker")
                pipe = asyncio.subprocess.PIPE
                self._process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
            try:
                self._process.stdin.write(json.dumps([reply, answers]).encode() + b"\n")
                verdict = json.loads(await asyncio.wait_for(self._process.stdout.readline(), 120))
            except BaseException:
                await self.aclose()  # Its next line would answer the wrong question.
                raise
        if verdict is None:
            raise DataError(f"math-verify cannot parse the answer {answers[0]!r:.60}")
        return verdict

    async def aclose(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            if process.returncode is None:
                process.kill()
            await process.communicate()
