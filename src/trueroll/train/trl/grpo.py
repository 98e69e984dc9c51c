"""TRL's GRPOTrainer on the engine and the exact policy."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import trl

from trueroll.collect import Environment
from trueroll.collect.agent import Played
from trueroll.core import DataError, RequestError, Sample
from trueroll.core.errors import needs_tokenizer
from trueroll.core.params import refusal
from trueroll.engine import Engine
from trueroll.train.trl.environments import EnvironmentRollouts, numbered
from trueroll.train.trl.tickets import NO_TICKET
from trueroll.train.trl.trainer import ExactTrainer

_TICKETS = "trueroll_tickets"


class GRPOTrainer(ExactTrainer, trl.GRPOTrainer):
    """Takes TRL's arguments, and `engine`: an Engine of the same architecture, whose weights it replaces.

    By default an engine is loaded from where the model was, onto the model's device. With `use_vllm` and
    `vllm_mode="server"`, a trueroll server samples instead. `dtype` is the arithmetic of both sampler and
    policy. It defaults to that of `engine` or the server, and otherwise to `int16`.

    `env` is an environment as `trueroll collect` takes one, and the data sets' rows are then its tasks. Its
    reward is added to those of `reward_funcs`. A rollout has up to `max_turns` replies, each of up to
    `max_completion_length` tokens.
    """

    def __init__(
        self,
        *args: Any,
        engine: Engine | None = None,
        dtype: str | None = None,
        env: str | type[Environment] | None = None,
        max_turns: int | None = None,
        **kwargs: Any,
    ) -> None:
        arguments = inspect.signature(trl.GRPOTrainer.__init__).bind(self, *args, **kwargs).arguments
        del arguments["self"]
        factory = arguments.get("environment_factory")
        if isinstance(factory, type) and issubclass(factory, Environment):
            raise refusal("environment_factory", factory, "None, and give a trueroll Environment as `env`")
        if env is None and max_turns is not None:
            raise refusal("max_turns", max_turns, "None, or give the `env` whose turns it limits")
        self._environment = None
        if env is not None:
            if engine is not None and getattr(engine, "tokenizer", True) is None:
                raise needs_tokenizer("An environment", "env")
            self._environment = EnvironmentRollouts(env, max_turns, bool(arguments.get("reward_funcs")))
            self._environment.complete_arguments(arguments)
        super().__init__(**arguments, engine=engine, dtype=dtype)
        if env is not None and engine is None:
            self._check_template(getattr(arguments.get("processing_class"), "chat_template", None))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        return super().get_eval_dataloader(numbered(eval_dataset) if self._environment else eval_dataset)

    def rollout_output(self, conversations: Sequence[Sample | Sequence[Sample]]) -> dict[str, Any]:
        """What a `rollout_func` returns, from each row's samples. Each turn must extend the one before."""
        keys = ("prompt_ids", "completion_ids", "logprobs", "env_mask", _TICKETS)
        output: dict[str, Any] = {key: [] for key in keys}
        for conversation in conversations:
            turns = [conversation] if isinstance(conversation, Sample) else conversation
            for earlier, later in pairwise(turns):
                prefix = (*earlier.prompt_token_ids, *earlier.token_ids)
                has_same_ids = tuple(later.prompt_token_ids[: len(prefix)]) == prefix
                earlier_images = tuple(span for span in later.prompt_images if span.start < len(prefix))
                if not has_same_ids or earlier_images != tuple(earlier.prompt_images):
                    raise DataError(
                        "A turn's prompt does not begin with the ids and images of the turn before, and TRL "
                        "takes one sequence per row. Build each prompt from the earlier prompt and output."
                    )
            prompt = list(turns[0].prompt_token_ids)
            completion = [*turns[-1].prompt_token_ids[len(prompt) :], *turns[-1].token_ids]
            logprobs, tickets = [0.0] * len(completion), [[NO_TICKET]] * len(completion)
            for turn in turns:
                start = len(turn.prompt_token_ids) - len(prompt)
                span = slice(start, start + len(turn.token_ids))
                logprobs[span], tickets[span] = turn.logprobs, self._tickets.issue(turn, self.model.training)
            sampled = [int(ticket != NO_TICKET) for (ticket,) in tickets]
            for key, value in zip(keys, (prompt, completion, logprobs, sampled, tickets), strict=True):
                output[key].append(value)
        return output

    def _asks_for_old_logprobs(self) -> bool:
        micro_steps = self.args.steps_per_generation * self.num_iterations
        return self.args.gradient_accumulation_steps % micro_steps != 0

    def _gradient_needs_advantage(self) -> bool:
        return self.beta == 0 and not self._entropy_bonus_enabled

    def _rows_are_independent(self) -> bool:
        # The quantile is that of each micro-batch's own tokens.
        return super()._rows_are_independent() and self.top_entropy_quantile >= 1

    def _loss_is_mean_over_tokens(self) -> bool:
        return self.loss_type == "bnpo"

    def _together(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._sampler.together(self.state.global_step):
            return function(*args, **kwargs)

    def _tool_call_loop(self, *args: Any, **kwargs: Any) -> Any:
        return self._together(super()._tool_call_loop, *args, **kwargs)

    def _check_template(self, given: object) -> None:
        """An environment's messages are rendered by the engine's tokenizer, as they are in `collect`."""
        assert self.engine.tokenizer is not None
        if isinstance(given, str) and given != self.engine.tokenizer.template().source:
            raise RequestError(
                "processing_class has another chat template than the model, and `env` uses the model's. "
                "Save the tokenizer in the model's folder, or give engine=Engine(..., chat_template=FILE).",
                "processing_class",
            )

    def _needs_text(self) -> bool:
        return self._environment is not None

    def _generate_and_score_completions(self, inputs: list[Any]) -> Any:
        if self._environment is not None:
            self._task_rows = inputs
            # TRL wants a prompt, which `reset` has yet to write. The policy reads images from the Samples.
            inputs = [
                {name: value for name, value in row.items() if name not in ("image", "images")}
                | {"prompt": ""}
                for row in inputs
            ]
        return super()._generate_and_score_completions(inputs)

    def _group_size(self) -> int:
        return int(self.num_generations if self.model.training else self.num_generations_eval)

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        rewards = super()._calculate_rewards(*args, **kwargs)
        if self._environment is None:
            return rewards
        return self._environment.without_unscored(rewards, self._group_size())

    def _generate_in_environment(
        self, environment: EnvironmentRollouts, prompts: list[Any]
    ) -> tuple[Any, ...]:
        """Fills in `prompts`, which TRL goes on to give the reward functions and the log."""
        played: list[Played] = []

        def rollout_func(*_: Any) -> dict[str, Any]:
            played[:] = environment.play(
                self._task_rows,
                self._sampler,
                self.sampling_params,
                first_place=self.accelerator.process_index * len(prompts),
                group_size=self._group_size(),
                seed=self._sampler.shared_seed(self.state.global_step),
                template_variables=self.chat_template_kwargs,
            )
            conversations = [[reply.sample for reply in rollout.replies] for rollout in played]
            self._sampler.note_drawn([sample for turns in conversations for sample in turns])
            return self.rollout_output(conversations) | environment.reward_columns(played)

        self.rollout_func: Any = rollout_func
        try:
            prompt_ids, completion_ids, mask, _, logprobs, _, extra, images = super()._generate(prompts)
        finally:
            self.rollout_func = None
        prompts[:] = [rollout.prompt for rollout in played]
        completions = [rollout.completion for rollout in played]
        return prompt_ids, completion_ids, mask, completions, logprobs, extra.pop(_TICKETS), extra, images

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        if self._environment is not None:
            return self._generate_in_environment(self._environment, prompts)
        rollout_func: Any = self.rollout_func
        self.rollout_func = rollout_func and partial(self._together, rollout_func)
        try:
            *before, tickets, extra, images = super()._generate(prompts)
        finally:
            self.rollout_func = rollout_func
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
        samples, tickets = self._sample_turn(prompt_ids, images)
        # Copies, which TRL's tool loop extends in place.
        return [list(s.token_ids) for s in samples], [list(s.logprobs) for s in samples], tickets
