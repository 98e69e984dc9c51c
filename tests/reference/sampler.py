"""The sampler, which every arithmetic shares."""

import math
from fractions import Fraction
from itertools import accumulate
from typing import Any

from tests.reference.chains import F32, Floats, exp


def philox(seed: int, sample: int, position: int) -> int:
    """The first 64 bits of Philox4x32-10."""
    word = 2**32
    (high, low), (a, b, c, d) = divmod(seed, word), (position, sample, 0, 0)
    for _ in range(10):
        first, second = divmod(a * 0xD2511F53, word), divmod(c * 0xCD9E8D57, word)
        a, b, c, d = second[0] ^ b ^ low, second[1], first[0] ^ d ^ high, first[1]
        low, high = (low + 0x9E3779B9) % word, (high + 0xBB67AE85) % word
    return b * word + a


def sample(logits: Floats, draw: Any) -> tuple[int, float, list[int]]:
    """The token, its logprob and the mask, for one row and one DRAW."""
    z = logits / (draw["temperature"] or F32(1))
    below = z - z.max()
    mass = [int(weight) for weight in exp(below) * F32(2**40)]
    kept = sorted((i for i in range(len(z)) if mass[i]), key=lambda i: (-z[i], i))
    if draw["min_p"]:
        kept = [i for i in kept if below[i] >= F32(math.log(draw["min_p"]))]
    kept = kept[: (int(draw["top_k"]) or None) if draw["temperature"] else 1]
    bound = Fraction(float(draw["top_p"])) * (sum(mass) if draw["sglang"] else sum(mass[i] for i in kept))
    above = accumulate((mass[i] for i in kept), initial=0)
    kept = sorted(
        i for i, m in zip(kept, above, strict=False) if (m <= bound if draw["sglang"] else m < bound)
    )
    ends = list(accumulate(mass[i] for i in kept))
    point = philox(int(draw["seed"]), int(draw["sample"]), int(draw["position"])) * ends[-1] >> 64
    token = next(i for i, end in zip(kept, ends, strict=True) if point < end)
    return token, float(F32(float(below[token]) - math.log(ends[-1] / 2**40))), kept
