"""TextArena's games for one player, as an environment."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from trueroll.collect.environment import Environment
from trueroll.core.items import Json, text_of

textarena = import_module("textarena")


class Game(Environment):
    """A task is {"game": "GuessTheNumber-v0", "seed": 0}. A game that does not reach its end scores 0.

    Without a seed the task's index is taken, so that a task's rollouts play the same game. The methods are
    `async` so that they run one at a time, since all of TextArena's games draw from Python's one generator.
    """

    takes_cut_replies = True

    async def reset(self) -> str:
        seed = self.task.get("seed", self.task["_ng_task_index"])
        self._random_state = random.Random(seed).getstate()
        with self._own_random():
            self._game = textarena.make(self.task["game"])
            self._game.reset(num_players=1, seed=seed)
        return self._news()

    async def step(self, messages: list[Json]) -> str | None:
        with self._own_random():
            is_over, _ = self._game.step(text_of(messages[-1].get("content")))
        return None if is_over else self._news()

    async def reward(self, messages: list[Json]) -> Json:
        rewards, outcomes = self._game.close()
        return {"reward": rewards[0] if rewards else 0, "outcome": outcomes[0].get("reason")}

    def _news(self) -> str:
        """What the game has said since the last move. TextArena's wrappers would repeat its whole history."""
        observations = self._game.state.get_current_player_observation()
        return "\n".join(text for sender, text, _ in observations if sender == textarena.GAME_ID)

    @contextmanager
    def _own_random(self) -> Iterator[None]:
        outside = random.getstate()
        random.setstate(self._random_state)
        try:
            yield
        finally:
            self._random_state = random.getstate()
            random.setstate(outside)
