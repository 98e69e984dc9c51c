"""Errors that a user can act on. Each message names the value, the limit and the remedy."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class TruerollError(Exception):
    """Shown to the user as one message, without a traceback."""


class RequestError(TruerollError, ValueError):
    """A request or setting that cannot be honoured. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(RequestError):
    """A prompt that leaves no room for output. NeMo Gym and NeMo RL match on the first sentence.

    `flag` is the setting that would raise the limit. A model's own limit has none.
    """

    def __init__(self, length: int, limit: int, flag: str | None = None) -> None:
        remedy = f"Shorten it or raise {flag}." if flag else "Shorten it."
        super().__init__(
            f"This model's maximum context length is {limit} tokens. However, your prompt contains "
            f"{length} tokens, which leaves no room for output. {remedy}"
        )
        self.length = length
        self.limit = limit


class UnknownAdapterError(RequestError):
    def __init__(self, name: object, loaded: Iterable[str]) -> None:
        super().__init__(
            f"The lora adapter {name!r:.200} is not loaded. Loaded: {', '.join(loaded) or 'none'}. Load it "
            "first, or name the base model.",
            "lora_name",
        )


class ModelError(TruerollError, ValueError):
    """A model, checkpoint or tokenizer that cannot be found, read or run."""


class DataError(TruerollError, ValueError):
    """A task or rollout file that cannot be read or written."""


class BackendError(TruerollError, RuntimeError):
    """The engine or an upstream failed on a request that was in order."""


class OverloadedError(BackendError):
    """The request was not started and may be sent again later."""


class MissingExtraError(TruerollError, ImportError):
    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(f"{feature} needs the '{extra}' extra. Add it with: pip install 'trueroll[{extra}]'")


@contextmanager
def needs_extra(feature: str, extra: str) -> Iterator[None]:
    """Goes around the imports of what that extra installs."""
    try:
        yield
    except ModuleNotFoundError:
        raise MissingExtraError(feature, extra) from None


def needs_tokenizer(what: str, param: str) -> RequestError:
    remedy = "Send ids, or leave that flag out"
    return RequestError(f"{what} needs a tokenizer, and --skip-tokenizer-init loads none. {remedy}.", param)


def printable(text: str) -> str:
    """Escapes control codes, so that text from a file or a server cannot steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
