"""What the bodies of chat, Responses and Anthropic's Messages have in common."""

from abc import abstractmethod
from typing import Any, ClassVar

from trueroll.core import Candidate, RequestError, Sample
from trueroll.core.call import ModelCall
from trueroll.core.params import refusal
from trueroll.core.parts import holds_image
from trueroll.protocols import vllm
from trueroll.protocols.openai import Context, TextRequest, Writer
from trueroll.protocols.routing import gym_experts
from trueroll.protocols.sampling import USE_THE_MODELS_SETTINGS
from trueroll.protocols.wire import Json, wire_logprob, wire_logprobs


class ConversationRequest(TextRequest):
    """The body of any of the three chat protocols."""

    chat_template_kwargs: Json = {}
    required_prefix_token_ids: list[int] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    include_reasoning: bool = True
    mm_processor_kwargs: Json = {}
    media_io_kwargs: Json = {}

    id_prefix: ClassVar[str]
    history_field: ClassVar[str] = "messages"
    refused: ClassVar = {
        "chat_template": "a request cannot name code: start the server with --chat-template",
        "add_special_tokens": "the chat template writes the special tokens",
        "moderation": "filter the text yourself",
    }

    @abstractmethod
    def to_call(self) -> ModelCall: ...

    @abstractmethod
    def writer(self, context: Context) -> Writer: ...

    def check_image_settings(self, call: ModelCall) -> None:
        """They have no effect on text, and some clients send them with every request."""
        for name in ("mm_processor_kwargs", "media_io_kwargs"):
            if getattr(self, name) and any(map(holds_image, call.messages)):
                raise RequestError(f"{name} is not supported; {USE_THE_MODELS_SETTINGS}.", name)

    def template_variables(self, effort: str | None, **hints: Any) -> Json:
        """Reasoning effort and its like are for the template to act on. The request's own variables win."""
        if effort is not None:
            hints = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | _given(hints)
        return _given(hints) | self.chat_template_kwargs

    def output_limit(self, name: str, value: int | None) -> int | None:
        """`value` is the protocol's own field, which wins over max_tokens."""
        name, value = ("max_tokens", self.max_tokens) if value is None else (name, value)
        if value is not None and value < 1:
            raise refusal(name, value, "at least 1")
        return value

    def require_one_sample(self) -> None:
        """For the protocols whose reply has no list of choices."""
        if self.n != 1:
            raise refusal("n", self.n, "1, or use /v1/chat/completions")
        if self.prompt_logprobs is not None:
            raise refusal("prompt_logprobs", self.prompt_logprobs, "null, or use /v1/chat/completions")

    def token_fields(self, whole: Sample) -> Json:
        """What NeMo Gym reads from a message, and sends back on it."""
        if not self.wants_ids:
            return {}
        return {
            "prompt_token_ids": whole.prompt_token_ids,
            "generation_token_ids": whole.token_ids,
            "generation_log_probs": wire_logprobs(whole.logprobs),
        } | _given({"routed_experts": gym_experts(whole, self.routed_experts_prompt_start)})

    def logprob_entries(self, piece: Sample, context: Context) -> list[Json]:
        """One per id. As in vLLM, the k alternatives begin with the sampled token."""
        count = context.requests[0].params.logprobs
        spell = context.token_bytes
        assert spell and count is not None

        def entry(candidate: Candidate) -> Json:
            token, data = candidate.token_id, spell(candidate.token_id)
            name = f"token_id:{token}" if self.return_tokens_as_token_ids else data.decode(errors="replace")
            logprob = wire_logprob(candidate.logprob)
            return {"token": name, "logprob": logprob, "bytes": list(data), "token_id": token}

        entries = []
        for scores in piece.alternatives or ():
            shown = vllm.chosen_first(scores)[: None if count < 0 or scores.named else count]
            entries.append(entry(scores.chosen) | {"top_logprobs": list(map(entry, shown))})
        return entries


def check_callers(allowed_callers: Any) -> None:
    """The model would call a tool that only a hosted program may call."""
    if isinstance(allowed_callers, list) and "direct" not in allowed_callers:
        raise refusal("allowed_callers", allowed_callers, 'a list that has "direct"')


def _given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
