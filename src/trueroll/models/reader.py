"""The parts of a config that families share, read into specs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from trueroll.models.rope import ORIGINAL, Rope, kind_of, read_rope
from trueroll.models.settings import Settings
from trueroll.models.specs import Architecture, AttentionSpec, DeltaSpec, ExpertsSpec, LayerSpec, MlpSpec

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

Spec = TypeVar("Spec")
Mlps = MlpSpec | ExpertsSpec | Sequence[MlpSpec | ExpertsSpec]  # One for all layers, or one for each.


class Reader(Settings):
    def __init__(self, values: Mapping[str, Any], name: str) -> None:
        super().__init__(values, name)
        self.hidden, self.heads = self.size("hidden_size", 2**20), self.size("num_attention_heads", 1024)
        self.kv_heads = self.size("num_key_value_heads", 1024, self.heads)
        self.head_dim = self.size("head_dim", 1024, self.hidden // self.heads)
        self.layers = range(self.size("num_hidden_layers", 1024))
        self.reaches: list[int] = []  # How many positions each RoPE that was read holds for.
        if self.heads % self.kv_heads:
            wanted = f"a divisor of num_attention_heads, {self.heads}"
            self.broken("num_key_value_heads", self.kv_heads, wanted)
        if self.head_dim % 2:
            self.broken("head_dim", self.head_dim, "even")

    def stack(
        self,
        attention: Sequence[AttentionSpec | DeltaSpec],
        mlp: Mlps,
        **rest: Any,
    ) -> Architecture:
        mlps = mlp if isinstance(mlp, Sequence) else [mlp] * len(self.layers)
        return Architecture(layers=tuple(map(LayerSpec, attention, mlps)), **rest)

    def attention(self, rope: Rope | None = None, window: int = 0, **rest: Any) -> AttentionSpec:
        frequencies, factor, _ = rope or self.rope()
        rest.setdefault("score_divisor", math.sqrt(self.head_dim))
        return AttentionSpec(window=window, rope_frequencies=frequencies, rope_factor=factor, **rest)

    def biases(self) -> dict[str, Any]:
        return dict.fromkeys(("qkv_bias", "output_bias"), self.flag("attention_bias"))

    def mlp(self, key: str = "intermediate_size", **rest: Any) -> MlpSpec:
        return MlpSpec(intermediate_size=self.size(key, 2**22), **rest)

    def experts(self, count_key: str, size_key: str, **rest: Any) -> ExpertsSpec:
        """transformers saves the count as num_local_experts for some families that call it otherwise."""
        count = self.size("num_local_experts" if self.get("num_local_experts") else count_key, 1024)
        per_token, size = self.size("num_experts_per_tok", count), self.size(size_key, 2**22)
        return ExpertsSpec(count=count, per_token=per_token, intermediate_size=size, **rest)

    def delta(self, **rest: Any) -> DeltaSpec:
        keys, values = self.size("linear_num_key_heads", 1024), self.size("linear_num_value_heads", 1024)
        if values % keys:
            self.broken("linear_num_key_heads", keys, f"a divisor of linear_num_value_heads, {values}")
        if (key_dim := self.size("linear_key_head_dim", 2**20)) not in (16, 32, 64, 128, 256):
            self.unimplemented("linear_key_head_dim", key_dim, "powers of two from 16 to 256")
        return DeltaSpec(
            key_heads=keys,
            value_heads=values,
            key_dim=key_dim,
            value_dim=self.size("linear_value_head_dim", 256),
            conv_size=self.size("linear_conv_kernel_dim", 16, low=2),
            **rest,
        )

    def window(self, used: bool = True) -> int:
        return self.size("sliding_window", 2**24) if used and self.get("sliding_window") else 0

    def by_kind(self, specs: Mapping[str, Spec], usual: Callable[[int], str]) -> list[Spec]:
        """A spec for each layer, by layer_types; `usual` gives a layer's kind where those are left out."""
        if self.get("layer_types") is None:
            return [specs[usual(layer)] for layer in self.layers]
        kinds = self.items("layer_types", len(self.layers))
        for kind in kinds:
            if str(kind) not in specs:
                self.unimplemented("layer_types", kind, ", ".join(specs))
        return [specs[kind] for kind in kinds]

    def alike(self, attention: AttentionSpec) -> list[AttentionSpec]:
        """For a family whose layers all attend in one way."""
        kind = SLIDING if attention.window else FULL
        return self.by_kind({kind: attention}, lambda _: kind)

    def full(self, attention: AttentionSpec) -> list[AttentionSpec]:
        """For a family that has no windows."""
        if window := self.window():
            self.unimplemented("sliding_window", window, "full attention for this family")
        return self.alike(attention)

    def rope(self, partial: bool = False, ignored: Sequence[str] = ()) -> Rope:
        """With `partial`, the family can leave a part of each head unturned."""
        key = "rope_scaling" if self.get("rope_scaling") else "rope_parameters"
        outer = {"rope_theta": 10000, "partial_rotary_factor": 1}
        rope = self.section(key, {name: self.get(name, default) for name, default in outer.items()})
        if self.get(ORIGINAL) and kind_of(rope) in ("yarn", "longrope"):
            rope.values = {**rope.values, ORIGINAL: self.get(ORIGINAL)}  # As in transformers, it wins.
        if key == "rope_scaling" and kind_of(rope) in ("yarn", "longrope", "linear"):
            # Added to a newer config, it makes transformers drop the model's theta without a word.
            theta = self.section("rope_parameters").get("rope_theta", rope.get("rope_theta"))
            if theta != rope.get("rope_theta"):
                self.broken(key, self.get(key), "moved into rope_parameters, beside its rope_theta")
        return self._rope(rope, partial, ignored)

    def rope_by_kind(self, full_theta: float, sliding_theta: float) -> tuple[Rope, Rope]:
        """For full and for sliding layers. Older configs have rope_scaling, which is for the full ones."""
        kinds = self.section("rope_parameters")
        for key, value in kinds.values.items():
            if key not in (FULL, SLIDING):
                kinds.unimplemented(key, value, f"an object for each of {FULL} and {SLIDING}")
        full = kinds.section(FULL, {"rope_theta": full_theta})
        if self.get("rope_scaling"):
            full = self.section("rope_scaling", {"rope_type": "default", **full.values})
        sliding = kinds.section(SLIDING, {"rope_theta": sliding_theta})
        for rope in (full, sliding):
            rope.require({"truncate": True})  # In these families, transformers passes over it.
        return self._rope(full), self._rope(sliding)

    def _rope(self, settings: Settings, partial: bool = False, ignored: Sequence[str] = ()) -> Rope:
        if not partial:
            for place in (self, settings):
                place.require({"partial_rotary_factor": 1})
        share = settings.factor("partial_rotary_factor", 1)
        if share > 1 or (dim := int(self.head_dim * share)) % 2 or not dim:
            settings.broken("partial_rotary_factor", share, "a share of head_dim that is an even number")
        rope = read_rope(settings, dim, self.size("max_position_embeddings", 2**24), tuple(ignored))
        self.reaches.append(rope.positions)
        return rope
