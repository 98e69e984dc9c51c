"""The names and shapes of a vision tower's tensors: those of transformers' model, in memory."""

import math
from typing import NamedTuple

from trueroll.models.specs import TowerSpec
from trueroll.models.weights import Shapes, linear_shapes


class TowerModules(NamedTuple):
    patches: str  # A convolution whose windows do not overlap, and so a matmul.
    positions: str
    layers: str
    # Within a layer:
    norms: tuple[str, str]
    qkv: tuple[str, ...]
    output: str
    mlp: tuple[str, str]


MODULES = {
    "siglip": TowerModules(
        patches="model.vision_model.embeddings.patch_embedding",
        positions="model.vision_model.embeddings.position_embedding",
        layers="model.vision_model.encoder.layers",
        norms=("layer_norm1", "layer_norm2"),
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        output="self_attn.out_proj",
        mlp=("mlp.fc1", "mlp.fc2"),
    ),
    "qwen": TowerModules(
        patches="model.visual.patch_embed.proj",
        positions="model.visual.pos_embed",
        layers="model.visual.blocks",
        norms=("norm1", "norm2"),
        qkv=("attn.qkv",),
        output="attn.proj",
        mlp=("mlp.linear_fc1", "mlp.linear_fc2"),
    ),
}
SIGLIP_NORM, SIGLIP_PROJECTION = (
    "model.vision_model.post_layernorm",
    "model.connector.modality_projection.proj",
)
QWEN_MERGER, QWEN_DEEPSTACK_MERGERS = "model.visual.merger", "model.visual.deepstack_merger_list"


def tower_shapes(spec: TowerSpec) -> dict[str, tuple[int, ...]]:
    """Every tensor that the tower reads. The convolution's is given as the matrix that it is used as."""
    return dict(_tower(spec))


def stored_tower_shapes(spec: TowerSpec) -> dict[str, tuple[int, ...]]:
    """The same, but with the convolution's weight as a checkpoint holds it."""
    return tower_shapes(spec) | {
        f"{MODULES[spec.kind].patches}.weight": (spec.hidden_size, *spec.patch_shape)
    }


def _tower(spec: TowerSpec) -> Shapes:
    modules, hidden = MODULES[spec.kind], spec.hidden_size
    yield from _linear(modules.patches, hidden, math.prod(spec.patch_shape))
    yield f"{modules.positions}.weight", (spec.table_side**2, hidden)
    for index in range(spec.layers):
        yield from _layer(spec, modules, f"{modules.layers}.{index}")
    merged = hidden * spec.merge**2
    if spec.kind == "siglip":
        yield from _norm(SIGLIP_NORM, hidden)
        yield f"{SIGLIP_PROJECTION}.weight", (spec.output_size, merged)
        return
    yield from _merger(QWEN_MERGER, hidden, merged, spec.output_size)
    for index in range(len(spec.deepstack)):
        yield from _merger(f"{QWEN_DEEPSTACK_MERGERS}.{index}", merged, merged, spec.output_size)


def _layer(spec: TowerSpec, modules: TowerModules, layer: str) -> Shapes:
    hidden, (up, down) = spec.hidden_size, modules.mlp
    for norm in modules.norms:
        yield from _norm(f"{layer}.{norm}", hidden)
    for projection in modules.qkv:
        yield from _linear(f"{layer}.{projection}", 3 * hidden // len(modules.qkv), hidden)
    yield from _linear(f"{layer}.{modules.output}", hidden, hidden)
    yield from _linear(f"{layer}.{up}", spec.intermediate_size, hidden)
    yield from _linear(f"{layer}.{down}", hidden, spec.intermediate_size)


def _merger(module: str, normed: int, merged: int, outputs: int) -> Shapes:
    yield from _norm(f"{module}.norm", normed)
    yield from _linear(f"{module}.linear_fc1", merged, merged)
    yield from _linear(f"{module}.linear_fc2", outputs, merged)


def _norm(module: str, width: int) -> Shapes:
    yield f"{module}.weight", (width,)
    yield f"{module}.bias", (width,)


def _linear(module: str, outputs: int, inputs: int) -> Shapes:
    return linear_shapes([module], [outputs], inputs, bias=True)
