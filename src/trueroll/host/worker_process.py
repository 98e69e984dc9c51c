"""A child process for work that must be bounded or killed, or that may crash.

A worker's program is a file that defines `answer`, which is called on the child's main thread. The child runs
this module as a script. So it imports nothing of trueroll, and a program that does likewise starts quickly.
"""

import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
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
        memory_limit: tuple[int, int] | None = None,
        may_crash: bool = False,
        pass_fds: Sequence[int] = (),
    ) -> None:
        """`memory_limit` is an rlimit and its bytes. If it `may_crash`, it leaves no output or core file."""
        self._connection, theirs = Pipe()
        import_path = [str(entry) for entry in sys.path if entry]  # To find the same libraries.
        settings = json.dumps([theirs.fileno(), import_path, memory_limit, may_crash, os.getpid()])
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", *python_flags, __file__, settings, program],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL if may_crash else None,
                pass_fds=[theirs.fileno(), *pass_fds],
                start_new_session=True,  # Ctrl-C is for the parent, which still needs workers to drain.
            )
        # Any thread may call this. An `ask` that is under way raises WorkerEndedError.
        self.kill = weakref.finalize(self, _kill_group, self._child, os.getpid())

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def ask(
        self, *arguments: Any, cpu_seconds: float = 0, abandoned: Callable[[], bool] | None = None
    ) -> Any:
        """Returns or raises what `answer(*arguments)` does.

        The process is killed after `cpu_seconds` (0 is no limit), or once `abandoned()` is true.
        """
        question = pickle.dumps((cpu_seconds, arguments))
        try:
            self._connection.send_bytes(question)
            while abandoned and not self._connection.poll(_POLL_SECONDS):
                if abandoned():
                    self.kill()
                    raise EOFError  # A fork of the child that left its group may hold the socket open.
            reply = self._connection.recv_bytes()
        except (OSError, EOFError):
            status = self._child.wait()
            self.kill()  # Now, before the system gives its id to another process.
            raise WorkerEndedError(status) from None
        except BaseException:
            self.kill()  # Its late answer would be taken for that of the next question.
            raise
        result, error = pickle.loads(reply)
        if error is not None:
            raise error
        return result


def _kill_group(child: subprocess.Popen[bytes], owner: int) -> None:
    """Kills the child and all that it started. A fork of the owner leaves the child alone."""
    if os.getpid() == owner:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def _serve(settings: str, path: str) -> None:
    descriptor, sys.path[:], memory_limit, may_crash, parent = json.loads(settings)
    os.set_inheritable(descriptor, False)
    connection: Connection[Any, Any] = Connection(descriptor)
    if may_crash:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if memory_limit:
        kind, limit = memory_limit
        with suppress(ValueError):  # A lower limit is in force, or the system has none.
            resource.setrlimit(kind, (limit, limit))
    else:  # A thread would count against that limit, and those workers have a limit on CPU time too.
        threading.Thread(target=_end_with_parent, args=(parent,), daemon=True).start()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # The parent may ignore it.
    with suppress(EOFError, ConnectionError):  # The parent has gone.
        while True:
            connection.send_bytes(_reply(path, *connection.recv()))


def _reply(path: str, cpu_seconds: float, arguments: tuple[Any, ...]) -> bytes:
    try:
        program = _load(path)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # Its signal kills, also inside C or Rust.
        return pickle.dumps((program.answer(*arguments), None))
    except BaseException as error:
        return pickle.dumps((None, _portable(error)))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@cache
def _load(path: str) -> ModuleType:
    program = ModuleType("worker_program")
    SourceFileLoader(program.__name__, path).exec_module(program)
    return program


def _portable(error: BaseException) -> Exception:
    """An exception that the parent can unpickle and raise, with its traceback as a note."""
    copy = RuntimeError(f"{type(error).__name__}: {error}".removesuffix(": "))
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        with suppress(Exception):
            copy = pickle.loads(pickle.dumps(error))
    copy.add_note("".join(traceback.format_exception(error)))
    return copy


def _end_with_parent(parent: int) -> None:
    """An idle worker sees its socket close. This ends a busy worker, when the parent gets `kill -9`."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
