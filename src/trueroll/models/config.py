"""A checkpoint's config.json, checked: what is not implemented is refused by name."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NoReturn, Self

from trueroll.core import ModelError
from trueroll.core.files import ModelFiles
from trueroll.models.rope import Llama3Scaling, frequencies

# The values that transformers gives to keys that a config leaves out.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_FAMILIES: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048, "eos_token_id": 2},
    "mistral": {
        "max_position_embeddings": 131072,
        "eos_token_id": 2,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
# Settings that would change the forward pass, and the one value of each that is implemented.
_FIXED = {
    "hidden_act": "silu",
    "quantization_config": None,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "is_causal": True,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "attention_chunk_size": None,
    "dual_chunk_attention_config": None,
}


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    window: int  # How many keys a query sees; 0 for all.
    rope_frequencies: tuple[float, ...]
    head_norms: bool  # Whether query and key heads are normalised.
    qkv_bias: bool
    output_bias: bool


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    intermediate_size: int
    bias: bool


@dataclass(frozen=True)
class LayerSpec:
    """All that may differ from layer to layer, or from family to family."""

    attention: AttentionSpec
    mlp: MlpSpec


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Two configs are equal if they describe the same function of the weights."""

    vocab_size: int
    hidden_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    layers: tuple[LayerSpec, ...]
    tie_word_embeddings: bool
    model_type: str = field(compare=False)
    max_position_embeddings: int = field(compare=False)
    eos_token_ids: tuple[int, ...] = field(compare=False)

    @property
    def num_hidden_layers(self) -> int:
        return len(self.layers)

    @classmethod
    def load(cls, model: str | Path) -> Self:
        files = ModelFiles(model).of_base()
        config = files.read_json("config.json", required=True)
        return cls.from_dict(config, files.read_json("generation_config.json"), files.name)

    @classmethod
    def from_dict(
        cls, config: Mapping[str, Any], generation: Mapping[str, Any] | None = None, name: str = "the model"
    ) -> Self:
        """Of `generation` (generation_config.json), only the EOS ids are read."""
        read = _Reader(config, name)
        hidden, heads = read.size("hidden_size", 2**20), read.size("num_attention_heads", 1024)
        kv_heads = read.size("num_key_value_heads", 1024, heads)
        dim = read.size("head_dim", 1024, hidden // heads)
        if heads % kv_heads:
            read.broken("num_key_value_heads", kv_heads, f"a divisor of num_attention_heads, {heads}")
        if dim % 2:
            read.broken("head_dim", dim, "even")
        vocab_size = read.size("vocab_size", 2**23 - 1)
        eos = (*read.ids(read.get("eos_token_id")), *read.ids((generation or {}).get("eos_token_id")))
        return cls(
            model_type=read.family,
            vocab_size=vocab_size,
            hidden_size=hidden,
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            head_dim=dim,
            rms_norm_eps=read.number("rms_norm_eps", read.get("rms_norm_eps", 1e-6), 0),
            layers=read.layers(dim),
            tie_word_embeddings=bool(read.get("tie_word_embeddings")),
            max_position_embeddings=read.size("max_position_embeddings", 2**24),
            eos_token_ids=tuple(token for token in dict.fromkeys(eos) if 0 <= token < vocab_size),
        )

    def check_same(self, other: "ModelConfig", name: str) -> None:
        """Refuse `other`, the config of `name`, unless it describes the same function."""
        if other == self:
            return
        for (key, ours), (_, theirs) in zip(self._settings(), other._settings(), strict=False):
            if theirs != ours:
                raise ModelError(
                    f"The config of {name} has {key} = {theirs!s:.60}, but the running model has "
                    f"{ours!s:.60}. An update changes weights only; start another engine for this model."
                )

    def _settings(self) -> Iterator[tuple[str, object]]:
        yield "num_hidden_layers", self.num_hidden_layers
        for setting in fields(self):
            if setting.compare and setting.name != "layers":
                yield setting.name, getattr(self, setting.name)
        for layer in self.layers:
            for part in asdict(layer).values():
                yield from part.items()


class _Reader:
    def __init__(self, config: Mapping[str, Any], name: str) -> None:
        self.name = name
        self.family = str(config.get("model_type"))
        architectures = config.get("architectures")
        if self.family not in _FAMILIES:
            value = f"{self.family} ({architectures})" if architectures else self.family
            self.unimplemented("model_type", value, ", ".join(_FAMILIES))
        if architectures and architectures != [expected := f"{self.family.capitalize()}ForCausalLM"]:
            self.unimplemented("architectures", architectures, expected)
        self.config = _FAMILIES[self.family] | dict(config)
        for key, implemented in _FIXED.items():
            if self.get(key, implemented) != implemented:
                self.unimplemented(key, self.config[key], implemented)
        if isinstance(code := self.get("auto_map"), Mapping) and "AutoModelForCausalLM" in code:
            self.unimplemented("auto_map", code, "models that bring no code of their own")

    def get(self, key: str, default: Any = None) -> Any:
        return default if (value := self.config.get(key)) is None else value

    def unimplemented(self, key: str, value: object, implemented: object) -> NoReturn:
        raise ModelError(
            f"The config of {self.name} sets {key} to {value!s:.200}, which trueroll's engine does not "
            f"implement (it has: {implemented}). Choose another model, or run this one on vLLM or SGLang "
            "and pass --upstream."
        )

    def broken(self, key: str, value: object, wanted: str) -> NoReturn:
        raise ModelError(
            f"The config of {self.name} has {key} = {value!r:.80}; it must be {wanted}. Repair config.json."
        )

    def size(self, key: str, limit: int, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 1 <= value <= limit:
            self.broken(key, value, f"a whole number from 1 to {limit}")
        return value

    def number(self, key: str, value: Any, low: float) -> float:
        if type(value) not in (int, float) or not low <= value < math.inf:
            self.broken(key, value, f"a number of at least {low}")
        return float(value)

    def ids(self, value: Any) -> list[int]:
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            self.broken("eos_token_id", value, "a token id or a list of them")
        return ids

    def layers(self, head_dim: int) -> tuple[LayerSpec, ...]:
        attention_bias = self.family in ("llama", "qwen3") and bool(self.get("attention_bias"))
        attention = AttentionSpec(
            window=0,
            rope_frequencies=self.rope(head_dim),
            head_norms=self.family == "qwen3",
            qkv_bias=attention_bias or self.family == "qwen2",
            output_bias=attention_bias,
        )
        mlp = MlpSpec(
            intermediate_size=self.size("intermediate_size", 2**22),
            bias=self.family == "llama" and bool(self.get("mlp_bias")),
        )
        windows = self.windows(self.size("num_hidden_layers", 1024))
        return tuple(LayerSpec(replace(attention, window=window), mlp) for window in windows)

    def rope(self, dim: int) -> tuple[float, ...]:
        key = "rope_scaling" if self.get("rope_scaling") else "rope_parameters"
        if not isinstance(given := self.get(key, {}), Mapping):
            self.broken(key, given, "an object")
        rope = {name: value for name, value in given.items() if value is not None}
        theta = self.number("rope_theta", rope.pop("rope_theta", self.get("rope_theta", 10000)), 1)
        kind = rope.pop("rope_type", rope.pop("type", "default"))
        if kind not in ("default", "llama3"):
            self.unimplemented(f"{key}.rope_type", kind, "default, llama3")
        scaling = None
        if kind == "llama3":
            values = (self.number(f"{key}.{name}", rope.pop(name, None), 0) for name in Llama3Scaling._fields)
            scaling = Llama3Scaling(*values)
            if scaling.factor < 1 or scaling.high_freq_factor <= scaling.low_freq_factor:
                self.broken(key, given, "a factor of at least 1, and high_freq_factor above low_freq_factor")
        for name, value in rope.items():
            if (name, value) != ("partial_rotary_factor", 1):
                self.unimplemented(f"{key}.{name}", value, f"{kind} RoPE without it")
        return frequencies(dim, theta, scaling)

    def windows(self, layers: int) -> tuple[int, ...]:
        qwen = self.family.startswith("qwen")
        sliding = self.get("sliding_window") and (self.get("use_sliding_window") or not qwen)
        window = self.size("sliding_window", 2**24) if sliding else 0
        if window and self.family == "llama":
            self.unimplemented("sliding_window", window, "full attention for llama")
        first = self.get("max_window_layers", 28) if qwen else 0
        if type(first) is not int:
            self.broken("max_window_layers", first, "a whole number")
        by_kind = {"full_attention": 0, "sliding_attention": window}
        if (kinds := self.get("layer_types")) is None:
            return tuple(window if layer >= first else 0 for layer in range(layers))
        if not isinstance(kinds, list) or len(kinds) != layers:
            self.broken("layer_types", kinds, f"a list of {layers}")
        for kind in kinds:
            if str(kind) not in by_kind:
                self.unimplemented("layer_types", kind, ", ".join(by_kind))
        return tuple(by_kind[kind] for kind in kinds)
