"""A device's kernels on torch tensors: all that the autograd functions know of where they run.

Nothing is cached, since an optimiser may write to the weights at any time.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from trueroll.devices.base import Ints
from trueroll.devices.prefix_tree import PrefixTree
from trueroll.models import AttentionSpec, DeltaSpec, ExpertsSpec, ModelConfig, TowerSpec
from trueroll.models.tower import Gelu

Product = Callable[[Tensor], Tensor]


class Source(NamedTuple):
    """A weight and what goes with it. With LoRA, it is `weight + (b @ a) * scale`, expert by expert."""

    weight: Tensor
    bias: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 0.0


@cache  # Never freed, as CUDA graphs point into it. A model has at most three.
def column_indices(indices: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(indices, device=device)


class TreeAttention(Protocol):
    """Causal attention over a prefix tree, for all the layers of one pass.

    A row of `qkv` holds a token's query, key and value heads, before RoPE.
    """

    def forward(self, qkv: Tensor, spec: AttentionSpec, head_norms: Sequence[Tensor]) -> Tensor:
        """`head_norms` are the weights of the query heads' norm and the key heads', or none."""

    def gradient(self, qkv: Tensor, spec: AttentionSpec, d_y: Tensor) -> Tensor:
        """That of `qkv`, which is past any head norms. Attention's weights are computed again."""


class TensorKernels(Protocol):
    """Results are float32, with the engine's bits, and have no gradient."""

    device: torch.device  # Where every tensor lies, in and out.
    backward_dtype: torch.dtype  # The backward pass's matmuls and attention run in this.
    head_tokens: int  # How many tokens the output layer takes at once.

    def merged(self, source: Source) -> Tensor:
        """The weight with its adapter, not yet rounded. With no adapter, it is the weight itself."""

    def rounded(self, rows: Tensor) -> Tensor:
        """A matrix's rows, as the engine looks them up."""

    def linear(self, x: Tensor, sources: Sequence[Source], add: Tensor | None) -> Tensor: ...

    def multiplier(self, weight: Tensor) -> Product:
        """Packs once, for many products. An output's bits do not depend on which other rows are there."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor: ...

    def gelu(self, x: Tensor, kind: Gelu) -> Tensor: ...

    def swiglu(self, x: Tensor, activation: str) -> Tensor: ...

    def gate(self, x: Tensor, gates: Tensor) -> Tensor: ...

    def route(self, logits: Tensor, spec: ExpertsSpec, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each token's experts, in int32, and their weights: [tokens, per_token] each."""

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        """The weighted sum of each token's experts, whose stacked matrices are not yet rounded."""

    def gated_delta(
        self, x: Tensor, tree: PrefixTree, config: ModelConfig, spec: DeltaSpec, weights: Sequence[Tensor]
    ) -> Tensor:
        """`weights` are conv1d's, A_log, dt_bias and the norm's."""

    def attention(self, config: ModelConfig, tree: PrefixTree) -> TreeAttention: ...

    def attend_both_ways(self, qkv: Tensor, positions: Ints, spec: TowerSpec) -> Tensor:
        """A tower's attention over one view."""

    def logprobs(self, logits: Tensor, temperatures: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's logprobs at its `columns`, and its entropy. -inf entries change neither."""

    # The backward pass. These results are right to the rounding of `backward_dtype`.

    def zeros(self, shape: Sequence[int], device: torch.device) -> Tensor:
        """In float32, to sum a gradient in."""

    def product(self, a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
        """a @ b, which is added to `total` if there is one."""

    def logit_gradient(
        self,
        logits: Tensor,
        temperatures: Tensor,
        columns: Tensor,
        d_logprobs: Tensor,
        d_entropy: Tensor | None,
    ) -> Tensor: ...

    def swiglu_gradient(self, x: Tensor, activation: str, d_y: Tensor) -> Tensor: ...

    def rms_norm_gradients(self, x: Tensor, weight: Tensor, eps: float, d_y: Tensor) -> tuple[Tensor, Tensor]:
        """Those of x and of the weight."""
