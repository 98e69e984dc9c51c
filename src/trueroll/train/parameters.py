"""A transformers model's live parameters under the engine's names, seen through PEFT's wrappers."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from trueroll.core import ModelError
from trueroll.devices.tensor_kernels import Source
from trueroll.models import ModelConfig, TowerSpec
from trueroll.models.expert_lora import split_by_expert, version_transposes
from trueroll.models.tower_weights import MODULES, stored_tower_shapes
from trueroll.models.weights import EMBEDDING, bias_of, weight_shapes

_TORCH_LAYERS = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def base_of(model: Any) -> Any:
    """The transformers model inside a PeftModel. Its modules hold the adapters."""
    for config in getattr(model, "peft_config", {}).values():
        if config.peft_type != "LORA":
            _refuse(f"uses PEFT's {type(config).__name__}", "Use LoraConfig")
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not (isinstance(base, nn.Module) and hasattr(base, "config") and hasattr(base, "lm_head")):
        _refuse(
            f"is a {type(model).__name__}", "Load it with AutoModelForCausalLM or AutoModelForImageTextToText"
        )
    return base


def text_model(base: Any) -> Any:
    """What holds the embedding and the layers."""
    return getattr(base.model, "language_model", getattr(base.model, "text_model", base.model))


def tower_module(base: Any, config: ModelConfig) -> nn.Module | None:
    """None if the model holds no tower that the engine runs, as when it was loaded as a language model."""
    if config.tower is None:
        return None
    return getattr(base.model, MODULES[config.tower.kind].layers.split(".")[1], None)


def tower_layers(base: Any, spec: TowerSpec) -> Any:
    return _submodule(base, MODULES[spec.kind].layers)


def padding_id(text: Any) -> int | None:
    table = next(module for module in text.embed_tokens.modules() if isinstance(module, nn.Embedding))
    return table.padding_idx


def placeholder_ids(base: Any) -> list[int]:
    """Those of an image and of a video."""
    ids = (getattr(base.config, f"{kind}_token_id", None) for kind in ("image", "video"))
    return [token for token in ids if token is not None]


def sources_of(base: Any, config: ModelConfig) -> dict[str, Source]:
    """The decoder's, by tensor name, with the adapters that are active now. A bias goes with its weight."""
    text, shapes = text_model(base), weight_shapes(config)
    _check_noiseless(text)
    sources = {"lm_head.weight": _source("lm_head", base.lm_head, "weight")}
    for name in shapes:
        path, _, parameter = name.rpartition(".")
        if path.startswith("model.") and parameter != "bias":
            sources[name] = _source(path, text.get_submodule(path.removeprefix("model.")), parameter)
    if config.tie_word_embeddings:
        head, table = sources.pop("lm_head.weight"), sources[f"{EMBEDDING}.weight"]
        if head.weight is not table.weight or head.a is not None or table.a is not None:
            _refuse(
                "adapts or copies lm_head or embed_tokens, which its config ties",
                "Leave both out of target_modules and modules_to_save, or untie them",
            )
    _check_shapes(sources, shapes)
    return sources


def tower_sources(base: Any, config: ModelConfig) -> dict[str, Source]:
    """As `sources_of`, and empty without a tower. Text never reads them, so they are found only on demand."""
    if config.tower is None or tower_module(base, config) is None:
        return {}
    if getattr(base.config.vision_config, "attention_dropout", 0):
        _refuse("has attention dropout in its tower", "Set attention_dropout=0 in its vision_config")
    shapes = stored_tower_shapes(config.tower)
    paths = [name.removesuffix(".weight") for name in shapes if name.endswith(".weight")]
    sources = {f"{path}.weight": _source(path, _submodule(base, path), "weight") for path in paths}
    _check_shapes(sources, shapes)
    return sources


def as_matrices(source: Source) -> Source:
    """A tower's convolution over patches is a matmul, and so is its LoRA. Any other Source stays as it is."""
    weight, bias, a, b, scale = source
    if weight.ndim <= 3:
        return source
    if a is None or b is None:
        return Source(weight.flatten(1), bias)
    return Source(weight.flatten(1), bias, a.flatten(1), b.flatten(1), scale)


def device_of(sources: dict[str, Source]) -> torch.device:
    """The one device that holds them all."""
    names = {t.device: name for name, source in sources.items() for t in source if isinstance(t, Tensor)}
    places = " and ".join(f"{name} on {device}" for device, name in names.items())
    if any(device.type not in ("cpu", "cuda") for device in names):
        _refuse(
            f"has {places}",
            "Move it to the CPU (in TRL, use_cpu=True) or to an NVIDIA GPU, or use replay_hidden, which runs "
            "on any device",
        )
    if len(names) > 1:
        _refuse(f"has {places}", "Keep it on one device: set CUDA_VISIBLE_DEVICES to one GPU")
    return next(iter(names))


