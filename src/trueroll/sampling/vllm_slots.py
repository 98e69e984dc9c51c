"""vLLM's slot interface for logits processors, run as one batch-update processor.

There a request holds a slot, and `apply` is told each row's slot. A sample keeps its slot here while it is
out of the batch, until another needs it. Only then is it added again, as after a preemption in vLLM.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from trueroll.sampling.processors import BatchUpdate, LogitsProcessor, ProcessorConfig, process_dict_updates


class SlotProcessor(ABC):
    """Stands in for vLLM's base class."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:  # noqa: B027 (optional)
        pass

    @classmethod  # noqa: B027 (optional)
    def validate_params(cls, sampling_params: Any) -> None:
        """Raise ValueError to refuse a request."""

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        """Resets the slot. Returns whether this request's logits are to be edited."""
        return True

    def apply_staged_writes(self) -> None:  # noqa: B027 (optional)
        pass

    @abstractmethod
    def apply(self, logits: Any, ctx: Any) -> Any: ...


def uses_slots(cls: type) -> bool:
    return hasattr(cls, "add_request") and not hasattr(cls, "update_state")


@dataclass(eq=False)
class _Sample:
    params: Any
    prompt_ids: list[int]
    output_ids: list[int]  # Live.
    slot: int | None = None
    edited: bool = False
    written: int = 0  # Of its tokens, into all_token_ids.


class SlotRunner(LogitsProcessor):
    def __init__(self, cls: Any, config: ProcessorConfig, vllm_config: Any, torch: Any, device: Any) -> None:
        self._tensor = lambda values: torch.as_tensor(values, device=device)
        slots = config.max_num_seqs

        def buffer(*shape: int) -> SimpleNamespace:
            host = np.zeros(shape, np.int32)
            return SimpleNamespace(np=host, gpu=self._tensor(host))  # On the CPU they share their memory.

        self._state = SimpleNamespace(
            device=device,
            max_num_reqs=slots,
            vocab_size=config.vocab_size,
            all_token_ids=buffer(slots, config.max_model_len),
            prompt_len=buffer(slots),
            prefill_len=buffer(slots),
            total_len=buffer(slots),
        )
        self._processor = cls(vllm_config, self._state)
        self._rows: dict[int, _Sample] = {}
        self._holders: dict[int, _Sample | None] = dict.fromkeys(range(slots))  # The longest unused first.

    def is_idle(self) -> bool:
        return not any(sample.edited for sample in self._rows.values())

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        process_dict_updates(self._rows, batch_update, _Sample)
        samples = list(self._rows.values())
        for sample in samples:
            if sample.slot is not None:
                self._holders[sample.slot] = self._holders.pop(sample.slot)
        newcomers = [sample for sample in samples if sample.slot is None]
        for sample in newcomers:
            self._add(sample)
        for sample in samples:
            if sample.edited:
                self._write_tokens(sample)
        if newcomers:
            self._processor.apply_staged_writes()

    def apply(self, logits: Any) -> Any:
        samples = [self._rows[row] for row in range(len(logits))]
        slots = np.array([sample.slot for sample in samples], np.int32)
        lengths = np.array([len(sample.prompt_ids) + len(sample.output_ids) for sample in samples], np.int32)
        last_ids = np.array([(sample.output_ids or sample.prompt_ids)[-1] for sample in samples], np.int32)
        context = SimpleNamespace(
            idx_mapping=self._tensor(slots),
            idx_mapping_np=slots,
            expanded_idx_mapping=self._tensor(slots),  # One row for each sample: processors turn drafts off.
            expanded_local_pos=self._tensor(np.zeros_like(slots)),
            input_ids=self._tensor(last_ids),
            pos=self._tensor(lengths.astype(np.int64) - 1),
            seq_lens_upper_bound_np=lengths,
        )
        return self._processor.apply(logits, context)

    def _add(self, sample: _Sample) -> None:
        slot = next(iter(self._holders))
        if earlier := self._holders.pop(slot):
            earlier.slot = None
        self._holders[slot], sample.slot, sample.written = sample, slot, 0
        self._write(self._state.prompt_len, slot, len(sample.prompt_ids))
        self._write(self._state.prefill_len, slot, len(sample.prompt_ids) + len(sample.output_ids))
        self._write_tokens(sample)
        sample.edited = bool(self._processor.add_request(slot, sample.params))

    def _write_tokens(self, sample: _Sample) -> None:
        start, prompt = sample.written, sample.prompt_ids
        new = prompt[start:] + sample.output_ids[max(start - len(prompt), 0) :]
        sample.written += len(new)
        self._write(self._state.all_token_ids, (sample.slot, slice(start, sample.written)), new)
        self._write(self._state.total_len, sample.slot, sample.written)

    def _write(self, buffer: SimpleNamespace, where: Any, values: Any) -> None:
        buffer.np[where] = values
        if buffer.gpu.device.type != "cpu":
            buffer.gpu[where] = self._tensor(buffer.np[where])
