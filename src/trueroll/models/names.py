"""The other names under which checkpoints and trainers give a model's tensors."""

import re
from typing import NamedTuple

_RENAMED = (
    # The text part of a multimodal model.
    (r"^(model\.)?language_model\.lm_head\.", "lm_head."),
    (r"^(model\.)?(language|text)_model\.(model\.)?", "model."),
    # Its tower.
    (r"^(visual|vision_model|connector)\.", r"model.\1."),
    # Granite MoE.
    (r"\.block_sparse_moe\.input_linear\.weight$", ".block_sparse_moe.experts.gate_up_proj"),
    (r"\.block_sparse_moe\.output_linear\.weight$", ".block_sparse_moe.experts.down_proj"),
    (r"\.block_sparse_moe\.router\.layer\.", ".block_sparse_moe.router."),
    # Mixtral.
    (r"\.block_sparse_moe\.(gate\.|experts\.\d)", r".mlp.\1"),
)
# Gemma's tower, multi-token prediction, and RoPE's frequencies, which follow from the config.
_UNUSED = re.compile(r"^(model\.)?(vision_tower|multi_modal_projector|mtp)\.|\.inv_freq$")
_TOWER = ("model.visual.", "model.vision_model.", "model.connector.")
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(0|[1-9]\d{0,5})\.(gate_proj|up_proj|down_proj|w1|w2|w3)\.weight")


class ExpertPart(NamedTuple):
    tensor: str  # Of all experts, whose matrices it has in the order of `place`.
    place: int
    per_expert: int  # How many matrices each expert has in it.


def canonical(name: str) -> str | None:
    """The name in `weight_shapes` or `tower_shapes`, or None for a tensor that nothing goes through."""
    if _UNUSED.search(name):
        return None
    for pattern, replacement in _RENAMED:
        name = re.sub(pattern, replacement, name)
    return name


def in_tower(name: str) -> bool:
    """`name` is canonical."""
    return name.startswith(_TOWER)


def expert_part(name: str) -> ExpertPart | None:
    """Where a matrix of a single expert belongs. `name` is canonical."""
    if (found := _ONE_EXPERT.fullmatch(name)) is None:
        return None
    module, expert, matrix = found.groups()
    if matrix in ("down_proj", "w2"):
        return ExpertPart(f"{module}.down_proj", int(expert), 1)
    return ExpertPart(f"{module}.gate_up_proj", 2 * int(expert) + (matrix in ("up_proj", "w3")), 2)


def prediction_layers(names: list[str]) -> tuple[str, ...]:
    """The prefixes of GLM's layers for multi-token prediction, which are numbered on from the model's own."""
    return tuple(name.removesuffix("eh_proj.weight") for name in names if name.endswith(".eh_proj.weight"))