def _check_shapes(sources: dict[str, Source], shapes: dict[str, tuple[int, ...]]) -> None:
    for name, source in sources.items():
        if source.weight.shape != shapes[name] or (source.bias is None) == (bias_of(name) in shapes):
            _refuse(f"has a {name.removesuffix('.weight')} that differs from its config", "Repair the config")


def _submodule(module: Any, path: str) -> Any:
    """`modules_to_save` may name a module that holds others, such as the connector."""
    for name in path.split("."):
        module = getattr(_active_copy(module), name)
    return module


def _active_copy(module: Any) -> Any:
    """Of a module that PEFT has copied for `modules_to_save`, the copy that is in use."""
    if not hasattr(module, "modules_to_save"):
        return module
    active = [key for key in module.active_adapters if key in module.modules_to_save]
    if active and not module.disable_adapters:
        return module.modules_to_save[active[0]]
    return module.original_module


def _check_noiseless(text: nn.Module) -> None:
    for name, module in text.named_modules():
        if getattr(module, "attention_dropout", 0):
            _refuse("has attention dropout", "Load it with attention_dropout=0")
        if getattr(module, "jitter_noise", 0):
            _refuse("adds noise to its routers' input", "Load it with router_jitter_noise=0")
        if name.endswith(".resid_attn_dropout") and module.p:
            _refuse("has residual dropout", "Load it with resid_pdrop=0")


def _source(name: str, module: Any, parameter: str) -> Source:
    if hasattr(module, "modules_to_save"):
        return _source(name, _active_copy(module), parameter)
    if hasattr(module, "lora_A"):  # With target_parameters, wrappers nest, each for one parameter.
        source = _source(name, module.base_layer, parameter)
        is_target = getattr(module, "parameter_name", "weight") == parameter
        return _adapted(name, module, source) if is_target else source
    if not _is_stock(module):
        _refuse(f"has a {type(module).__name__} as {name}", "Use the model's own layers, or LoRA")
    tensor = getattr(module, parameter)
    if not tensor.is_floating_point():
        _refuse(f"holds {name} in {tensor.dtype}", "Load it without quantisation")
    return Source(tensor, getattr(module, "bias", None))


def _is_stock(module: nn.Module) -> bool:
    if isinstance(module, _TORCH_LAYERS) or type(module).__name__.endswith("RMSNorm"):
        return True
    return any(kind.__module__.startswith("transformers.models.") for kind in type(module).__mro__)


def _adapted(name: str, module: Any, source: Source) -> Source:
    if module.disable_adapters and module.merged:
        module.unmerge()  # As PEFT's own forward pass does.
    active = [key for key in module.active_adapters if key in module.lora_A or key in module.lora_embedding_A]
    if module.disable_adapters or module.merged or not active:
        return source
    key, *others = active
    if others or source.a is not None:
        _refuse(f"has several active adapters on {name}", "Activate one")
    if isinstance(module.get_base_layer(), nn.Conv1d):
        _refuse(f"has LoRA on the convolution {name}", "Leave it out, or put it in modules_to_save")
    if key in module.lora_variant or module.lora_bias.get(key):
        _refuse(f"has DoRA, lora_bias or another LoRA variant on {name}", "Use plain LoRA")
    if dropout := getattr(module.lora_dropout[key], "p", 0):
        _refuse(f"has LoRA dropout of {dropout}", "Set lora_dropout=0")
    if key in module.lora_A:
        a, b = module.lora_A[key].weight, module.lora_B[key].weight
    else:
        a, b = module.lora_embedding_B[key].T, module.lora_embedding_A[key].T
    if source.weight.ndim == 3:
        a, b = split_by_expert(a, b, len(source.weight), _peft_transposes())
    return source._replace(a=a, b=b, scale=float(module.scaling[key]))


def _peft_transposes() -> bool:
    import peft

    if (transposes := version_transposes(peft.__version__)) is None:
        _refuse(f"has LoRA on experts, whose layout PEFT {peft.__version__} may change", "Install a release")
    return transposes


def _refuse(fact: str, remedy: str) -> NoReturn:
    raise ModelError(f"The model {fact}, so its logprobs cannot equal the engine's. {remedy}.")
