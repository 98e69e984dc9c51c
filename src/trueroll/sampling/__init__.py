"""From logits to tokens, logprobs and masks. sampler.py states the order of the steps."""

from trueroll.sampling.processors import (
    AdapterLogitsProcessor,
    BatchUpdate,
    LogitsProcessor,
    MoveDirectionality,
    ProcessorConfig,
    process_dict_updates,
)
from trueroll.sampling.sampler import score_logits
from trueroll.sampling.thinking import ThinkingBudget
from trueroll.sampling.vllm_compat import provide_vllm_modules

__all__ = [
    "AdapterLogitsProcessor",
    "BatchUpdate",
    "LogitsProcessor",
    "MoveDirectionality",
    "ProcessorConfig",
    "ThinkingBudget",
    "process_dict_updates",
    "provide_vllm_modules",
    "score_logits",
]
