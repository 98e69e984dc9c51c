"""Each family with a vision tower: how its config.json becomes a `TowerSpec`."""

import math
from collections.abc import Callable

from trueroll.models.reader import Reader
from trueroll.models.rope import kind_of, read_rope
from trueroll.models.settings import Settings
from trueroll.models.specs import Architecture, TowerSpec

# What transformers gives to keys that a vision_config leaves out.
_SIGLIP = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
}
_QWEN = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "depth": 27,
    "num_heads": 16,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "out_hidden_size": 3584,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [8, 16, 24],
}
_MAX_HEAD_DIM = 256  # Of int16's exact sums.


def _smolvlm(whole: Settings, text: Reader, decoder: Architecture) -> TowerSpec:
    vision = whole.section("vision_config", _SIGLIP)
    vision.require({"hidden_act": "gelu_pytorch_tanh", "num_channels": 3})
    hidden, patch = vision.size("hidden_size", 2**16), vision.size("patch_size", 256)
    side = vision.size("image_size", 2**14, low=patch) // patch
    merge = whole.size("scale_factor", side, 2)
    if side % merge:
        whole.broken("scale_factor", merge, f"a divisor of the {side} patches on a tile's side")
    return TowerSpec(
        kind="siglip",
        layers=vision.size("num_hidden_layers", 1024),
        hidden_size=hidden,
        intermediate_size=vision.size("intermediate_size", 2**22),
        heads=_heads(vision, "num_attention_heads", hidden, multiple=2),
        output_size=text.hidden,
        patch_shape=(3, patch, patch),
        merge=merge,
        table_side=side,
        norm_eps=vision.number("layer_norm_eps", 0),
        placeholder_id=whole.size("image_token_id", 2**23, 128257, low=0),
    )


def _qwen3_vl(whole: Settings, text: Reader, decoder: Architecture) -> TowerSpec:
    vision = whole.section("vision_config", _QWEN)
    depth, deepstack = vision.size("depth", 1024), vision.ids("deepstack_visual_indexes")
    if deepstack != sorted(set(deepstack) & set(range(depth))):
        vision.broken("deepstack_visual_indexes", deepstack, f"rising, and below depth, {depth}")
    if len(deepstack) >= decoder.num_hidden_layers:
        vision.unimplemented("deepstack_visual_indexes", deepstack, "fewer than the decoder has layers")
    axes = _interleaved_axes(text, decoder, [24, 20, 20])
    return _qwen(whole, text, tuple(deepstack), axes, usual_placeholder=151655)


def _qwen3_5(whole: Settings, text: Reader, decoder: Architecture) -> TowerSpec:
    return _qwen(whole, text, (), _interleaved_axes(text, decoder, [11, 11, 10]), usual_placeholder=248056)


def _qwen(
    whole: Settings, text: Reader, deepstack: tuple[int, ...], axes: tuple[int, ...], usual_placeholder: int
) -> TowerSpec:
    vision = whole.section("vision_config", _QWEN)
    vision.require({"hidden_act": "gelu_pytorch_tanh", "in_channels": 3})
    hidden, patch = vision.size("hidden_size", 2**16), vision.size("patch_size", 256)
    heads = _heads(vision, "num_heads", hidden, multiple=4)
    if (output_size := vision.size("out_hidden_size", 2**20)) != text.hidden:
        vision.broken("out_hidden_size", output_size, f"the text's hidden_size, {text.hidden}")
    positions = vision.size("num_position_embeddings", 2**22)
    if math.isqrt(positions) ** 2 != positions:
        vision.broken("num_position_embeddings", positions, "a square")
    return TowerSpec(
        kind="qwen",
        layers=vision.size("depth", 1024),
        hidden_size=hidden,
        intermediate_size=vision.size("intermediate_size", 2**22),
        heads=heads,
        output_size=output_size,
        patch_shape=(3, vision.size("temporal_patch_size", 16), patch, patch),
        merge=vision.size("spatial_merge_size", 16),
        table_side=math.isqrt(positions),
        norm_eps=1e-6,
        placeholder_id=whole.size("image_token_id", 2**23, usual_placeholder, low=0),
        rope_frequencies=2 * _frequencies_of_one_axis(vision, hidden // heads),
        deepstack=deepstack,
        decoder_rope_axes=axes,
    )


def _heads(vision: Settings, key: str, hidden: int, multiple: int) -> int:
    heads = vision.size(key, 1024)
    if hidden % (heads * multiple) or hidden // heads > _MAX_HEAD_DIM:
        vision.unimplemented(
            key, heads, f"heads whose size is a multiple of {multiple}, up to {_MAX_HEAD_DIM}"
        )
    return heads


def _frequencies_of_one_axis(vision: Settings, head_dim: int) -> tuple[float, ...]:
    rope = vision.section("rope_parameters", {"rope_theta": vision.get("rope_theta", 10000)})
    if (kind := kind_of(rope)) not in ("default", "axial"):
        rope.unimplemented("rope_type", kind, "axial")
    rope.values = {**rope.values, "rope_type": "default"}
    return read_rope(rope, head_dim // 2, positions=0).frequencies


def _interleaved_axes(text: Reader, decoder: Architecture, usual_sections: list[int]) -> tuple[int, ...]:
    """Frequencies go to time, row and column in turn. Once an axis has its section, time takes its turns."""
    key = "rope_scaling" if text.get("rope_scaling") else "rope_parameters"
    rope = text.section(key, {"mrope_section": usual_sections})
    rope.require({"mrope_interleaved": True})
    rope.items("mrope_section", 3)
    sections = rope.ids("mrope_section")
    pairs = len(next(iter(decoder.attention_layers.values())).rope_frequencies)
    return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))


# By the model_type of a multimodal checkpoint.
TOWERS: dict[str, Callable[[Settings, Reader, Architecture], TowerSpec]] = {
    "idefics3": _smolvlm,
    "smolvlm": _smolvlm,
    "qwen3_vl": _qwen3_vl,
    "qwen3_vl_moe": _qwen3_vl,
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5,
}
