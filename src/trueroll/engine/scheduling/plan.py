"""What the scheduler takes, and what it gives back."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Generic, Literal, NamedTuple, Self, TypeVar


class Order(NamedTuple):
    """The lowest runs first. A group's samples are adjacent, so that attention reads their prompt once."""

    priority: int
    arrival: int
    index_in_group: int


class Sequence(ABC):
    """One sample's tokens and pages."""

    def __init__(self, tokens: Iterable[int], logits_from: int, pending_forks: int, priority: int) -> None:
        self.tokens = array("i", tokens)
        self.num_computed = 0  # Tokens whose KV is in `pages`.
        self.num_cached: int | None = None  # Tokens that the prefix cache served at the first admission.
        # The first position whose logits are still needed. The prefix cache holds KV and no logits, so it
        # may serve only the positions before this one.
        self.logits_from = logits_from
        self.pending_forks = pending_forks
        self.order = Order(priority, 0, pending_forks)
        self.pages = array("i")
        # Entry i is for the same tokens as pages[i]. Those before `first_window_page` were given back.
        self.window_pages = array("i")
        self.first_window_page = 0
        self.slot: int | None = None  # Its linear-attention state, after `num_computed` tokens.
        self.resume_points: tuple[int, ...] = ()  # Page edges that later requests are likely to go on from.
        self.page_keys: list[bytes] = []  # Its owner puts a root key first. page_keys[i + 1] names page i.
        # Where each image starts, and a name for its features. Its owner sets them with the root key.
        self.images: tuple[tuple[int, str], ...] = ()
        self.num_published = 0  # Pages offered to the prefix cache so far.
        self.has_stale_kv = False  # Computed by earlier weights. It must never enter the prefix cache.
        self.blocked = False  # Keeps its pages and sits out steps: its next token cannot be drawn yet.

    @abstractmethod
    def fork(self, index_in_group: int) -> Self:
        """A sequence with the same tokens. The scheduler gives it its order and pages."""


S = TypeVar("S", bound=Sequence)
K = TypeVar("K", bound=Hashable)


class Copy(NamedTuple):
    store: Literal["pages", "window_pages", "slots"]
    source: int
    target: int


@dataclass(slots=True)
class Plan(Generic[S]):
    """Sequence i feeds `counts[i]` tokens from `starts[i]`, and the last `outputs[i]` of them need logits."""

    sequences: list[S] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    # These feed nothing: they draw their first token from the last output of their group's parent.
    forked: list[S] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)  # In this order, before the model runs.
    # By i: guesses at the next tokens, which are fed last and are counted in counts[i] and outputs[i].
    drafts: dict[int, "array[int]"] = field(default_factory=dict)

    def split(self, key: Callable[[S], K]) -> "dict[K, Plan[S]]":
        """A plan for each set of weights, to be run and committed in this order. The first copies for all."""
        keys = dict.fromkeys(map(key, chain(self.sequences, self.forked)))
        if len(keys) == 1:
            return dict.fromkeys(keys, self)
        parts: dict[K, Plan[S]] = {weights: Plan() for weights in keys}
        next(iter(parts.values())).copies = self.copies
        for at, sequence in enumerate(self.sequences):
            part = parts[key(sequence)]
            if at in self.drafts:
                part.drafts[len(part.sequences)] = self.drafts[at]
            part.sequences.append(sequence)
            part.starts.append(self.starts[at])
            part.counts.append(self.counts[at])
            part.outputs.append(self.outputs[at])
        for sequence in self.forked:
            parts[key(sequence)].forked.append(sequence)
        return parts
