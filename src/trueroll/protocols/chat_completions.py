"""OpenAI's /v1/chat/completions, with vLLM's token extensions and NeMo Gym's token fields."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field

from trueroll.core import RequestError, Sample
from trueroll.core.call import ModelCall, ToolMode
from trueroll.core.items import function_of, to_chat_tools
from trueroll.core.messages import REFUSED_ON_A_MESSAGE
from trueroll.core.params import refusal
from trueroll.protocols import vllm
from trueroll.protocols.billing import without_billing_line
from trueroll.protocols.conversation import ConversationRequest, check_callers
from trueroll.protocols.openai import ChoicesRequest, ChoicesWriter, Context, ParsedPiece
from trueroll.protocols.wire import Json, MessageList, Name, Wire, wire_logprob

# Clients read one key or the other.
_KEYS = {"content": ("content",), "reasoning": ("reasoning", "reasoning_content")}
# Only SGLang's clients ask for meta_info, and they expect the numbers of its /generate.
_AS_SGLANG = {"convention": "sglang", "logprobs_mode": "unfiltered_logprobs"}


class ToolChoice(Wire):
    """Chat nests the name and the allowed tools one level deeper than Responses does."""

    type: Literal["function", "allowed_tools"] = "function"
    name: str | None = None
    function: "ToolChoice | None" = None
    mode: Literal["auto", "required"] = "required"
    tools: "list[ToolChoice]" = []
    allowed_tools: "ToolChoice | None" = None

    def names(self) -> list[str]:
        inner = self.function or self.allowed_tools or self
        if inner.mode == "auto":
            raise refusal("tool_choice.mode", "auto", "required, or send only the allowed tools")
        return [inner.name] if inner.name else [name for tool in inner.tools for name in tool.names()]


class ToolFields(Wire):
    tools: list[Json] = []
    tool_choice: ToolMode | ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def tool_options(self, functions: Sequence[Json]) -> Json:
        """Fields of ModelCall."""
        choice = self.tool_choice
        tools = to_chat_tools(functions)
        for given, tool in zip(functions, tools, strict=True):
            check_callers(function_of(given).get("allowed_callers"))
            if given.get("defer_loading"):  # As in vLLM, the template finds it in the function.
                tool["function"]["defer_loading"] = True
        return {
            "tools": tools,
            "strict_tools": any(function_of(tool).get("strict") for tool in functions),
            "tool_mode": choice if isinstance(choice, str) else "required",
            "tool_names": None if isinstance(choice, str) else choice.names(),
            # A named function is called once.
            "parallel_tool_calls": self.parallel_tool_calls and getattr(choice, "type", "") != "function",
        }


class _ConversationParams(Wire):
    conversation_id: Name | None = None


class _ThinkingOptions(Wire):
    type: Literal["enabled", "adaptive", "disabled"] = "enabled"
    effort: str | None = None
    budget_tokens: int | None = None
    clear_thinking: bool | None = None  # GLM's templates read it.


class _ReasoningOptions(Wire):
    effort: str | None = Field(default=None, validation_alias=AliasChoices("effort", "reasoning_effort"))
    enabled: bool | None = Field(default=None, validation_alias=AliasChoices("enabled", "enable"))

    refused: ClassVar = {"max_tokens": "use thinking.budget_tokens", "exclude": "use include_reasoning"}


class ChatRequest(ConversationRequest, ChoicesRequest, ToolFields):
    messages: MessageList[Json] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    reasoning_effort: str | None = None
    verbosity: str | None = None
    thinking: _ThinkingOptions | None = None  # SGLang's.
    reasoning: _ReasoningOptions = _ReasoningOptions()  # SGLang's.
    separate_reasoning: Literal[True] = True  # SGLang's. Reasoning always has its own field here.
    documents: list[Json] | None = None
    input_ids: list[int] | None = None  # SGLang's: the prompt, in place of the rendered messages.
    return_meta_info: bool = False  # SGLang's.
    modalities: list[Literal["text"]] = []
    conversation_params: _ConversationParams = _ConversationParams()

    id_prefix: ClassVar = "chatcmpl-"
    refused: ClassVar = {
        **dict.fromkeys(("input_ids", "return_meta_info"), ""),
        "functions": "use tools",
        "function_call": "use tool_choice",
        "echo": "use /v1/completions",
        "task": REFUSED_ON_A_MESSAGE["task"],
        "web_search_options": "give the model a function tool that searches",
    }

    def request_options(self) -> Json:
        options = super().request_options()
        if self.return_meta_info:  # The client is SGLang's, where a higher priority goes first.
            options["priority"] = -self.priority
        return options

    def to_call(self) -> ModelCall:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs; set logprobs to true.", "top_logprobs")
        if self.return_meta_info and self.stream:
            raise refusal("return_meta_info", True, "false in a stream")
        if self.input_ids is not None and self.nvext.token_data is not None:
            raise RequestError("input_ids and nvext.token_data both give the prompt; send one.", "input_ids")
        self.nvext.check(self.n)
        thinking = self.thinking or _ThinkingOptions()
        return ModelCall(
            messages=without_billing_line(self.messages),
            **self.tool_options(self.tools),
            answer_format=self.response_format.to_grammar(),
            template_variables=self.template_variables(
                thinking.effort or self.reasoning.effort or self.reasoning_effort,
                enable_thinking=thinking.type != "disabled" if self.thinking else self.reasoning.enabled,
                thinking_budget=thinking.budget_tokens,
                clear_thinking=thinking.clear_thinking,
                verbosity=self.verbosity,
                documents=self.documents,
            ),
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt,
            include_reasoning=self.include_reasoning,
            thinking_budget=thinking.budget_tokens,
            prompt_ids=self.nvext.token_data if self.input_ids is None else self.input_ids,
            episode=self.conversation_params.conversation_id,
            overrides=self.overrides(self.top_logprobs if self.logprobs else None)
            | {"max_tokens": self.output_limit("max_completion_tokens", self.max_completion_tokens)}
            | (_AS_SGLANG if self.return_meta_info else {}),
        )

    def writer(self, context: Context) -> "ChatWriter":
        return ChatWriter(self, context)


@dataclass
class ChatWriter(ChoicesWriter):
    reply_object, chunk_object = "chat.completion", "chat.completion.chunk"

    body: ChatRequest
    _begun: bool = False
    _calls: Counter[int] = field(default_factory=Counter)

    def events(self, parsed: ParsedPiece) -> Iterator[Json]:
        if not self._begun:  # Every choice opens at once: OpenAI's client expects to meet them in order.
            self._begun = True
            opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
            for index in range(self.body.n):
                chunk = self.envelope(self.chunk_object, [{"index": index} | opening])
                yield chunk if index else chunk | self._prompt_fields(parsed)
        yield from super().events(parsed)

    def top_level(self, parsed: ParsedPiece, streaming: bool) -> Json:
        return super().top_level(parsed, streaming) | ({} if streaming else self._prompt_fields(parsed))

    def choice(self, parsed: ParsedPiece, streaming: bool) -> Json:
        body, piece = self.body, parsed.piece
        scored = self.context.requests[0].params.logprobs is not None
        fields: Json = {
            "logprobs": {"content": body.logprob_entries(piece, self.context)} if scored else None
        }
        message = self._delta(parsed) if streaming else self._message(parsed)
        if parsed.whole and parsed.message:
            message |= body.token_fields(parsed.whole)
            fields["episode"] = parsed.episode
            if piece.finish_reason == "abort":  # NeMo Gym fails a rollout on a reason that OpenAI lacks.
                fields |= {"finish_reason": "length", "stop_reason": "abort"}
            elif piece.finish_reason == "stop" and parsed.message.get("tool_calls"):
                fields["finish_reason"] = "tool_calls"
            if body.return_meta_info:  # SGLang's client: it knows "abort", and takes no null content.
                fields["meta_info"] = self._meta_info(parsed.whole, scored)
                message["content"] = message["content"] or ""
                if piece.finish_reason == "abort":
                    fields["finish_reason"] = "abort"
        return fields | {"delta" if streaming else "message": message}

    def _meta_info(self, whole: Sample, scored: bool) -> Json:
        """The token fields of SGLang's /generate."""
        meta: Json = {
            "prompt_tokens": len(whole.prompt_token_ids),
            "completion_tokens": len(whole.token_ids),
            "cached_tokens": whole.cached_tokens,
            "weight_versions": vllm.weight_spans(whole.weight_versions),
        }
        if whole.weight_versions:
            meta["weight_version"] = whole.weight_versions[-1].version
        if scored:
            pairs = zip(whole.logprobs, whole.token_ids, strict=True)
            meta["output_token_logprobs"] = [[wire_logprob(logprob), token, None] for logprob, token in pairs]
        if whole.routed_experts is not None:
            meta["routed_experts"] = whole.routed_experts_as("int32")
        return meta

    def _prompt_fields(self, parsed: ParsedPiece) -> Json:
        return {
            "prompt_token_ids": parsed.piece.prompt_token_ids if self.body.return_token_ids else None,
            "prompt_logprobs": vllm.prompt_logprobs(parsed.piece, self.context.token_text),
        }

    def _message(self, parsed: ParsedPiece) -> Json:
        assert parsed.message
        absent = dict.fromkeys(("content", "refusal", "annotations", "audio", "function_call"))
        return absent | parsed.message | {"reasoning": parsed.message.get("reasoning_content")}

    def _delta(self, parsed: ParsedPiece) -> Json:
        delta: dict[str, Any] = {}
        for kind, text, call in parsed.deltas:
            if call is None:
                delta |= dict.fromkeys(_KEYS[kind], delta.get(kind, "") + text)
            else:
                index = self._calls[parsed.piece.index]
                delta.setdefault("tool_calls", []).append({"index": index} | call.to_json())
                self._calls[parsed.piece.index] += 1
        return delta
