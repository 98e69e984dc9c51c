"""The one form of a chat call, to which the three chat protocols and the collector's tasks are translated."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from trueroll.core.errors import RequestError
from trueroll.core.items import Json
from trueroll.core.params import Grammar, refusal

ToolMode = Literal["auto", "none", "required"]


@dataclass(frozen=True, kw_only=True)
class ModelCall:
    messages: Sequence[Any]  # In chat's form, with NeMo Gym's token fields where the client sent them.
    tools: Sequence[Json] = ()  # In chat's form.
    tool_mode: ToolMode = "auto"
    tool_names: Collection[str] | None = None  # Under "required": the tools to choose from. None is all.
    parallel_tool_calls: bool = True
    strict_tools: bool = False
    answer_format: Grammar | None = None  # For an answer that is not a tool call.
    template_variables: Json = field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # None: unless the final message is continued.
    thinking_budget: int | None = None

    # For the server alone.
    include_reasoning: bool = True
    deferred_tools: Collection[str] = ()  # Those of `tools` that only a tool's result tells the model of.
    warnings: Sequence[str] = ()  # What the protocol has left out.
    prompt_ids: Sequence[int] | None = None  # In place of the rendered messages.
    episode: str | None = None
    overrides: Json = field(default_factory=dict)  # Arguments of SamplingFields.to_params.

    @property
    def listed_tools(self) -> list[Json]:
        """Those that the chat template is given."""
        return [tool for tool in self.tools if tool["function"]["name"] not in self.deferred_tools]

    def forced_tools(self) -> list[Json]:
        """The tools of which one must be called. Empty if the model may answer in text."""
        if self.tool_mode != "required":
            return []
        by_name = {tool["function"]["name"]: tool for tool in self.tools}
        names = by_name.keys() if self.tool_names is None else self.tool_names
        if not names:
            raise RequestError("tool_choice demands a call, but of no tool; add tools.", "tool_choice")
        if unknown := [name for name in names if name not in by_name]:
            raise refusal("tool_choice", unknown[0], "the name of one of the request's tools")
        return [by_name[name] for name in names]

    def template_options(self) -> Json:
        """Keyword arguments of `Tokenizer.conversation`, and also fields of vLLM's chat route."""
        generate = self.add_generation_prompt
        return {
            "chat_template_kwargs": self.template_variables or None,
            "continue_final_message": self.continue_final_message,
            "add_generation_prompt": not self.continue_final_message if generate is None else generate,
        }
