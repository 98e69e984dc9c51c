"""A canary: what a server's weights make of a few fixed prompts, where it gives no fingerprint of them.

For scale, scored with transformers: SmolLM2-135M-Instruct's canary moves by 0.05 between bfloat16 and
float32, and by 0.65 against its base model.
"""

from collections.abc import Sequence
from statistics import fmean

# For each prompt, the likeliest next ids with their logprobs.
Canary = Sequence[Sequence[tuple[int, float]]]

_CANARY_NOISE = 0.25  # Of the mean gap. Half-precision logprobs move by up to about 0.1 with the batch.


def canaries_agree(first: Canary, second: Canary) -> bool:
    """False shows other weights. True does not show the same: checkpoints a few steps apart agree too."""
    gaps = []
    for in_first, in_second in zip(first, second, strict=True):
        for ours, theirs in ((dict(in_first), dict(in_second)), (dict(in_second), dict(in_first))):
            for token, logprob in ours.items():
                if token in theirs:
                    gaps.append(abs(logprob - theirs[token]))
                else:  # Its logprob there is at most the lowest that is listed.
                    gaps.append(max(logprob - min(theirs.values()), 0.0))
    return fmean(gaps) <= _CANARY_NOISE
