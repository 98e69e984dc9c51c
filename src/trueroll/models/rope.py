"""RoPE's frequencies, in decimal arithmetic: a float `pow` or `log` differs from system to system."""

import math
from collections.abc import Callable
from decimal import Context, Decimal, localcontext
from typing import NamedTuple

from trueroll.models.settings import Settings

_TWO_PI = Decimal("6.283185307179586476925286766559")
ORIGINAL = "original_max_position_embeddings"


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # Radians per position, for each pair of a head's dimensions.
    factor: float  # On the cosines and sines.
    positions: int  # How many it holds for.


def kind_of(rope: Settings) -> str:
    return str(rope.get("rope_type", rope.get("type", "default")))


def read_rope(rope: Settings, dim: int, positions: int, ignored: tuple[str, ...] = ()) -> Rope:
    """`dim` of a head's dimensions turn. `positions` is max_position_embeddings."""
    if (kind := kind_of(rope)) not in _KINDS:
        rope.unimplemented("rope_type", kind, ", ".join(_KINDS))
    scale, keys = _KINDS[kind]
    for key, value in rope.values.items():
        if key not in ("rope_type", "type", "rope_theta", "partial_rotary_factor", *keys, *ignored):
            rope.unimplemented(key, value, f"{kind} RoPE without it")
    with localcontext(Context(prec=30)):
        log_theta = Decimal(rope.number("rope_theta", 1)).ln()
        return scale(rope, [(log_theta * -pair * 2 / dim).exp() for pair in range(dim // 2)], positions)


def _default(rope: Settings, rates: list[Decimal], positions: int, factor: float | Decimal = 1) -> Rope:
    return Rope(tuple(map(float, rates)), float(factor), positions)


def _linear(rope: Settings, rates: list[Decimal], positions: int) -> Rope:
    factor = Decimal(rope.number("factor", 1))
    return _default(rope, [rate / factor for rate in rates], positions)


def _llama3(rope: Settings, rates: list[Decimal], positions: int) -> Rope:
    """Pairs that turn under `low` times in the original context slow down; those over `high` do not."""
    factor, low = Decimal(rope.number("factor", 1)), Decimal(rope.number("low_freq_factor", 0))
    high, context = Decimal(rope.number("high_freq_factor", 0)), Decimal(rope.number(ORIGINAL, 0))
    if high <= low:
        rope.broken("high_freq_factor", float(high), "above low_freq_factor")
    kept = [(context * rate / _TWO_PI - low) / (high - low) for rate in rates]
    return _default(rope, _blend(rates, kept, factor), positions)


def _yarn(rope: Settings, rates: list[Decimal], positions: int) -> Rope:
    """As Llama 3's, but the blend is linear in the pair's index, and the scores grow."""
    context, dim = rope.size(ORIGINAL, 2**24, positions), 2 * len(rates)
    factor = Decimal(rope.number("factor", 1, positions / context))
    log_theta = Decimal(rope.number("rope_theta", 2)).ln()

    def pair_that_turns(key: str, default: int) -> Decimal:
        turns = Decimal(rope.number(key, 0, default) or default)
        return dim * (context / (turns * _TWO_PI)).ln() / (2 * log_theta)

    low, high = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if rope.get("truncate", True):
        low, high = Decimal(math.floor(low)), Decimal(math.ceil(high))
    low, high = low.max(0), high.min(dim - 1)
    kept = [1 - (pair - low) / (high - low or Decimal("0.001")) for pair in range(len(rates))]

    above, below = (Decimal(rope.number(key, 0, 0)) for key in ("mscale", "mscale_all_dim"))
    growth = factor.ln() / 10
    usual = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    reach = min(max(positions, int(context * factor)), 2**24)  # Model cards leave `positions` as it was.
    return _default(rope, _blend(rates, kept, factor), reach, rope.factor("attention_factor", float(usual)))


def _longrope(rope: Settings, rates: list[Decimal], positions: int) -> Rope:
    """transformers changes every position's factors once a sequence outgrows the original context.

    A token's logprob would then depend on what follows it. So sequences end there, unless the factors agree.
    """
    context = rope.size(ORIGINAL, 2**24, positions, low=2)
    short, long = (rope.items(key, len(rates)) for key in ("short_factor", "long_factor"))
    if not all(type(divisor) in (int, float) and 1e-9 < divisor < 1e38 for divisor in short):
        rope.broken("short_factor", short, "a list of positive numbers")
    factor = Decimal(rope.factor("factor", positions / context)).max(1)
    usual = (1 + factor.ln() / Decimal(context).ln()).sqrt()
    slowed = [rate / Decimal(divisor) for rate, divisor in zip(rates, short, strict=True)]
    reach = positions if short == long else min(positions, context)
    return _default(rope, slowed, reach, rope.factor("attention_factor", float(usual)))


def _blend(rates: list[Decimal], kept: list[Decimal], factor: Decimal) -> list[Decimal]:
    """Each rate keeps a share of itself, and the rest slows down by `factor`."""
    shares = [share.max(0).min(1) for share in kept]
    return [rate * (share + (1 - share) / factor) for rate, share in zip(rates, shares, strict=True)]


_STRETCH = ("factor", "attention_factor", ORIGINAL)
_KINDS: dict[str, tuple[Callable[[Settings, list[Decimal], int], Rope], tuple[str, ...]]] = {
    "default": (_default, ()),
    "linear": (_linear, ("factor", ORIGINAL)),
    "llama3": (_llama3, ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL)),
    "yarn": (
        _yarn,
        (*_STRETCH, "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "finetuned"),
    ),
    "longrope": (_longrope, (*_STRETCH, "short_factor", "long_factor")),
}
