"""Routing replay: a stock transformers model takes the experts that the sampler took.

Only the choice is replayed. The chosen experts' weights come from the router's own logits, so it learns.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from trueroll.core import DataError, ModelError, RequestError
from trueroll.core.params import check_choice
from trueroll.core.routing import UNROUTED
from trueroll.core.versions import require_transformers
from trueroll.train.batch import RolloutBatch
from trueroll.train.experts import sigmoid_weights, softmax_weights

# By transformers' class. Each returns (logits, weights, ids), and renormalises unless it has a setting.
_ROUTERS = {
    "Glm4MoeTopkRouter": sigmoid_weights,
    "GraniteMoeTopKRouter": softmax_weights,
    "MixtralTopKRouter": softmax_weights,
    "OlmoeTopKRouter": softmax_weights,
    "Qwen3MoeTopKRouter": softmax_weights,
    "Qwen3NextTopKRouter": softmax_weights,
    "Qwen3_5MoeTopKRouter": softmax_weights,
}
# In older releases of transformers, the routers of these model types return something else.
_TRANSFORMERS_SINCE = {"glm4_moe": "5.13", "granitemoe": "5.13"}
# A checkpointed layer may be recomputed inside another batch's block, whose hook must then stand aside.
_IN_FORCE: WeakKeyDictionary[nn.Module, "RoutingReplay | None"] = WeakKeyDictionary()


@contextmanager
def replay_routing(
    model: nn.Module, batch: RolloutBatch, *, missing: Literal["refuse", "own"] = "refuse"
) -> Iterator["RoutingReplay"]:
    """Inside the block, `model(**batch.model_inputs(model))` sends each token to `batch.routed_experts`.

    Padding and each sequence's last token, on which no logprob depends, take the model's own choice. Any
    other token without recorded routing is refused, or with `missing="own"` does likewise.
    """
    check_choice("missing", missing, Literal["refuse", "own"])
    replay = RoutingReplay(model, batch)
    if missing == "refuse":
        replay._refuse_missing()
    with ExitStack() as stack:
        stack.enter_context(replay._in_force())
        embedding = model.get_input_embeddings()  # type: ignore[operator]
        stack.enter_context(embedding.register_forward_pre_hook(partial(_check_input, batch)))
        for module in model.modules():
            if checkpoint := getattr(module, "_gradient_checkpointing_func", None):
                stack.callback(setattr, module, "_gradient_checkpointing_func", checkpoint)
                module._gradient_checkpointing_func = partial(_checkpoint, checkpoint, replay, module)  # type: ignore[assignment]
        yield replay


class RoutingReplay:
    """`missing_tokens` counts those left to the model for want of a record."""

    def __init__(self, model: Any, batch: RolloutBatch) -> None:
        config = model.config.get_text_config()
        release = _TRANSFORMERS_SINCE.get(config.model_type)
        require_transformers(release, f"Routing replay in a {config.model_type} model")
        self._batch, self._routers = batch, _routers(model)
        batch._check_packing(model)
        self._ids = _recorded_ids(batch, self._routers, config.num_hidden_layers)
        last = batch.position_ids == batch.lengths[batch.sequence_ids] - 1
        matters = (batch.attention_mask & ~last).flatten()
        self._replayed = matters.clone()
        for ids in self._ids.values():
            self._replayed &= _is_choice(ids)
        self._missing = matters & ~self._replayed
        self.missing_tokens = int(self._missing.sum())
        self._overruled: dict[int, Tensor] = {}

    @property
    def overruled_fraction(self) -> float:
        """Of the last pass's replayed tokens and layers, those where the router chose other experts."""
        choices = len(self._overruled) * int(self._replayed.sum())
        return sum(map(int, self._overruled.values())) / choices if choices else torch.nan

    def _refuse_missing(self) -> None:
        if self.missing_tokens:
            batch, first = self._batch, self._missing.nonzero()[0, 0]
            position, sequence = batch.position_ids.flatten()[first], batch.sequence_ids.flatten()[first]
            raise DataError(
                f"{self.missing_tokens} tokens have no recorded experts, the first at position "
                f"{int(position)} of rollout {int(batch.origins[sequence])}. Leave such rollouts out, or "
                'pass missing="own" to let the model route those tokens.'
            )

    @contextmanager
    def _in_force(self, within: nn.Module | None = None) -> Iterator[None]:
        """Hook the routers, or those `within` one layer."""
        with ExitStack() as stack:
            for router in self._routers.keys() & (within.modules() if within else self._routers):
                if _IN_FORCE.get(router) is not self:
                    stack.callback(_IN_FORCE.__setitem__, router, _IN_FORCE.get(router))
                    _IN_FORCE[router] = self
                    stack.enter_context(router.register_forward_hook(self._route, prepend=True))
            yield

    def _route(self, router: Any, _: Any, output: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, ...] | None:
        if _IN_FORCE[router] is not self:
            return None
        logits, own_weights, own_ids = output
        layer = self._routers[router]
        if len(own_ids) != len(self._replayed):
            raise RequestError(
                f"The router got {len(own_ids)} tokens, and the batch has {len(self._replayed)}. "
                "Run the model on batch.model_inputs(model)."
            )
        ids = self._ids[layer].to(own_ids).where(self._replayed[:, None].to(own_ids.device), own_ids)
        self._overruled[layer] = (ids.sort().values != own_ids.sort().values).any(1).sum()
        weigh = _weigher(router)
        assert weigh is not None
        weights = weigh(logits.float(), ids, getattr(router, "norm_topk_prob", True))
        return logits, (weights * getattr(router, "routed_scaling_factor", 1)).to(own_weights.dtype), ids


