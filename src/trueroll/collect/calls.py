"""The user's own code: loaded by its name on the command line, and run beside the event loop."""

import _signal
import asyncio
import inspect
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType
from typing import Any

from trueroll.collect.timeouts import TimeLimit
from trueroll.core import RequestError


def load_object(name: str, flag: str) -> Any:
    """`module:name`, also from the current folder, or `path/to/file.py:name`."""
    module, _, attribute = name.rpartition(":")
    if not (module and attribute):
        raise RequestError(f"{flag} is {name!r}; write it as module:name or file.py:name.")
    path = Path(os.path.expanduser(module)).resolve() if module.endswith(".py") else None
    if path is not None and not path.is_file():
        raise RequestError(f"{flag} is {name!r}, but there is no file {module}. Check the path.")
    if (folder := os.getcwd() if path is None else str(path.parent)) not in sys.path:
        sys.path.append(folder)  # Last, so that a neighbour named random.py breaks no library.
    try:
        found = getattr(import_module(module) if path is None else _import_file(path), attribute)
    except Exception as error:
        raise RequestError(
            f"Cannot load {flag} {name}: {describe(error)}. Check the name and the code."
        ) from None
    if not callable(found):
        raise RequestError(f"{flag} {name} is {found!r:.40}; name a function or a class.")
    return found


def _import_file(path: Path) -> ModuleType:
    """Under its own name, unless that is another module's, as math.py's is."""
    known = find_spec(path.stem) if path.stem.isidentifier() else None
    if known and known.origin and Path(known.origin).resolve() == path:
        return import_module(path.stem)
    name = f"{path.stem}_py"
    if getattr(sys.modules.get(name), "__file__", None) != str(path):
        spec = spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
    return sys.modules[name]


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


class SignalUseError(RequestError):
    pass


def without_signals(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """For a reward on a thread, where setting a signal handler raises.

    Rewards often catch every exception and return 0, so the attempt is watched for, not its exception.
    """

    def watched(*arguments: Any) -> Any:
        attempts = []

        def notice(_frame: object, event: str, callee: object) -> None:
            if event == "c_exception" and callee is _signal.signal:
                attempts.append(callee)

        earlier = sys.getprofile()
        sys.setprofile(notice)
        try:
            return function(*arguments)
        finally:
            sys.setprofile(earlier)
            if attempts:
                raise SignalUseError(
                    f"{name} sets a signal handler, as math-verify does, and only the main thread can. "
                    "Declare it with `async def`, which runs there."
                )

    watched.__qualname__ = name
    return watched


class Worker:
    """One rollout's calls. Blocking ones share a thread, which starts when first needed.

    The thread is a daemon, unlike an executor's, so a tool that hangs cannot keep the process from ending.
    """

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self._jobs: SimpleQueue[Any] | None = None

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        limit = TimeLimit(getattr(function, "__qualname__", "a call"), self.timeout)

        async def run() -> Any:
            if inspect.iscoroutinefunction(function):
                result = function(*arguments)
            else:
                result = await asyncio.wrap_future(self._submit(function, arguments))
            return await limit.on_loop(result) if inspect.isawaitable(result) else result

        try:
            return await limit.enforce(run())
        finally:
            if limit.expired:
                self.close()  # The thread may hang, so later calls get a new one.

    async def wait(self, call: Awaitable[Any], name: str) -> Any:
        limit = TimeLimit(name, self.timeout)
        return await limit.enforce(limit.on_loop(call))

    def close(self) -> None:
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None

    def _submit(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Future[Any]:
        if self._jobs is None:
            self._jobs = SimpleQueue()
            threading.Thread(target=_serve, args=(self._jobs,), daemon=True, name="trueroll-rollout").start()
        future: Future[Any] = Future()
        self._jobs.put((future, function, arguments))
        return future


def _serve(jobs: SimpleQueue[Any]) -> None:
    for future, function, arguments in iter(jobs.get, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*arguments))
            except (StopIteration, SystemExit, KeyboardInterrupt) as error:  # These cannot cross a future.
                future.set_exception(RuntimeError(describe(error)))
            except Exception as error:
                future.set_exception(error)
