"""`TensorKernels` on a GPU, in int16. Weights are packed where they lie, and never visit the host."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from trueroll.devices.base import Ints
from trueroll.devices.cuda import delta, ops, tower
from trueroll.devices.cuda.draws import log_softmax
from trueroll.devices.cuda.experts import mix_experts, route
from trueroll.devices.cuda.tiles import parts_of, power_of_two
from trueroll.devices.cuda.tree_attention import CudaTreeAttention
from trueroll.devices.prefix_tree import PrefixTree
from trueroll.devices.tensor_kernels import Product, Source, TensorKernels, TreeAttention
from trueroll.devices.torch_kernels import TorchKernels
from trueroll.models import ModelConfig, TowerSpec

_WIDTH_STEP = 16384


class CudaKernels(TorchKernels, TensorKernels):
    backward_dtype, head_tokens = torch.bfloat16, 512

    # These take and give tensors as they are.
    rms_norm = staticmethod(ops.rms_norm)
    layer_norm = staticmethod(tower.layer_norm)
    gelu = staticmethod(tower.gelu)
    swiglu = staticmethod(ops.swiglu)
    gate = staticmethod(ops.gate)
    route = staticmethod(route)
    gated_delta = staticmethod(delta.gated_delta)

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def merged(self, source: Source) -> Tensor:
        if source.a is None or source.b is None:
            return source.weight
        return ops.merge_lora(source.weight, source.a, source.b, source.scale)

    def rounded(self, rows: Tensor) -> Tensor:
        return ops.embed(torch.arange(len(rows), dtype=torch.int32, device=rows.device), ops.pack([rows]))

    def linear(self, x: Tensor, sources: Sequence[Source], add: Tensor | None) -> Tensor:
        matrix = ops.pack([self.merged(source) for source in sources], [source.bias for source in sources])
        return ops.linear(x, matrix, add=add)

    def multiplier(self, weight: Tensor) -> Product:
        outputs = len(weight)
        matrix = ops.pack([weight, weight.new_zeros(_padding(outputs), weight.shape[1])])
        return lambda x: ops.linear(x, matrix)[:, :outputs]

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        matrices = ops.pack([gate_up], gated=True), ops.pack([down])
        return mix_experts(ops.to_operand(x), ids, weights, *matrices)

    def attention(self, config: ModelConfig, tree: PrefixTree) -> TreeAttention:
        return CudaTreeAttention(config, tree, self.device, self.backward_dtype)

    def attend_both_ways(self, qkv: Tensor, positions: Ints, spec: TowerSpec) -> Tensor:
        return tower.ViewAttention(spec, positions, self.device)(qkv)

    def log_softmax(self, z: Tensor) -> Tensor:
        width = z.shape[1]
        return log_softmax(pad(z, (0, _padding(width)), value=-torch.inf))[:, :width]


def _padding(width: int) -> int:
    """A kernel is compiled for each width, and masks come in every width. So they are padded to a few."""
    if width > _WIDTH_STEP:
        return parts_of(width, _WIDTH_STEP) * _WIDTH_STEP - width
    return max(power_of_two(width), 64) - width
