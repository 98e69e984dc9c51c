"""Each family: how its config.json becomes specs. transformers' model of the same type is the definition."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from trueroll.models.reader import FULL, LINEAR, SLIDING, Mlps, Reader
from trueroll.models.rope import kind_of
from trueroll.models.specs import Architecture, AttentionSpec, DeltaSpec, ExpertsSpec, MlpSpec

# The tower's spec reads these. A text token has the same position in all three of M-RoPE's sections.
_MROPE = ("mrope_section", "mrope_interleaved")


class Family(NamedTuple):
    prefix: str  # Of its classes in transformers.
    read: Callable[[Reader], Architecture]
    defaults: Mapping[str, Any]  # What transformers gives to keys that a config leaves out.
    bfloat16: bool = False  # Whether it runs in that arithmetic too.
    own_code: bool = False  # Whether its makers' checkpoints bring code that transformers has since taken in.


def _llama(read: Reader) -> Architecture:
    return read.stack(read.full(read.attention(**read.biases())), read.mlp(bias=read.flag("mlp_bias")))


def _mistral(read: Reader) -> Architecture:
    return read.stack(_windows_from(read, 0, read.attention(), read.window()), read.mlp())


def _qwen2(read: Reader) -> Architecture:
    return _qwen(read, read.attention(qkv_bias=True))


def _qwen3(read: Reader) -> Architecture:
    return _qwen(read, read.attention(head_norms=True, **read.biases()))


def _qwen(read: Reader, attention: AttentionSpec) -> Architecture:
    first = read.size("max_window_layers", 2**31, 28, low=-(2**31))
    window = read.window(read.flag("use_sliding_window"))
    return read.stack(_windows_from(read, first, attention, window), read.mlp())


def _windows_from(read: Reader, first: int, attention: AttentionSpec, window: int) -> list[AttentionSpec]:
    specs = {FULL: attention, SLIDING: replace(attention, window=window)}
    return read.by_kind(specs, lambda layer: SLIDING if layer >= first else FULL)


def _every(period: int, otherwise: str) -> Callable[[int], str]:
    """Each period ends with a layer of full attention."""
    return lambda layer: otherwise if (layer + 1) % period else FULL


def _gemma3(read: Reader) -> Architecture:
    read.require({"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": False})
    divisor = math.sqrt(read.factor("query_pre_attn_scalar"))
    common = {"head_norms": True, "score_divisor": divisor, **read.biases()}
    full, sliding = read.rope_by_kind(read.get("rope_theta", 1e6), read.get("rope_local_base_freq", 1e4))
    specs = {FULL: read.attention(full, **common), SLIDING: read.attention(sliding, read.window(), **common)}
    return read.stack(
        read.by_kind(specs, _every(read.size("sliding_window_pattern", 1024, 6), SLIDING)),
        read.mlp(),
        norms="both",
        centered_norms=True,
        activation="gelu",
        embedding_scale=math.sqrt(read.hidden),
    )


def _olmo2(read: Reader) -> Architecture:
    return read.stack(read.full(read.attention(width_norms=True, **read.biases())), read.mlp(), norms="after")


def _olmo3(read: Reader) -> Architecture:
    read.require({"rope_theta": 500000})  # Releases of transformers differ on which layers another is for.
    common = {"width_norms": True, **read.biases()}
    full, sliding = read.rope_by_kind(500000, 500000)
    specs = {FULL: read.attention(full, **common), SLIDING: read.attention(sliding, read.window(), **common)}
    return read.stack(read.by_kind(specs, _every(4, SLIDING)), read.mlp(), norms="after")


def _granite(read: Reader, mlp: MlpSpec | ExpertsSpec | None = None) -> Architecture:
    divisor = 1 / read.factor("attention_multiplier", 1)
    return read.stack(
        read.full(read.attention(score_divisor=divisor, **read.biases())),
        mlp or read.mlp(bias=read.flag("mlp_bias")),
        embedding_scale=read.factor("embedding_multiplier", 1),
        residual_scale=read.factor("residual_multiplier", 1),
        output_scale=1 / read.factor("logits_scaling", 1),
    )


def _smollm3(read: Reader) -> Architecture:
    if read.get("no_rope_layers") is None:
        turns = [(layer + 1) % read.size("no_rope_layer_interval", 1024, 4) for layer in read.layers]
    else:  # Despite its name, 1 is for a layer that has RoPE.
        turns = read.items("no_rope_layers", len(read.layers))
    attention, window = read.attention(**read.biases()), read.window(read.flag("use_sliding_window"))
    specs = {FULL: attention} | ({SLIDING: replace(attention, window=window)} if window else {})
    layers = read.by_kind(specs, lambda layer: SLIDING if window and not turns[layer] else FULL)
    return read.stack(
        [
            spec if turned else replace(spec, rope_frequencies=(), rope_factor=1.0)
            for spec, turned in zip(layers, turns, strict=True)
        ],
        read.mlp(bias=read.flag("mlp_bias")),
    )


def _phi3(read: Reader) -> Architecture:
    for key in ("rope_scaling", "rope_parameters"):  # In this family, transformers takes yarn for longrope.
        rope = read.section(key)
        if (kind := kind_of(rope)) not in ("default", "longrope"):
            rope.unimplemented("rope_type", kind, "default, longrope")
    attention = read.attention(read.rope(partial=True), read.window(), fused=True)
    return read.stack(read.alike(attention), read.mlp(fused=True))


def _mixtral(read: Reader) -> Architecture:
    experts = read.experts("num_local_experts", "intermediate_size", renormalize=True)
    return read.stack(read.alike(read.attention(window=read.window())), experts)


def _olmoe(read: Reader) -> Architecture:
    read.require({"clip_qkv": None})
    experts = read.experts("num_experts", "intermediate_size", renormalize=read.flag("norm_topk_prob"))
    return read.stack(read.full(read.attention(width_norms=True, **read.biases())), experts)


def _granite_moe(read: Reader) -> Architecture:
    modules = {"router": "block_sparse_moe.router", "module": "block_sparse_moe.experts"}
    return _granite(read, read.experts("num_local_experts", "intermediate_size", renormalize=True, **modules))


def _glm4_moe(read: Reader) -> Architecture:
    experts = read.experts(
        "n_routed_experts", "moe_intermediate_size", renormalize=read.flag("norm_topk_prob"), sigmoid=True
    )
    groups = read.size("n_group", experts.count // 2, 1)
    if experts.count % groups:
        read.broken("n_group", groups, f"a divisor of n_routed_experts, {experts.count}")
    enough = math.ceil(experts.per_token * groups / experts.count)
    shared_size = experts.intermediate_size * read.size("n_shared_experts", 1024, 1)
    experts = replace(
        experts,
        groups=groups,
        groups_per_token=read.size("topk_group", groups, 1, low=enough),
        scaling=read.factor("routed_scaling_factor", 1),
        shared=MlpSpec(intermediate_size=shared_size, module="mlp.shared_experts"),
    )
    attention = read.attention(
        read.rope(partial=True), head_norms=read.flag("use_qk_norm"), qkv_bias=read.flag("attention_bias")
    )
    dense = read.size("first_k_dense_replace", 1024, 1, low=0)
    return read.stack(read.full(attention), [read.mlp() if n < dense else experts for n in read.layers])


def _qwen3_moe(read: Reader) -> Architecture:
    window = read.window(read.flag("use_sliding_window"))
    attention = read.attention(window=window, head_norms=True, **read.biases())
    experts = read.experts("num_experts", "moe_intermediate_size", renormalize=read.flag("norm_topk_prob"))
    return read.stack(read.alike(attention), _sparse_layers(read, experts))


def _qwen3_vl(read: Reader) -> Architecture:
    return read.stack(read.full(_qwen3_vl_attention(read)), read.mlp())


def _qwen3_vl_moe(read: Reader) -> Architecture:
    read.require({"norm_topk_prob": True})
    experts = read.experts("num_experts", "moe_intermediate_size", renormalize=True)
    return read.stack(read.full(_qwen3_vl_attention(read)), _sparse_layers(read, experts))


def _qwen3_vl_attention(read: Reader) -> AttentionSpec:
    return read.attention(read.rope(ignored=_MROPE), head_norms=True, **read.biases())


def _qwen3_next(read: Reader) -> Architecture:
    experts = _with_shared_expert(read, renormalize=read.flag("norm_topk_prob"))
    return _hybrid(read, _sparse_layers(read, experts), interleaved=True)


def _qwen3_5(read: Reader) -> Architecture:
    return _hybrid(read, read.mlp())


def _qwen3_5_moe(read: Reader) -> Architecture:
    read.require({"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1})
    return _hybrid(read, _with_shared_expert(read, renormalize=True))


def _sparse_layers(read: Reader, experts: ExpertsSpec) -> list[MlpSpec | ExpertsSpec]:
    dense, step = read.ids("mlp_only_layers"), read.size("decoder_sparse_step", 1024, 1)
    return [read.mlp() if layer in dense or (layer + 1) % step else experts for layer in read.layers]


def _with_shared_expert(read: Reader, renormalize: bool) -> ExpertsSpec:
    return read.experts(
        "num_experts",
        "moe_intermediate_size",
        renormalize=renormalize,
        shared=read.mlp("shared_expert_intermediate_size", module="mlp.shared_expert"),
        shared_gate="mlp.shared_expert_gate",
    )


def _hybrid(read: Reader, mlp: Mlps, interleaved: bool = False) -> Architecture:
    read.require({"attn_output_gate": True, "output_gate_type": "swish", "use_sliding_window": False})
    rope = read.rope(partial=True, ignored=_MROPE)
    attention = read.attention(rope, head_norms=True, gated=True, **read.biases())
    delta = read.delta(interleaved=interleaved)
    specs: dict[str, AttentionSpec | DeltaSpec] = {FULL: attention, LINEAR: delta}
    layers = read.by_kind(specs, _every(read.size("full_attention_interval", 1024, 4), LINEAR))
    if attention not in layers:
        read.unimplemented("layer_types", f"{LINEAR} alone", f"models with a layer of {FULL}")
    return read.stack(layers, mlp, centered_norms=True)


def _usual(positions: int, eos: int | None = None, **rest: Any) -> dict[str, Any]:
    return {"max_position_embeddings": positions, "eos_token_id": eos, **rest}


_QWEN = _usual(32768, num_key_value_heads=32, sliding_window=4096)
_QWEN_VL = _usual(128000, rope_theta=5e5)
_MISTRAL = _usual(131072, 2, num_key_value_heads=8)
_OLMO = _usual(2048, 50279, rms_norm_eps=1e-5)
_HYBRID = _usual(32768, num_key_value_heads=2, head_dim=256, partial_rotary_factor=0.25, norm_topk_prob=True)
_GLM = _usual(
    131072, num_key_value_heads=8, rms_norm_eps=1e-5, partial_rotary_factor=0.5, norm_topk_prob=True
)
_PHI = _usual(4096, 32000, rms_norm_eps=1e-5, original_max_position_embeddings=4096)
_SMOL = _usual(32768, 128001, num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True)
# The text_config of a multimodal Gemma leaves out every one of these that it can.
_GEMMA = _usual(131072, 1, vocab_size=262208, num_attention_heads=8, num_key_value_heads=4, head_dim=256)
_GEMMA |= {"query_pre_attn_scalar": 256, "sliding_window": 4096, "tie_word_embeddings": True}

FAMILIES = {
    "llama": Family("Llama", _llama, _usual(2048, 2), bfloat16=True),
    "mistral": Family("Mistral", _mistral, _MISTRAL | {"sliding_window": 4096}, bfloat16=True),
    "qwen2": Family("Qwen2", _qwen2, _QWEN, bfloat16=True),
    "qwen3": Family("Qwen3", _qwen3, _QWEN | {"head_dim": 128}, bfloat16=True),
    "gemma3_text": Family("Gemma3", _gemma3, _GEMMA),
    "olmo2": Family("Olmo2", _olmo2, _OLMO),
    "olmo3": Family("Olmo3", _olmo3, _OLMO | {"sliding_window": 4096}),
    "granite": Family("Granite", _granite, _usual(2048, 2)),
    "smollm3": Family("SmolLM3", _smollm3, _SMOL),
    "phi3": Family("Phi3", _phi3, _PHI, own_code=True),
    "mixtral": Family("Mixtral", _mixtral, _MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6}),
    "olmoe": Family("Olmoe", _olmoe, _OLMO | {"max_position_embeddings": 4096}),
    "granitemoe": Family("GraniteMoe", _granite_moe, _usual(2048, 2)),
    "glm4_moe": Family("Glm4Moe", _glm4_moe, _GLM),
    "qwen3_moe": Family("Qwen3Moe", _qwen3_moe, _QWEN | {"num_key_value_heads": 4}),
    "qwen3_vl_text": Family("Qwen3VL", _qwen3_vl, _QWEN_VL | {"num_key_value_heads": 32, "head_dim": 128}),
    "qwen3_vl_moe_text": Family("Qwen3VLMoe", _qwen3_vl_moe, _QWEN_VL | {"num_key_value_heads": 16}),
    "qwen3_next": Family("Qwen3Next", _qwen3_next, _HYBRID),
    "qwen3_5_text": Family("Qwen3_5", _qwen3_5, _HYBRID | {"num_key_value_heads": 4}),
    "qwen3_5_moe_text": Family("Qwen3_5Moe", _qwen3_5_moe, _HYBRID),
}
# The types of multimodal checkpoints, and the family of their text_config.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "idefics3": "llama",
    "smolvlm": "llama",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
# Of their classes in transformers, where it is not that of the text's family.
MULTIMODAL_PREFIXES = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}
