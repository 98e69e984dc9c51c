"""Episodes: chat messages become prompts that extend what was really sampled.

See docs/reference/multi-turn.md.
"""

from trueroll.episodes.episodes import ClosedEpisodeError, Episodes, LostEpisodeError, UnknownEpisodeError
from trueroll.episodes.prompt import PlannedPrompt, TurnRef

__all__ = [
    "ClosedEpisodeError",
    "Episodes",
    "LostEpisodeError",
    "PlannedPrompt",
    "TurnRef",
    "UnknownEpisodeError",
]
