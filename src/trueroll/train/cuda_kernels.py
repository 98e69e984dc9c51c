"""`TensorKernels` on a GPU, in int16. Weights are packed where they lie, and never visit the host."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from trueroll.devices import cuda
from trueroll.devices.cuda.tiles import parts_of, power_of_two
from trueroll.models import AttentionSpec, DeltaSpec, ExpertsSpec, ModelConfig
from trueroll.train.head import Product
from trueroll.train.kernels import TensorKernels
from trueroll.train.parameters import Source

_WIDTH_STEP = 16384


class CudaKernels(TensorKernels):
    backward_dtype, head_tokens = torch.bfloat16, 512

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def merged(self, source: Source) -> Tensor:
        if source.a is None or source.b is None:
            return source.weight
        return cuda.merge_lora(source.weight, source.a, source.b, source.scale)

    def rounded(self, rows: Tensor) -> Tensor:
        return cuda.embed(torch.arange(len(rows), dtype=torch.int32, device=rows.device), cuda.pack([rows]))

    def linear(self, x: Tensor, sources: Sequence[Source], add: Tensor | None) -> Tensor:
        matrix = cuda.pack([self.merged(source) for source in sources], [source.bias for source in sources])
        return cuda.linear(x, matrix, add=add)

    def multiplier(self, weight: Tensor) -> Product:
        outputs = len(weight)
        matrix = cuda.pack([weight, weight.new_zeros(_padding(outputs), weight.shape[1])])
        return lambda x: cuda.linear(x, matrix)[:, :outputs]

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return cuda.rms_norm(x, weight, eps)

    def swiglu(self, x: Tensor, activation: str) -> Tensor:
        return cuda.swiglu(x, activation)

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return cuda.gate(x, gates)

    def route(self, logits: Tensor, spec: ExpertsSpec, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return cuda.route(logits, spec, bias)

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        matrices = cuda.pack([gate_up], gated=True), cuda.pack([down])
        return cuda.mix_experts(cuda.to_operand(x), ids, weights, *matrices)

    def gated_delta(
        self, x: Tensor, lengths: list[int], config: ModelConfig, spec: DeltaSpec, *weights: Tensor
    ) -> Tensor:
        return cuda.gated_delta(x, lengths, config, spec, weights)

    def attention(
        self,
        qkv: Tensor,
        lengths: list[int],
        config: ModelConfig,
        spec: AttentionSpec,
        norms: Sequence[Tensor],
    ) -> Tensor:
        return cuda.attention(qkv, lengths, config, spec, norms)

    def log_softmax(self, z: Tensor) -> Tensor:
        width = z.shape[1]
        return cuda.log_softmax(pad(z, (0, _padding(width)), value=-torch.inf))[:, :width]


def _padding(width: int) -> int:
    """A kernel is compiled for each width, and masks come in every width. So they are padded to a few."""
    if width > _WIDTH_STEP:
        return parts_of(width, _WIDTH_STEP) * _WIDTH_STEP - width
    return max(power_of_two(width), 64) - width
