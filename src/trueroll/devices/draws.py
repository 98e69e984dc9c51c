"""What `Device.draw` is given and what it returns. sampler.py states the order in which it all applies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from trueroll.core import Alternatives, LogprobsMode
from trueroll.core.mask import PackedRow
from trueroll.devices.edits import Array, EditTable

Indices = NDArray[np.intp]

# One draw's settings. cpu/native/sampler.h has the same layout, and says what each does.
DRAW = np.dtype(
    [
        ("seed", "u8"),
        ("top_p", "f8"),
        ("min_p", "f8"),
        ("row", "i4"),
        ("temperature", "f4"),
        ("top_k", "i4"),
        ("sample", "u4"),
        ("position", "u4"),
        ("forced", "i4"),
        ("sglang", "u1"),
        ("want_mask", "u1"),
    ],
    align=True,
)


class Sampled(NamedTuple):
    """One entry per draw. A kept id's logprob is float32(float64(float32(z - peak)) - log_total)."""

    tokens: NDArray[np.int32]
    logprobs: NDArray[np.float32]  # Of the distribution drawn from; -inf for a forced id outside the mask.
    ok: NDArray[np.bool_]  # False if the row holds a NaN or +inf, or nothing finite.
    peak: NDArray[np.float32]
    log_total: NDArray[np.float64]
    mask_offsets: NDArray[np.int64]  # A draw that wants no mask has an empty row.
    mask_ids: NDArray[np.int32]
    mask_logprobs: NDArray[np.float32]


class HostKernels(Protocol):
    """What every device's sampler needs of the CPU's `Kernels`, for logits in host memory."""

    def restrict(self, logits: NDArray[np.float32], bitmasks: "Bitmasks") -> None: ...

    def sample(self, logits: NDArray[np.float32], settings: NDArray[np.void]) -> Sampled: ...

    def top_ids(self, values: NDArray[np.float32], k: int) -> NDArray[np.int32]: ...


class Bitmasks(NamedTuple):
    """Draw `draws[i]` may take id t only if bit t % 8, lowest first, of `bits[i, t // 8]` is set."""

    draws: Indices
    bits: NDArray[np.uint8]


class SparseEdits(NamedTuple):
    """Draw `draws[i]` has the entries of `tables[i]`. They are read before the draw's start returns."""

    draws: Indices
    tables: Sequence[EditTable]
    # For each: whether it is short of min_tokens, whether it follows SGLang, and its repetition, frequency
    # and presence penalties.
    settings: NDArray[np.float32]


class HostProcessor(NamedTuple):
    """A logits processor, host code that edits these draws' logits in place."""

    draws: Indices
    apply: Callable[[Array], None]
    argmax_invariant: bool
    on_device: bool = False  # It takes the device's own array, and not a NumPy copy.
    after_penalties: bool = False


class Report(NamedTuple):
    """What a draw is to tell, beyond its token, its mask and its logprob in the distribution drawn from."""

    mode: LogprobsMode
    alternatives: bool = False
    top_count: int | None = None  # Of the alternatives; -1 for all.
    named_ids: Sequence[int] = ()
    mask_logprobs: bool = False
    redraw: bool = False  # For a forced id: also draw the id that would have come unforced.


class DrawBatch(NamedTuple):
    """Each draw gives one token from the logits of output `settings["row"]`. Draws may share a row."""

    settings: NDArray[np.void]  # Of DRAW.
    reports: Sequence[Report | None]  # One per draw.
    grammars: Bitmasks | None = None
    allowed_ids: Bitmasks | None = None
    edits: SparseEdits | None = None
    processors: Sequence[HostProcessor] = ()


@dataclass
class Reported:
    """The answer to a `Report`."""

    logprob: float | None = None  # In the report's mode. None if that mode's logits are not finite.
    alternatives: Alternatives | None = None
    mask_logprobs: bytes = b""  # As float32.
    redrawn_id: int = -1


@dataclass
class Draws:
    """All that comes back to the host. The lists have an entry per draw."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # -inf for a forced id outside the mask.
    ok: list[bool] = field(default_factory=list)  # False if the row holds a NaN or +inf, or nothing finite.
    masks: list[PackedRow] = field(default_factory=list)  # Empty without `want_mask`.
    # By draw, for the draws that are ok and have a report.
    reported: dict[int, Reported] = field(default_factory=dict)


class Drawing(NamedTuple):
    """Draws that a device has begun."""

    token_ids: Array  # The device's own array. The next forward pass can read it before the host has.
    result: Callable[[], Draws]  # Waits for these draws, and for nothing that was launched after them.
