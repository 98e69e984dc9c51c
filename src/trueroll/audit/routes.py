"""A server's generation routes, as the audit sees them.

The gateway's clients send every setting and refuse a faulty reply. The audit needs the opposite: it leaves
settings out on purpose, and a reply that lacks something is its evidence.
"""

import math
import random
import string
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from trueroll.core import BackendError, RequestError
from trueroll.upstream.connection import Connection

NEUTRAL = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
}
_NOT_OPENAI = ("top_k", "min_p", "repetition_penalty", "ignore_eos", "stop_token_ids")
_EXCLUDED = -9999.0  # vLLM's spelling of minus infinity.


class RefusedError(RequestError):
    """The server answered, but not with a result. `broke`: by a fault of its own."""

    def __init__(self, message: str, *, broke: bool) -> None:
        super().__init__(message)
        self.broke = broke


class Session(Connection):
    """Counts its requests. Any error status but 401 is a refusal, which ends one check only."""

    requests = 0

    async def call(self, path: str, body: Any = None, *, timeout: float | None = None) -> Any:
        self.requests += 1
        return await super().call(path, body, timeout=timeout)

    def error(self, status: int, body: Any, path: str = "", retry_after: str = "") -> Exception:
        if status == 401:
            return BackendError(f"{self.url} wants a valid API key (HTTP 401). Pass it with --api-key.")
        return RefusedError(f"{path} answered {status}: {self.quote(body)}", broke=status >= 500)


@dataclass(frozen=True, kw_only=True)
class Reply:
    """One sample. None is what the server left out."""

    ids: list[int] | None
    prompt_ids: list[int] | None = None
    logprobs: list[float] | None
    top: list[list[float]]  # Each position's best three logprobs that are not minus infinity.
    stopped: bool
    text: str | None = None
    mask: list[list[int]] | None = None
    drawn_logprobs: list[float] | None = None  # SGLang returns them beside its masks.
    counted: int | None = None  # Output tokens, by the server's own usage figures.
    message: dict[str, Any] = field(default_factory=dict)

    @property
    def output(self) -> object:
        """What was sampled, for comparing two replies."""
        return self.text or tuple(self.logprobs or ()) if self.ids is None else tuple(self.ids)


class Route(ABC):
    path: str

    def __init__(self, session: Session, kind: str, model: str | None) -> None:
        self.session = session
        self.kind = kind
        self.model = {"model": model} if model else {}
        self.unsupported: tuple[str, ...] = ()
        self.required: dict[str, Any] = {}  # Settings without which this server refuses to sample.

    def prompt(self, seed: int, length: int = 12) -> Any:
        """Ids that every vocabulary has, so that no tokenizer is needed."""
        return random.Random(seed).choices(range(20, 200), k=length)

    async def sample(self, prompt: Any, *, omit: tuple[str, ...] = (), **settings: Any) -> list[Reply]:
        """Settings have vLLM's names, and are neutral unless they are given or in `omit`."""
        defaults = NEUTRAL | {"max_tokens": 16, "ignore_eos": True, "top_logprobs": 5}
        sent = {
            name: value
            for name, value in (defaults | settings).items()
            if name not in omit and name not in self.unsupported
        }
        sent |= {name: value for name, value in self.required.items() if name not in settings}
        body = await self.session.call(self.path, self._body(prompt, sent))
        try:
            if replies := self._replies(body):
                return replies
        except (LookupError, TypeError, AttributeError, ValueError):
            pass
        raise RefusedError(f"{self.path} answered in a shape that its protocol does not have", broke=True)

    async def one(self, prompt: Any, **settings: Any) -> Reply:
        return (await self.sample(prompt, **settings))[0]

    async def connect(self) -> None:
        """Find settings that the route accepts, or raise its refusal."""
        try:
            await self.one(self.prompt(0), max_tokens=1)
        except RefusedError as refusal:
            if "top_k > 0" in str(refusal):  # vLLM with --return-sampling-mask.
                self.required = {"top_k": 50}
            elif self.kind == "chat":
                self.unsupported = _NOT_OPENAI
            else:
                raise
            await self.one(self.prompt(0), max_tokens=1)

    @abstractmethod
    def _body(self, prompt: Any, settings: dict[str, Any]) -> dict[str, Any]: ...

    @abstractmethod
    def _replies(self, body: Any) -> list[Reply]: ...


def _numbers(values: Any, kind: type) -> Any:
    """None, or a list of numbers. Anything else is a fault of shape."""
    if values is not None and not all(type(value) in (int, kind) for value in values):
        raise TypeError
    return None if values is None else list(values)


def _rows(mask: Any) -> list[list[int]] | None:
    return None if mask is None else [_numbers(row or (), int) for row in mask]


