"""One chat turn, for the server and the collector alike: a call becomes a Request, and samples messages."""

from dataclasses import replace
from typing import Any

from trueroll.chat import ReplyParser, Tokenizer, call_grammar
from trueroll.chat.forcing import allows_reasoning
from trueroll.chat.notations import has_unknown_notation
from trueroll.chat.warnings import WARNINGS
from trueroll.core import BackendInfo, Grammar, Request, RequestError, SamplingParams
from trueroll.core.call import ModelCall
from trueroll.core.items import Json
from trueroll.core.messages import read_messages
from trueroll.core.token_ids import PromptIds


class ChatTurn:
    """The caller brings the prompt's ids, since only it knows which earlier turn they go on from."""

    def __init__(
        self, call: ModelCall, params: SamplingParams, tokenizer: Tokenizer, info: BackendInfo
    ) -> None:
        self._call, self._tokenizer, self._info = call, tokenizer, info
        self.warnings = list(call.warnings)  # What the call asks for, and will not get.
        # Unless the call says how top_p and top_k combine, they mean what they do to the backend.
        self._params = params.with_settings(convention=call.overrides.get("convention", info.convention))
        self._forced = call.forced_tools()
        if (self._forced or call.answer_format) and params.grammar:
            raise RequestError(
                "structured_outputs and the response format each constrain the output; keep one.",
                "structured_outputs",
            )
        if call.strict_tools and call.tool_mode == "auto" and not (call.answer_format or params.grammar):
            self.warnings.append("strict_not_enforced")

    def request(self, prompt_ids: PromptIds, prefix_length: int, **options: Any) -> Request:
        """The first `prefix_length` ids were kept from earlier turns. `options` are fields of Request."""
        self._check_calls_can_be_read()
        if self._info.chat_only and self._call.prompt_ids is None:
            options["conversation"] = self._conversation(prompt_ids[:prefix_length])
        grammar = self._grammar(prompt_ids)
        params = replace(self._params, grammar=grammar) if grammar else self._params
        params = self._with_thinking_budget(params)
        self._tokenizer.log_once(self.warnings)
        return Request(prompt_ids, params, **options)

    def parser(self, request: Request) -> ReplyParser:
        """For one of the request's samples."""
        tools = None if self._call.tool_mode == "none" else self._call.tools
        return ReplyParser(self._tokenizer, request, tools, self._call.parallel_tool_calls)

    def _check_calls_can_be_read(self) -> None:
        """A call that came back as text would look like an answer. A grammar writes calls that we read."""
        call, tokenizer = self._call, self._tokenizer
        if not call.tools or call.tool_mode != "auto" or call.answer_format or tokenizer.response_template:
            return
        if has_unknown_notation(tokenizer.template(call.tools)):
            raise RequestError(
                f"{WARNINGS['calls_not_parsed']} To read the calls from the text yourself, set tool_choice "
                "to none.",
                "tools",
            )

    def _grammar(self, prompt_ids: PromptIds) -> Grammar | None:
        call, parallel = self._call, self._call.parallel_tool_calls
        if self._forced:
            return call_grammar(self._tokenizer, self._forced, parallel, prompt_ids=prompt_ids)
        if call.answer_format and call.tools and call.tool_mode == "auto":  # Either a call or an answer.
            return call_grammar(self._tokenizer, call.tools, parallel, call.answer_format, prompt_ids)
        return call.answer_format

    def _with_thinking_budget(self, params: SamplingParams) -> SamplingParams:
        budget = self._call.thinking_budget
        if budget is None or (params.grammar and not allows_reasoning(params.grammar)):
            return params
        if not self._info.enforces_thinking_budget:
            self.warnings.append("thinking_budget_not_enforced")
            return params
        return replace(params, extra_args={"thinking_budget": budget, **(params.extra_args or {})})

    def _conversation(self, prefix: tuple[int, ...]) -> Json:
        """What a chat-only upstream needs to make the same prompt."""
        messages = []
        for message in read_messages(self._call.messages):
            messages.append(message.to_json())
            if len(message.parts) > 1:  # Some templates join parts in a way of their own.
                messages[-1]["content"] = message.listed_content()
        return self._call.template_options() | {
            "messages": messages,
            "tools": self._call.listed_tools or None,
            "required_prefix_token_ids": list(prefix) or None,
        }
