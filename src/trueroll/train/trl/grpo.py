"""TRL's GRPOTrainer on the embedded engine and the exact policy.

TRL shuffles, splits and trims each token's `sampling_mask` along with its batch, padded to the widest mask.
In its place each sampled token carries one number, a ticket for the Sample that it belongs to: masks stay
CSR, and each turn's penalties can be replayed. Tickets are below -1, as TRL pads with -1 and gives a tool's
tokens their own ids.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import count, groupby, pairwise
from typing import Any

import numpy as np
import torch
import trl
from accelerate.utils import broadcast_object_list
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.nn.parallel import DistributedDataParallel
from trl.models.utils import _ForwardRedirection

from trueroll.core import (
    DataError,
    Grammar,
    MissingExtraError,
    ModelError,
    RequestError,
    Sample,
    SamplingParams,
)
from trueroll.core.params import refusal
from trueroll.engine import Engine
from trueroll.engine.prompts import to_requests
from trueroll.train.batch import RolloutBatch
from trueroll.train.experts import balancing_loss
from trueroll.train.importance import mismatch
from trueroll.train.policy import ExactPolicy
from trueroll.train.remote import RemoteEngine
from trueroll.train.trl.generation_kwargs import sampling_settings
from trueroll.train.trl.ranks import Ranks

_TRL_RELEASE = "1.21"  # The methods overridden here are private to TRL.
_TICKETS = "trueroll_tickets"
# Settings that would have no effect here, and what to set them to.
_REFUSED = {
    "deepspeed": "None, and use DDP or FSDP2",
    "use_transformers_continuous_batching": "False: trueroll's engine does the sampling",
    "neftune_noise_alpha": "None: with noise, the trainer's logprobs cannot equal the sampler's",
    "cast_lm_head_to_fp32": "False: logits are float32 sums already, and a float32 Engine rounds nothing",
}


class GRPOTrainer(trl.GRPOTrainer):
    """Takes TRL's arguments, and `engine`: an Engine of the same architecture, whose weights it replaces.

    By default an engine is loaded from where the model was, onto the model's device. With `use_vllm` and
    `vllm_mode="server"`, a trueroll server samples instead. `dtype` is the arithmetic of both sampler and
    policy. It defaults to that of `engine` or the server, and otherwise to `int16`.
    """

    def __init__(
        self, *args: Any, engine: Engine | None = None, dtype: str | None = None, **kwargs: Any
    ) -> None:
        if not version("trl").startswith(f"{_TRL_RELEASE}."):
            raise MissingExtraError(
                f"GRPOTrainer runs on TRL {_TRL_RELEASE}, not {version('trl')}, so it", "trl"
            )
        bound = inspect.signature(trl.GRPOTrainer.__init__).bind(self, *args, **kwargs)
        config: Any = bound.arguments.get("args")
        for name, wanted in _REFUSED.items():
            if value := getattr(config, name, None):
                raise refusal(name, value, wanted)
        use_vllm = getattr(config, "use_vllm", False)
        use_server = use_vllm and config.vllm_mode == "server"
        if use_server and engine:
            raise refusal("vllm_mode", "server", "colocate, or leave engine out")
        if use_vllm:  # TRL itself must neither start vLLM nor correct for it.
            bound.arguments["args"] = copy.copy(config)
            bound.arguments["args"].use_vllm = False
        super().__init__(*bound.args[1:], **bound.kwargs)
        self._check_data_parallel()
        self._ranks = Ranks(self.accelerator.process_index)
        self.sampling_params = params = self._sampling_params(use_vllm)
        name = self.model.config.name_or_path
        if engine is None and not name:
            raise ModelError(
                "The model was not loaded from a name or a folder. Save it, and load it from there."
            )
        needs_text = bool(params.stop or params.grammar or self.rollout_func)
        # FSDP moves the model only when training starts.
        device = self.accelerator.device if self.is_fsdp_enabled else self.model.device
        threads = engine.kernels.threads if engine else None
        self.engine: Engine | RemoteEngine
        if use_server:
            url = config.vllm_server_base_url or f"http://{config.vllm_server_host}:{config.vllm_server_port}"
            self.engine = RemoteEngine(url, name, needs_text=needs_text, timeout=config.vllm_server_timeout)
            if dtype not in (None, self.engine.dtype):
                raise refusal("dtype", dtype, f"the server's {self.engine.dtype}")
            dtype = self.engine.dtype
        elif dtype is None and engine:
            dtype = engine.model.dtype
        self.policy = ExactPolicy(self.model, dtype, threads=threads)
        self._reference = None
        if self.ref_model is not None:  # Frozen, so that the policy leaves its weights as narrow as they are.
            self.ref_model.requires_grad_(False)
            self._reference = ExactPolicy(self.ref_model, self.policy.dtype, threads=threads)
        if not use_server:
            self.engine = engine or Engine(
                name,
                device=str(device) if device.type == "cuda" else "cpu",
                dtype=self.policy.dtype,
                gpu_memory_utilization=self.args.vllm_gpu_memory_utilization,
                skip_tokenizer_init=not needs_text,
            )
            if self.engine.info.logits_processors:
                raise RequestError(
                    "The engine has logits processors, which cannot be replayed. Load it without."
                )
        routers = self.policy.config.expert_layers.values()
        if self.aux_loss_enabled and all(router.sigmoid for router in routers):
            raise refusal("router_aux_loss_coef", self.router_aux_loss_coef, "0: the model has no such loss")
        self._next_ticket = count(-2, -1)
        # By mode, since an evaluation may come between two steps on one generation.
        self._samples: dict[bool, dict[int, Sample]] = {True: {}, False: {}}
        self._seeds: dict[bool, tuple[int, np.random.Generator]] = {}
        self._synced = (-1, "")  # The step whose weights the sampler holds, and its label for them.
        if not self.is_fsdp_enabled:  # There, only the first rank may have loaded the weights yet.
            self._sync()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Afterwards the engine holds the final weights."""
        output = super().train(*args, **kwargs)
        self._sync()
        return output

    def sample(self, prompts: Sequence[Any]) -> list[Sample]:
        """For a `rollout_func`: one sample per prompt (ids, text or messages), with `sampling_params`."""
        parts = self._ranks.split(prompts, self._step_seeds())
        if not parts:
            return []
        settings = [replace(self.sampling_params, n=part.n, seed=part.seed) for part in parts]
        requests = to_requests([part.prompt for part in parts], settings, self.engine.tokenizer)
        pairs = zip(requests, parts, strict=True)
        requests = [replace(request, sample_index=part.sample_index) for request, part in pairs]
        if isinstance(self.engine, Engine):
            return self.engine.generate(requests)
        return self.engine.generate(requests, label=self._synced[1])

    def rollout_output(self, conversations: Sequence[Sample | Sequence[Sample]]) -> dict[str, Any]:
        """What a `rollout_func` returns, from each row's samples. Each turn must extend the one before."""
        keys = ("prompt_ids", "completion_ids", "logprobs", "env_mask", _TICKETS)
        output: dict[str, Any] = {key: [] for key in keys}
        for conversation in conversations:
            turns = [conversation] if isinstance(conversation, Sample) else conversation
            for earlier, later in pairwise(turns):
                prefix = (*earlier.prompt_token_ids, *earlier.token_ids)
                if tuple(later.prompt_token_ids[: len(prefix)]) != prefix:
                    raise DataError(
                        "A turn's prompt does not begin with the ids of the turn before, and TRL takes one "
                        "sequence per row. Build each prompt from the earlier prompt and output ids."
                    )
            prompt = list(turns[0].prompt_token_ids)
            completion = [*turns[-1].prompt_token_ids[len(prompt) :], *turns[-1].token_ids]
            logprobs, tickets = [0.0] * len(completion), [[-1]] * len(completion)
            for turn in turns:
                start = len(turn.prompt_token_ids) - len(prompt)
                span = slice(start, start + len(turn.token_ids))
                logprobs[span], tickets[span] = turn.logprobs, self._tickets(turn)
            sampled = [int(ticket < -1) for (ticket,) in tickets]
            for key, value in zip(keys, (prompt, completion, logprobs, sampled, tickets), strict=True):
                output[key].append(value)
        return output

    def _check_data_parallel(self) -> None:
        accelerator = self.accelerator
        layout = accelerator.parallelism_config
        if self.is_deepspeed_enabled or (layout and layout.non_data_parallel_size > 1):
            raise RequestError("GRPOTrainer splits only the data over ranks. Use DDP or FSDP2.")
        if self.is_fsdp_enabled and not accelerator.is_fsdp2:
            raise refusal("fsdp_version", 1, "2")
        if self.is_fsdp_enabled and isinstance(accelerator.state.fsdp_plugin.cpu_offload, CPUOffloadPolicy):
            raise refusal("fsdp_offload_params", True, "false: the policy runs where its weights are")

    def _step_seeds(self) -> np.random.Generator:
        training, step = self.model.training, self.state.global_step
        if training not in self._seeds or self._seeds[training][0] != step:
            self._seeds[training] = step, np.random.default_rng([self.args.seed, training, step])
        return self._seeds[training][1]

    def _sampling_params(self, use_vllm: bool) -> SamplingParams:
        settings = {
            "max_tokens": self.max_completion_length,
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
        }
        eos_token_ids = [token for token in self.eos_token_ids if token is not None]
        given = sampling_settings(self.args.generation_kwargs or {}, eos_token_ids)
        if use_vllm and (regex := self.args.vllm_structured_outputs_regex):
            given["grammar"] = Grammar("regex", regex)
        return SamplingParams.from_json(settings | given | {"logprobs_mode": "processed_logprobs"})

    def _tickets(self, sample: Sample) -> list[list[int]]:
        ticket = next(self._next_ticket)
        self._samples[self.model.training][ticket] = sample
        return [[ticket] for _ in sample.token_ids]

    def _sync(self) -> None:
        step = self.state.global_step
        if isinstance(self.engine, Engine):
            self.policy.sync(self.engine, version=str(step))
            self._synced = step, self.engine.info.weight_version
            return
        weights = self.policy.merged_weights()  # On every rank, as it gathers shards.
        self.accelerator.wait_for_everyone()
        label = self.engine.update_weights(weights, str(step)) if self.accelerator.is_main_process else None
        self._synced = step, broadcast_object_list([label])[0]

    def _together(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._ranks.together(self._step_seeds()):
            return function(*args, **kwargs)

    def _tool_call_loop(self, *args: Any, **kwargs: Any) -> Any:
        return self._together(super()._tool_call_loop, *args, **kwargs)

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        self._sync()  # Every time: a checkpoint may have been loaded without the step changing.
        self._samples[self.model.training].clear()
        rollout_func: Any = self.rollout_func
        self.rollout_func: Any = rollout_func and partial(self._together, rollout_func)
        try:
            *before, tickets, extra, images = super()._generate(prompts)
        finally:
            self.rollout_func = rollout_func
        if isinstance(self.engine, Engine):
            device = self.engine.model.device
            if device.name != "cpu" and device.torch_device == self.policy.device:
                self.engine.release_kv()
        if self.rollout_func is not None:
            if _TICKETS not in extra or self.tools:
                raise RequestError(
                    "With a rollout_func, sample with trainer.sample(prompts), run any tools yourself, and "
                    "return trainer.rollout_output(samples), so that masks can be replayed.",
                    "rollout_func",
                )
            tickets = extra.pop(_TICKETS)
        return *before, tickets, extra, images

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: Any, *_: Any, **__: Any
    ) -> tuple[list[Any], list[Any], list[Any]]:
        if images:
            raise RequestError("The engine reads text only. Remove the images.")
        samples = self._together(self.sample, prompt_ids)
        # Copies, which TRL's tool loop extends in place.
        ids, logprobs = [list(s.token_ids) for s in samples], [list(s.logprobs) for s in samples]
        return ids, logprobs, [self._tickets(sample) for sample in samples]

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        *,
        sampling_mask: Tensor,
        compute_aux_loss: bool = False,
        **_: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        policy: Any = self._reference if self._reference and model is self.ref_model else self.policy
        known = {ticket: sample for by_id in self._samples.values() for ticket, sample in by_id.items()}
        logprobs: list[Tensor] = []
        entropies: list[Tensor] = []
        aux_losses: list[Tensor] = []
        size = batch_size or len(input_ids)
        for tickets, ids in zip(sampling_mask[..., 0].split(size), input_ids.split(size), strict=True):
            runs = [[(t, len(list(run))) for t, run in groupby(row) if t < -1] for row in tickets.tolist()]
            rows = [[known[ticket].head(kept) for ticket, kept in row] for row in runs]
            _check_unedited(ids, tickets, [turns[-1] for turns in rows])
            info = self.engine.info if isinstance(self.engine, Engine) else self.engine
            batch = RolloutBatch.from_samples(
                rows, self.sampling_params, packed=True, eos_token_ids=info.eos_token_ids
            ).to(input_ids.device)
            router_logits: list[Tensor] | None = [] if compute_aux_loss else None
            # TRL's entropy bonus, target and quantile are defined over the whole vocabulary.
            forward = partial(policy, batch, router_logits=router_logits, whole_entropy=compute_entropy)
            scores = _through_ddp(model, forward)
            if router_logits:
                per_token = self.model.config.get_text_config().num_experts_per_tok
                aux_losses.append(balancing_loss(router_logits, per_token))
            for values, kept in zip(scores, (logprobs, entropies), strict=True):
                kept.append(
                    values.new_zeros(tickets.shape).masked_scatter(tickets < -1, values[batch.loss_mask])
                )
            # Only the loss asks for entropy, and only before an update can it equal the sampler.
            label = rows[0][0].weight_versions[0].version
            if compute_entropy and (self.state.global_step, label) == self._synced:
                found = mismatch(scores.logprobs, batch)
                metrics = self._metrics["train" if self.model.training else "eval"]
                metrics["trueroll/exact_fraction"].append(found.exact_fraction)
                metrics["trueroll/mean_gap"].append(found.mean_gap)
        aux_loss = torch.stack(aux_losses).mean() if compute_aux_loss else None
        return torch.cat(logprobs), torch.cat(entropies) if compute_entropy else None, aux_loss


def _through_ddp(model: Any, forward: Callable[[], Any]) -> Any:
    """DDP reduces gradients only after its own forward pass, so that is made to run `forward`."""
    model = getattr(model, "_orig_mod", model)  # Inside torch.compile's wrapper.
    if isinstance(model, DistributedDataParallel) and torch.is_grad_enabled():
        return _ForwardRedirection()(model, model.module, forward)
    return forward()


def _check_unedited(input_ids: Tensor, tickets: Tensor, last_turns: Sequence[Sample]) -> None:
    """The policy reads the Samples, so TRL's rows must say the same."""
    for ids, own, turn in zip(input_ids, tickets, last_turns, strict=True):
        expected = [*turn.prompt_token_ids, *turn.token_ids]
        end = len(ids) - len(own) + int((own < -1).nonzero()[-1]) + 1
        if ids[:end][-len(expected) :].tolist() != expected:
            raise DataError(
                "A row's ids differ from those that were sampled. Return what rollout_output gives, "
                "unchanged; to shorten a sample, pass it sample.head(count)."
            )
