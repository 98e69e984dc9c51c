"""Puts the groups that TRL has shuffled back together, within the micro-batches of one optimiser step.

A step's gradient is a sum over rows, so their order does not matter where each row's weight in the loss stays
the same. Micro-batches keep their size, so a mean over rows keeps it. A mean over a micro-batch's tokens does
not, and `MicroBatch.rescale` restores the weight that the row had in TRL's order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from trueroll.train.trl.tickets import Rows, Tickets

Inputs = dict[str, Any]  # A batch as TRL's loss takes it.


@dataclass(frozen=True)
class MicroBatch:
    inputs: Inputs
    rows: Rows
    needs_gradient: bool
    # [rows, 1]: the loss's tokens in this micro-batch, over those in the one that TRL gave the row to.
    token_ratios: Tensor

    def rescale(self, values: Tensor) -> None:
        """For values that reach the loss through a mean over the micro-batch's tokens."""
        if values.requires_grad:
            ratios = self.token_ratios
            values.register_hook(lambda gradient: gradient * ratios)


def micro_batches_of(
    batches: Sequence[Inputs], tickets: Tickets, *, regroup: bool, needs_advantage: bool
) -> list[MicroBatch]:
    """TRL's `batches`, in their own order or with `regroup` by prompt.

    With `needs_advantage`, a row whose advantage is 0 has no gradient. Groups of only such rows go first.
    """
    joined = {key: _join([batch[key] for batch in batches]) for key in batches[0]}
    input_ids = torch.cat([joined["prompt_ids"], joined["completion_ids"]], 1)
    rows = tickets.rows(input_ids, joined["completion_mask"], joined["sampling_mask"])
    size = len(rows) // len(batches)
    tokens = (joined["completion_mask"] * joined.get("tool_mask", 1)).sum(1)
    has_advantage = joined["advantages"].reshape(len(rows), -1).ne(0).any(1).tolist()
    has_gradient = has_advantage if needs_advantage else [True] * len(rows)
    order = _order_by_prompt(rows, has_gradient) if regroup else list(range(len(rows)))
    divisors_before = tokens.view(-1, size).sum(1).clamp(min=1).repeat_interleave(size)
    micro_batches = []
    for start in range(0, len(rows), size):
        indices = order[start : start + size]
        ratios = tokens[indices].sum().clamp(min=1) / divisors_before[indices]
        micro_batches.append(
            MicroBatch(
                inputs={key: _take(value, indices) for key, value in joined.items()},
                rows=rows.take(indices),
                needs_gradient=any(has_gradient[index] for index in indices),
                token_ratios=ratios[:, None],
            )
        )
    return micro_batches


def _order_by_prompt(rows: Rows, has_gradient: Sequence[bool]) -> list[int]:
    """Sorting also makes neighbours of prompts that begin alike, and of samples that do."""
    sequences = rows.sharing_keys()
    prompts = [
        tuple(ids[: len(turns[0].prompt_token_ids)]) for ids, turns in zip(sequences, rows.turns, strict=True)
    ]
    learning = {prompt for prompt, has in zip(prompts, has_gradient, strict=True) if has}
    keys = [(prompt in learning, prompt, ids) for prompt, ids in zip(prompts, sequences, strict=True)]
    return sorted(range(len(rows)), key=keys.__getitem__)


def _join(parts: Sequence[Any]) -> Any:
    """TRL has trimmed each micro-batch's columns. Padding with 0 suits masks, and 0 is no ticket."""
    first = parts[0]
    if isinstance(first, list):
        return [entry for part in parts for entry in part]
    if first is None or first.ndim == 0:
        return first
    if first.ndim == 1:
        return torch.cat(list(parts))
    width, later_axes = max(part.shape[1] for part in parts), (0, 0) * (first.ndim - 2)
    return torch.cat([pad(part, (*later_axes, 0, width - part.shape[1])) for part in parts])


def _take(value: Any, indices: list[int]) -> Any:
    if isinstance(value, list):
        return [value[index] for index in indices]
    return value if value is None or value.ndim == 0 else value[indices]
