"""Sampling settings. Every default is neutral; a model's generation_config.json never changes one."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import repeat
from numbers import Integral, Real
from typing import Any, Literal, Self, get_args

from trueroll.core.errors import RequestError

# vLLM's four modes, and SGLang's: after penalties, bias and temperature, but before the filters.
LogprobsMode = Literal[
    "raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits", "unfiltered_logprobs"
]
# Whose meaning the settings have: the order of the filters, and the order and scope of the penalties.
Convention = Literal["vllm", "sglang"]

_FLOAT32_MAX = 3.4e38
# name: (the test, the allowed range in words)
_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "temperature": (lambda x: x == 0 or 1e-6 <= x <= 1e6, "0 (greedy) or a number from 1e-6 to 1e6"),
    "top_p": (lambda x: 0 < x <= 1, "a number above 0 and at most 1 (1 is off)"),
    "min_p": (lambda x: 0 <= x <= 1, "a number from 0 (off) to 1"),
    "repetition_penalty": (lambda x: 1e-6 <= x <= 1e6, "a number from 1e-6 to 1e6 (1 is off)"),
    "frequency_penalty": (lambda x: -2 <= x <= 2, "a number from -2 to 2"),
    "presence_penalty": (lambda x: -2 <= x <= 2, "a number from -2 to 2"),
}
# name: (lowest, highest, whether None is allowed)
_INTEGERS: dict[str, tuple[int, int, bool]] = {
    "n": (1, 2**16, False),
    "max_tokens": (0, 2**63 - 1, True),
    "min_tokens": (0, 2**31 - 1, False),
    "top_k": (-1, 2**63 - 1, False),
    "seed": (-(2**63), 2**64 - 1, True),
    "logprobs": (-1, 2**31 - 1, True),
    "prompt_logprobs": (-1, 2**31 - 1, True),
    "prompt_logprobs_start": (0, 2**31 - 1, False),
}


def refusal(name: str, value: object, wanted: str) -> RequestError:
    shown = repr(value)
    shown = shown if len(shown) <= 80 else shown[:77] + "..."
    return RequestError(f"{name} is {shown}; set it to {wanted}.", name)


def check_choice(name: str, value: object, choices: Any) -> None:
    """`choices` is a Literal of strings."""
    if value not in get_args(choices):
        raise refusal(name, value, " or ".join(get_args(choices)))


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def token_id_tuple(name: str, values: Any) -> tuple[int, ...]:
    """`values` as plain non-negative ints. Floats, booleans and strings are refused, never coerced."""
    if type(values) not in (tuple, list) and (
        isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable)
    ):
        raise refusal(name, values, "a list of token ids")
    ids = tuple(values)
    if set(map(type, ids)) <= {int} and min(ids, default=0) >= 0:
        return ids
    for value in ids:
        if not is_integer(value) or value < 0:
            raise RequestError(f"{name} holds {value!r:.80}; use token ids, whole numbers from 0.", name)
    return tuple(map(int, ids))


def _number(value: object) -> float:
    """NaN, which passes no range test, for anything but a real number."""
    if type(value) is float:
        return value
    if isinstance(value, Real) and not isinstance(value, bool):
        try:
            return float(value)
        except OverflowError:
            pass
    return math.nan


@dataclass(frozen=True)
class Grammar:
    """Structured output. `spec` is JSON text for `json_schema` and `choice` (a list of strings)."""

    kind: Literal["json_schema", "regex", "choice", "lark"]
    spec: str

    @property
    def notation(self) -> str:
        """Its kind, or "gbnf": vLLM and SGLang take that in the field that also takes Lark."""
        is_gbnf = self.kind == "lark" and re.search(r"(?m)^[ \t]*root\s*::=", self.spec)
        return "gbnf" if is_gbnf else self.kind

    def choice_regex(self) -> str:
        """What matches any one of a `choice`'s strings."""
        try:
            choices = json.loads(self.spec)
        except (ValueError, RecursionError):
            choices = None
        if not (choices and isinstance(choices, list) and all(isinstance(text, str) for text in choices)):
            raise refusal("grammar", self.spec, "a JSON list of one or more strings, since it is a choice")
        return "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text) for text in choices)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    n: int = 1
    max_tokens: int | None = None  # None: the room left in the context. 0: score the prompt only.
    min_tokens: int = 0
    seed: int | None = None  # None: a random one, which the result reports.

    temperature: float = 1.0
    top_k: int = 0  # 0 and -1 are off, as is the vocabulary size or more.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    banned_token_ids: Sequence[int] = ()  # Their logits are -inf. A prompt with images bans the placeholders.
    grammar: Grammar | None = None
    convention: Convention = "vllm"
    extra_args: Mapping[str, Any] | None = None  # For logits processors.

    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False  # The model's EOS ids only: stop_token_ids still stop.
    include_stop_str_in_output: bool = False  # This and the next change text, never ids.
    skip_special_tokens: bool = True

    logprobs_mode: LogprobsMode | None = None  # None: the backend's own.
    logprobs: int | None = None  # Alternatives per token, -1 for all. The drawn token's always comes back.
    prompt_logprobs: int | None = None  # Likewise for the prompt; None does not score it.
    prompt_logprobs_start: int = 0  # Prompt positions up to and including this one are not scored.
    logprob_token_ids: Sequence[int] = ()  # Also score these ids at each scored position.
    return_sampling_mask: bool = True
    return_mask_logprobs: bool = False  # Also the logprob of every id in each mask.

    def __post_init__(self) -> None:
        for name, value in (self._checked_numbers() | self._checked_collections()).items():
            object.__setattr__(self, name, value)
        for name in _FLAGS:
            if not isinstance(getattr(self, name), bool):
                raise refusal(name, getattr(self, name), "true or false")
        check_choice("convention", self.convention, Convention)
        if self.logprobs_mode is not None:
            check_choice("logprobs_mode", self.logprobs_mode, LogprobsMode)
        if self.extra_args is not None and not isinstance(self.extra_args, Mapping):
            raise refusal("extra_args", self.extra_args, "an object of named arguments")
        if self.grammar is not None and not isinstance(self.grammar, Grammar):
            raise refusal("grammar", self.grammar, "a Grammar(kind, spec)")

    def _checked_numbers(self) -> dict[str, Any]:
        checked: dict[str, Any] = {}
        for name, (in_range, wanted) in _RANGES.items():
            checked[name] = _number(getattr(self, name))
            if not in_range(checked[name]):
                raise refusal(name, getattr(self, name), wanted)
        for name, (low, high, optional) in _INTEGERS.items():
            value = getattr(self, name)
            if value is None and optional:
                continue
            if not is_integer(value) or not low <= value <= high:
                raise refusal(name, value, f"a whole number from {low} to {high}")
            checked[name] = int(value)
        checked["top_k"] = max(checked["top_k"], 0)
        return checked

    def _checked_collections(self) -> dict[str, Any]:
        checked: dict[str, Any] = {
            name: () if (ids := getattr(self, name)) is None else token_id_tuple(name, ids)
            for name in ("banned_token_ids", "stop_token_ids", "logprob_token_ids")
        }
        if self.allowed_token_ids is not None:
            checked["allowed_token_ids"] = token_id_tuple("allowed_token_ids", self.allowed_token_ids)
            if not checked["allowed_token_ids"]:
                raise refusal("allowed_token_ids", [], "at least one id, or leave it out")
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop or ()
        if not isinstance(stop, Sequence) or not all(map(isinstance, stop, repeat(str))) or not all(stop):
            raise refusal("stop", self.stop, "a list of non-empty strings")
        bias = self.logit_bias or {}
        if not isinstance(bias, Mapping) or not all(abs(_number(x)) <= _FLOAT32_MAX for x in bias.values()):
            raise refusal("logit_bias", bias, "a map from token ids to finite numbers")
        biased = token_id_tuple("logit_bias", list(bias))
        checked["logit_bias"] = dict(zip(biased, map(float, bias.values()), strict=True))
        return checked | {"stop": tuple(stop)}

    def with_settings(self, **settings: Any) -> Self:
        """As `dataclasses.replace`, which checks every setting again even if none has changed."""
        is_same = all(getattr(self, name) == value for name, value in settings.items())
        return self if is_same else replace(self, **settings)

    def banning(self, token_ids: Iterable[int]) -> Self:
        return self.with_settings(banned_token_ids=tuple(sorted({*self.banned_token_ids, *token_ids})))

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    def has_filter(self, vocab_size: int) -> bool:
        """Whether tokens are drawn from a subset of the vocabulary, so that each has a mask."""
        truncated = self.greedy or 0 < self.top_k < vocab_size or self.top_p < 1 or self.min_p > 0
        return truncated or self.allowed_token_ids is not None or self.grammar is not None

    @property
    def has_penalty(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0

    @property
    def is_constrained(self) -> bool:
        """Whether a setting changes the logits ahead of the temperature."""
        limits = (
            self.allowed_token_ids,
            self.banned_token_ids,
            self.logit_bias,
            self.min_tokens,
            self.grammar,
        )
        return self.has_penalty or any(limits)

    def id_lists(self) -> dict[str, Any]:
        """The settings that name token ids."""
        names = ("logit_bias", "allowed_token_ids", "banned_token_ids", "stop_token_ids", "logprob_token_ids")
        return {name: getattr(self, name) or () for name in names}

    def to_json(self) -> dict[str, Any]:
        """The settings that differ from their defaults, as JSON values."""
        data = {
            spec.name: list(value) if isinstance(value, tuple) else value
            for spec in fields(self)
            if (value := getattr(self, spec.name)) != getattr(_NEUTRAL, spec.name)
        }
        if self.logit_bias:
            data["logit_bias"] = {str(token): bias for token, bias in self.logit_bias.items()}
        if self.grammar:
            data["grammar"] = {"kind": self.grammar.kind, "spec": self.grammar.spec}
        return data

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """The inverse of `to_json`. A null is an absent key; an unknown key is refused."""
        given = {name: value for name, value in data.items() if value is not None}
        if unknown := sorted(given.keys() - cls.__dataclass_fields__.keys()):
            raise RequestError(f"Unknown sampling setting {unknown[0]!r}; remove it.", unknown[0])
        if isinstance(bias := given.get("logit_bias"), Mapping):
            given["logit_bias"] = {
                int(key) if isinstance(key, str) and re.fullmatch("[0-9]{1,19}", key) else key: value
                for key, value in bias.items()
            }
        if isinstance(grammar := given.get("grammar"), Mapping) and grammar.keys() == {"kind", "spec"}:
            given["grammar"] = Grammar(**grammar)
        return cls(**given)


_FLAGS = tuple(spec.name for spec in fields(SamplingParams) if spec.type is bool)
_NEUTRAL = SamplingParams()
