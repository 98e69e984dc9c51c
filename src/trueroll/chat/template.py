"""One chat template: messages to text. What a template accepts is found by trying it, never by its name."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from trueroll.chat.calls import shown_id
from trueroll.chat.codec import ESCAPE
from trueroll.chat.folding import SYSTEM_ROLES, fold_system
from trueroll.chat.images import STAND_IN, move_result_images
from trueroll.chat.markers import escaper
from trueroll.chat.renderer import TemplateError, render
from trueroll.chat.vocabulary import Escaper, Vocabulary, any_of
from trueroll.core import ModelError, RequestError
from trueroll.core.messages import Message, ToolCall, Tools, text_part

# Stand-ins for text whose place in a render is wanted. No client can know them.
MARK, OTHER_MARK, _END_MARK = (f"m{secrets.token_hex(12)}" for _ in range(3))
_REMOVAL = re.compile(r"""replace\(\s*(['"])([^'"]+)\1\s*,\s*(?:''|"")""")


class TemplateRefusedError(RequestError):
    """The template's own answer to these messages. One that runs past a limit has given none."""

    def __init__(self, cause: Exception) -> None:
        reason = str(cause).replace(ESCAPE, "")[:300] or type(cause).__name__
        super().__init__(f"The chat template refused these messages: {reason}", "messages")


def probe_tools(name: str = "f") -> list[dict[str, Any]]:
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
    return [{"type": "function", "function": {"name": name, "description": "d", "parameters": parameters}}]


def user(text: str = "u") -> Message:
    return Message("user", (text,))


def tool_exchange(number: int = 0, result: str = "r") -> list[Message]:
    call = ToolCall(f"call{number:05d}", "f", '{"x": "y"}')
    return [Message("assistant", tool_calls=(call,)), Message("tool", (result,), tool_call_id=call.id)]


class ChatTemplate:
    def __init__(
        self,
        source: str,
        vocabulary: Vocabulary,
        parse_control_tokens: bool,
        own_renderer: Callable[..., str] | None = None,
        placeholders: Sequence[str] = (),
    ) -> None:
        """`own_renderer` is an apply_chat_template from the model's own, trusted code.

        `placeholders` spell the tokens that stand for an image and, after it, a video.
        """
        self._placeholders = placeholders
        self.escape_placeholders = Escaper(placeholders)
        self.source = source
        self.vocabulary = vocabulary
        self._parse_control_tokens = parse_control_tokens
        self._own_renderer = own_renderer
        try:
            render(source, None)
        except TemplateError as error:
            raise ModelError(
                f"The chat template is not valid Jinja: {error}. Repair it or give --chat-template."
            ) from None

    def render(
        self,
        messages: Sequence[Message],
        tools: Tools = None,
        variables: Mapping[str, Any] | None = None,
        generate: bool = True,
        has_images: bool = False,
    ) -> str:
        """Text for `Vocabulary.encode`: control tokens in user and tool text are escaped.

        `has_images` is said of the whole conversation. No text in it then becomes a placeholder, in any role.
        """
        if self.folds_system(messages):
            messages = fold_system(messages)
        if has_images and self.moves_images(messages):
            messages = move_result_images(messages)
        shown = [self._shown(message, bool(tools)) for message in messages]
        if has_images:
            shown, tools, variables = _map_texts(self.escape_placeholders, [shown, tools, variables])
        return self._run(shown, tools, variables, generate)

    def moves_images(self, messages: Sequence[Message]) -> bool:
        """Whether a tool's result has an image, and the template would not show it there."""
        in_results = any(message.role == "tool" and message.images for message in messages)
        return in_results and not self._shows_result_images

    @cached_property
    def _shows_result_images(self) -> bool:
        call, result = tool_exchange()
        messages = (user(), call, result._replace(parts=(MARK, STAND_IN)))
        text = self._probe(*map(self._shown, messages))
        return MARK in text and text.count(self._placeholders[0]) == 1

    def folds_system(self, messages: Sequence[Message]) -> bool:
        """Whether a system message comes after the first message, and the template would not show it."""
        late = [index for index, message in enumerate(messages) if index and message.role in SYSTEM_ROLES]
        if not late:
            return False
        all_leading = late[-1] == len(late) and messages[0].role in SYSTEM_ROLES
        return not (self._shows_second_system if all_leading else self._shows_late_system)

    @cached_property
    def _shows_second_system(self) -> bool:
        messages = (Message("system", (MARK,)), Message("system", (OTHER_MARK,)), user())
        text = self._probe(*map(self._shown, messages))
        return MARK in text and OTHER_MARK in text

    @cached_property
    def _shows_late_system(self) -> bool:
        """In its place: one that is moved to the top would change the prompts of earlier turns."""
        messages = (user(MARK), Message("system", (OTHER_MARK,)), Message("assistant", ("a",)), user())
        return OTHER_MARK in self._probe(*map(self._shown, messages)).partition(MARK)[2]

    def try_render(self, messages: Sequence[Message], tools: Tools = None, generate: bool = True) -> str:
        """Empty if the template refuses the conversation."""
        try:
            return self.render(messages, tools, generate=generate)
        except TemplateRefusedError:
            return ""

    @cached_property
    def ignores_tools(self) -> bool:
        text = self.try_render([user()], probe_tools(MARK))
        return bool(text) and MARK not in text

    @cached_property
    def ignores_tool_results(self) -> bool:
        text = self.try_render([user(), *tool_exchange(result=MARK)], probe_tools())
        return bool(text) and MARK not in text

    @cached_property
    def shows_reasoning(self) -> bool:
        call, result = tool_exchange()
        reply = Message("assistant", ("a",), MARK)
        return any(
            MARK in self.try_render([user(), *turns], tools, generate=False)
            for turns, tools in (([reply], None), ([call._replace(reasoning=MARK), result], probe_tools()))
        )

    def _run(self, shown: list[dict[str, Any]], tools: Tools, variables: Any, generate: bool) -> str:
        context = {"documents": None, **(variables or {}), "tools": tools, "add_generation_prompt": generate}
        if self._own_renderer is not None:
            try:
                return self._own_renderer(
                    shown, **context | {"chat_template": self.source, "tokenize": False}
                )
            except Exception as error:  # A template can raise whatever Python's operators do.
                raise TemplateRefusedError(error) from None
        try:
            return render(self.source, {**self.vocabulary.named_tokens, **context, "messages": shown})
        except TemplateError as error:
            raise TemplateRefusedError(error) from None

    def _shown(self, message: Message, has_tools: bool = False) -> dict[str, Any]:
        """The message as this template expects it."""
        role = "system" if message.role == "developer" and not self._knows_developer else message.role
        guarded = role in ("user", "tool") and not self._parse_control_tokens
        escape: Callable[[str], str] = partial(self._escape, role, has_tools) if guarded else str
        content: Any
        if self._needs_parts or message.images or (len(message.parts) > 1 and self._reads_parts):
            content = [
                text_part(escape(part)) if isinstance(part, str) else {"type": "image"}
                for part in message.parts or ("",)
            ]
        else:
            content = escape(message.content)
        shown = {"role": role, "content": content}
        if message.reasoning:
            shown |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning)
        if message.tool_calls:
            shown["tool_calls"] = [self._shown_call(call) for call in message.tool_calls]
        if message.tool_call_id:
            shown["tool_call_id"] = escape(shown_id(message.tool_call_id))
        if message.name:
            shown["name"] = escape(message.name)
        return shown

    def _escape(self, role: str, has_tools: bool, text: str) -> str:
        if self._removed:  # What stands on its two sides must not join up.
            text = self._removed.sub(lambda found: ESCAPE * bool(found.start()) + found[0], text)
        return escaper(self.vocabulary, self.source, role, has_tools)(text)

    @cached_property
    def _removed(self) -> re.Pattern[str] | None:
        """Words that the template takes out of a text, such as /no_think, with the spaces before them."""
        words = {found[2] for found in _REMOVAL.finditer(self.source)}
        return re.compile(rf"(?<!\s)\s*+(?:{any_of(words).pattern})") if words else None

    def _shown_call(self, call: ToolCall, as_text: bool | None = None) -> dict[str, Any]:
        shown = call.to_json()
        if not (self._needs_argument_text if as_text is None else as_text):
            shown["function"]["arguments"] = call.parsed_arguments()
        shown["id"] = shown_id(call.id)
        if not call.id:
            del shown["id"]
        return shown

    def _probe(self, *shown: dict[str, Any]) -> str:
        try:
            return self._run(list(shown), None, None, True)
        except TemplateRefusedError:
            return ""

    @cached_property
    def _needs_parts(self) -> bool:
        return MARK not in self._probe({"role": "user", "content": MARK}) and self._reads_parts

    @cached_property
    def _reads_parts(self) -> bool:
        text = self._probe({"role": "user", "content": [{"type": "text", "text": MARK, "x": OTHER_MARK}]})
        return MARK in text and OTHER_MARK not in text  # Not merely the list, printed.

    @cached_property
    def _knows_developer(self) -> bool:
        return "developer" in self.source and MARK in self._probe(
            {"role": "developer", "content": MARK}, self._shown(user())
        )

    @cached_property
    def _needs_argument_text(self) -> bool:
        """Most templates want arguments as an object; some join them to a string."""
        call = ToolCall("call00000", "f", f'{{"x": "{MARK}"}}')
        reply = self._shown(Message("assistant"))
        as_object, as_text = (
            MARK in self._probe(self._shown(user()), reply | {"tool_calls": [self._shown_call(call, form)]})
            for form in (False, True)
        )
        return as_text and not as_object


def _map_texts(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_map_texts(change, key): _map_texts(change, entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(change, entry) for entry in value]
    return change(value) if isinstance(value, str) else value


@dataclass(frozen=True)
class Conversation:
    """All that a prompt is rendered from."""

    template: ChatTemplate
    messages: Sequence[Message]
    tools: Tools = None
    variables: Mapping[str, Any] | None = None
    generate: bool = True  # End with the header of a new assistant turn.
    continue_final: bool = False  # End inside the last message.
    warnings: tuple[str, ...] = ()
    has_images: bool = False

    def text(self, messages: Sequence[Message] | None = None) -> str:
        """The render, or that of other messages under the same settings."""
        messages = self.messages if messages is None else messages

        def rendered(shown: Sequence[Message], generate: bool) -> str:
            return self.template.render(shown, self.tools, self.variables, generate, self.has_images)

        if not self.continue_final:
            return rendered(messages, self.generate)
        *earlier, last = messages[-1].parts or ("",)
        ending = (f"{last}{_END_MARK} ",) if isinstance(last, str) else (last, f"{_END_MARK} ")
        marked = [*messages[:-1], messages[-1]._replace(parts=(*earlier, *ending))]
        text, found, rest = rendered(marked, generate=False).rpartition(_END_MARK)
        if not found:
            raise RequestError(
                "The chat template leaves out the last message, so it cannot be continued.",
                "continue_final_message",
            )
        template_trims = not rest.startswith(" ")
        return text.rstrip() if template_trims else text
