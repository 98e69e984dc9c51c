"""The notations in which models write tool calls, and which of them a chat template uses.

transformers' response templates cannot stand in for these. Few tokenizers carry one, they give no grammar,
they cut a value at the first closing tag that it spells, and they need transformers imported.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from trueroll.chat.calls import Call, delimited_calls, json_calls, open_strings
from trueroll.chat.codec import MARKER
from trueroll.chat.harmony import speaks_harmony
from trueroll.chat.tags import Tags
from trueroll.chat.template import MARK, OTHER_MARK, ChatTemplate, probe_tools, user
from trueroll.core.messages import Message, ToolCall, Tools

_JSON_START = re.compile(r"\s*[{\[]")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a template writes calls: `start`, then for each `head`, its arguments and `tail`, then `end`.

    NAME stands for the tool's name, INDEX for a number, KEY for an argument's name, and STRING for whether
    its value is a string.
    """

    start: str = ""
    head: str
    tail: str = ""
    between: str | None = ""  # None: one call a turn.
    end: str = ""

    # For arguments that are not one JSON object.
    before_value: str = ""
    after_value: str = ""
    no_arguments: str = ""


@dataclass(frozen=True, kw_only=True)
class Notation:
    opener: str
    closer: str | None  # None: calls run to the end of the reply.
    parse: Callable[[str, Tools], list[Call]]  # What stands between the two. Raises ValueError.
    layout: Layout
    tags: Tags | None = None
    bare: bool = False  # A reply that begins with a brace is a call, too.
    short_ids: bool = False
    needs_closer: bool = False  # Nothing else tells a whole call from one that was cut off.
    inner: tuple[str, ...] = ()  # Markers that the layout lacks.

    @property
    def markers(self) -> list[str]:
        texts = [text for text in vars(self.layout).values() if text]
        return [self.opener, *self.inner, *MARKER.findall(" ".join(texts))]

    def open_values(self, body: str, start: int, end: int, before: int) -> int:
        """How many strings or tags of a call are open at `end`, if `before` were open at `start`."""
        if self.tags and not _JSON_START.match(body):
            return self.tags.open_values(body[start:end], before)
        return open_strings(body[start:end], before)


_PARAMETERS = Tags(r"<parameter=(?P<key>[^<>\n]+)>", "</parameter>", "</function>", padded=True)
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_ARG_VALUES = Tags(r"<arg_key>(?P<key>[^<>\n]+)</arg_key>\s*<arg_value>", "</arg_value>")
_GLM_CALL = re.compile(r"\s*([\w.:/\-]+)(.*)", re.DOTALL)


def _tool_call(pattern: re.Pattern[str], tags: Tags, text: str, tools: Tools) -> list[Call]:
    """Whatever its template says, a model may put JSON inside <tool_call>."""
    if _JSON_START.match(text):
        return json_calls(text)
    if not (call := pattern.fullmatch(text)):
        raise ValueError("neither JSON nor a function")
    return [tags.call(call[1], call[2], tools)]


HERMES = Notation(
    opener="<tool_call>",
    closer="</tool_call>",
    parse=partial(_tool_call, _FUNCTION, _PARAMETERS),
    tags=_PARAMETERS,
    layout=Layout(head='<tool_call>\n{"name": "NAME", "arguments": ', tail="}\n</tool_call>", between="\n"),
)
QWEN_CODER = replace(
    HERMES,
    layout=Layout(
        head="<tool_call>\n<function=NAME>\n",
        before_value="<parameter=KEY>\n",
        after_value="\n</parameter>\n",
        tail="</function>\n</tool_call>",
        between="\n",
    ),
)
LLAMA = Notation(
    opener="<|python_tag|>",
    closer=None,
    parse=partial(json_calls, need_arguments=True),
    bare=True,
    layout=Layout(head='{"name": "NAME", "parameters": ', tail="}", between=None),
)
MISTRAL = Notation(
    opener="[TOOL_CALLS]",
    closer=None,
    parse=json_calls,
    short_ids=True,
    inner=("[ARGS]", "[CALL_ID]"),
    layout=Layout(head="[TOOL_CALLS]NAME[ARGS]"),
)
MISTRAL_LIST = replace(
    MISTRAL,
    layout=Layout(
        start="[TOOL_CALLS][", head='{"name": "NAME", "arguments": ', tail="}", between=", ", end="]"
    ),
)
KIMI = Notation(
    opener="<|tool_calls_section_begin|>",
    closer="<|tool_calls_section_end|>",
    parse=partial(
        delimited_calls,
        re.compile(
            r"<\|tool_call_begin\|>\s*(?P<label>(?:functions\.)?(?P<name>[^\s<]+):\d+)\s*"
            r"<\|tool_call_argument_begin\|>\s*"
        ),
        re.compile(r"\s*<\|tool_call_end\|>"),
    ),
    layout=Layout(
        start="<|tool_calls_section_begin|>",
        head="<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>",
        tail="<|tool_call_end|>",
        end="<|tool_calls_section_end|>",
    ),
)


