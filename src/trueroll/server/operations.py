"""How an operator's route runs work that blocks, and reports what came of it."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict, replace
from typing import TypeVar

from starlette.responses import Response

from trueroll.core import ModelError, UpdateResult
from trueroll.core.resources import out_of_memory_message
from trueroll.protocols.wire import Fault, Json, not_overflow
from trueroll.server.frame import ErrorBody, reply

T = TypeVar("T")


async def in_thread(work: Callable[[], T]) -> T:
    """A thread of its own: one that waits for a trainer must hold up neither asyncio's few, nor our exit."""
    done: Future[T] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(work())
        except MemoryError as error:
            done.set_exception(ModelError(out_of_memory_message(error)))
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, name="trueroll-operator", daemon=True).start()
    return await asyncio.wrap_future(done)


def succeeded(message: str, **fields: object) -> Response:
    return reply({"success": True, "message": message} | fields)


def with_success(error_body: ErrorBody) -> ErrorBody:
    """Trainers read `success` and `message` from a refusal too."""
    return lambda fault: error_body(fault) | {"success": False, "message": fault.message}


def outcome(
    results: list[UpdateResult] | None, fields: Json, error_body: ErrorBody, status: int = 400
) -> Response:
    """`fields` if all went well, else `status`; either way with each target's result, where there are any."""
    if results is None:
        return reply(fields)
    results = [replace(one, message=not_overflow(one.message)) for one in results]
    failed = [one for one in results if not one.success]
    message = " ".join(f"{one.target}: {one.message}" for one in failed or results)
    report = {"success": not failed, "message": message, "results": list(map(asdict, results))}
    return reply(error_body(Fault(status, message)) | report, status) if failed else reply(report | fields)
