"""The kernels, on NumPy arrays. The order of each sum is stated in native/."""

import math
import os
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trueroll.core import ModelError, RequestError
from trueroll.core.arithmetic import FLOAT32, INT16, Arithmetic
from trueroll.core.params import is_integer, refusal
from trueroll.devices.base import Floats, Ints
from trueroll.devices.cpu import layers
from trueroll.devices.cpu.layers import Matrix, native, native_dtype
from trueroll.devices.draws import DRAW, Bitmasks, Sampled
from trueroll.devices.prefix_tree import PrefixTree, begin_level
from trueroll.host.resources import usable_cores
from trueroll.models import DeltaSpec, ExpertsSpec, ModelConfig, TowerSpec
from trueroll.models.tower import GELU_POLYNOMIALS, Gelu

MAX_THREADS = 1024
# Of int16; see native/exact_sums.h.
_MAX_HEAD_DIM, _MAX_QUERIES_PER_KV_HEAD = 256, 128

assert DRAW.itemsize == native.DRAW_BYTES


def available_isas() -> list[str]:
    """The instruction sets that this CPU has, best first."""
    return list(native.available_isas())


def check_heads(config: ModelConfig, arithmetic: Arithmetic) -> None:
    """Refuse a model whose attention the arithmetic cannot compute."""
    queries = config.num_attention_heads // config.num_key_value_heads
    for name, size, most in (
        ("head_dim", config.head_dim, _MAX_HEAD_DIM),
        ("num_attention_heads / num_key_value_heads", queries, _MAX_QUERIES_PER_KV_HEAD),
    ):
        if arithmetic == INT16 and size > most:
            raise ModelError(
                f"The model has {name} = {size}, and int16 takes at most {most}. Set dtype to float32."
            )


def page_size(arithmetic: Arithmetic) -> int:
    return int(native.page_size(native_dtype(arithmetic)))


def weight_memory(shapes: Sequence[tuple[int, ...]], arithmetic: Arithmetic) -> Any:
    """Room for these matrices, or stacks of them, on shared huge pages. What is not written costs nothing."""
    dtype, narrow = native_dtype(arithmetic), arithmetic != FLOAT32
    sizes = (
        math.prod(shape[:-2]) * native.Matrix.bytes(*shape[-2:], dtype, narrow, False) for shape in shapes
    )
    return native.Memory(sum(sizes))


def _as_rows(weights: NDArray[Any]) -> NDArray[Any]:
    """As the C++ core reads weights: in float32, or as the bits of bfloat16."""
    if weights.dtype == ml_dtypes.bfloat16:
        return np.ascontiguousarray(weights).view(np.uint16)
    return np.ascontiguousarray(weights, np.float32)


