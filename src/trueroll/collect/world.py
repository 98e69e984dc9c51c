"""Where a run's tool results and rewards come from: --env and --reward."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from trueroll.collect.calls import load_object
from trueroll.collect.environment import Environment
from trueroll.collect.rewards import RewardFunction, Rule
from trueroll.collect.tasks import Task
from trueroll.core import DataError, RequestError
from trueroll.core.items import to_flat_tools

if TYPE_CHECKING:
    from trueroll.collect.gym import ResourcesServer


class World:
    """`env` is a URL or `module:Class`. A `reward` that is given beats the environment's."""

    def __init__(self, env: str | None = None, reward: str | None = None) -> None:
        self.reward_given = reward is not None
        self.environment: type[Environment] | None = None
        self.server: ResourcesServer | None = None
        self.name: str | None = None
        if env and env.lower().startswith(("http://", "https://")):
            from trueroll.collect import gym  # Its HTTP client is slow to import.

            self.server = gym.ResourcesServer(env)
            self.name = "nemo-gym"  # Not its URL: Gym picks new ports at each launch.
        elif env and env.rstrip("/").rpartition(":")[2].isdecimal():
            raise RequestError("--env looks like an address; write it as http://HOST:PORT.")
        elif env is not None:
            found = load_object(env, "--env")
            if not (isinstance(found, type) and issubclass(found, Environment)):
                raise RequestError(
                    f"--env {env} must be a subclass of trueroll.collect.Environment, or a URL."
                )
            self.environment, self.name = found, f"{found.__module__}:{found.__qualname__}"
        self.reward: Rule | RewardFunction
        if reward is not None and ":" in reward:
            self.reward = RewardFunction(reward, beside_environment=self.environment is not None)
        else:
            self.reward = Rule(reward or "auto")
        self.tools = to_flat_tools(self.environment.tools) if self.environment else []
        self._by_method = self.environment is not None and self.environment.call is Environment.call
        for name in (tool["name"] for tool in self.tools if self._by_method):
            if hasattr(Environment, name) or not callable(getattr(self.environment, name, None)):
                raise RequestError(
                    f"{self.name} declares the tool {name!r} but has no method of its own by that name. "
                    "Add the method, rename the tool or override `call`."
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

    def check(self, task: Task) -> None:
        if not self.scored_by_environment:
            self.reward.check(task.row)
        for name in (tool["name"] for tool in task.request.get("tools", ())):
            if not name.strip():
                raise DataError("one of its tools has no name")
            if self.server is not None:
                self.server.check_tool(name)
            elif self._by_method and name not in (tool["name"] for tool in self.tools):
                raise DataError(f"the task has the tool {name!r:.60}, which {self.name} does not declare")

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        with closing(self.reward.processes):
            async with self.server.connected() if self.server else nullcontext():
                yield
