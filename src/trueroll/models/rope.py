"""RoPE's frequencies, in decimal arithmetic: a float `pow` differs from system to system."""

from decimal import Context, Decimal, localcontext
from typing import NamedTuple

_TWO_PI = Decimal("6.283185307179586476925286766559")


class Llama3Scaling(NamedTuple):
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float


def frequencies(dim: int, theta: float, scaling: Llama3Scaling | None = None) -> tuple[float, ...]:
    """Radians per position, for each pair of a head's dimensions."""
    with localcontext(Context(prec=30)):
        rates = [(Decimal(theta).ln() * -pair * 2 / dim).exp() for pair in range(dim // 2)]
        if scaling is not None:
            # Pairs that turn fewer than `low` times over the original context slow down by `factor`; those
            # that turn more than `high` times keep their rate; those between are blended.
            factor, low, high, context = map(Decimal, scaling)
            shares = ((context * rate / _TWO_PI - low) / (high - low) for rate in rates)
            kept = [share.max(0).min(1) for share in shares]
            rates = [rate * (share + (1 - share) / factor) for rate, share in zip(rates, kept, strict=True)]
        return tuple(map(float, rates))
