"""A checkpoint's config.json, checked: what is not implemented is refused by name."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from trueroll.core import ModelError
from trueroll.core.arithmetic import BFLOAT16, INT16, Arithmetic
from trueroll.core.params import refusal
from trueroll.host.model_files import ModelFiles
from trueroll.models.families import FAMILIES, MULTIMODAL, MULTIMODAL_PREFIXES
from trueroll.models.reader import Reader
from trueroll.models.settings import Settings
from trueroll.models.specs import Architecture, TowerSpec
from trueroll.models.tower_families import TOWERS

# Settings that would change the forward pass, and the one value of each that is implemented.
_FIXED = {
    "quantization_config": None,
    "rope_interleaved": False,
    "is_causal": True,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "attention_chunk_size": None,
    "dual_chunk_attention_config": None,
}


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Architecture):
    """Two configs are equal if they describe the same function of the weights, on text."""

    vocab_size: int
    hidden_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    model_type: str = field(compare=False)  # Of a multimodal checkpoint, that of its text part.
    max_position_embeddings: int = field(compare=False)
    eos_token_ids: tuple[int, ...] = field(compare=False)
    tower: TowerSpec | None = field(default=None, compare=False)
    # Why a config with a vision tower has no `tower`. Text does not go through the tower, so it still runs.
    tower_refusal: str | None = field(default=None, compare=False)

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
        whole = Settings(config, name)
        model_type = _family_of(whole)
        family = FAMILIES[model_type]
        text = whole if model_type == config["model_type"] else whole.section("text_config")
        if text.get("model_type") not in (None, model_type, config["model_type"]):
            text.unimplemented("model_type", text.get("model_type"), model_type)
        read = Reader({**family.defaults, **text.values}, name)
        for settings in (whole, read):
            settings.require(_FIXED)
        architecture = family.read(read)
        if architecture.activation == "silu":  # Gemma has a key of its own, and passes over this one.
            read.require({"hidden_act": "silu"})
        vocab_size = read.size("vocab_size", 2**23 - 1)
        places = (read, whole, Settings(generation or {}, name))
        eos = dict.fromkeys(token for settings in places for token in settings.ids("eos_token_id"))
        tower, tower_refusal = None, None
        if read_tower := TOWERS.get(config["model_type"]):
            try:
                tower = read_tower(whole, read, architecture)
            except ModelError as error:
                tower_refusal = str(error)
        return cls(
            **{setting.name: getattr(architecture, setting.name) for setting in fields(architecture)},
            model_type=model_type,
            vocab_size=vocab_size,
            hidden_size=read.hidden,
            num_attention_heads=read.heads,
            num_key_value_heads=read.kv_heads,
            head_dim=read.head_dim,
            rms_norm_eps=read.number("rms_norm_eps", 0, 1e-6),
            tie_word_embeddings=bool(whole.get("tie_word_embeddings", read.flag("tie_word_embeddings"))),
            max_position_embeddings=max(read.reaches),
            eos_token_ids=tuple(token for token in eos if 0 <= token < vocab_size),
            tower=tower,
            tower_refusal=tower_refusal,
        )

    def arithmetic(self, dtype: str | None) -> Arithmetic:
        """The arithmetic that `dtype` names. None means int16, on every family and device."""
        arithmetic = INT16 if dtype is None else Arithmetic.of(dtype)
        if arithmetic == BFLOAT16 and not FAMILIES[self.model_type].bfloat16:
            raise refusal("dtype", dtype, f"int16 or float32 for a model of type {self.model_type}")
        return arithmetic

    def check_same(self, other: "ModelConfig", name: str) -> None:
        """Refuse `other`, the config of `name`, unless it describes the same function.

        Towers are compared only if both have one, since a trainer may hold the text model alone.
        """
        if self.tower and other.tower:
            for key, ours in vars(self.tower).items():
                if (theirs := getattr(other.tower, key)) != ours:
                    raise _other_model(name, f"the tower's {key}", f"{theirs!s:.60}", f"{ours!s:.60}")
        if other == self:
            return
        for (key, ours), (_, theirs) in zip(self._settings(), other._settings(), strict=False):
            if theirs != ours:
                raise _other_model(name, key, f"{theirs!s:.60}", f"{ours!s:.60}")

    def summary(self) -> tuple[tuple[str, str], ...]:
        """Each setting's name and a short text of its value. Equal configs have equal summaries."""
        values: dict[str, list[str]] = {}
        for key, value in self._settings():
            values.setdefault(key, []).append(str(value).removesuffix(".0"))
        return tuple((key, _shortened(by_layer)) for key, by_layer in values.items())

    def check_served(self, served: Iterable[tuple[str, str]], name: str) -> None:
        """Refuse this config, that of `name`, unless `served` is the summary of the same function."""
        given, running = dict(self.summary()), dict(served)
        for key in given | running:
            if given.get(key) != running.get(key):
                raise _other_model(name, key, given.get(key), running.get(key))

    def _settings(self) -> Iterator[tuple[str, object]]:
        yield "num_hidden_layers", self.num_hidden_layers
        for setting in fields(self):
            if setting.compare and setting.name != "layers":
                yield setting.name, getattr(self, setting.name)
        for layer in self.layers:
            for name, part in vars(layer).items():
                yield name, type(part).__name__
                yield from vars(part).items()


def _other_model(name: str, key: str, given: str | None, running: str | None) -> ModelError:
    return ModelError(
        f"The config of {name} has {key} = {given}, but the running model has {running}. An update changes "
        "weights only; start another engine for this model."
    )


def _shortened(values: list[str]) -> str:
    """One value if all are equal. A long text ends in a digest, so that it still tells values apart."""
    text = values[0] if len(set(values)) == 1 else ", ".join(values)
    return text if len(text) <= 60 else f"{text[:40]}... {hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _family_of(config: Settings) -> str:
    given, architectures = str(config.get("model_type")), config.get("architectures")
    if (model_type := MULTIMODAL.get(given, given)) not in FAMILIES:
        value = f"{given} ({architectures})" if architectures else given
        config.unimplemented("model_type", value, ", ".join([*FAMILIES, *MULTIMODAL]))
    family = FAMILIES[model_type]
    heads = ("ForConditionalGeneration", "ForCausalLM") if given in MULTIMODAL else ("ForCausalLM",)
    prefix = MULTIMODAL_PREFIXES.get(given, family.prefix)
    if architectures and architectures not in [[prefix + head] for head in heads]:
        config.unimplemented("architectures", architectures, prefix + heads[0])
    code = config.get("auto_map")
    theirs = code.get("AutoModelForCausalLM") if isinstance(code, Mapping) else None
    if theirs and not (family.own_code and str(theirs).endswith(f".{family.prefix}ForCausalLM")):
        config.unimplemented("auto_map", code, "models that bring no code of their own")
    return model_type
