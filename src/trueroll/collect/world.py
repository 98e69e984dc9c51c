"""Where a run's tool results and rewards come from: --env and --reward."""

import inspect
import re
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trueroll.collect.blocking import run_blocking
from trueroll.collect.calls import load_object
from trueroll.collect.environment import Environment
from trueroll.collect.options import RunOptions
from trueroll.collect.rewards import RewardFunction, Rule
from trueroll.collect.session import PythonSession, Session
from trueroll.collect.tasks import EnvironmentClassError, Task, TaskFile, TaskSource
from trueroll.core import DataError, RequestError
from trueroll.core.items import Json, to_flat_tools

if TYPE_CHECKING:
    from trueroll.collect.servers.base import EnvironmentServer


class World:
    """`env` is a URL, `module:Class` or the class. A `reward` that is given beats the environment's."""

    def __init__(
        self, env: str | type[Environment] | None = None, reward: str | Callable[..., Any] | None = None
    ) -> None:
        self.reward_given = reward is not None
        self.environment: type[Environment] | None = None
        self.server: EnvironmentServer | None = None
        self.name: str | None = None
        if isinstance(env, str) and env.lower().startswith(("http://", "https://")):
            from trueroll.collect.servers import find_server  # Its HTTP client is slow to import.

            self.server = run_blocking(find_server(env))
            self.name = self.server.kind
        elif env is not None:
            self.environment = found = _environment_class(env)
            self.name = f"{found.__module__}:{found.__qualname__}"
        self.reward: Rule | RewardFunction
        if reward is None or (isinstance(reward, str) and ":" not in reward):
            self.reward = Rule(reward or "auto")
        else:
            self.reward = RewardFunction(reward, beside_environment=self.environment is not None)
        self.tools = to_flat_tools(getattr(self.environment or self.server, "tools", ()))
        self._by_method = self.environment is not None and self.environment.call is Environment.call
        for name in (tool["name"] for tool in self.tools if self._by_method):
            method = getattr(self.environment, name, None)
            is_taken = method is Environment.reset if name == "reset" else hasattr(Environment, name)
            if is_taken or not callable(method):
                raise RequestError(
                    f"{self.name} declares the tool {name!r} but has no method of its own by that name. "
                    "Add the method, rename the tool or override `call`."
                )
        self._has_reset = self.server.resets if self.server else _has_reset(self.environment, self.tools)
        self._calls_own_reset = self.environment is not None and _calls_own_reset(self.environment)
        self._reset_is_a_tool: bool | None = None  # As the first task has it.
        if self._calls_own_reset and (hidden := _base_with_hidden_reset(self.environment)):
            raise RequestError(
                f"{self.name} calls self.reset(), which is now Environment's method and hides that of "
                f"{hidden.__name__}. Rename that method, or list {hidden.__name__} before Environment."
            )

    @property
    def scored_by_environment(self) -> bool:
        own = self.environment is not None and self.environment.reward is not Environment.reward
        return not self.reward_given and (own or self.server is not None)

    @property
    def scored_by(self) -> str:
        return f"the environment {self.name}" if self.scored_by_environment else self.reward.description

    def code_files(self) -> dict[str, Path]:
        """The file that each of --reward and --env names, if it names one."""
        modules = {"reward": self.reward.name.rpartition(":")[0]}
        if self.environment is not None:
            modules["env"] = self.environment.__module__
        files = {}
        for flag, module in modules.items():
            file = module if module.endswith(".py") else getattr(sys.modules.get(module), "__file__", None)
            if file and (path := Path(file).expanduser()).is_file():
                files[flag] = path
        return files

    def resets(self, task: Task) -> bool:
        """Whether the environment speaks before the first reply. A method that is a task's tool does not."""
        if self.server is not None or not self._has_reset:
            return self._has_reset
        return all(tool["name"] != "reset" for tool in task.request.get("tools", ()))

    def session(self, task: Json, run: RunOptions) -> Session:
        if self.server is not None:
            return self.server.session(task, run.timeout)
        if self.environment is not None:
            return PythonSession(self.environment, task, run.timeout, run.image_limits)
        return Session(run.timeout)

    def read_tasks(self, source: TaskSource, **options: Any) -> TaskFile:
        """`options` are those of `TaskFile`."""
        tasks = TaskFile(source, check=self.check, needs_prompt=not self._has_reset, **options)
        if self.reward_given and isinstance(self.reward, Rule) and not tasks.answered:
            raise DataError(
                f"--reward {self.reward.name} needs answers, and {tasks.name} has none. Give --answer-column."
            )
        return tasks

    def check(self, task: Task) -> None:
        if not self.scored_by_environment:
            self.reward.check(task.row)
        if self.environment is not None and self._has_reset:
            self._check_reset(task)
        for name in (tool["name"] for tool in task.request.get("tools", ())):
            if not name.strip():
                raise DataError("one of its tools has no name")
            if self.server is not None:
                self.server.check_tool(name)
            elif self._by_method and name not in (tool["name"] for tool in self.tools):
                raise DataError(f"the task has the tool {name!r:.60}, which {self.name} does not declare")

    def _check_reset(self, task: Task) -> None:
        """Refuses a `reset` that may not be meant to open the rollout, which it would silently change."""
        is_a_tool = not self.resets(task)
        if self._reset_is_a_tool is None:
            self._reset_is_a_tool = is_a_tool
        if is_a_tool != self._reset_is_a_tool:
            raise EnvironmentClassError(
                f"only some tasks declare the tool 'reset', and for the others {self.name}.reset would run "
                "before the first reply. Rename the method, or declare the tool in every task."
            )
        if self._calls_own_reset and task.messages and not is_a_tool:
            raise EnvironmentClassError(
                f"the task has a prompt and {self.name} calls self.reset() itself, but a method of that name "
                "also runs before the first reply, and adds to the prompt. Rename the method. If it should "
                "open the rollout too, call it from a new `reset`."
            )

    def connected(self) -> AbstractAsyncContextManager[None]:
        return self.server.connected() if self.server else nullcontext()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """`connected`, and afterwards the reward's processes end."""
        with closing(self.reward.processes):
            async with self.connected():
                yield


def _environment_class(env: object) -> type[Environment]:
    if isinstance(env, str) and env.rstrip("/").rpartition(":")[2].isdecimal():
        raise RequestError("--env looks like an address; write it as http://HOST:PORT.")
    found = load_object(env, "--env") if isinstance(env, str) else env
    if not (isinstance(found, type) and issubclass(found, Environment)):
        raise RequestError(f"--env {env} must be a subclass of trueroll.collect.Environment, or a URL.")
    return found


def _has_reset(kind: type[Environment] | None, tools: list[Json]) -> bool:
    """A `reset` that is a tool, or that needs arguments, is a method of the class's own."""
    if kind is None or kind.reset is Environment.reset or any(tool["name"] == "reset" for tool in tools):
        return False
    try:
        inspect.signature(kind.reset).bind("self")
    except TypeError:
        return False
    return True


def _calls_own_reset(kind: type[Environment]) -> bool:
    for base in kind.__mro__:
        with suppress(OSError, TypeError):  # A class from a notebook or from C has no source.
            if re.search(r"^[^#\n]*\bself\.reset\b", inspect.getsource(base), re.MULTILINE):
                return True
    return False


def _base_with_hidden_reset(kind: Any) -> type | None:
    if kind.reset is not Environment.reset:
        return None
    return next((base for base in kind.__mro__ if base is not Environment and "reset" in vars(base)), None)