def _weigher(module: nn.Module) -> Callable[[Tensor, Tensor, bool], Tensor] | None:
    """PEFT and FSDP swap a module's class for a subclass."""
    return next((_ROUTERS[kind.__name__] for kind in type(module).__mro__ if kind.__name__ in _ROUTERS), None)


def _routers(model: nn.Module) -> dict[Any, int]:
    """Each router's layer. With PEFT's `modules_to_save`, a layer has several copies."""
    routers = {}
    for name, module in model.named_modules():
        if _weigher(module):
            routers[module] = int(re.findall(r"layers\.(\d+)\.", name)[-1])
    if not routers:
        raise ModelError(
            f"The {type(model).__name__} has no router whose routing can be replayed. These can be: "
            f"{', '.join(_ROUTERS)}."
        )
    return routers


def _recorded_ids(batch: RolloutBatch, routers: dict[Any, int], layers: int) -> dict[int, Tensor]:
    """[tokens, k] for each layer that has experts. vLLM and SGLang give dense layers an entry too."""
    if batch.routed_experts is None:
        raise DataError(
            "The batch has no routed experts. Sample with --enable-return-routed-experts; if you did, "
            "`trueroll verify` names the rollouts whose routing is lost."
        )
    recorded, sparse = batch.routed_experts.flatten(0, 1), sorted(set(routers.values()))
    router, (_, entries, k) = next(iter(routers)), recorded.shape
    if entries not in (layers, len(sparse)) or k != router.top_k:
        raise DataError(
            f"The batch has routing for {entries} layers and {k} experts per token, but the model has "
            f"{layers} layers and takes {router.top_k}. Use the model that sampled it."
        )
    places = sparse if entries == layers else range(entries)
    ids = {layer: recorded[:, place] for layer, place in zip(sparse, places, strict=True)}
    if (largest := max(int(each.max()) for each in ids.values())) >= router.num_experts:
        raise DataError(
            f"The batch names expert {largest}, but the model has {router.num_experts} experts. Use the "
            "model that sampled it."
        )
    return ids


def _is_choice(ids: Tensor) -> Tensor:
    """A router never takes an expert twice, but servers leave zeros where they recorded nothing."""
    return (ids != UNROUTED).all(1) & ids.sort().values.diff().all(1)


def _check_input(batch: RolloutBatch, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    if inputs and not torch.equal(inputs[0], batch.input_ids.to(inputs[0].device)):
        raise RequestError(
            "The model got other input_ids than the batch whose routing is replayed. Run it on "
            "batch.model_inputs(model), and make a batch for each micro-batch."
        )


def _checkpoint(
    checkpoint: Callable[..., Any], replay: RoutingReplay, layer: nn.Module, forward: Any, *args: Any
) -> Any:
    """The backward pass computes the layer again, perhaps after the block has ended."""

    def replayed(*inputs: Any) -> Any:
        with replay._in_force(layer):
            return forward(*inputs)

    return checkpoint(replayed, *args)
