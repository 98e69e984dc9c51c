"""Chat templates run in worker processes. One that loops or grows holds neither our GIL nor our memory."""

import atexit
import pickle
import resource
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trueroll.core import BackendError, RequestError
from trueroll.host.worker_pool import WorkerPool
from trueroll.host.worker_process import WorkerEndedError, WorkerProcess

# For one render.
CPU_SECONDS = 5.0
MEMORY_BYTES = 2**29
CHARACTERS = 2**26

_SANDBOX = Path(__file__).with_name("sandbox.py")


class TemplateError(Exception):
    """What the template raised, or why it does not compile."""


class TemplateLimitError(RequestError):
    def __init__(self, limit: str) -> None:
        super().__init__(
            f"The chat template went past its limit of {limit}. Send a shorter conversation, or repair the "
            "template and give it as --chat-template.",
            "messages",
        )


def _start_worker() -> WorkerProcess:
    try:
        return WorkerProcess(_SANDBOX, python_flags=["-S"], memory_limit=(resource.RLIMIT_AS, MEMORY_BYTES))
    except OSError as error:
        raise BackendError(f"Cannot start a process for the chat template: {error}.") from None


# The pool grows while slow renders hold every worker, so that quick renders do not wait behind them.
_pool = WorkerPool(_start_worker, patience=0.2, max_idle=4)


@atexit.register
def stop_rendering() -> None:
    """For a process that is about to exit: the renders under way fail, and so does every later render."""
    _pool.close()


def render(source: str, context: Mapping[str, Any] | None) -> str:
    """The template's text. With no context, it is only compiled."""
    try:
        job = pickle.dumps((source, context, CHARACTERS))
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise TemplateError(f"it takes plain data only ({error})") from None
    outcome, text = _run(job)
    if outcome == "died":  # The worker may have been killed while it was idle.
        outcome, text = _run(job, fresh=True)
    match outcome:
        case "text":
            return text
        case "error":
            raise TemplateError(text)
        case "time":
            raise TemplateLimitError(f"{CPU_SECONDS:g} s of CPU time")
        case "memory":
            raise TemplateLimitError(f"{MEMORY_BYTES >> 20} MiB of memory")
        case "length":
            raise TemplateLimitError(f"{CHARACTERS:,} characters")
    raise BackendError(f"The process that renders the chat template ended with {text}.")


def _run(job: bytes, fresh: bool = False) -> tuple[str, str]:
    with _pool.borrow(fresh) as worker:
        try:
            outcome, text = worker.ask(job, cpu_seconds=CPU_SECONDS)
        except WorkerEndedError as ended:
            return "time" if ended.out_of_time else "died", f"exit status {ended.status}"
        if outcome in ("memory", "length"):
            worker.kill()  # It would keep the memory that it took.
        return outcome, text
