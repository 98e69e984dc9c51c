"""A child process for work that must be bounded or killed: chat templates, grammars and reward functions.

A worker's program is a file that defines `answer`, which is called on the child's main thread. The child runs
this module as a script. So it imports nothing of trueroll, and a program that does likewise starts quickly.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import Connection, Pipe
from types import ModuleType
from typing import Any

_POLL_SECONDS = 0.05


class WorkerEndedError(Exception):
    """The process died or was killed before it answered."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status
        self.out_of_time = status == -signal.SIGPROF


class WorkerProcess:
    """Answers one question at a time. It is killed once nothing refers to it, and at exit."""

    def __init__(
        self,
        program: str | os.PathLike[str],
        *,
        python_flags: Sequence[str] = (),
        rlimits: Sequence[tuple[int, int]] = (),
        quiet: bool = False,
    ) -> None:
        self._connection, theirs = Pipe()
        import_path = [str(entry) for entry in sys.path if entry]  # To find the same libraries.
        settings = json.dumps([theirs.fileno(), import_path, rlimits])
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", *python_flags, __file__, settings, program],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL if quiet else None,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent, which still needs workers to drain.
            )
        # For any thread. An `ask` that is under way raises WorkerEndedError.
        self.kill = weakref.finalize(self, _kill_group, self._child, os.getpid())

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def ask(
        self, *arguments: Any, cpu_seconds: float = 0, abandoned: Callable[[], bool] | None = None
    ) -> Any:
        """`answer(*arguments)`. The process ends after `cpu_seconds` (0: never), or once `abandoned()`."""
        try:
            self._connection.send((cpu_seconds, arguments))
            while abandoned and not self._connection.poll(_POLL_SECONDS):
                if abandoned():
                    self.kill()
            return self._connection.recv()
        except (OSError, EOFError):
            status = self._child.wait()
            self.kill()  # Now, before the system gives its id to another process.
            raise WorkerEndedError(status) from None


def _kill_group(child: subprocess.Popen[bytes], owner: int) -> None:
    """With all that the child started. A fork of the owner has only a copy of the handle, and leaves it."""
    if os.getpid() == owner:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def _serve(settings: str, path: str) -> None:
    descriptor, sys.path[:], rlimits = json.loads(settings)
    os.set_inheritable(descriptor, False)
    connection: Connection[Any, Any] = Connection(descriptor)
    program = ModuleType("worker_program")
    SourceFileLoader(program.__name__, path).exec_module(program)
    for kind, limit in rlimits:
        with suppress(ValueError):  # A lower limit is in force, or the system has none.
            resource.setrlimit(kind, (limit, limit))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # The parent may ignore it.
    with suppress(EOFError, ConnectionError):  # The parent has gone.
        while True:
            cpu_seconds, arguments = connection.recv()
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # Its signal kills, also inside C or Rust.
            answer = program.answer(*arguments)
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send(answer)
            del arguments, answer  # Or they would count against the next question's memory.


if __name__ == "__main__":
    _serve(*sys.argv[1:])
