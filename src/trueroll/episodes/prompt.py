"""What a caller holds between asking for a prompt and recording the reply."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trueroll.core import ImageSpan
from trueroll.core.messages import Message
from trueroll.core.token_ids import PromptIds
from trueroll.episodes.history import History
from trueroll.episodes.node import Node
from trueroll.rollouts.packing import Ids


class TurnRef(NamedTuple):
    episode: str
    turn: int
    fork: str | None = None


@dataclass(eq=False, kw_only=True)
class PlannedPrompt:
    token_ids: PromptIds
    prefix_length: int  # How many leading ids were kept from earlier turns.
    fork: str | None  # As far as it is known before sampling.
    warnings: tuple[str, ...]
    images: tuple[ImageSpan, ...]

    _history: History = field(repr=False)
    _scope: str | None
    _parent: Node | None = field(repr=False)
    _parent_ids: Ids = field(repr=False)  # Empty without a parent.
    _id: str  # Unique. It is among the index's claims, unless this is a peek.
    _addition: str = ""  # What the client added to the parent's reply.

    @property
    def messages(self) -> Sequence[Message]:
        """As they were read, with each image's bytes."""
        return self._history.messages

    @property
    def remembered(self) -> int:
        """How many leading ids come from this server's own turns, not from the client."""
        return self.prefix_length if self._parent else 0

    @property
    def episode(self) -> str | None:
        """None where each sample will open an episode of its own."""
        return self._scope or (self._parent.episode if self._parent else None)

    def episode_of(self, sample_index: int) -> str:
        return self.episode or f"{self._id}-{sample_index}"
