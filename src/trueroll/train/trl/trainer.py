"""What the GRPO and RLOO trainers share: TRL's loop and losses, on the engine and the exact policy.

TRL takes one micro-batch in each micro-step, but a pass of the policy may hold several (`passes.py`). The
pass then runs in the last of their micro-steps, which gives TRL's loss each micro-batch in turn and returns
the sum. The micro-steps before it return 0.
"""

import inspect
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import Trainer

from trueroll.core import Sample
from trueroll.core.params import refusal
from trueroll.engine import Engine
from trueroll.train.batch import RolloutBatch
from trueroll.train.remote import RemoteEngine
from trueroll.train.trl import settings
from trueroll.train.trl.images import ImagePrompts
from trueroll.train.trl.passes import plan_passes
from trueroll.train.trl.regrouping import Inputs, MicroBatch, micro_batches_of
from trueroll.train.trl.sampler import Sampler
from trueroll.train.trl.scoring import Scored, samplers_logprobs, score_together
from trueroll.train.trl.tickets import Rows, Tickets

# A user's version of one of these may depend on which rows share a micro-batch, or on their micro-step.
_LOSS_METHODS = {
    *("training_step", "_prepare_inputs", "compute_loss", "_compute_loss"),
    *("_get_per_token_logps_and_entropies", "get_off_policy_mask", "get_gamma_weights"),
}


