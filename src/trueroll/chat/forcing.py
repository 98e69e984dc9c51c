"""Grammars that force a tool call, as the model's template would write it. They are llguidance's Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trueroll.chat.codec import MARKER
from trueroll.chat.formats import is_thinking, open_turn, thinking_marks
from trueroll.chat.harmony import speaks_harmony
from trueroll.chat.notations import HERMES, LLAMA, MISTRAL, MISTRAL_LIST, Layout, notation_of, trial_reply
from trueroll.chat.schemas import Schema, alternatives, child, functions, listed
from trueroll.chat.template import ChatTemplate
from trueroll.chat.tokenizer import Tokenizer
from trueroll.chat.vocabulary import Vocabulary
from trueroll.core import Grammar, RequestError
from trueroll.core.messages import Tools

# A grammar travels in its request, so it says itself how its replies are to be read.
_WITH_REASONING = "// Reasoning may come first.\n"
_ANY = "/(?s:.*)/"
_REGEX_PIECE = re.compile(r"\\.|[/\n]")
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Seeded rollouts keep their bits, so these begin with the call unless the prompt has opened the reasoning.
_CALL_AT_ONCE = (HERMES, LLAMA, MISTRAL, MISTRAL_LIST)


def allows_reasoning(grammar: Grammar) -> bool:
    return grammar.kind == "lark" and grammar.spec.startswith(_WITH_REASONING)


def call_grammar(
    tokenizer: Tokenizer,
    tools: Tools,
    parallel: bool = True,
    otherwise: Grammar | None = None,
    prompt_ids: Sequence[int] = (),
) -> Grammar:
    """Forces a reply that `ReplyParser` reads as a call to one of `tools`, or as several if `parallel`.

    With `otherwise`, a JSON schema, the reply may instead be text that follows it. If `prompt_ids` end
    inside reasoning, the model goes on with it, and must close it first.
    """
    schemas = {name: _parameters(name, function) for name, function in functions(tools).items()}
    if not schemas:
        raise RequestError("A call cannot be forced without a tool that has a name.", "tool_choice")
    if otherwise is not None and otherwise.kind != "json_schema":
        raise RequestError("Tools combine with a JSON schema only; remove one of the two.", "tools")
    template, rules = tokenizer.template(tools), _Rules(tokenizer)
    answer = rules.add(f"%json {otherwise.spec}") if otherwise else ""

    if speaks_harmony(template):
        return Grammar("lark", _WITH_REASONING + rules.spec(_harmony_reply(rules, schemas, answer)))
    reasoning, gap = _lead(rules, template, prompt_ids)
    calls = _calls(rules, template, schemas, parallel)
    start = f"{reasoning} {rules.text(gap)} " + (f"({calls} | {answer})" if answer else calls)
    return Grammar("lark", (_WITH_REASONING if reasoning else "") + rules.spec(start))


def _parameters(name: str, function: Mapping[str, Any]) -> Schema:
    schema = function.get("parameters") or {"properties": {}, "additionalProperties": False}
    if not isinstance(schema, dict):
        raise RequestError(f"The parameters of the tool {name!r} must be a JSON schema.", "tools")
    return {"type": "object", **schema}


class _Rules:
    """A grammar as it is written. Each method returns an expression to build on."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._names: dict[tuple[str, str], str] = {}

    def spec(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (body, options), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def add(self, body: str, options: str = "", prefix: str = "rule") -> str:
        return self._names.setdefault((body, options), f"{prefix}{len(self._names)}")

    def json(self, schema: Schema) -> str:
        return self.add(f"%json {json.dumps({**schema, 'x-guidance': _JSON_LAYOUT})}")

    def text(self, layout: str, **fields: str) -> str:
        """Markers that the vocabulary has are their tokens. `fields` are filled in as plain text."""
        return " ".join(
            f"<[{piece}]>"
            if isinstance(piece, int)
            else json.dumps(_filled(piece, fields), ensure_ascii=False)
            for piece in self._pieces(layout)
        )

    def text_until(self, closer: str, without: Sequence[str], limits: Sequence[str] = ()) -> str:
        """Text that spells none of `without` and matches every regex of `limits`, and then `closer`."""
        spelt = " | ".join(json.dumps(text, ensure_ascii=False) for text in without)
        free = self.add(" & ".join([_ANY, *limits, f"~({_ANY} ({spelt}) {_ANY})"]), prefix="TEXT")
        first, *rest = self._pieces(closer)
        # The lexer never goes back, so text that may begin the closer must be of one lexeme with it.
        as_text = self.add(f"{free} {json.dumps(closer, ensure_ascii=False)}", "[lazy]")
        if isinstance(first, int):
            return f"({as_text} | {free} {self.text(closer)})"
        if not rest:
            return as_text
        up_to_token = self.add(f"{free} {json.dumps(first, ensure_ascii=False)}", prefix="TEXT")
        return f"{up_to_token} {self.text(closer.removeprefix(first))}"

    def _pieces(self, layout: str) -> list[str | int]:
        pieces: list[str | int] = []
        place = 0
        for marker in re.finditer(f"(?=({MARKER.pattern}))", layout):  # One may lie inside another.
            token = self.vocabulary.token_id(marker[1])
            if token in self.vocabulary.added_tokens and marker.start() >= place:
                pieces += [layout[place : marker.start()], token]
                place = marker.end(1)
        return [piece for piece in (*pieces, layout[place:]) if piece != ""]


def _filled(layout: str, fields: Mapping[str, str]) -> str:
    return re.sub("NAME|KEY|STRING", lambda found: fields.get(found[0], found[0]), layout)


def _lead(rules: _Rules, template: ChatTemplate, prompt_ids: Sequence[int]) -> tuple[str, str]:
    """The reasoning that must come before a call, and the whitespace that the template puts after it."""
    if (marks := thinking_marks(template)) is None:
        return "", ""
    opener, closer = marks
    reasoning = rules.text_until(closer, without=[closer])
    if is_thinking(rules.vocabulary, marks, prompt_ids):
        return reasoning, _space_after(closer, trial_reply(template, reasoning="r"))
    if notation_of(template) in _CALL_AT_ONCE:
        return "", ""

    turn, reply = open_turn(rules.vocabulary, prompt_ids, marks), trial_reply(template)
    written = turn[len(turn.rstrip()) :]
    if closer in turn:  # Reasoning is turned off.
        return "", _space_after(closer, reply).removeprefix(written)
    if opener not in reply:
        return "", ""
    header = reply.partition(opener)[0]
    space = header[len(header.rstrip()) :].removeprefix(written)
    return f"{rules.text(space + opener)} {reasoning}", _space_after(closer, reply)


def _space_after(marker: str, text: str) -> str:
    _, found, rest = text.rpartition(marker)
    return rest[: len(rest) - len(rest.lstrip())] if found else ""


def _calls(rules: _Rules, template: ChatTemplate, schemas: Mapping[str, Schema], parallel: bool) -> str:
    notation = notation_of(template)
    layout, choices = notation.layout, []
    for name, schema in schemas.items():
        shown = json.dumps(name, ensure_ascii=False)[1:-1] if '"name": ' in layout.head else name
        head = " /[0-9]{1,6}/ ".join(rules.text(part, NAME=shown) for part in layout.head.split("INDEX"))
        arguments = (
            _TaggedArguments(rules, template, schema).all() if layout.before_value else rules.json(schema)
        )
        choices.append(f"{head} {arguments} {rules.text(layout.tail)}")
    call = rules.add(" | ".join(choices))
    more = f"({rules.text(layout.between)} {call})*" if parallel and layout.between is not None else ""
    space = "" if notation in _CALL_AT_ONCE else _space_after(notation.closer or "", trial_reply(template))
    return f"{rules.text(layout.start)} {call} {more} {rules.text(layout.end)} {rules.text(space)}"


class _TaggedArguments:
    """A tool's declared arguments, in the order of its schema, as llguidance has them in JSON."""

    def __init__(self, rules: _Rules, template: ChatTemplate, parameters: Schema) -> None:
        self._rules, self._template, self._parameters = rules, template, parameters
        self._layout: Layout = notation_of(template).layout

    def all(self) -> str:
        shapes = alternatives(self._parameters, self._parameters)
        return self._rules.add(" | ".join(map(self._shape, shapes)))

    def _shape(self, shape: Schema) -> str:
        properties = child(shape, "properties")
        required = [key for key in listed(shape, "required") if isinstance(key, str)]
        keys = [key for key in dict.fromkeys([*properties, *required]) if properties.get(key) is not False]
        arguments = [
            self._argument(key, child(properties, key)) + ("" if key in required else "?") for key in keys
        ]
        if not keys and shape.get("additionalProperties", "properties" not in shape) is not False:
            arguments = [self._argument(None, child(shape, "additionalProperties")) + "*"]
        sequence = " ".join(arguments) or '""'
        if self._layout.no_arguments and not required:
            return f"{sequence} | {self._rules.text(self._layout.no_arguments)}"
        return sequence

    def _argument(self, key: str | None, schema: Schema) -> str:
        """With no `key`, under any name."""
        values: dict[str, list[str]] = {}  # By what comes before them, which may tell their type.
        options = alternatives(schema, self._parameters)
        if not options:
            raise RequestError(f"The schema of the argument {key!r} refers only to itself.", "tools")
        takes_any_text = any(map(_takes_any_text, options))
        for option in options:
            is_text = option.get("type") == "string" or _takes_any_text(option)
            before = self._layout.before_value.replace("STRING", json.dumps(is_text))
            covered = takes_any_text and (is_text or before == self._layout.before_value)
            if _takes_any_text(option) or not covered:
                values.setdefault(before, []).append(self._value(option))
        choices = (f"{self._before(before, key)} ({' | '.join(each)})" for before, each in values.items())
        return self._rules.add(" | ".join(choices))

    def _before(self, layout: str, key: str | None) -> str:
        if key is None:
            return " /[A-Za-z0-9_.-]+/ ".join(map(self._rules.text, layout.split("KEY")))
        return self._rules.text(layout, KEY=key)

    def _value(self, option: Schema) -> str:
        """With what follows it."""
        rules, after = self._rules, self._layout.after_value
        if "const" in option:
            value = self._constant(option["const"])
        elif option.get("type") == "null":
            value = self._constant(None)
        elif option.get("type") == "boolean":
            value = f"({self._constant(True)} | {self._constant(False)})"
        elif option.get("type") == "string" or _takes_any_text(option):
            closer = after.rstrip()
            tags = [closer.lstrip(), self._layout.before_value.partition("KEY")[0]]  # They end a value.
            return f"{rules.text_until(closer, tags, _limits(option))} {rules.text(after[len(closer) :])}"
        else:
            value = rules.json(self._standing_alone(option))
        return f"{value} {rules.text(after)}"

    def _constant(self, value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if value is None or isinstance(value, bool):
            as_python = f"{value}{self._layout.after_value}" in trial_reply(self._template, text)
            text = str(value) if as_python else text
        return json.dumps(text, ensure_ascii=False)

    def _standing_alone(self, schema: Schema) -> Schema:
        """Its references point into the tool's parameters, which must come with it."""
        if '"$ref": "#' not in json.dumps(schema):
            return schema
        text = json.dumps({**schema, "$defs": {"tool": self._parameters}})
        moved: Schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/tool'))
        return moved


def _takes_any_text(option: Schema) -> bool:
    is_untyped = option.keys().isdisjoint(("type", "properties", "items"))
    return is_untyped or (option.get("type") == "string" and "const" not in option and not _limits(option))


def _limits(schema: Schema) -> list[str]:
    """A string's length and pattern, as regexes."""
    limits = []
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    if least or most != "":
        limits.append(f"(?s:.{{{least},{most}}})")
    if isinstance(pattern := schema.get("pattern"), str):
        body = re.sub(r"(\\.|\[(?:\\.|[^\]\\])*\])|[$^]", lambda found: found[1] or "", pattern)
        is_choice = "|" in pattern and body != pattern  # Its branches may differ, so all are anchored.
        before = "" if is_choice or pattern.startswith("^") else "(?s:.*)"
        after = "" if is_choice or not body.endswith(pattern[-1:]) else "(?s:.*)"
        limits.append(f"{before}(?:{body}){after}")
    quoted = {"/": r"\/", "\n": r"\n"}
    return [
        f"/{re.sub(_REGEX_PIECE, lambda found: quoted.get(found[0], found[0]), each)}/" for each in limits
    ]


def _harmony_reply(rules: _Rules, schemas: Mapping[str, Schema], answer: str) -> str:
    """The template names the recipient before the channel, and the model after it. Either will do."""
    headers = [" to=functions.NAME<|channel|>commentary json<|message|>"]
    if rules.vocabulary.token_id("<|constrain|>") is not None:
        headers.append("<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>")
    endings = [
        f"{rules.text(header, NAME=name)} {rules.json(schema)} {rules.text('<|call|>')}"
        for name, schema in schemas.items()
        for header in headers
    ]
    if answer:
        endings.append(f"{rules.text('<|channel|>final<|message|>')} {answer}")
    thought = rules.text_until("<|end|>", without=["<|end|>", "<|call|>", "<|return|>"])
    analysis = f"{rules.text('<|channel|>analysis<|message|>')} {thought} {rules.text('<|start|>assistant')}"
    return f"({analysis})? ({' | '.join(endings)})"
