"""What all protocols share: how a JSON body is read, and how an error is described."""

import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, model_validator

from trueroll.core import (
    ContextLengthError,
    MissingExtraError,
    ModelError,
    OverloadedError,
    RequestError,
    TruerollError,
)

Json = dict[str, Any]
# An id, a salt or a label. It is copied for each prompt of a batch, or into each chunk of a stream.
Name = Annotated[str, Field(max_length=4096)]
_Entry = TypeVar("_Entry")
MessageList = Annotated[list[_Entry], Field(max_length=2**14)]  # A conversation's messages or items.
LONGEST_LIST = 2**22
_TYPE_NAME = re.compile(r"\[|^[A-Z]|^(constrained-)?(str|int|float|bool)$")
_WIDE_ROW = 256  # Ids.

# JSON has no -inf. vLLM and OpenAI write this for an id that the distribution excludes.
EXCLUDED_LOGPROB = -9999.0


def wire_logprob(value: float) -> float:
    """A finite value as it is, even below -9999; anything else as EXCLUDED_LOGPROB."""
    return value if value - value == 0 else EXCLUDED_LOGPROB


def wire_logprobs(values: Sequence[float]) -> Sequence[float]:
    total = sum(values)  # It is finite only if all of them are.
    return values if total - total == 0 else list(map(wire_logprob, values))


def split_rows(flat: Any, offsets: NDArray[np.int64]) -> list[Any]:
    return [flat[start:end] for start, end in pairwise(offsets.tolist())]


def id_rows(ids: NDArray[np.int32], offsets: NDArray[np.int64]) -> list[Any] | orjson.Fragment:
    """A mask's rows for a reply. An array for each short row would cost more than to write its ids."""
    widths = np.diff(offsets)
    if not len(widths) or widths.min() == 0 or widths.mean() > _WIDE_ROW:
        return split_rows(ids, offsets)
    # The rows [4, 9] and [7] are written as [4,9,-1,7], and that becomes [[4,9],[7]].
    text = orjson.dumps(np.insert(ids, offsets[1:-1], -1), option=orjson.OPT_SERIALIZE_NUMPY)
    return orjson.Fragment(b"[%s]" % text.replace(b",-1,", b"],["))


def _failing_fast(schema: Any) -> Any:
    """Bounds each list and map, and stops at its first bad member, or millions would make as many errors."""
    if isinstance(schema, dict) and schema.get("type") in ("list", "dict"):
        schema["fail_fast"] = True
        schema.setdefault("max_length", LONGEST_LIST)
    if isinstance(schema, dict | list | tuple):
        for child in schema.values() if isinstance(schema, dict) else schema:
            _failing_fast(child)
    return schema


class Wire(BaseModel):
    """A JSON object of a request. Types are never coerced, a null is an absent key, unknown keys pass."""

    model_config = ConfigDict(strict=True, protected_namespaces=())

    # Upstream's fields that would change the output and that we lack, each with the way out. They are
    # refused unless empty or false. Subclasses add to those of their bases; an empty remedy lifts one.
    refused: ClassVar[Mapping[str, str]] = {}
    # The few fields whose null has a meaning of its own.
    nullable: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **config: Any) -> None:
        super().__init_subclass__(**config)
        cls.refused = dict(ChainMap(*(vars(base).get("refused", {}) for base in cls.__mro__)))

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return _failing_fast(handler(source))

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name in sorted(cls.refused.keys() & data.keys()):
            if data[name] and cls.refused[name]:
                raise RequestError(f"{name} is not supported; {cls.refused[name]}.", name)
        given = {name: value for name, value in data.items() if value is not None or name in cls.nullable}
        if cls.model_config.get("extra") == "forbid" and (unknown := given.keys() - cls.model_fields.keys()):
            name = min(unknown)[:80]
            raise RequestError(f"{name} is an unknown field; use one of {', '.join(cls.model_fields)}.", name)
        return given


def schema_refusal(findings: Sequence[Any], skip: int = 0) -> RequestError:
    """The most telling of pydantic's findings, without its input and the first `skip` steps of its path."""
    for finding in findings:
        if isinstance(ours := finding.get("ctx", {}).get("error"), RequestError):
            return ours
    finding = max(findings, key=lambda found: (found["type"].endswith("too_long"), len(found["loc"])))
    # A union's members appear in the path under their type's name.
    path = [str(part)[:80] for part in finding["loc"][skip:] if not _TYPE_NAME.search(str(part))]
    name = ".".join(path) or "The body"
    return RequestError(f"{name}: {finding['msg'][:300]}.", name)


class StatusError(RequestError):
    """A refusal whose HTTP status is not 400."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message, param)
        self.status = status


@dataclass(frozen=True)
class Fault:
    """An error as every protocol's error body needs it."""

    status: int
    message: str
    param: str | None = None
    overflow: ContextLengthError | None = None

    @classmethod
    def of(cls, error: Exception) -> "Fault":
        if isinstance(error, ContextLengthError):
            return cls(400, str(error), error.param, error)
        if isinstance(error, RequestError | ModelError | MissingExtraError):
            param = getattr(error, "param", None)
            return cls(getattr(error, "status", 400), not_overflow(str(error)), param and not_overflow(param))
        if isinstance(error, TruerollError):
            return cls(503 if isinstance(error, OverloadedError) else 500, str(error))
        return cls(500, f"The server failed with {type(error).__name__}; its log has the details.")


def not_overflow(text: str) -> str:
    """NeMo Gym scores any 400 that holds one of two phrases as a truncated rollout, so respell them."""
    return text.replace("max_tokens", "max-tokens").replace("context length", "context-length")
