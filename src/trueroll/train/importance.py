"""How far a trainer's logprobs lie from the sampler's, and the weights that correct for it."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from trueroll.core import DataError, RequestError
from trueroll.core.params import check_choice, refusal
from trueroll.train.batch import RolloutBatch


class Mismatch(NamedTuple):
    """Over the sampled tokens. A gap is |trainer - sampler| in logprob, a ratio trainer / sampler."""

    tokens: int
    exact_fraction: float
    mean_gap: float
    max_gap: float
    mean_ratio: float
    min_ratio: float
    max_ratio: float
    kl: float  # KL(sampler, trainer), estimated as the mean of ratio - 1 - log ratio.
    effective_fraction: float  # The effective sample size of the ratios, as a share of the tokens.


def mismatch(logprobs: Tensor, batch: RolloutBatch) -> Mismatch:
    log_ratios = _log_ratios(logprobs, batch).cpu().double()[batch.loss_mask.cpu()]
    if not len(log_ratios):
        raise DataError("The batch has no sampled token, so there is nothing to compare.")
    ratios, gaps = log_ratios.exp(), log_ratios.abs()
    return Mismatch(
        tokens=len(ratios),
        exact_fraction=float((gaps == 0).double().mean()),
        mean_gap=float(gaps.mean()),
        max_gap=float(gaps.max()),
        mean_ratio=float(ratios.mean()),
        min_ratio=float(ratios.min()),
        max_ratio=float(ratios.max()),
        kl=float((log_ratios.expm1() - log_ratios).mean()),
        effective_fraction=float(ratios.mean() ** 2 / ratios.square().mean()),
    )


def importance_weights(
    logprobs: Tensor,
    batch: RolloutBatch,
    *,
    cap: float = 2.0,
    floor: float = 0.0,
    level: Literal["token", "sequence"] = "token",
    mode: Literal["truncate", "mask"] = "truncate",
) -> Tensor:
    """Each sampled token's ratio (or its sequence's product of ratios), without gradient; 0 for context.

    A ratio outside [floor, cap] is moved to that bound (truncate), or becomes 0 (mask).
    """
    if not 0 < cap < math.inf:
        raise refusal("cap", cap, "a finite number above 0")
    if not 0 <= floor <= cap:
        raise refusal("floor", floor, f"a number from 0 to cap, {cap}")
    check_choice("level", level, Literal["token", "sequence"])
    check_choice("mode", mode, Literal["truncate", "mask"])
    log_ratios = _log_ratios(logprobs, batch)
    if level == "sequence":
        owners = batch.sequence_ids.to(logprobs.device)
        by_sequence = log_ratios.new_zeros(len(batch)).index_add(0, owners.flatten(), log_ratios.flatten())
        log_ratios = by_sequence[owners]
    ratios = log_ratios.exp()
    bounded = ratios.clamp(floor, cap)
    weights = bounded if mode == "truncate" else torch.where(bounded == ratios, ratios, 0)
    return torch.where(batch.loss_mask.to(logprobs.device), weights, 0)


def _log_ratios(logprobs: Tensor, batch: RolloutBatch) -> Tensor:
    if logprobs.shape != batch.logprobs.shape:
        raise RequestError(
            f"logprobs has shape {list(logprobs.shape)}, but the batch has {list(batch.logprobs.shape)}. "
            "Give one per entry of input_ids.",
            "logprobs",
        )
    gaps = logprobs.detach().float() - batch.logprobs.to(logprobs.device)
    return torch.where(batch.loss_mask.to(logprobs.device), gaps, 0)
