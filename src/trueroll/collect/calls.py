"""The user's own code: loaded by its name on the command line, and run beside the event loop."""

import _signal
import asyncio
import inspect
import os
import sys
from collections.abc import Awaitable, Callable
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from trueroll.collect.timeouts import TimeLimit
from trueroll.core import RequestError
from trueroll.host.threads import DaemonThreads, describe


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


class RolloutCalls:
    """One rollout's calls of the user's code. Those that block share a thread."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.release_thread()

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        limit = TimeLimit(getattr(function, "__qualname__", "a call"), self.timeout)

        async def run() -> Any:
            if inspect.iscoroutinefunction(function):
                result = function(*arguments)
            else:
                result = await asyncio.wrap_future(self._thread.submit(function, *arguments))
            return await limit.on_loop(result) if inspect.isawaitable(result) else result

        try:
            return await limit.enforce(run())
        finally:
            if limit.expired:
                self.release_thread()  # It may hang for ever.

    async def wait(self, call: Awaitable[Any], name: str) -> Any:
        limit = TimeLimit(name, self.timeout)
        return await limit.enforce(limit.on_loop(call))

    def release_thread(self) -> None:
        """The thread ends after its current call, and a later call starts another."""
        self._thread = DaemonThreads(1, "trueroll-rollout")
