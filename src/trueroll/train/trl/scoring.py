"""One pass of the policy, over several of TRL's micro-batches."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from trl.models.utils import _ForwardRedirection

from trueroll.train.batch import RolloutBatch
from trueroll.train.experts import balancing_loss
from trueroll.train.importance import Mismatch, mismatch
from trueroll.train.policy import ExactPolicy
from trueroll.train.trl.tickets import Rows


class Scored(NamedTuple):
    """What TRL's `_get_per_token_logps_and_entropies` returns."""

    logprobs: Tensor
    entropy: Tensor | None
    aux_loss: Tensor | None


def score_together(
    policy: ExactPolicy,
    wrapper: Any,
    batch: RolloutBatch,
    micro_batches: Sequence[Rows],
    *,
    entropy: bool,
    aux_loss: bool,
) -> tuple[list[Scored], Mismatch]:
    """Each micro-batch's scores, and how far all of them lie from the sampler's.

    `batch` packs the rows of the micro-batches, and `wrapper` is the model that TRL would have called.
    """
    batch = batch.to(micro_batches[0].scored.device)
    router_logits: list[Tensor] = []

    def forward() -> tuple[Tensor, Tensor]:
        # TRL's entropy bonus, target and quantile are defined over the whole vocabulary.
        scores = policy(batch, router_logits=router_logits if aux_loss else None, whole_entropy=entropy)
        return scores.logprobs, scores.entropy

    logprobs, entropies = _through_ddp(wrapper, forward)
    bounds, first_row = batch.cu_seqlens.tolist(), 0
    results = []
    for rows in micro_batches:
        tokens = slice(bounds[first_row], bounds[first_row + len(rows)])
        last_tokens = batch.cu_seqlens[first_row + 1 : first_row + len(rows) + 1] - 1 - tokens.start
        first_row += len(rows)
        sampled, balance = batch.loss_mask[0, tokens], None
        if aux_loss:
            counted = torch.ones_like(sampled)
            counted[last_tokens[rows.is_masked]] = False  # TRL counts only the prompt of a masked row.
            per_token = policy.model.config.get_text_config().num_experts_per_tok
            balance = balancing_loss([logits[tokens][counted] for logits in router_logits], per_token)
        own_entropy = rows.spread(entropies[0, tokens][sampled]) if entropy else None
        results.append(Scored(rows.spread(logprobs[0, tokens][sampled]), own_entropy, balance))
    return results, mismatch(logprobs, batch)


def samplers_logprobs(rows: Rows) -> Tensor:
    values = [value for turns in rows.turns for turn in turns for value in turn.logprobs]
    return rows.spread(torch.tensor(values, dtype=torch.float32, device=rows.scored.device))


def _through_ddp(model: Any, forward: Callable[[], Any]) -> Any:
    """DDP reduces gradients only after its own forward pass, so that is made to run `forward`."""
    model = getattr(model, "_orig_mod", model)  # Inside torch.compile's wrapper.
    if isinstance(model, DistributedDataParallel) and torch.is_grad_enabled():
        return _ForwardRedirection()(model, model.module, forward)
    return forward()