def _glm(gap: str) -> Notation:
    layout = Layout(
        head=f"<tool_call>NAME{gap}",
        before_value=f"<arg_key>KEY</arg_key>{gap}<arg_value>",
        after_value=f"</arg_value>{gap}",
        tail="</tool_call>",
        between=gap,
    )
    parse = partial(_tool_call, _GLM_CALL, _ARG_VALUES)
    return replace(HERMES, parse=parse, tags=_ARG_VALUES, layout=layout, needs_closer=True)


def _deepseek(head: str, tail: str, between: str) -> Notation:
    opener, closer = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    begin, end = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
    either_head = rf"{begin}(?:function<｜tool▁sep｜>)?(?P<name>[^\s<]+)(?:<｜tool▁sep｜>|\s*```json)\s*"
    return Notation(
        opener=opener,
        closer=closer,
        parse=partial(delimited_calls, re.compile(either_head), re.compile(rf"\s*(?:```\s*)?{end}")),
        layout=Layout(start=opener, head=begin + head, tail=tail + end, between=between, end=closer),
    )


def _dsml(block: str, space: str, no_arguments: str) -> Notation:
    opener, closer = f"<｜DSML｜{space}{block}>", f"</｜DSML｜{space}{block}>"
    invoke, parameter = f"｜DSML｜{space}invoke", f"｜DSML｜{space}parameter"
    tags = Tags(
        rf'<{parameter} name="(?P<key>[^"\n]+)" string="(?P<string>true|false)">',
        f"</{parameter}>",
        f"</{invoke}>",
    )
    invocation = re.compile(rf'\s*<{invoke} name="([^"\n]+)">(.*?)</{invoke}>\s*(?=<{invoke}|\Z)', re.DOTALL)

    def parse(text: str, tools: Tools) -> list[Call]:
        calls: list[Call] = []
        place = 0
        while place < len(text) or not calls:
            if not (call := invocation.match(text, place)):
                raise ValueError("text outside the calls")
            calls.append(tags.call(call[1], call[2], tools))
            place = call.end()
        return calls

    layout = Layout(
        start=f"{opener}\n",
        head=f'<{invoke} name="NAME">\n',
        before_value=f'<{parameter} name="KEY" string="STRING">',
        after_value=f"</{parameter}>\n",
        no_arguments=no_arguments,
        tail=f"</{invoke}>\n",
        end=closer,
    )
    return Notation(opener=opener, closer=closer, parse=parse, tags=tags, layout=layout, inner=("｜DSML｜",))


# These share their markers with others, so they are told apart by how a template writes two calls.
_BY_TRIAL = (
    QWEN_CODER,
    _glm("\n"),  # 4.5 and 4.6
    _glm(""),
    _deepseek("function<｜tool▁sep｜>NAME\n```json\n", "\n```", between="\n"),  # V3 and R1
    _deepseek("NAME<｜tool▁sep｜>", "", between=""),  # V3.1
    _dsml("function_calls", space="", no_arguments=""),  # V3.2
    _dsml("tool_calls", space="", no_arguments="\n"),  # V4
    _dsml("calls", space=" ", no_arguments="\n"),  # V4.1
)


@lru_cache(maxsize=32)
def trial_reply(template: ChatTemplate, value: str = '"y"', reasoning: str = "") -> str:
    """What follows the user's text when the assistant calls one tool with x=`value`, and one with nothing."""
    calls = ToolCall("call00000", MARK, f'{{"x": {value}}}'), ToolCall("call00001", MARK, "{}")
    messages = [user(OTHER_MARK), Message("assistant", ("",), reasoning, calls)]
    return template.try_render(messages, probe_tools(MARK), generate=False).rpartition(OTHER_MARK)[2]


def _trial_calls(layout: Layout) -> str:
    """The calls of `trial_reply`, in this layout."""
    first, second = json.dumps({"x": "y"}), "{}"
    if layout.before_value:
        before = layout.before_value.replace("KEY", "x").replace("STRING", "true")
        first, second = f"{before}y{layout.after_value}", layout.no_arguments
    calls = (layout.head.replace("NAME", MARK) + arguments + layout.tail for arguments in (first, second))
    return layout.start + (layout.between or "").join(calls) + layout.end


@lru_cache(maxsize=8)
def notation_of(template: ChatTemplate) -> Notation:
    """Hermes, unless the template shows another. gpt-oss's calls are messages; see `harmony.py`."""
    source, reply = template.source, trial_reply(template)
    for form in (str, lambda text: "".join(text.split())):  # Failing all else, the spacing may differ.
        for notation in _BY_TRIAL:
            if form(_trial_calls(notation.layout)) in form(reply):
                return notation
    if KIMI.opener in source:
        return KIMI
    if HERMES.opener not in source:
        if MISTRAL.opener in source or template.vocabulary.token_id(MISTRAL.opener) is not None:
            return MISTRAL if "[ARGS]" in source else MISTRAL_LIST
        if "<|start_header_id|>" in source:
            return LLAMA
    return HERMES


def has_unknown_notation(template: ChatTemplate) -> bool:
    """Whether the template writes calls, and in none of the notations here."""
    if notation_of(template) is not HERMES or speaks_harmony(template):
        return False
    reply = trial_reply(template)
    return MARK in reply and not re.search(r"<tool_call>\s*(?:[{\[]|<function=)", reply)
