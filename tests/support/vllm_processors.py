"""Processors as a vLLM user writes them, with no word of trueroll."""

import copy
import dataclasses

import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.sample.logits_processor import (
    AdapterLogitsProcessor,
    BatchUpdate,
    LogitBiasLogitsProcessor,
    LogitsProcessor,
    MinPLogitsProcessor,
    MinTokensLogitsProcessor,
    MoveDirectionality,
    RequestLogitsProcessor,
)
from vllm.v1.sample.logits_processor.builtin import process_dict_updates
from vllm.v1.worker.gpu.sample import logits_processor as slots

logger = init_logger(__name__)


def banned(first: int, output_ids: list[int], width: int) -> torch.Tensor:
    return torch.arange(width) % 4 == (first + sum(output_ids)) % 4


class ByHand(LogitsProcessor):
    def __init__(self, vllm_config: VllmConfig, device: torch.device, is_pin_memory: bool):
        self.rows = [None] * vllm_config.scheduler_config.max_num_seqs
        self.width = vllm_config.model_config.get_vocab_size()
        self.size = 0

    @classmethod
    def validate_params(cls, params: SamplingParams):
        if params.all_stop_token_ids != {2} or params.logit_bias is not None:
            raise ValueError("these are not vLLM's values")

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: BatchUpdate | None):
        if batch_update:
            self.size = batch_update.batch_size
            for row, params, _, output_ids in batch_update.added:
                self.rows[row] = (params.extra_args["ban"], output_ids)
            for a, b, direction in batch_update.moved:
                swap = direction == MoveDirectionality.SWAP
                self.rows[a], self.rows[b] = self.rows[b] if swap else None, self.rows[a]

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        mask = torch.stack([banned(*state, self.width) for state in self.rows[: self.size]])
        return logits.masked_fill(mask, -torch.inf)


class WithHelper(LogitsProcessor):
    def __init__(self, vllm_config, device, is_pin_memory):
        self.rows = {}

    def is_argmax_invariant(self):
        return False

    def update_state(self, batch_update):
        process_dict_updates(self.rows, batch_update, lambda params, _, ids: (params.extra_args["ban"], ids))

    def apply(self, logits):
        for row, state in self.rows.items():
            logits[row, banned(*state, logits.size(1))] = -torch.inf
        return logits


class Adapted(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params: SamplingParams) -> RequestLogitsProcessor | None:
        def ban(prompt_ids, output_ids, row):
            return row.masked_fill(banned(params.extra_args["ban"], output_ids, len(row)), -torch.inf)

        return ban


class FromExtraArgs:
    """Hands a built-in processor settings that the engine's own sampler does not see."""

    def update_state(self, batch_update):
        if batch_update:
            added = [(row, copy.copy(params), *ids) for row, params, *ids in batch_update.added]
            for _, params, *_ in added:
                vars(params).update(params.extra_args)
            batch_update = dataclasses.replace(batch_update, added=added)
        super().update_state(batch_update)


class Bias(FromExtraArgs, LogitBiasLogitsProcessor):
    pass


class MinTokens(FromExtraArgs, MinTokensLogitsProcessor):
    pass


class MinP(FromExtraArgs, MinPLogitsProcessor):
    pass


class Slotted(slots.LogitsProcessor):
    def __init__(self, vllm_config: VllmConfig, req_states: slots.LogitsProcRequestState):
        self.states, self.staged = req_states, {}
        self.first = torch.full([req_states.max_num_reqs], -1)

    def add_request(self, req_idx, sampling_params):
        self.staged[req_idx] = sampling_params.extra_args["ban"]
        return True

    def apply_staged_writes(self):
        self.first[list(self.staged)] = torch.tensor(list(self.staged.values()))
        self.staged.clear()

    def apply(self, logits, ctx: slots.LogitsContext):
        for row, slot in enumerate(ctx.expanded_idx_mapping.tolist()):
            ids = self.states.all_token_ids.gpu[slot, : self.states.total_len.gpu[slot]].tolist()
            assert (ids[-1], len(ids)) == (ctx.input_ids[row], ctx.pos[row] + 1)
            output_ids = ids[self.states.prompt_len.np[slot] :]
            logits[row, banned(int(self.first[slot]), output_ids, self.states.vocab_size)] = -torch.inf
        return logits


class Flattening(slots.LogitsProcessor):
    """If it runs after the penalties, as in vLLM, they leave no trace."""

    def apply(self, logits, ctx):
        return torch.zeros_like(logits)
