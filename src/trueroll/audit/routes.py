"""A server's generation routes, as the audit sees them: what it returns is read, and never repaired."""

import math
import random
import string
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from trueroll.audit.settings import FILTERS_OFF, PENALTIES_OFF
from trueroll.core import BackendError, RequestError
from trueroll.gateway.clients.connection import Connection
from trueroll.gateway.clients.dialects import (
    CHAT,
    GENERATE,
    RETURN_IDS,
    SGLANG,
    Dialect,
    output_id_lists,
    prompt_id_lists,
)
from trueroll.protocols.wire import EXCLUDED_LOGPROB

NEUTRAL = {"temperature": 1.0, **FILTERS_OFF, **PENALTIES_OFF} | {"top_k": -1}  # SGLang refuses a top_k of 0.
_NOT_OPENAI = ("top_k", "min_p", "repetition_penalty", "ignore_eos", "stop_token_ids")


class ServerRefusedError(RequestError):
    """The server answered, but not with a result."""


class ServerFaultError(ServerRefusedError):
    """The server's answer shows a fault of its own."""


class Session(Connection):
    """Counts its requests. Any error status but 401 is a refusal, which ends one check only."""

    requests = 0

    async def call(self, path: str, body: Any = None, **options: Any) -> Any:
        self.requests += 1
        return await super().call(path, body, **options)

    def error(self, status: int, body: Any, path: str = "", retry_after: str = "") -> Exception:
        if status == 401:
            return BackendError(f"{self.url} wants a valid API key (HTTP 401). Pass it with --api-key.")
        error_type = ServerFaultError if status >= 500 else ServerRefusedError
        return error_type(f"{path} answered {status}: {self.quote(body)}")


class RawSample(BaseModel, strict=True, frozen=True):
    """One sample. None is what the server left out, and a value of another type is a fault of shape."""

    ids: list[int] | None
    prompt_ids: list[int] | None = None
    logprobs: list[float] | None
    top: list[list[float]]  # Each position's best three logprobs that are not minus infinity.
    stopped: bool
    text: str | None = None
    mask: list[list[int] | None] | None = None
    drawn_logprobs: list[float] | None = None  # SGLang returns them beside its masks.
    counted: int | None = None  # Output tokens, by the server's own usage figures.
    reasoning: str | None = None

    @property
    def output(self) -> object:
        """What was sampled, for comparing two replies."""
        if self.ids is not None:
            return tuple(self.ids)
        return self.text or tuple(self.logprobs or ())