class ExactTrainer(Trainer):
    """Comes before one of TRL's trainers among a class's bases, and takes that trainer's arguments."""

    def __init__(
        self, *args: Any, engine: Engine | None = None, dtype: str | None = None, **kwargs: Any
    ) -> None:
        settings.check_release(type(self).__name__)
        settings.check_engine(engine)
        bound = inspect.signature(super().__init__).bind(*args, **kwargs)
        config = bound.arguments.get("args")
        bound.arguments["args"] = settings.config_for_trl(config, engine)
        super().__init__(**bound.arguments)
        settings.check_data_parallel(self)
        use_vllm = getattr(config, "use_vllm", False)
        self.sampling_params = params = settings.sampling_params(self, use_vllm)
        needs_text = bool(
            params.stop or params.grammar or bound.arguments.get("rollout_func") or self._needs_text()
        )
        given: Engine | RemoteEngine | None = engine
        if use_vllm and self.args.vllm_mode == "server":
            given = settings.connect(self, dtype, needs_text)
        self.policy, self._reference = settings.policies(self, given, dtype)
        given = given or settings.load_engine(self, self.policy.dtype, needs_text)
        self._sampler = Sampler(given, self.policy, self.args)
        self._tickets = Tickets()
        self._image_prompts = ImagePrompts(self.model)
        self._old_logprobs_are_next = False
        self._micro_steps_left = 0  # In this optimiser step, and not yet in `_schedule`.
        # For each micro-step to come: the micro-batches of its pass, if any, and whether they need gradients.
        self._schedule: deque[tuple[Sequence[MicroBatch], bool]] = deque()
        self._scored: Scored | None = None  # For the micro-batch whose loss TRL is about to compute.
        if not self.is_fsdp_enabled:  # There, only the first rank may have loaded the weights yet.
            self._sync(may_repeat=True)

    @property
    def engine(self) -> Engine | RemoteEngine:
        return self._sampler.engine

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Afterwards the engine holds the final weights."""
        output = super().train(*args, **kwargs)
        self._sync(may_repeat=False)
        return output

    def sample(self, prompts: Sequence[Any]) -> list[Sample]:
        """One sample per prompt (ids, text, messages or a `Prompt`), with `sampling_params`."""
        return self._sampler.sample(prompts, self.state.global_step, self.sampling_params)

    # What each trainer says about its algorithm.

    def _needs_text(self) -> bool:
        """Whether the engine needs its tokenizer, whatever the sampling settings are."""
        return False

    def _asks_for_old_logprobs(self) -> bool:
        """Whether TRL scores each generation with the current weights, before it does with the reference."""
        raise NotImplementedError

    def _gradient_needs_advantage(self) -> bool:
        """Whether a row whose advantage is 0 has no gradient, the balancing loss aside."""
        raise NotImplementedError

    def _rows_are_independent(self) -> bool:
        """Whether the other rows of its micro-batch change a row's gradient by their token count at most."""
        return not self.aux_loss_enabled

    def _loss_is_mean_over_tokens(self) -> bool:
        """Whether the loss is divided by its own micro-batch's token count."""
        return False

    def _micro_batch_loss(self, model: Any, inputs: Inputs) -> Tensor:
        return super().compute_loss(model, inputs)

    # Generation.

    def _sync(self, *, may_repeat: bool) -> None:
        # Outside training, another run may update a server.
        only_we_update = isinstance(self.engine, Engine) or self.is_in_train
        self._sampler.sync(self.state.global_step, may_repeat=may_repeat and only_we_update)

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        training = self.model.training
        micro_steps = self.args.steps_per_generation * self.num_iterations
        self._sync(may_repeat=not training or micro_steps < self.args.gradient_accumulation_steps)
        self._tickets.clear(training)
        output = super()._generate(prompts)
        self._sampler.release_kv()
        self._old_logprobs_are_next = self._asks_for_old_logprobs()
        return output

    def _generate_and_score_completions(self, inputs: list[Inputs]) -> Inputs:
        """TRL gathers the images for its log only on ranks that have some, which mixes up the gathers."""
        logs_images: bool = self.log_multimodal
        self.log_multimodal: bool = False
        try:
            batch: Inputs = super()._generate_and_score_completions(inputs)
        finally:
            self.log_multimodal = logs_images
        if logs_images and any(gather_object(["images" in batch])):
            self._logs["images"].extend(gather_object(batch.get("images") or [[] for _ in inputs]))
        return batch

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], Any]:
        prompt_ids, images = super()._tokenize_prompts(prompts)
        if images:
            prompt_ids = [self._image_prompts.expanded(*row) for row in zip(prompt_ids, images, strict=True)]
        return prompt_ids, images

    def _sample_turn(self, prompt_ids: list[list[int]], images: Any) -> tuple[list[Sample], list[Any]]:
        """The samples, and their tickets."""
        prompts: Sequence[Any] = prompt_ids
        if images:
            prompts = [self._image_prompts.located(*row) for row in zip(prompt_ids, images, strict=True)]
        with self._sampler.together(self.state.global_step):
            samples = self.sample(prompts)
        return samples, [self._tickets.issue(sample, self.model.training) for sample in samples]

    # Logprobs.

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        *,
        sampling_mask: Tensor,
        **_: Any,
    ) -> Scored:
        if self._scored is not None:
            return self._scored
        rows = self._tickets.rows(input_ids, attention_mask[:, -logits_to_keep:], sampling_mask)
        are_old, self._old_logprobs_are_next = self._old_logprobs_are_next, False
        if are_old and self._sampler_has_old_logprobs():
            return Scored(samplers_logprobs(rows), None, None)
        size, indices = batch_size or len(rows), range(len(rows))
        chunks = [rows.take(indices[start : start + size]) for start in indices[::size]]
        results: list[Scored] = []
        for run, _needs_gradient in plan_passes(rows.sharing_keys(), size, [False] * len(chunks)):
            results += self._score(model, chunks[run.start : run.stop], compute_entropy, compute_aux_loss)
        logprobs, entropies, aux_losses = zip(*results, strict=True)
        return Scored(
            torch.cat(logprobs),
            torch.cat(entropies) if compute_entropy else None,
            torch.stack(aux_losses).mean() if compute_aux_loss else None,
        )

    def _sampler_has_old_logprobs(self) -> bool:
        """True only if it holds on all ranks, since they must call the policy equally often."""
        samples, step = self._tickets.latest(self.model.training), self.state.global_step
        return all(gather_object([all(self._sampler.has_policys_logprobs(s, step) for s in samples)]))

    def _score(
        self, model: Any, micro_batches: Sequence[Rows], entropy: bool, aux_loss: bool
    ) -> list[Scored]:
        policy = self._reference if self._reference and model is self.ref_model else self.policy
        turns = [row for rows in micro_batches for row in rows.turns]
        eos_token_ids = self._sampler.eos_token_ids
        batch = RolloutBatch.from_samples(
            turns, self.sampling_params, packed=True, eos_token_ids=eos_token_ids
        )
        results, found = score_together(
            policy, model, batch, micro_batches, entropy=entropy, aux_loss=aux_loss
        )
        # Only the loss asks for entropy, and only before an update can it equal the sampler.
        if entropy and self._sampler.is_on_policy(turns[0][0], self.state.global_step):
            metrics = self._metrics["train" if self.model.training else "eval"]
            metrics["trueroll/exact_fraction"].append(found.exact_fraction)
            metrics["trueroll/mean_gap"].append(found.mean_gap)
        return results

    # The optimiser step.

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Starts an optimiser step. The last one of an epoch may have fewer micro-steps."""
        batches, item_count = super().get_batch_samples(*args, **kwargs)
        self._micro_steps_left = 0 if self._has_own_loss() else len(batches)
        self._schedule.clear()
        return batches, item_count

    def compute_loss(
        self, model: Any, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        if return_outputs:
            raise refusal("return_outputs", True, "False: the policy gives no logits")
        if self.model.training and self._micro_steps_left and not self._schedule:
            self._schedule_passes()
        if not (self.model.training and self._schedule):
            return self._micro_batch_loss(model, inputs)
        micro_batches, needs_gradient = self._schedule.popleft()
        loss = torch.zeros((), device=self.args.device, requires_grad=True)  # The caller runs its backward.
        if micro_batches:
            with torch.set_grad_enabled(needs_gradient):
                losses = self._losses_of_pass(model, micro_batches)
            loss = sum(losses, loss)
        return loss

    def _has_own_loss(self) -> bool:
        """Whether the user has replaced one of `_LOSS_METHODS`, in a subclass or on this object."""
        known = ("trueroll.train.trl.", "trl.trainer.", "transformers.")
        subclasses = [kind for kind in type(self).__mro__ if not kind.__module__.startswith(known)]
        return any(_LOSS_METHODS & vars(owner).keys() for owner in (self, *subclasses))

    def _schedule_passes(self) -> None:
        """For the micro-batches from this one until the optimiser steps, or TRL's buffer ends."""
        first = self._step % self.args.steps_per_generation
        batches = self._buffered_inputs[first : first + self._micro_steps_left]
        self._micro_steps_left -= len(batches)
        micro_batches = micro_batches_of(
            batches,
            self._tickets,
            regroup=self._rows_are_independent(),
            needs_advantage=self._gradient_needs_advantage() and not self.aux_loss_enabled,
        )
        needs_gradient = [micro_batch.needs_gradient for micro_batch in micro_batches]
        # DDP reduces in the last backward pass. And Adam steps on a gradient of 0, but not on a missing one.
        needs_gradient[-1] |= not self._micro_steps_left
        keys = [row for micro_batch in micro_batches for row in micro_batch.rows.sharing_keys()]
        for run, backward in plan_passes(keys, len(micro_batches[0].rows), needs_gradient):
            self._schedule += [((), False)] * (len(run) - 1)
            self._schedule.append((micro_batches[run.start : run.stop], backward))

    def _losses_of_pass(self, model: Any, micro_batches: Sequence[MicroBatch]) -> list[Tensor]:
        results = self._score(model, [batch.rows for batch in micro_batches], True, self.aux_loss_enabled)
        ends_step, losses = self.accelerator.sync_gradients, []
        try:
            for micro_batch, scored in zip(micro_batches, results, strict=True):
                micro_batch.rescale(scored.entropy)  # TRL's entropy bonus is always a mean over tokens.
                if self._loss_is_mean_over_tokens():
                    micro_batch.rescale(scored.logprobs)
                self._scored = scored
                # TRL adapts `entropy_coef` in the micro-batch that it takes for the step's last.
                self.accelerator.sync_gradients = ends_step and micro_batch is micro_batches[-1]
                losses.append(self._micro_batch_loss(model, micro_batch.inputs))
        finally:
            self._scored, self.accelerator.sync_gradients = None, ends_step
        return losses