def _best(values: Any) -> list[float]:
    return sorted((x for x in values if x is not None and _EXCLUDED < x < math.inf), reverse=True)[:3]


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


class _ChoiceRoute(Route):
    """A route that answers with `choices`: OpenAI's two, with any server's extensions, and vLLM's own."""

    def _id_fields(self, settings: dict[str, Any]) -> dict[str, Any]:
        if self.kind == "dynamo":  # It refuses to return the ids of several samples.
            fields = ["completion_token_ids", "prompt_token_ids"]
            return {} if "n" in settings else {"nvext": {"extra_fields": fields}}
        return {} if self.unsupported else {"return_token_ids": True, "return_tokens_as_token_ids": True}

    def _replies(self, body: Any) -> list[Reply]:
        return [self._reply(body, choice) for choice in body["choices"]]

    def _reply(self, body: Any, choice: Any) -> Reply:
        message, nvext = choice.get("message") or {}, body.get("nvext") or {}
        scores = choice.get("logprobs") or {}
        names, logprobs = scores.get("tokens"), scores.get("token_logprobs") or None
        top = [_best((others or {}).values()) for others in scores.get("top_logprobs") or ()]
        if entries := scores.get("content"):
            names, logprobs = [x.get("token") for x in entries], [x["logprob"] for x in entries]
            top = [_best(other["logprob"] for other in x.get("top_logprobs") or ()) for x in entries]
        ids = _first(
            message.get("generation_token_ids"), choice.get("token_ids"), nvext.get("completion_token_ids")
        )
        if ids is None and names and all(str(name).startswith("token_id:") for name in names):
            ids = [int(name.removeprefix("token_id:")) for name in names]
        prompt_ids = _first(*(part.get("prompt_token_ids") for part in (message, choice, body, nvext)))
        return Reply(
            ids=_numbers(ids, int),
            prompt_ids=_numbers(prompt_ids, int),
            logprobs=_numbers(_first(logprobs, message.get("generation_log_probs")), float),
            top=top,
            stopped=choice["finish_reason"] == "stop",
            text=_first(message.get("content"), choice.get("text")),
            mask=_rows(choice.get("sampling_mask")),
            counted=(body.get("usage") or {}).get("completion_tokens"),
            message=message,
        )


class ChatRoute(_ChoiceRoute):
    path = "/v1/chat/completions"

    def prompt(self, seed: int, length: int = 12) -> Any:
        letters = " ".join(random.Random(seed).choices(string.ascii_lowercase, k=length))
        return [{"role": "user", "content": f"{letters}\nWrite a story about these letters."}]

    def _body(self, prompt: Any, settings: dict[str, Any]) -> dict[str, Any]:
        return self.model | {"messages": prompt, "logprobs": True} | settings | self._id_fields(settings)


class CompletionsRoute(_ChoiceRoute):
    path = "/v1/completions"

    def _body(self, prompt: Any, settings: dict[str, Any]) -> dict[str, Any]:
        settings["logprobs"] = settings.pop("top_logprobs")
        return self.model | {"prompt": prompt} | settings | self._id_fields(settings)


class VllmRoute(_ChoiceRoute):
    path = "/inference/v1/generate"

    def _body(self, prompt: Any, settings: dict[str, Any]) -> dict[str, Any]:
        settings["logprobs"] = settings.pop("top_logprobs")
        return self.model | {"token_ids": prompt, "sampling_params": settings}


class SglangRoute(Route):
    path = "/generate"

    def _body(self, prompt: Any, settings: dict[str, Any]) -> dict[str, Any]:
        names = {"max_tokens": "max_new_tokens", "seed": "sampling_seed"}
        body = {"input_ids": prompt, "return_logprob": True, "top_logprobs_num": settings.pop("top_logprobs")}
        if settings.get("top_k", 0) > 1:  # A mask is refused without top_k.
            body["return_sampling_mask"] = True
        return body | {"sampling_params": {names.get(name, name): value for name, value in settings.items()}}

    def _replies(self, body: Any) -> list[Reply]:
        return [self._reply(sample) for sample in (body if isinstance(body, list) else [body])]

    def _reply(self, sample: Any) -> Reply:
        meta = sample["meta_info"]
        triples = meta.get("output_token_logprobs")
        return Reply(
            ids=_numbers(_first(sample.get("output_ids"), triples and [x[1] for x in triples]), int),
            logprobs=_numbers(triples and [x[0] for x in triples], float) or None,
            top=[_best(x[0] for x in row or ()) for row in meta.get("output_top_logprobs") or ()],
            stopped=meta["finish_reason"]["type"] == "stop",
            text=sample.get("text"),
            mask=_rows(meta.get("output_token_sampling_mask")),
            drawn_logprobs=_numbers(meta.get("output_token_sampling_logprobs"), float),
            counted=meta.get("completion_tokens"),
        )
