"""A LoRA adapter as PEFT saves it, under the names of a model's weights."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
from safetensors import SafetensorError, safe_open

from trueroll.core import ModelError
from trueroll.host.model_files import ADAPTER_CONFIG, ModelFiles
from trueroll.models.checkpoint import Adapters
from trueroll.models.config import ModelConfig
from trueroll.models.expert_lora import config_transposes, split_by_expert
from trueroll.models.names import ExpertPart, canonical, expert_part, in_tower
from trueroll.models.tower_weights import stored_tower_shapes, tower_shapes
from trueroll.models.weights import EMBEDDING, is_matrix, weight_shapes

_WEIGHTS = "adapter_model.safetensors"
_MERGE = "Merge it with PEFT's merge_and_unload, and give the whole model"
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<table>[AB]))")
# Any other setting must be off: PEFT keeps gaining variants that save the same tensors and compute otherwise.
_READ = ("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "init_lora_weights")
_SHOWN_BY_TENSORS = (
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
)
_WITHOUT_EFFECT = (
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode"),
    *("lora_dropout", "eva_config", "runtime_config", "megatron_core", "qalora_group_size"),
)
# The others, such as PiSSA, change the base's weights too.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")

_Factors = tuple[Any, Any, float]  # A, B and the scale.


class _Saved(NamedTuple):
    """One LoRA, as the file has it."""

    module: str
    a: Any
    b: Any


@dataclass(frozen=True)
class Adapter:
    """Held in memory, so its folder may go."""

    factors: Adapters = field(default_factory=dict)
    tensors: Mapping[str, Any] = field(default_factory=dict)  # These replace the base's: modules_to_save.

    @classmethod
    def load(cls, files: ModelFiles, config: ModelConfig) -> Self:
        reader = _Reader(files, config)
        adapter = cls(*reader.read())
        tied = {f"{EMBEDDING}.weight", "lm_head.weight"} if config.tie_word_embeddings else set()
        if tied & adapter.factors.keys() or len(tied & adapter.tensors.keys()) == 1:
            reader.refuse("adapts or copies lm_head or embed_tokens, which the model ties", _MERGE)
        return adapter

    def __bool__(self) -> bool:
        return bool(self.factors or self.tensors)

    def part(self, *, tower: bool) -> Self:
        """What it changes in the tower, or else in the decoder."""
        return type(self)(
            {name: factors for name, factors in self.factors.items() if in_tower(name) == tower},
            {name: tensor for name, tensor in self.tensors.items() if in_tower(name) == tower},
        )


class _Reader:
    def __init__(self, files: ModelFiles, config: ModelConfig) -> None:
        self._files, self._shapes = files, dict(weight_shapes(config))
        self._shapes.setdefault("lm_head.weight", self._shapes[f"{EMBEDDING}.weight"])
        self._stored_tower = stored_tower_shapes(config.tower) if config.tower else {}
        self._shapes |= tower_shapes(config.tower) if config.tower else {}
        if files.find(ADAPTER_CONFIG) is None:
            self.refuse(f"has no {ADAPTER_CONFIG}", "Give a folder as PEFT's save_pretrained writes it")
        self._settings = settings = files.read_json(ADAPTER_CONFIG)
        if (kind := settings.get("peft_type")) != "LORA":
            self.refuse(f"has the peft_type {kind!r:.80}, and only LORA is implemented", _MERGE)
        unread = {k: v for k, v in settings.items() if k not in _READ + _SHOWN_BY_TENSORS + _WITHOUT_EFFECT}
        if (init := settings.get("init_lora_weights", True)) not in _PLAIN_INITS:
            unread["init_lora_weights"] = init
        remedy = f"{_MERGE}; or remove the setting, if it changes nothing"
        for name, value in unread.items():
            if value:
                self.refuse(f"sets {name} to {value!r:.80}, which is not implemented", remedy)

    def refuse(self, fact: str, remedy: str) -> NoReturn:
        raise ModelError(f"The adapter {self._files.name!r} {fact}. {remedy}.") from None

    def read(self) -> tuple[Adapters, dict[str, Any]]:
        halves: dict[str, dict[str, Any]] = {}
        whole = {}
        for key, tensor in self._tensors().items():
            name = key.removeprefix("base_model.model.")
            if not self._is_run(name):  # Targets such as q_proj match in a tower that is not run, too.
                continue
            factor = _FACTOR.fullmatch(name)
            if factor and factor["linear"]:
                is_patch_embedding = tensor.ndim > 3  # That convolution is a matmul, and so is its LoRA.
                matrix = tensor.reshape(len(tensor), -1) if is_patch_embedding else tensor
                halves.setdefault(factor["module"], {})[factor["linear"]] = matrix
            elif factor:  # An embedding's product is transposed.
                halves.setdefault(factor["module"], {})["B" if factor["table"] == "A" else "A"] = tensor.T
            elif tensor.shape in (self._shapes.get(_own_name(name)), self._stored_tower.get(_own_name(name))):
                whole[_own_name(name)] = tensor
            else:
                self._unused(f"{name} {list(tensor.shape)}")
        return self._by_weight(halves), whole

    def _is_run(self, name: str) -> bool:
        own_name = canonical(name)
        return own_name is not None and (bool(self._stored_tower) or not in_tower(own_name))

    def _by_weight(self, halves: dict[str, dict[str, Any]]) -> Adapters:
        factors: dict[str, _Factors] = {}
        apart: dict[str, dict[ExpertPart, _Factors]] = {}
        by_name: dict[str, _Saved] = {}
        for module, pair in halves.items():
            if len(pair) != 2:
                self.refuse(f"has only half of the LoRA for {module}", "Save it again")
            name = self._weight_of(module, pair["A"], pair["B"])
            if name in by_name:
                self._unused(f"a second LoRA for {name}")
            by_name[name] = _Saved(module, pair["A"], pair["B"])
        transposed = self._are_experts_transposed(by_name)
        for name, saved in by_name.items():
            factors[name] = self._factors(name, saved, transposed)
        for name in list(factors):
            if part := expert_part(name):
                apart.setdefault(part.tensor, {})[part] = factors.pop(name)
        for name, parts in apart.items():
            if name in factors:
                self._unused(f"a second LoRA for {name}")
            factors[name] = self._stacked(name, parts)
        return factors

    def _are_experts_transposed(self, by_name: Mapping[str, _Saved]) -> bool:
        """Shapes outrank the config, which may have been copied from an older adapter."""
        stacked = {name: self._shape(name)[1:] for name in by_name if len(self._shape(name)) == 3}
        oblong = [(name, outputs) for name, (outputs, inputs) in stacked.items() if outputs != inputs]
        layouts = {len(by_name[name].b) != outputs for name, outputs in oblong}
        if len(layouts) > 1:
            self.refuse("has LoRA on experts in both of PEFT's layouts", "Save it again with one PEFT")
        if layouts or not stacked:
            return any(layouts)
        if (transposed := config_transposes(self._settings)) is None:
            self.refuse(
                f"has LoRA on the square {next(iter(stacked))}, which PEFT transposed up to 0.19.0, and its "
                "config does not tell which PEFT trained it",
                f"Set peft_version in its {ADAPTER_CONFIG} to that version, and remove any use_bdlora and "
                "velora_config",
            )
        return transposed

    def _stacked(self, name: str, parts: dict[ExpertPart, _Factors]) -> _Factors:
        """From LoRA on single experts. A gate and an up projection each get ranks of their own."""
        scale, *others = {scale for _, _, scale in parts.values()}
        if others:
            self.refuse(f"scales the experts in {name} differently, which is not implemented", _MERGE)
        (experts, outputs, inputs), per_expert = self._shapes[name], next(iter(parts)).per_expert
        rank = max(len(a) for a, _, _ in parts.values())
        all_a = np.zeros((experts, per_expert, rank, inputs), np.float32)
        all_b = np.zeros((experts, per_expert, outputs // per_expert, per_expert, rank), np.float32)
        for part, (a, b, _) in parts.items():
            expert, matrix = divmod(part.place, per_expert)
            all_a[expert, matrix, : len(a)] = a
            all_b[expert, matrix, :, matrix, : len(a)] = b
        return all_a.reshape(experts, -1, inputs), all_b.reshape(experts, outputs, -1), scale

    def _shape(self, name: str) -> tuple[int, ...]:
        """Of a weight, or of one expert's matrix. Empty if the model has none of this name."""
        if (part := expert_part(name)) and part.tensor in self._shapes:
            experts, outputs, inputs = self._shapes[part.tensor]
            return (outputs // part.per_expert, inputs) if part.place < experts * part.per_expert else ()
        return self._shapes.get(name, ())

    def _tensors(self) -> dict[str, Any]:
        if (path := self._files.find(_WEIGHTS)) is None:
            self.refuse(f"has no {_WEIGHTS}", "Only safetensors are read: save it with safe_serialization")
        try:
            with safe_open(path, "numpy", backend="pread") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    if (dtype := file.get_slice(name).get_dtype()) not in ("BF16", "F16", "F32"):
                        self.refuse(f"has {name} in {dtype}", "Save it in bfloat16, float16 or float32")
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            self.refuse(f"has an {_WEIGHTS} that is cut short or damaged ({error})", "Save it again")
        if not tensors:
            self.refuse("holds no tensors", "Save it again, with its parameters gathered")
        return tensors

    def _weight_of(self, module: str, a: Any, b: Any) -> str:
        """Stacked experts have two weights in one module, which PEFT's names do not tell apart."""
        for name in (_own_name(f"{module}.{kind}") for kind in ("weight", "gate_up_proj", "down_proj")):
            shape = self._shape(name)
            if not (a.ndim == b.ndim == 2 and is_matrix(name, shape)):
                continue
            product = (len(b), a.shape[1])
            if shape[-2:] == product or (len(shape) == 3 and shape[1:] == product[::-1]):
                return name
        self._unused(f"LoRA for {module}, with A {list(a.shape)} and B {list(b.shape)}")

    def _factors(self, name: str, saved: _Saved, transposed: bool) -> _Factors:
        module, a, b = saved.module.replace(".base_layer", ""), saved.a, saved.b
        parameter = f"{module}.{name.rpartition('.')[2]}"
        targets = self._settings.get("target_parameters") or ()
        by_parameter = isinstance(targets, list) and any(f".{parameter}".endswith(f".{t}") for t in targets)
        target = parameter if by_parameter else module
        rank = self._number(target, "r", "rank_pattern")
        alpha = self._number(target, "lora_alpha", "alpha_pattern")
        stacked = self._shape(name)[:-2]
        if rank < 1 or not len(a) == b.shape[1] == rank * math.prod(stacked):
            self.refuse(
                f"has A {list(a.shape)} and B {list(b.shape)} for {target}, but its config gives rank {rank}",
                f"{ADAPTER_CONFIG} and the weights must come from the same adapter",
            )
        if stacked:
            a, b = split_by_expert(a, b, stacked[0], transposed)
        return a, b, alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)

    def _number(self, target: str, setting: str, patterns: str) -> float:
        """As in PEFT, the first pattern that matches the end of the name outranks the setting."""
        value = self._settings.get(setting)
        try:
            listed = dict(self._settings.get(patterns) or {})
            value = next((v for key, v in listed.items() if re.match(rf"(.*\.)?({key})$", target)), value)
        except (re.error, TypeError, ValueError) as error:
            self.refuse(f"has a {patterns} that cannot be read ({error})", f"Repair {ADAPTER_CONFIG}")
        if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 2**31:
            self.refuse(f"gives {target} the {setting} {value!r:.80}", f"Give a number in {ADAPTER_CONFIG}")
        return value

    def _unused(self, what: str) -> NoReturn:
        remedy = "Check that it was trained on this model; if so, merge it with PEFT's merge_and_unload"
        self.refuse(f"holds {what}, for which the model has no place", remedy)


def _own_name(name: str) -> str:
    return canonical(name.replace(".base_layer", "")) or name