@dataclass
class Route:
    session: Session
    dialect: Dialect
    kind: str
    model: str | None
    unsupported: tuple[str, ...] = ()
    required: dict[str, Any] = field(default_factory=dict)  # Without these settings the server refuses.

    @property
    def path(self) -> str:
        return self.dialect.path

    def prompt(self, seed: int, length: int = 12) -> Any:
        """Messages, or ids that every vocabulary has, so that no tokenizer is needed."""
        if self.dialect is not CHAT:
            return random.Random(seed).choices(range(20, 200), k=length)
        letters = " ".join(random.Random(seed).choices(string.ascii_lowercase, k=length))
        return [{"role": "user", "content": f"{letters}\nWrite a story about these letters."}]

    async def samples(self, prompt: Any, *, omit: tuple[str, ...] = (), **settings: Any) -> list[RawSample]:
        """Settings have vLLM's names, and are neutral unless they are given or in `omit`."""
        defaults = NEUTRAL | {"max_tokens": 16, "ignore_eos": True, "top_logprobs": 5}
        sent = {
            name: value
            for name, value in (defaults | settings).items()
            if name not in omit and name not in self.unsupported
        }
        sent |= {name: value for name, value in self.required.items() if name not in settings}
        answer = await self.session.call(self.path, self._body(prompt, sent))
        with suppress(LookupError, TypeError, AttributeError, ValueError):
            if samples := self._read(answer):
                return samples
        raise ServerFaultError(f"{self.path} answered in a shape that its protocol does not have")

    async def sample(self, prompt: Any, **settings: Any) -> RawSample:
        return (await self.samples(prompt, **settings))[0]

    async def connect(self) -> None:
        """Find settings that the route accepts, or raise its refusal."""
        try:
            await self.sample(self.prompt(0), max_tokens=1)
        except ServerRefusedError as refusal:
            if "top_k > 0" in str(refusal):  # vLLM with --return-sampling-mask.
                self.required = {"top_k": 50}
            elif self.kind == "chat":
                self.unsupported = _NOT_OPENAI
            else:
                raise
            await self.sample(self.prompt(0), max_tokens=1)

    def _body(self, prompt: Any, settings: dict[str, Any]) -> dict[str, Any]:
        top_logprobs = settings.pop("top_logprobs")
        body = self.dialect.body(prompt, settings, top_logprobs)
        if self.dialect is SGLANG:
            if settings.get("top_k", 0) > 1:  # A mask is refused without top_k.
                body["return_sampling_mask"] = True
            return body
        return ({"model": self.model} if self.model else {}) | body | self._id_fields(settings)

    def _id_fields(self, settings: dict[str, Any]) -> dict[str, Any]:
        """What asks for token ids on OpenAI's routes."""
        if self.dialect is GENERATE or self.unsupported:
            return {}
        if self.kind != "dynamo":
            return RETURN_IDS
        if "n" in settings:  # It refuses to return the ids of several samples.
            return {}
        return {"nvext": {"extra_fields": ["completion_token_ids", "prompt_token_ids"]}}

    def _read(self, answer: Any) -> list[RawSample]:
        if self.dialect is SGLANG:
            return [_read_sglang(sample) for sample in (answer if isinstance(answer, list) else [answer])]
        return [_read_choice(answer, choice) for choice in answer["choices"]]


def _best(values: Any) -> list[float]:
    return sorted((x for x in values if x is not None and EXCLUDED_LOGPROB < x < math.inf), reverse=True)[:3]


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _read_choice(answer: Any, choice: Any) -> RawSample:
    """From OpenAI's two routes, with any server's extensions, or from vLLM's own."""
    message = choice.get("message") or {}
    scores = choice.get("logprobs") or {}
    names: Any
    logprobs: Any
    if entries := scores.get("content"):
        names = [entry.get("token") for entry in entries]
        logprobs = [entry["logprob"] for entry in entries]
        top = [_best(other["logprob"] for other in entry.get("top_logprobs") or ()) for entry in entries]
    else:
        names = scores.get("tokens")
        logprobs = scores.get("token_logprobs") or message.get("generation_log_probs")
        top = [_best((others or {}).values()) for others in scores.get("top_logprobs") or ()]
    ids = _first(*output_id_lists(answer, choice))
    if ids is None and names and all(str(name).startswith("token_id:") for name in names):
        ids = [int(name.removeprefix("token_id:")) for name in names]
    return RawSample(
        ids=ids,
        prompt_ids=_first(*prompt_id_lists(answer, choice)),
        logprobs=logprobs,
        top=top,
        stopped=choice["finish_reason"] == "stop",
        text=_first(message.get("content"), choice.get("text")),
        mask=choice.get("sampling_mask"),
        counted=(answer.get("usage") or {}).get("completion_tokens"),
        reasoning=message.get("reasoning") or message.get("reasoning_content"),
    )


def _read_sglang(sample: Any) -> RawSample:
    meta = sample["meta_info"]
    triples = meta.get("output_token_logprobs")  # Each is (logprob, id, text).
    return RawSample(
        ids=_first(sample.get("output_ids"), triples and [x[1] for x in triples]),
        logprobs=[x[0] for x in triples] if triples else None,
        top=[_best(x[0] for x in row or ()) for row in meta.get("output_top_logprobs") or ()],
        stopped=meta["finish_reason"]["type"] == "stop",
        text=sample.get("text"),
        mask=meta.get("output_token_sampling_mask"),
        drawn_logprobs=meta.get("output_token_sampling_logprobs"),
        counted=meta.get("completion_tokens"),
    )
