"""Episodes: chat messages become prompts that extend what was really sampled. See docs/multi-turn.md."""

from trueroll.episodes.prompt import Prompt, TurnRef
from trueroll.episodes.store import ClosedEpisodeError, Episodes, UnknownEpisodeError

__all__ = ["ClosedEpisodeError", "Episodes", "Prompt", "TurnRef", "UnknownEpisodeError"]
