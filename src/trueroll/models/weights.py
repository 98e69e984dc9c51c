"""The names and shapes of a model's tensors: those of transformers' text-only model, in memory."""

from collections.abc import Iterator

from trueroll.models.config import ModelConfig
from trueroll.models.specs import AttentionSpec, DeltaSpec, ExpertsSpec, LayerSpec, MlpSpec

Shapes = Iterator[tuple[str, tuple[int, ...]]]

EMBEDDING = "model.embed_tokens"
ROUTER_BIAS = "e_score_correction_bias"  # The one weight that transformers holds as a buffer.
DELTA_WEIGHTS = ("conv1d.weight", "A_log", "dt_bias", "norm.weight")  # In the order that kernels take them.
# Before and after attention, and before and after the MLP.
NORMS = {
    "before": ("input_layernorm", None, "post_attention_layernorm", None),
    "after": (None, "post_attention_layernorm", None, "post_feedforward_layernorm"),
    "both": (
        "input_layernorm",
        "post_attention_layernorm",
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
    ),
}


def output_layer(config: ModelConfig) -> str:
    return EMBEDDING if config.tie_word_embeddings else "lm_head"


def projections(layer: str, spec: AttentionSpec | DeltaSpec | MlpSpec) -> list[str]:
    """The modules that read the input of this part of a layer, in the order of their outputs."""
    if isinstance(spec, AttentionSpec):
        return [f"{layer}.self_attn.{part}_proj" for part in (["qkv"] if spec.fused else ["q", "k", "v"])]
    if isinstance(spec, DeltaSpec):
        parts = ["qkvz", "ba"] if spec.interleaved else ["qkv", "z", "b", "a"]
        return [f"{layer}.linear_attn.in_proj_{part}" for part in parts]
    return [f"{layer}.{spec.module}.{part}_proj" for part in (["gate_up"] if spec.fused else ["gate", "up"])]


def bias_of(name: str) -> str:
    return f"{name.removesuffix('.weight')}.bias"


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a matmul reads it: a matrix, or one for each expert. The rest is held in float32."""
    return len(shape) > 1 and not name.endswith(".conv1d.weight")


def weight_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Every tensor that the forward pass and the output layer read."""
    shapes: dict[str, tuple[int, ...]] = {"model.norm.weight": (config.hidden_size,)}
    for table in (EMBEDDING, output_layer(config)):
        shapes[f"{table}.weight"] = (config.vocab_size, config.hidden_size)
    for index, spec in enumerate(config.layers):
        shapes.update(_layer(config, f"model.layers.{index}", spec))
    return shapes


def _layer(config: ModelConfig, layer: str, spec: LayerSpec) -> Shapes:
    hidden = config.hidden_size
    for norm in filter(None, NORMS[config.norms]):
        yield f"{layer}.{norm}.weight", (hidden,)
    if isinstance(spec.attention, DeltaSpec):
        yield from _delta(hidden, layer, spec.attention)
    else:
        yield from _attention(config, layer, spec.attention)
    if isinstance(spec.mlp, ExpertsSpec):
        yield from _experts(hidden, layer, spec.mlp)
    else:
        yield from _mlp(hidden, layer, spec.mlp)


def _attention(config: ModelConfig, layer: str, spec: AttentionSpec) -> Shapes:
    hidden, dim = config.hidden_size, config.head_dim
    queries, keys = config.num_attention_heads * dim, config.num_key_value_heads * dim
    if spec.head_norms or spec.width_norms:
        yield f"{layer}.self_attn.q_norm.weight", (dim if spec.head_norms else queries,)
        yield f"{layer}.self_attn.k_norm.weight", (dim if spec.head_norms else keys,)
    widths = [2 * queries if spec.gated else queries, keys, keys]
    yield from linear_shapes(
        projections(layer, spec), [sum(widths)] if spec.fused else widths, hidden, spec.qkv_bias
    )
    yield from linear_shapes([f"{layer}.self_attn.o_proj"], [hidden], queries, spec.output_bias)


def _delta(hidden: int, layer: str, spec: DeltaSpec) -> Shapes:
    module, heads = f"{layer}.linear_attn", spec.value_heads
    qkv, z = spec.conv_width, spec.output_width
    widths = [qkv + z, 2 * heads] if spec.interleaved else [qkv, z, heads, heads]
    yield from linear_shapes(projections(layer, spec), widths, hidden)
    yield f"{module}.conv1d.weight", (qkv, 1, spec.conv_size)
    yield f"{module}.A_log", (heads,)
    yield f"{module}.dt_bias", (heads,)
    yield f"{module}.norm.weight", (spec.value_dim,)
    yield f"{module}.out_proj.weight", (hidden, z)


def _mlp(hidden: int, layer: str, spec: MlpSpec) -> Shapes:
    inner = spec.intermediate_size
    yield from linear_shapes(
        projections(layer, spec), [2 * inner] if spec.fused else [inner] * 2, hidden, spec.bias
    )
    yield from linear_shapes([f"{layer}.{spec.module}.down_proj"], [hidden], inner, spec.bias)


def _experts(hidden: int, layer: str, spec: ExpertsSpec) -> Shapes:
    yield f"{layer}.{spec.router}.weight", (spec.count, hidden)
    if spec.sigmoid:
        yield f"{layer}.{spec.router}.{ROUTER_BIAS}", (spec.count,)
    yield f"{layer}.{spec.module}.gate_up_proj", (spec.count, 2 * spec.intermediate_size, hidden)
    yield f"{layer}.{spec.module}.down_proj", (spec.count, hidden, spec.intermediate_size)
    if spec.shared:
        yield from _mlp(hidden, layer, spec.shared)
    if spec.shared_gate:
        yield f"{layer}.{spec.shared_gate}.weight", (1, hidden)


def linear_shapes(modules: list[str], widths: list[int], inputs: int, bias: bool = False) -> Shapes:
    for module, outputs in zip(modules, widths, strict=True):
        yield f"{module}.weight", (outputs, inputs)
        if bias:
            yield f"{module}.bias", (outputs,)
