"""One upstream as the control plane sees it: which weights it holds, and whether it answers."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from trueroll.control.operations import Wake
from trueroll.core.canary import Canary


class Holding(Enum):
    """vLLM and SGLang write into the live model, so an update can leave them with weights of no version."""

    CURRENT = auto()  # The pool's weights. Only these are sampled.
    WRITING = auto()  # The pool's weights, with a part of the open update on top.
    CATCHING_UP = auto()  # Other weights, with a part of the open update on top.
    UNSURE = auto()  # Whole weights that may be the pool's. It waits for proof.
    BEHIND = auto()  # Other weights.
    TORN = auto()  # Half an update, or noise.


class Change(Enum):
    """Each value completes the sentence "The upstream ...", for one that the change takes out of the pool."""

    WROTE = "is in the middle of a weight update"
    FAILED = "failed a part of a weight update"
    INTERRUPTED = "may have restarted in the middle of a weight update"
    CUT_SHORT = "got only a part of a weight update"
    PATCHED = "lacks tensors that the last weight update left out"
    COMPLETED = "has taken a whole weight update"
    DISCARDED = "has discarded its weights, and got no new ones"
    MISSED = "is not known to have taken the last weight update"
    DIFFERS = "shows other weights than the pool's"
    OUTAGE = "may have restarted, or has a new worker, and so may hold its launch weights"
    RESTARTED = "has restarted, and may hold its launch weights"
    CLAIMED = "has yet to score a test text as the pool's weights do"
    SCORED_APART = "scores a test text otherwise than the pool's weights do"


CURRENT, WRITING, CATCHING_UP, UNSURE, BEHIND, TORN = Holding
_ANY = tuple(Holding)

# For each change, the states that it moves. It leaves any other state as it is.
TRANSITIONS: dict[Change, dict[Holding, Holding]] = {
    Change.WROTE: {CURRENT: WRITING, UNSURE: CATCHING_UP, BEHIND: CATCHING_UP, TORN: CATCHING_UP},
    Change.FAILED: dict.fromkeys(_ANY, TORN),
    Change.INTERRUPTED: dict.fromkeys(_ANY, TORN),
    Change.CUT_SHORT: {WRITING: TORN, CATCHING_UP: TORN},
    Change.PATCHED: {WRITING: CURRENT, CATCHING_UP: TORN},
    Change.COMPLETED: dict.fromkeys(_ANY, CURRENT),
    Change.DISCARDED: dict.fromkeys(_ANY, TORN),
    Change.MISSED: {CURRENT: BEHIND, UNSURE: BEHIND},
    Change.DIFFERS: {CURRENT: BEHIND, UNSURE: BEHIND},
    Change.OUTAGE: {CURRENT: UNSURE},
    Change.RESTARTED: dict.fromkeys(_ANY, UNSURE),
    Change.CLAIMED: {BEHIND: UNSURE},
    Change.SCORED_APART: {CURRENT: UNSURE, UNSURE: UNSURE},
}


class Health(Enum):
    UP = auto()
    PAUSED = auto()  # It says that somebody else has paused it. Samples wait for it.
    STALLED = auto()  # It answers, but its health check hangs, as that of a paused SGLang does.
    DOWN = auto()  # Its health checks fail.
    UNREACHABLE = auto()  # It does not even say which weights it has, so calls pass it by.


@dataclass(frozen=True)
class Evidence:
    """What an upstream shows of itself. None stands for what it does not tell."""

    version: str | None = None
    fingerprint: str | None = None  # Of all its weights, a vision tower's too.
    text_fingerprint: str | None = None  # Of the decoder alone, as text rollouts record it.
    processes: frozenset[str] | None = None  # Those that hold the weights. A restart changes them.
    refusals: int = 0  # How often it has refused a connection so far.
    paused: bool = False


class Tenure(NamedTuple):
    """A time for which a replica held one set of weights."""

    own_version: str | None  # What the replica called them.
    label: str  # What the pool called them.


@dataclass(eq=False)
class Replica:
    url: str
    seen: Evidence  # At the last look.
    canary: Canary | None = None  # Its latest. None if it has a fingerprint, or gives no canary.
    is_front_end: bool = False  # Its weights are in several workers, of which a canary reaches one.

    holding: Holding = CURRENT
    last_change: Change = Change.COMPLETED
    tenures: list[Tenure] = field(default_factory=list)
    lacking_adapters: set[str] = field(default_factory=set)  # It has none of that name, or an older one.
    lost_adapters: set[str] = field(default_factory=set)  # Lacking ones that it has said are not loaded.
    lacks_tower: bool = False  # It has lost the pool's vision tower, and has since been sent only the rest.

    health: Health = Health.UP
    health_problem: str = ""
    paused_by_us: bool = False  # Also if its answer to the pause was lost. It is owed a resume.
    missed_wakes: list[Wake] = field(default_factory=list)
    slept_unseen: bool = False  # No look has followed its sleep, so a restart that shows may be from before.
    disturbances: int = 0  # Restarts, and outages that may have been restarts.

    @property
    def stages(self) -> bool:
        """Our engine keeps buckets aside, and swaps in only a whole model. It alone has a fingerprint."""
        return self.seen.fingerprint is not None

    @property
    def is_down(self) -> bool:
        return self.health in (Health.DOWN, Health.UNREACHABLE)

    @property
    def is_serving(self) -> bool:
        return self.may_sample() and not self.is_down

    @property
    def is_frozen(self) -> bool:
        """Samples that run on it make no progress."""
        return self.paused_by_us or self.health is Health.PAUSED

    @property
    def weights_problem(self) -> str | None:
        if self.holding in (CURRENT, WRITING):
            return None
        version = "" if self.seen.version is None else f" Its own version is {self.seen.version!r}."
        return f"The upstream {self.url} {self.last_change.value}.{version}"

    @property
    def problem(self) -> str | None:
        """Why it is out of the pool."""
        if self.is_down:
            return self.health_problem
        return f"The upstream {self.url} has failed to wake." if self.missed_wakes else self.weights_problem

    def may_sample(self, lora_name: str | None = None) -> bool:
        """Whether a sample that starts there would come from the right weights."""
        return self.holding is CURRENT and not self.missed_wakes and lora_name not in self.lacking_adapters

    def takes_samples(self, lora_name: str | None = None) -> bool:
        return self.may_sample(lora_name) and not self.paused_by_us

    def apply(self, change: Change) -> None:
        if (holding := TRANSITIONS[change].get(self.holding)) is not None:
            self.holding, self.last_change = holding, change
