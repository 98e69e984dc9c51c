"""What bans, bias and the penalties do to a logit: written once, for every device and the trainer.

    vllm:    bans, bias                                   | processors | repetition, frequency, presence
    sglang:  bans, frequency, presence, repetition, bias  | processors

Each operation is one float32 + - * /, rounded once, so NumPy and torch give the same bits on any machine.
"""

import math
from typing import Any, NamedTuple

Array = Any  # NumPy's or torch's. `xp` is the module that it belongs to.

NO_BIAS = -0.0  # Adding +0.0 would turn a logit of -0.0 into +0.0.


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
