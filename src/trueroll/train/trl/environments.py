"""An environment of `trueroll collect` in GRPOTrainer: the collector's agent plays each row of a batch."""

import copy
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from datasets import Dataset, IterableDataset

from trueroll.collect import Environment
from trueroll.collect.agent import Agent, Played
from trueroll.collect.blocking import BlockingLoop
from trueroll.collect.options import RunOptions
from trueroll.collect.policy import Policy
from trueroll.collect.retries import all_of, retrying
from trueroll.collect.tables import without_nulls
from trueroll.collect.tasks import Task
from trueroll.collect.world import World
from trueroll.core import RequestError, SamplingParams
from trueroll.core.items import Json
from trueroll.core.params import refusal
from trueroll.train.trl.sampler import Sampler

_INDEX = "_ng_task_index"
_REWARDS = "trueroll_rewards"  # The column in which the environment's rewards reach their reward function.


class EnvironmentRollouts:
    def __init__(self, env: str | type[Environment], max_turns: int | None, has_reward_funcs: bool) -> None:
        self._options = RunOptions(max_turns=max_turns)
        self._world = World(env)
        # Without a reward of its own, the tasks' answers score the replies, unless the trainer has a reward.
        self._scores = self._world.scored_by_environment or not has_reward_funcs
        if not self._scores:
            self._world = World(env, _no_reward)
        self._loop = BlockingLoop()
        weakref.finalize(self, self._loop.close).atexit = False  # Closing it may need a new thread.
        weakref.finalize(self, self._world.reward.processes.close)

    def complete_arguments(self, arguments: dict[str, Any]) -> None:
        """Adds the environment's reward to TRL's arguments, with a weight of 1, and numbers the tasks."""
        for name in ("tools", "rollout_func", "environment_factory"):
            if arguments.get(name):
                raise refusal(name, arguments[name], "None, since `env` runs the rollouts")
        for name in ("train_dataset", "eval_dataset"):
            arguments[name] = numbered(arguments.get(name))
        if not self._scores:
            return

        def environment(**columns: Any) -> list[float | None]:
            return list(columns[_REWARDS])

        arguments["reward_funcs"] = [*_listed(arguments.get("reward_funcs")), environment]
        if classes := _listed(arguments.get("reward_processing_classes")):
            arguments["reward_processing_classes"] = [*classes, None]
        weights = getattr(arguments.get("args"), "reward_weights", None)
        if weights is not None and len(weights) < len(arguments["reward_funcs"]):
            arguments["args"] = copy.copy(arguments["args"])
            arguments["args"].reward_weights = [*weights, 1.0]

    def play(
        self,
        rows: Sequence[Json],
        sampler: Sampler,
        params: SamplingParams,
        *,
        first_place: int,
        group_size: int,
        seed: int,
        template_variables: Mapping[str, Any],
    ) -> list[Played]:
        """A rollout for each of this rank's rows, the first of which has `first_place` among all ranks'.

        A rollout's seeds follow from its place, so it is the same however many ranks there are.
        """
        settings = {spec.name: getattr(params, spec.name) for spec in fields(params)}
        del settings["n"], settings["seed"]
        agents = []
        for group, run in groupby(range(first_place, first_place + len(rows)), lambda at: at // group_size):
            places = list(run)
            task = self._task(rows[places[0] - first_place], group, template_variables)
            options = replace(self._options, seed=(seed + group) % 2**63, sampling=settings)
            assert sampler.engine.tokenizer is not None
            policy = Policy(sampler, sampler.engine.tokenizer, options, task, self._world.tools)
            agents += [Agent(self._world, policy, place % group_size) for place in places]
        return self._loop.run(self._play_all(agents))

    def reward_columns(self, played: Sequence[Played]) -> Json:
        return {_REWARDS: [rollout.reward for rollout in played]} if self._scores else {}

    def without_unscored(self, rewards: torch.Tensor, group_size: int) -> torch.Tensor:
        """`rewards` has a row for each rollout, and a column for each function, the environment's last.

        Beside other functions TRL sums a missing reward as 0, which would rank that rollout in its group.
        A row with no reward at all gets no advantage. A group that the environment leaves to them is kept.
        """
        if not self._scores:
            return rewards
        missing = rewards[:, -1].isnan().view(-1, group_size)
        unscored = missing & ~missing.all(dim=1, keepdim=True)
        return rewards.masked_fill(unscored.view(-1, 1), torch.nan)

    def _task(self, row: Json, group: int, template_variables: Mapping[str, Any]) -> Task:
        [task] = self._world.read_tasks([{_INDEX: group} | without_nulls(row)])
        if self._scores and not self._world.scored_by_environment and "answer" not in task.row:
            raise RequestError(
                f"Nothing scores task {task.index}. Give the environment a `reward`, the trainer "
                "`reward_funcs`, or the task an `answer`."
            )
        call = task.options.call
        if call.forced_tools() or call.answer_format or call.thinking_budget is not None:
            raise RequestError(
                f"Task {task.index} forces a tool, a format or a thinking budget, and the trainer samples "
                "every task with the same settings. Remove that from the task."
            )
        return task.with_template_variables(template_variables)

    async def _play_all(self, agents: Sequence[Agent]) -> list[Any]:
        def on_error(error: Exception, _attempt: int, is_last: bool) -> None:
            if is_last:  # A failure is no reward of 0, and TRL needs every row.
                raise error

        attempts = partial(retrying, retries=self._options.retries, on_error=on_error)
        async with self._world.connected():
            return await all_of([attempts(agent.play) for agent in agents])


def numbered(tasks: Any) -> Any:
    """The data set with each task's index, which an environment sees in `collect` too."""
    if isinstance(tasks, Mapping):
        return {name: numbered(part) for name, part in tasks.items()}
    if isinstance(tasks, Dataset) and _INDEX not in tasks.column_names:
        return tasks.add_column(_INDEX, list(range(len(tasks))))
    if isinstance(tasks, IterableDataset):
        return tasks.map(lambda row, index: {_INDEX: row.get(_INDEX, index)}, with_indices=True)
    return tasks


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _no_reward(reply: str, task: Json) -> None:
    """The trainer's reward functions score the rollout."""
