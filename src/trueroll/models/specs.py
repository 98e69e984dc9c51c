"""What a model computes, as data. Each default is Llama's, and stays out of the fingerprint."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    window: int  # How many keys a query sees; 0 for all.
    # With n frequencies, dimension i < n of a head turns with i + n. Those from 2n on stay; n may be 0.
    rope_frequencies: tuple[float, ...]
    score_divisor: float  # Of q . k. Usually the square root of head_dim.
    rope_factor: float = 1.0  # On the cosines and sines.
    head_norms: bool = False  # Whether each query head and key head is normalised.
    width_norms: bool = False  # Whether the queries, and the keys, are normalised over all heads at once.
    qkv_bias: bool = False
    output_bias: bool = False
    fused: bool = False  # One qkv_proj.
    gated: bool = False  # After each query head, q_proj gives a gate for that head's output.


@dataclass(frozen=True, kw_only=True)
class DeltaSpec:
    """Gated DeltaNet: linear attention, which keeps a state of fixed size in place of KV."""

    key_heads: int
    value_heads: int  # Value head i reads the query and key of head i // (value_heads // key_heads).
    key_dim: int  # A power of two.
    value_dim: int
    conv_size: int  # How many tokens the convolution sees.
    interleaved: bool = False  # Two projections, whose outputs go key head by key head.

    @property
    def conv_width(self) -> int:
        """The queries, keys and values of one token."""
        return 2 * self.key_heads * self.key_dim + self.output_width

    @property
    def output_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def state_floats(self) -> int:
        """What a sequence keeps: the convolution's last inputs, and a matrix for each value head."""
        return (self.conv_size - 1) * self.conv_width + self.key_dim * self.output_width


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    intermediate_size: int
    bias: bool = False
    fused: bool = False  # One gate_up_proj.
    module: str = "mlp"  # Within the layer, as are the modules below.


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    count: int
    per_token: int
    intermediate_size: int
    renormalize: bool  # Whether the chosen experts' weights add up to 1, before `scaling`.
    sigmoid: bool = False  # In place of softmax. The choice, not the weights, then sees the router's bias.
    groups: int = 1
    groups_per_token: int = 1
    scaling: float = 1.0
    shared: MlpSpec | None = None  # An expert that every token goes through.
    shared_gate: str | None = None
    router: str = "mlp.gate"
    module: str = "mlp.experts"


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec | DeltaSpec
    mlp: MlpSpec | ExpertsSpec


@dataclass(frozen=True, kw_only=True)
class Architecture:
    layers: tuple[LayerSpec, ...]
    norms: Literal["before", "after", "both"] = "before"  # Each attention and each MLP.
    centered_norms: bool = False  # Norms multiply by 1 + weight, all but that of a Gated DeltaNet.
    activation: Literal["silu", "gelu"] = "silu"  # GELU is the approximation by tanh.
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # On what each attention and MLP adds.
    output_scale: float = 1.0  # On the last hidden state, and so on the logits.

    @property
    def num_hidden_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def attention_layers(self) -> dict[int, AttentionSpec]:
        """The layers that keep KV, by index."""
        specs = enumerate(layer.attention for layer in self.layers)
        return {index: spec for index, spec in specs if isinstance(spec, AttentionSpec)}

    def kv_layers(self, *, windowed: bool) -> list[int]:
        """Those that share a store of the cache, in the order of their places in it."""
        return [index for index, spec in self.attention_layers.items() if (spec.window > 0) == windowed]

    @cached_property
    def delta_layers(self) -> dict[int, DeltaSpec]:
        """The layers that keep a state. Their specs are equal."""
        specs = enumerate(layer.attention for layer in self.layers)
        return {index: spec for index, spec in specs if isinstance(spec, DeltaSpec)}

    @cached_property
    def expert_layers(self) -> dict[int, ExpertsSpec]:
        """The layers that route. Their specs are equal."""
        specs = enumerate(layer.mlp for layer in self.layers)
        return {index: spec for index, spec in specs if isinstance(spec, ExpertsSpec)}


@dataclass(frozen=True, kw_only=True)
class TowerSpec:
    """A vision tower, and how its features enter the decoder."""

    # SmolVLM's sees square tiles, and Qwen's a whole image.
    kind: Literal["siglip", "qwen"]
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    output_size: int  # The decoder's hidden size.
    patch_shape: tuple[int, ...]  # Channels, any frames, height and width.
    merge: int  # A square of merge x merge patches becomes one token.
    table_side: int  # The learned positions are those of a square of patches, this many on a side.
    norm_eps: float
    placeholder_id: int  # The token whose embedding a feature replaces.
    rope_frequencies: tuple[float, ...] = ()  # As an AttentionSpec's.
    # The features of layer deepstack[i] are added after the decoder's layer i.
    deepstack: tuple[int, ...] = ()
    # With M-RoPE: the axis (0 time, 1 row, 2 column) that each of the decoder's frequencies reads.
    decoder_rope_axes: tuple[int, ...] = ()

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.heads

    @property
    def rope_axes(self) -> tuple[int, ...]:
        """The first half of the tower's frequencies read a patch's row, and the second half its column."""
        half = len(self.rope_frequencies) // 2
        return (1,) * half + (2,) * half

    @property
    def feature_width(self) -> int:
        """A token's levels of features, side by side: what replaces its embedding, then DeepStack's."""
        return (1 + len(self.deepstack)) * self.output_size