class Kernels:
    """A thread pool and an instruction set. Calls release the GIL and may come from any thread."""

    def __init__(self, threads: int | None = None, isa: str | None = None, *, team: int = 0) -> None:
        """`team` is the address of an OpenMP library's GOMP_parallel, to run on its threads."""
        available = available_isas()
        self.isa = isa or os.environ.get("TRUEROLL_ISA") or available[0]
        if self.isa not in available:
            raise RequestError(
                f"TRUEROLL_ISA is {self.isa!r}, which this CPU does not have. "
                f"Unset it, or choose one of: {', '.join(available)}."
            )
        self.threads = min(usable_cores(), MAX_THREADS) if threads is None else threads
        if not is_integer(self.threads) or not 1 <= self.threads <= MAX_THREADS:
            raise refusal("threads", threads, f"a whole number from 1 to {MAX_THREADS}")
        try:
            self.context = native.Context(self.isa, int(self.threads), team)
        except RuntimeError as error:  # No room for their stacks, or past a limit on processes.
            raise MemoryError(f"{self.threads} threads cannot start: {error}") from None

    def pack(
        self,
        parts: Sequence[NDArray[Any]],
        arithmetic: Arithmetic,
        biases: Sequence[Floats | None] = (),
        *,
        gated: bool = False,
        memory: Any = None,
    ) -> Matrix:
        """Stack `[outputs, inputs]` weights, rounded as the arithmetic holds them.

        A gated matrix has its gate rows and then as many up rows. `memory` comes from `weight_memory`.
        """
        narrow = arithmetic != FLOAT32 or all(part.dtype == ml_dtypes.bfloat16 for part in parts)
        outputs, inputs = sum(map(len, parts)) // (2 if gated else 1), parts[0].shape[1]
        layout = (outputs, inputs, native_dtype(arithmetic), narrow, gated)
        memory = memory or native.Memory(native.Matrix.bytes(*layout))
        matrix = Matrix(native.Matrix(memory, *layout), [], [])
        matrix.checksums.extend(np.empty(len(part), np.uint32) for part in parts)
        matrix.finite.extend(self._place(matrix.packed, parts, biases, matrix.checksums))
        return matrix

    def repack(self, matrix: Matrix, parts: Sequence[NDArray[Any]], biases: Sequence[Floats | None]) -> None:
        """Overwrite a matrix with weights and biases of the same shapes and types. Its checks go stale."""
        self._place(matrix.packed, parts, biases, [None] * len(parts))

    def _place(
        self,
        packed: Any,
        parts: Sequence[NDArray[Any]],
        biases: Sequence[Floats | None],
        checksums: Sequence[Any],
    ) -> list[bool]:
        first, finite = 0, []
        for part, bias, sums in zip(parts, biases or [None] * len(parts), checksums, strict=True):
            rows = _as_rows(part)
            place = packed.place_float32 if rows.dtype == np.float32 else packed.place_bfloat16
            finite.append(place(self.context, rows, first, bias, sums))
            first += len(part)
        return finite

    def linear(
        self, x: Floats, matrix: Matrix, out: Floats | None = None, *, add: Floats | None = None
    ) -> Floats:
        """(x @ weights.T + bias) + add"""
        out = np.empty((len(x), matrix.packed.outputs), np.float32) if out is None else out
        if add is not None:
            out[:] = add
        self.context.linear(x, matrix.packed, out, add is not None)
        return out

    def embed(self, ids: Ints, table: Matrix) -> Floats:
        """The table's rows, as `pack` rounded them."""
        y = np.empty((len(ids), table.packed.inputs), np.float32)
        self.context.embed(table.packed, ids, y)
        return y

    def merge_lora(self, weight: NDArray[Any], a: NDArray[Any], b: NDArray[Any], scale: float) -> Floats:
        """weight + (b @ a) * scale in float32, before any rounding to the model's dtype."""
        merged = self.linear(np.ascontiguousarray(b, np.float32), self.pack([a.T], FLOAT32))
        self.context.scale_and_add(merged, scale, _as_rows(weight))
        return merged

    def vector(self, values: NDArray[Any], arithmetic: Arithmetic) -> Floats:
        """A float32 copy of a norm's weight or a bias, as the arithmetic holds it."""
        return np.array(values, np.float32) if arithmetic == INT16 else self.rounded(values, arithmetic)

    def rounded(self, weights: NDArray[Any], arithmetic: Arithmetic) -> Floats:
        """A float32 copy of a matrix's rows, as `pack` rounds them."""
        rounded = np.array(weights, np.float32, order="C")
        self.context.round_weights(native_dtype(arithmetic), rounded.reshape(-1, rounded.shape[-1]))
        return rounded

    def rms_norm(self, x: Floats, weight: Floats, eps: float, arithmetic: Arithmetic) -> Floats:
        y = np.empty(x.shape, np.float32)
        self.context.rms_norm(native_dtype(arithmetic), x, self.vector(weight, arithmetic), eps, y)
        return y

    def layer_norm(
        self, x: Floats, weight: Floats, bias: Floats, eps: float, arithmetic: Arithmetic
    ) -> Floats:
        y, vectors = (
            np.empty(x.shape, np.float32),
            (self.vector(weight, arithmetic), self.vector(bias, arithmetic)),
        )
        self.context.layer_norm(native_dtype(arithmetic), x, *vectors, eps, y)
        return y

    def gelu(self, x: Floats, kind: Gelu, arithmetic: Arithmetic, out: Floats | None = None) -> Floats:
        """`out` may be x."""
        out = np.empty(x.shape, np.float32) if out is None else out
        self.context.gelu(native_dtype(arithmetic), GELU_POLYNOMIALS[kind], x, out)
        return out

    def attend_both_ways(
        self, qkv: Floats, positions: Ints, spec: TowerSpec, arithmetic: Arithmetic
    ) -> Floats:
        """A tower's attention over one view. It overwrites qkv."""
        pages = math.ceil(len(qkv) / page_size(arithmetic))
        cache = native.Cache(pages, 1, spec.heads, spec.head_dim, native_dtype(arithmetic))
        y = np.empty((len(qkv), spec.hidden_size), np.float32)
        self.context.attend_both_ways(cache, layers.tower_attention(spec), positions, qkv, y)
        return y

    def swiglu(self, x: Floats, activation: str, arithmetic: Arithmetic) -> Floats:
        """activation(gate) * up, where a row of x holds its gates and then its ups."""
        y = np.empty((len(x), x.shape[1] // 2), np.float32)
        self.context.swiglu(native_dtype(arithmetic), native.Activation[activation], x, y)
        return y

    def gate(self, x: Floats, gates: Floats, arithmetic: Arithmetic) -> Floats:
        """x * sigmoid(gates), which are as wide as x or of width 1."""
        y = np.empty(x.shape, np.float32)
        self.context.gate(native_dtype(arithmetic), x, gates, y)
        return y

    def route(
        self, logits: Floats, spec: ExpertsSpec, bias: Floats | None, arithmetic: Arithmetic
    ) -> tuple[Ints, Floats]:
        """Each token's experts, by ascending id, and their weights: NaN if a logit is not finite."""
        bias = None if bias is None else self.vector(bias, arithmetic)
        ids, weights = self.context.route(native_dtype(arithmetic), layers.router(spec, bias), logits)
        return ids.reshape(-1, spec.per_token), weights.reshape(-1, spec.per_token)

    def experts(
        self,
        x: Floats,
        ids: Ints,
        weights: Floats,
        gate_up: NDArray[Any],
        down: NDArray[Any],
        arithmetic: Arithmetic,
    ) -> Floats:
        """The weighted sum of each token's experts, as `route` gives them. Only chosen ones are packed."""
        chosen, places = np.unique(ids, return_inverse=True)
        if ((chosen < 0) | (chosen >= len(down))).any():
            raise ValueError("there is no such expert")
        memory = weight_memory([gate_up.shape, down.shape], arithmetic)
        experts = layers.experts(
            [self.pack([gate_up[expert]], arithmetic, gated=True, memory=memory) for expert in chosen],
            [self.pack([down[expert]], arithmetic, memory=memory) for expert in chosen],
        )
        y = np.empty(x.shape, np.float32)
        places = places.reshape(ids.shape).astype(np.int32)
        self.context.mix(native_dtype(arithmetic), x, places, weights, experts, y)
        return y

    def gated_delta(
        self,
        x: Floats,
        tree: PrefixTree,
        config: ModelConfig,
        spec: DeltaSpec,
        weights: Sequence[Floats],
        arithmetic: Arithmetic,
    ) -> Floats:
        """Over the tree's rows. `weights` are conv1d's, A_log, dt_bias and the norm's."""
        levels = tree.levels()
        states = native.States(sum(map(len, levels)), 1, layers.delta_shape(spec).state_floats)
        layer = layers.delta(config, spec, 0, [self.vector(weight, arithmetic) for weight in weights])
        y = np.empty((len(x), spec.output_width), np.float32)
        for level in levels:
            rows, *sequences = begin_level(level, states.copy)
            outputs = np.empty((len(rows), spec.output_width), np.float32)
            self.context.gated_delta(native_dtype(arithmetic), x[rows], *sequences, states, layer, outputs)
            y[rows] = outputs
        return y

    def restrict(self, logits: Floats, bitmasks: Bitmasks) -> None:
        """The logits of the ids that a row's bitmask forbids become -inf."""
        self.context.restrict(logits, bitmasks.draws, bitmasks.bits)

    def sample(self, logits: Floats, settings: NDArray[np.void]) -> Sampled:
        """One draw per entry of `settings`, an array of DRAW. A top_p of 1 is off; `forced` = -1 draws."""
        raw = np.ascontiguousarray(settings, DRAW).view(np.uint8)
        tokens, logprobs, ok, *rest = self.context.sample(logits, raw)
        return Sampled(tokens, logprobs, ok.view(np.bool_), *rest)

    def log_softmax(self, logits: Floats) -> Floats:
        """The bits of `sample` with no filter. Neither the order of a row nor -inf entries change them."""
        y = np.empty(logits.shape, np.float32)
        self.context.log_softmax(logits, y)
        return y

    def top_ids(self, values: Floats, k: int) -> Ints:
        """Each row's k best, ties to the lower id."""
        ids = np.empty((len(values), k), np.int32)
        self.context.top_ids(values, ids)
        return ids
