"""A checkpoint's tensors as the kernels hold them. Those that are on the GPU already never leave it."""

from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from trueroll.devices.cuda import ops
from trueroll.devices.cuda.delta import DeltaWeights
from trueroll.devices.cuda.launch import host_tensor
from trueroll.models import Adapters, Checkpoint, Fingerprint, ModelConfig, Sharing, decoder
from trueroll.models.weights import DELTA_WEIGHTS, output_layer, weight_shapes


class Experts(NamedTuple):
    gate_up: ops.Matrix
    down: ops.Matrix
    router_bias: Tensor | None


class Weights(NamedTuple):
    matrices: dict[tuple[str, ...], ops.Matrix]  # By the modules that each stacks.
    norms: dict[str, Tensor]
    deltas: dict[str, DeltaWeights]
    experts: dict[str, Experts]
    columns: dict[decoder.Columns, Tensor]


def pack_weights(
    config: ModelConfig, checkpoint: Checkpoint, adapters: Adapters, device: torch.device, sharing: Sharing
) -> tuple[Weights, str]:
    """Returns them with their fingerprint."""
    packer = _Packer(config, checkpoint, adapters, device, sharing)
    packer.linear(None, output_layer(config))  # First, while there is most room: it is the largest.
    decoder.forward(packer, config)
    return packer.weights, packer.fingerprint.hexdigest()


class _Packer:
    """`decoder.Ops` that compute nothing: each packs the weights that it would read."""

    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        adapters: Adapters,
        device: torch.device,
        sharing: Sharing,
    ) -> None:
        self.weights, self.fingerprint = Weights({}, {}, {}, {}, {}), Fingerprint(config, checkpoint.name)
        self._checkpoint, self._adapters, self._device = checkpoint, adapters, device
        self._shapes, self._sharing = weight_shapes(config), sharing
        self._centered_norms = config.centered_norms

    def embed(self, table: str) -> None:
        self._matrix((table,))

    def rms_norm(self, x: None, norm: str) -> None:
        weight = self._vector(f"{norm}.weight")
        self.weights.norms[norm] = weight + 1 if self._centered_norms else weight

    def linear(self, x: None, *projections: str, add: None = None) -> None:
        self._matrix(projections)

    def swiglu(self, x: None, *projections: str) -> None:
        self._matrix(projections, gated=True)

    def attention(
        self, qkv: None, layer: int, head_norms: tuple[str, str] | None, outputs_only: bool
    ) -> None:
        for norm in head_norms or ():
            self.rms_norm(None, norm)

    def gated_delta(self, x: None, layer: int, module: str) -> None:
        vectors = (self._vector(f"{module}.{name}") for name in DELTA_WEIGHTS)
        self.weights.deltas[module] = DeltaWeights(*vectors)

    def experts(self, x: None, layer: int, router: str, experts: str) -> None:
        self._matrix((router,))
        self.weights.experts[experts] = Experts(
            self._shared((f"{experts}.gate_up_proj",), gated=True),
            self._shared((f"{experts}.down_proj",), gated=False),
            self._optional(f"{router}.e_score_correction_bias"),
        )

    def columns(self, x: None, indices: decoder.Columns) -> None:
        if indices not in self.weights.columns:
            self.weights.columns[indices] = torch.tensor(indices, device=self._device)

    def _weightless(self, *arguments: object) -> None:
        pass

    outputs = concat = scale = add = gate = _weightless

    def _matrix(self, modules: tuple[str, ...], gated: bool = False) -> None:
        if modules not in self.weights.matrices:
            self.weights.matrices[modules] = self._shared(tuple(f"{m}.weight" for m in modules), gated)

    def _shared(self, names: tuple[str, ...], gated: bool) -> ops.Matrix:
        return self._sharing.matrix(names, self.fingerprint, partial(self._pack, names, gated))

    def _pack(self, names: tuple[str, ...], gated: bool) -> ops.Matrix:
        biases = [self._optional(name.removesuffix("weight") + "bias") for name in names]
        matrix = ops.pack([self._merged(name) for name in names], biases, gated=gated)
        for name, checks in zip(names, matrix.checks, strict=True):
            checksums, faults = checks.cpu().numpy().T
            self.fingerprint.add(name, checksums, not faults.any())
        return matrix._replace(checks=[])

    def _optional(self, name: str) -> Tensor | None:
        return self._vector(name) if name in self._shapes else None

    def _vector(self, name: str) -> Tensor:
        """A copy: the trainer goes on changing its own."""
        vector = self._tensor(self._checkpoint.tensor(name)).to(torch.float32, copy=True).contiguous()
        values = vector.cpu().numpy()
        self.fingerprint.add(name, values, bool(np.isfinite(values).all()))
        return vector

    def _merged(self, name: str) -> Tensor:
        weight = self._tensor(self._checkpoint.tensor(name))
        if name not in self._adapters:
            return weight
        a, b, scale = self._adapters[name]
        return ops.merge_lora(weight, self._tensor(a), self._tensor(b), scale)

    def _tensor(self, source: Any) -> Tensor:
        if isinstance(source, Tensor):
            return source.detach().to(self._device)
        array = np.asarray(source)
        if array.dtype == ml_dtypes.bfloat16:
            return host_tensor(array.view(np.int16)).view(torch.bfloat16).to(self._device)
        return host_tensor(array).to(self._device)
