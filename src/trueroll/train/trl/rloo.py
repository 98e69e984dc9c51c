"""TRL's RLOOTrainer on the engine and the exact policy."""

from typing import Any

import torch
import trl
from torch import Tensor
from trl.trainer.utils import pad

from trueroll.train.trl.regrouping import Inputs
from trueroll.train.trl.scoring import Scored
from trueroll.train.trl.tickets import NO_TICKET
from trueroll.train.trl.trainer import ExactTrainer


class RLOOTrainer(ExactTrainer, trl.RLOOTrainer):
    """Takes TRL's arguments, and `engine` and `dtype` as `GRPOTrainer` does.

    TRL's RLOO knows no sampling masks. So the tickets are added to its batches here, and handed to its calls
    for logprobs.
    """

    _sampling_mask: Tensor  # The tickets of the rows that TRL is working on.
    _old_logprobs: Tensor  # Of the latest generation, for each token.

    def _asks_for_old_logprobs(self) -> bool:
        return True

    def _gradient_needs_advantage(self) -> bool:
        return True  # The KL penalty is part of the reward.

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: Any, *_: Any, **__: Any
    ) -> list[Any]:
        samples, tickets = self._sample_turn(prompt_ids, images)
        rows = [torch.tensor(row) for row in tickets]
        padded = pad(rows, padding_value=NO_TICKET, pad_to_multiple_of=self.pad_to_multiple_of)
        self._sampling_mask = padded.to(self.accelerator.device)
        return [list(sample.token_ids) for sample in samples]

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Scored:
        are_old = self._old_logprobs_are_next
        scored = super()._get_per_token_logps_and_entropies(
            *args, sampling_mask=self._sampling_mask, **kwargs
        )
        if are_old:
            self._old_logprobs = scored.logprobs
        return scored

    def _generate_and_score_completions(self, inputs: list[Inputs]) -> Inputs:
        batch = super()._generate_and_score_completions(inputs)
        return batch | {"sampling_mask": self._sampling_mask, "old_per_token_logps": self._old_logprobs}

    def _prepare_inputs(self, generation_batch: Any) -> Inputs:
        """A subclass's own loss gets these inputs, and may never reach `_micro_batch_loss`."""
        return self._turn_to(super()._prepare_inputs(generation_batch))

    def _micro_batch_loss(self, model: Any, inputs: Inputs) -> Tensor:
        return super()._micro_batch_loss(model, self._turn_to(inputs))

    def _turn_to(self, inputs: Inputs) -> Inputs:
        """Makes these the rows that TRL is working on, and sums their old logprobs again.

        TRL sums those before it trims columns, and the new logprobs afterwards. The width sets the order of a
        float32 sum, so the ratio would miss 1.
        """
        self._sampling_mask, mask = inputs["sampling_mask"], inputs["completion_mask"]
        return inputs | {"old_logps": (inputs["old_per_token_logps"][:, : mask.shape[1]] * mask).sum(1)}
