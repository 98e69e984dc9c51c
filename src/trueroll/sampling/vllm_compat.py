"""Runs processors written for vLLM's two interfaces, with stand-ins for the modules they import.

    vllm.v1.sample.logits_processor, .interface, .builtin
        LogitsProcessor, AdapterLogitsProcessor, BatchUpdate, MoveDirectionality, process_dict_updates, the
        type aliases, and the min-p, bias and min_tokens built-ins without their private attributes
    vllm.v1.worker.gpu.sample.logits_processor, .interface
        LogitsProcessor, LogitsContext, LogitsProcRequestState
    vllm, vllm.sampling_params, vllm.config, vllm.logger
        SamplingParams, VllmConfig, init_logger
    vllm_config
        scheduler_config.max_num_seqs; model_config with model, max_model_len and get_vocab_size()

They are registered where vLLM is absent or lacks those modules. A processor that needs vLLM's kernels,
buffers or tokenizer loaders may still lack settings. On an installed vLLM's own adapter or helper, a
preempted sample's state is built again, as in vLLM.
"""

import logging
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import fields
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace
from typing import Any, Self

from trueroll import core
from trueroll.sampling import processors
from trueroll.sampling.vllm_slots import SlotProcessor

_BATCH_UPDATE = "vllm.v1.sample.logits_processor"
_SLOT = "vllm.v1.worker.gpu.sample.logits_processor"


class SamplingParams(SimpleNamespace):
    """A request's settings under vLLM's names, with None where vLLM has None for "unset"."""

    @classmethod
    def like(cls, params: core.SamplingParams, eos_token_ids: tuple[int, ...]) -> Self:
        values = {spec.name: getattr(params, spec.name) for spec in fields(params)}
        values = {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
        values["logit_bias"] = dict(params.logit_bias) or None
        return cls(
            **values,
            all_stop_token_ids={*eos_token_ids, *params.stop_token_ids},
            structured_outputs=params.grammar,
            thinking_token_budget=None,
            bad_words=[],
        )


class LogitsProcessor(processors.LogitsProcessor):
    """Its subclasses are made with vLLM's arguments, and get vLLM's params and torch's tensors."""

    def __init__(self, vllm_config: Any, device: Any, is_pin_memory: bool) -> None:
        pass


class AdapterLogitsProcessor(LogitsProcessor, processors.AdapterLogitsProcessor):
    def __init__(self, vllm_config: Any, device: Any, is_pin_memory: bool) -> None:
        self.req_info = {}


class LogitBiasLogitsProcessor(AdapterLogitsProcessor):
    def new_req_logits_processor(self, params: Any) -> Callable[..., Any] | None:
        def add_bias(output_ids: list[int], row: Any) -> Any:
            row[list(params.logit_bias)] += row.new_tensor(list(params.logit_bias.values()))
            return row

        return add_bias if params.logit_bias else None


class MinTokensLogitsProcessor(AdapterLogitsProcessor):
    def new_req_logits_processor(self, params: Any) -> Callable[..., Any] | None:
        def hide_stops(output_ids: list[int], row: Any) -> Any:
            if len(output_ids) < params.min_tokens:
                row[list(params.all_stop_token_ids)] = -math.inf
            return row

        return hide_stops if params.min_tokens else None


class MinPLogitsProcessor(AdapterLogitsProcessor):
    def is_argmax_invariant(self) -> bool:
        return True

    def new_req_logits_processor(self, params: Any) -> Callable[..., Any] | None:
        def cut(output_ids: list[int], row: Any) -> Any:
            return row.masked_fill_(row < row.max() + math.log(params.min_p), -math.inf)

        return cut if params.min_p else None


def provide_vllm_modules() -> None:
    """Make the imports of a vLLM processor resolve. Modules that vLLM really has are kept."""
    interface = {
        "LogitsProcessor": LogitsProcessor,
        "BatchUpdate": processors.BatchUpdate,
        "MoveDirectionality": processors.MoveDirectionality,
        "AddedRequest": tuple,
        "MovedRequest": tuple,
        "RemovedRequest": int,
    }
    adapter = {"AdapterLogitsProcessor": AdapterLogitsProcessor, "RequestLogitsProcessor": Callable[..., Any]}
    builtin = {
        cls.__name__: cls for cls in (LogitBiasLogitsProcessor, MinTokensLogitsProcessor, MinPLogitsProcessor)
    }
    helper = {"process_dict_updates": processors.process_dict_updates}
    slot: dict[str, Any] = {"LogitsProcessor": SlotProcessor}
    slot |= dict.fromkeys(("LogitsContext", "LogitsProcRequestState"), SimpleNamespace)
    modules: dict[str, Mapping[str, Any]] = {
        "vllm": {"SamplingParams": SamplingParams},
        "vllm.sampling_params": {"SamplingParams": SamplingParams},
        "vllm.config": {"VllmConfig": SimpleNamespace},
        "vllm.logger": {"init_logger": logging.getLogger},
        "vllm.logits_process": {"LogitsProcessor": Callable[..., Any]},
        _BATCH_UPDATE: interface | adapter | builtin | helper,
        f"{_BATCH_UPDATE}.interface": interface,
        f"{_BATCH_UPDATE}.builtin": interface | builtin | helper,
        _SLOT: slot,
        f"{_SLOT}.interface": slot,
    }
    for name, members in modules.items():
        _provide(name, members)


def _provide(name: str, members: Mapping[str, Any]) -> Any:
    parent, _, child = name.rpartition(".")
    package = _provide(parent, {}) if parent else None
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(members)
    if package:
        setattr(package, child, module)
    return module


def directions() -> Any:
    """The enum that the processor imported: vLLM's own, where a vLLM that has it is installed."""
    interface = sys.modules.get(f"{_BATCH_UPDATE}.interface", processors)
    return interface.MoveDirectionality


def vllm_config(config: processors.ProcessorConfig) -> SimpleNamespace:
    model_config = SimpleNamespace(
        model=config.model,
        tokenizer=config.model,
        max_model_len=config.max_model_len,
        hf_config=SimpleNamespace(vocab_size=config.vocab_size, eos_token_id=list(config.eos_token_ids)),
        get_vocab_size=lambda: config.vocab_size,
    )
    return SimpleNamespace(
        model_config=model_config,
        scheduler_config=SimpleNamespace(max_num_seqs=config.max_num_seqs),
        speculative_config=None,
    )
