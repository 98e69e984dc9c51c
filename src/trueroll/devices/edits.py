"""What bans, bias and the penalties do to a logit: written once, for every device and the trainer.

    vllm:    bans, bias                                   | processors | repetition, frequency, presence
    sglang:  bans, frequency, presence, repetition, bias  | processors

Each operation is one float32 + - * /, rounded once, so NumPy and torch give the same bits on any machine.
"""

import math
from array import array
from typing import Any, NamedTuple, Self

Array = Any  # NumPy's or torch's. `xp` is the module that it belongs to.

NO_BIAS = -0.0  # Adding +0.0 would turn a logit of -0.0 into +0.0.

# An entry is four int32 words: an id, the bits of its bias, how often it is in the output so far, and flags.
ENTRY_WORDS = 4
ID, BIAS, OUTPUT_COUNT, FLAGS = range(ENTRY_WORDS)
IN_PROMPT, IS_STOP, IS_BANNED = 1, 2, 4


class EditTable:
    """One sample's entries: one for each id whose logit may change."""

    def __init__(self, words: "array[int]") -> None:
        self.words = words
        self.changed: list[int] = []  # Each entry that was added or changed, in order, for a device's copy.


class LogitEdits(NamedTuple):
    """Arrays that broadcast against the logits to be edited. Each logit belongs to one id in one draw."""

    banned: Array  # One of banned_token_ids; or a stop id, before min_tokens.
    bias: Array
    repeated: Array  # Whether the repetition penalty covers the id.
    output_count: Array  # How often the id is in the output so far.
    repetition_penalty: Array
    frequency_penalty: Array
    presence_penalty: Array
    sglang: Array  # Which of the two orders.

    @classmethod
    def of_entries(cls, xp: Any, entries: Array, settings: Array) -> Self:
        """For each entry, `settings` has the row of `SparseEdits.settings` for its draw."""
        too_short, sglang, repetition, frequency, presence = settings.T
        flags, counts = entries[:, FLAGS], entries[:, OUTPUT_COUNT]
        return cls(
            banned=(flags >= IS_BANNED) | ((flags & IS_STOP > 0) & (too_short > 0)),
            bias=entries[:, BIAS].view(xp.float32),
            repeated=(flags & IN_PROMPT) + counts > 0,
            output_count=xp.asarray(counts, dtype=xp.float32),
            repetition_penalty=repetition,
            frequency_penalty=frequency,
            presence_penalty=presence,
            sglang=sglang > 0,
        )

    def before_processors(self, xp: Any, logits: Array) -> Array:
        logits = xp.where(self.banned, -math.inf, logits)
        logits = self._penalise_frequency(xp, logits, self.sglang)
        logits = self._penalise_repetition(xp, logits, self.sglang)
        return logits + self.bias

    def after_processors(self, xp: Any, logits: Array) -> Array:
        logits = self._penalise_repetition(xp, logits, ~self.sglang)
        return self._penalise_frequency(xp, logits, ~self.sglang)

    def _penalise_repetition(self, xp: Any, logits: Array, now: Array) -> Array:
        penalised = xp.where(logits > 0, logits / self.repetition_penalty, logits * self.repetition_penalty)
        return xp.where(now & self.repeated, penalised, logits)

    def _penalise_frequency(self, xp: Any, logits: Array, now: Array) -> Array:
        penalised = logits - self.frequency_penalty * self.output_count - self.presence_penalty
        return xp.where(now & (self.output_count > 0), penalised, logits)
