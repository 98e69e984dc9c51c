"""The engine's `Ops`: they record the forward pass as a program, which each step runs in one call."""

from enum import IntEnum
from typing import NamedTuple

from trueroll.kernels.api import Kernels, native
from trueroll.models.config import ModelConfig
from trueroll.models.packing import Packer


class _Buffer(IntEnum):
    """Each kind of op writes to one buffer, which the next layer reuses."""

    STREAM = 0
    PROJECTED = 1
    ATTENDED = 2
    INPUT = 3  # This and the next are operands: laid out, and in bfloat16 rounded, for a matmul.
    GATED = 4


class Value(NamedTuple):
    buffer: _Buffer
    write: int  # Which of the buffer's successive contents.


class Recorder:
    def __init__(self, config: ModelConfig, weights: Packer, bf16: bool, kernels: Kernels) -> None:
        self.program = native.Program(kernels.context, bf16, config.rope_frequencies)
        self._config, self._weights = config, weights
        self._writes = dict.fromkeys(_Buffer, 0)

    def embed(self, table: str) -> Value:
        self.program.embed(self._weights.matrix(table).packed, _Buffer.STREAM)
        return self._written(_Buffer.STREAM)

    def rms_norm(self, x: Value, norm: str) -> Value:
        weight = self._weights.vector(norm).tolist()
        self.program.operand(self._live(x), weight, self._config.rms_norm_eps, _Buffer.INPUT)
        return self._written(_Buffer.INPUT)

    def linear(self, x: Value, *projections: str, add: Value | None = None) -> Value:
        y = _Buffer.PROJECTED if add is None else self._live(add)
        self.program.linear(self._operand(x), self._weights.matrix(*projections).packed, add is not None, y)
        return self._written(y)

    def swiglu(self, x: Value, gate: str, up: str) -> Value:
        matrix = self._weights.matrix(gate, up, gated=True)
        self.program.gated_linear(self._operand(x), matrix.packed, _Buffer.GATED)
        return self._written(_Buffer.GATED)

    def attention(
        self, qkv: Value, layer: int, head_norms: tuple[str, str] | None, outputs_only: bool
    ) -> Value:
        config = self._config
        norms = [self._weights.vector(norm).tolist() for norm in head_norms] if head_norms else [[], []]
        spec = native.AttentionLayer(
            layer, config.num_attention_heads, config.windows[layer], *norms, config.rms_norm_eps
        )
        self.program.attention(self._live(qkv), spec, outputs_only, _Buffer.ATTENDED)
        self._written(qkv.buffer)  # Rotated in place.
        return self._written(_Buffer.ATTENDED)

    def outputs(self, x: Value) -> Value:
        self.program.keep_outputs(self._live(x))
        return self._written(x.buffer)

    def _operand(self, x: Value) -> _Buffer:
        if self._live(x) in (_Buffer.INPUT, _Buffer.GATED):
            return x.buffer
        self.program.operand(x.buffer, [], 0.0, _Buffer.INPUT)
        return self._written(_Buffer.INPUT).buffer

    def _live(self, x: Value) -> _Buffer:
        assert self._writes[x.buffer] == x.write, "the forward pass reads a value that was overwritten"
        return x.buffer

    def _written(self, buffer: _Buffer) -> Value:
        self._writes[buffer] += 1
        return Value(buffer, self._writes[buffer])
