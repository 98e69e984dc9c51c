"""The forward pass as a program for the C++ core, so that a step is one call and gives up the GIL once."""

from dataclasses import dataclass
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from trueroll.core.arithmetic import Arithmetic
from trueroll.devices.cpu import layers
from trueroll.devices.cpu.kernels import Kernels
from trueroll.devices.cpu.layers import native, native_dtype
from trueroll.devices.packing import Packer
from trueroll.models import ModelConfig, decoder
from trueroll.models.weights import DELTA_WEIGHTS, ROUTER_BIAS


def build_program(config: ModelConfig, weights: Packer, arithmetic: Arithmetic, kernels: Kernels) -> Any:
    program = native.Program(kernels.context, native_dtype(arithmetic))
    builder = _ProgramBuilder(program, config, weights)
    program.finish(builder.rows(decoder.forward(builder, config, images=True)))
    return program


@dataclass
class _Buffer:
    number: int


class _Buffers:
    """Hands out the lowest number that no value holds any more, so that each layer reuses the last one's."""

    def __init__(self) -> None:
        self._in_use: WeakValueDictionary[int, _Buffer] = WeakValueDictionary()

    def take(self) -> _Buffer:
        buffer = _Buffer(next(number for number in count() if number not in self._in_use))
        self._in_use[buffer.number] = buffer
        return buffer


@dataclass
class _Value:
    """Each of its forms is computed when an op first needs it, and only once."""

    rows: _Buffer | None = None
    operand: _Buffer | None = None  # Rounded and laid out for a matmul.
    # An RMS norm that is still due: its input and weight. A matmul fuses it into the operand.
    norm: "tuple[_Value, list[float]] | None" = None


class _ProgramBuilder:
    """`decoder.Ops` that compute nothing: each adds its call to the program."""

    def __init__(self, program: Any, config: ModelConfig, weights: Packer) -> None:
        self._program, self._config, self._weights = program, config, weights
        self._eps = config.rms_norm_eps
        self._row_buffers, self._operand_buffers = _Buffers(), _Buffers()

    def embed(self, table: str) -> _Value:
        return self._call(self._program.embed, self._weights.matrix(table).packed)

    def rms_norm(self, x: _Value, norm: str) -> _Value:
        return _Value(norm=(x, self._weights.norm(norm).tolist()))

    def linear(self, x: _Value, *projections: str, add: _Value | None = None) -> _Value:
        operand, matrix = self._operand(x), self._weights.matrix(*projections).packed
        y = self._row_buffers.take() if add is None else self._overwrite(add)
        self._program.linear(operand, matrix, add is not None, y.number)
        return _Value(y)

    def swiglu(self, x: _Value, *projections: str) -> _Value:
        operand, matrix = self._operand(x), self._weights.matrix(*projections, gated=True).packed
        y = self._operand_buffers.take()
        self._program.gated_linear(operand, matrix, native.Activation[self._config.activation], y.number)
        return _Value(operand=y)

    def attention(
        self, qkv: _Value, layer: int, head_norms: tuple[str, str] | None, outputs_only: bool
    ) -> _Value:
        spec = self._config.attention_layers[layer]
        place = self._config.kv_layers(windowed=spec.window > 0).index(layer)
        norms = [self._weights.norm(norm) for norm in head_norms or ()]
        rotated = self._overwrite(qkv)
        attention = layers.attention(self._config, spec, place, norms)
        return self._call(self._program.attention, rotated.number, attention, outputs_only)

    def gated_delta(self, x: _Value, layer: int, module: str) -> _Value:
        specs = self._config.delta_layers
        weights = [self._weights.vector(f"{module}.{name}") for name in DELTA_WEIGHTS]
        delta = layers.delta(self._config, specs[layer], list(specs).index(layer), weights)
        return self._call(self._program.gated_delta, self.rows(x), delta)

    def experts(self, x: _Value, layer: int, router: str, experts: str) -> _Value:
        spec, logits = self._config.expert_layers[layer], self.linear(x, router)
        bias = self._weights.vector(f"{router}.{ROUTER_BIAS}")
        inputs = (self._operand(x), self.rows(logits))
        matrices = layers.experts(*self._weights.expert_matrices(experts))
        return self._call(self._program.experts, *inputs, layers.router(spec, bias), matrices)

    def with_features(self, x: _Value, level: int) -> _Value:
        y = self._overwrite(x)
        self._program.with_features(y.number, level)
        return _Value(y)

    def outputs(self, x: _Value) -> _Value:
        y = self._overwrite(x)
        self._program.keep_outputs(y.number)
        return _Value(y)

    def columns(self, x: _Value, indices: decoder.Columns) -> _Value:
        return self._call(self._program.columns, self.rows(x), indices)

    def concat(self, *parts: _Value) -> _Value:
        return self._call(self._program.concat, [self.rows(part) for part in parts])

    def scale(self, x: _Value, factor: float) -> _Value:
        return self._call(self._program.scale, self.rows(x), factor)

    def add(self, x: _Value, y: _Value) -> _Value:
        return self._call(self._program.add, self.rows(x), self.rows(y))

    def gate(self, x: _Value, gates: _Value) -> _Value:
        return self._call(self._program.gate, self.rows(x), self.rows(gates))

    def _call(self, op: Any, *arguments: Any) -> _Value:
        """For an op whose last argument is a buffer of its own."""
        y = self._row_buffers.take()
        op(*arguments, y.number)
        return _Value(y)

    def rows(self, x: _Value) -> int:
        if x.norm:
            source, weight = x.norm
            x.rows = self._call(self._program.rms_norm, self.rows(source), weight, self._eps).rows
            x.norm = None
        assert x.rows, "the forward pass reads a value that was overwritten, or that only a matmul can read"
        return x.rows.number

    def _operand(self, x: _Value) -> int:
        if x.operand is None:
            source, weight = x.norm or (x, [])
            x.operand = self._operand_buffers.take()
            self._program.operand(self.rows(source), weight, self._eps, x.operand.number)
        return x.operand.number

    def _overwrite(self, x: _Value) -> _Buffer:
        """Takes x's rows from it, for an op that works in place."""
        self.rows(x)
        buffer, x.rows = x.rows, None
        assert buffer
        return buffer
