"""The kinds of tool that only Responses has, as the plain functions that a chat template knows.

A namespace's tools are named NAMESPACE__NAME. A custom tool, which takes free text, is a function of one
string. A computer call in the input is a call of the function `computer`, and its screenshot is the result.
Tools that OpenAI itself would run are left out.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trueroll.core import RequestError
from trueroll.core.messages import ToolCall, check_message_fields
from trueroll.core.params import refusal
from trueroll.protocols.conversation import check_callers
from trueroll.protocols.wire import Json

_DEFAULT_NAMESPACE = "functions"
_HOSTED = ("web_search", "image_generation", "tool_search")  # Agents offer these unasked.


class _Declared(NamedTuple):
    namespace: str | None
    name: Any
    custom: bool


class Toolbox:
    def __init__(self, tools: Sequence[Json], items: str | Sequence[Json]) -> None:
        self.functions: list[Json] = []
        self.warnings: set[str] = set()
        self._declared: dict[str, _Declared] = {}
        self._add("tools", tools)
        self.items = items if isinstance(items, str) else self._read(items)  # The input, with plain calls.

    def call_item(self, call: ToolCall) -> Json:
        """The output item for a call that the model made, without its id and status."""
        declared = self._declared.get(call.name, _Declared(None, call.name, False))
        item = {"call_id": call.id, "name": declared.name}
        if declared.namespace is not None:
            item["namespace"] = declared.namespace
        match call.parsed_arguments():
            case {"input": str(text), **others} if declared.custom and not others:
                return {"type": "custom_tool_call", **item, "input": text}
        # Also for a custom tool that was called wrongly, so that the client can tell the model.
        return {"type": "function_call", **item, "arguments": call.arguments}

    def _read(self, items: Sequence[Json]) -> list[Json]:
        plain = []
        for place, item in enumerate(items):
            if item.get("type") == "additional_tools":
                self._add(f"input[{place}].tools", item.get("tools"))
            else:
                check_message_fields(item, f"input[{place}]")
                plain.append(_as_function_item(item))
        return plain

    def _add(self, where: str, tools: Any, namespace: str | None = None) -> None:
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise refusal(where, tools, "a list of objects")
        for place, tool in enumerate(tools):
            kind, name = tool.get("type"), tool.get("name")
            if kind == "namespace" and namespace is None:
                if not isinstance(name, str):
                    raise refusal(f"{where}[{place}].name", name, "a string")
                self._add(f"{where}[{place}].tools", tool.get("tools"), name)
            elif isinstance(kind, str) and kind.startswith(_HOSTED):
                self.warnings.add("hosted_tools_left_out")
            elif isinstance(name, str):
                self._declare(_Declared(namespace, name, kind == "custom"), tool)
            else:  # Chat's nested form, or else it is refused with the functions.
                self.functions.append(tool)

    def _declare(self, declared: _Declared, tool: Json) -> None:
        shown = _shown_name(declared.namespace, declared.name)
        if self._declared.setdefault(shown, declared) != declared:
            raise RequestError(f"Two tools would both be named {shown!r:.80}. Rename one.", "tools")
        check_callers(tool.get("allowed_callers"))
        match tool:
            case {"type": "custom", "format": {"type": "grammar"}}:
                self.warnings.add("tool_grammar_not_enforced")
        self.functions.append((_as_function(tool) if declared.custom else tool) | {"name": shown})


def _shown_name(namespace: Any, name: str) -> str:
    return name if namespace in (None, "", _DEFAULT_NAMESPACE) else f"{namespace}__{name}"


def _as_function(custom: Json) -> Json:
    """Its grammar is shown to the model, and not enforced."""
    text = "The tool's whole input, as free text."
    match custom.get("format"):
        case {"syntax": str(syntax), "definition": str(definition)}:
            text += f" It follows this {syntax} grammar:\n{definition}"
    properties = {"input": {"type": "string", "description": text}}
    parameters = {"type": "object", "properties": properties, "required": ["input"]}
    return {"type": "function", "description": custom.get("description"), "parameters": parameters}


def _as_function_item(item: Mapping[str, Any]) -> Json:
    plain = dict(item)
    if item.get("type") == "custom_tool_call_output":
        plain["type"] = "function_call_output"
    if item.get("type") == "computer_call_output":
        plain |= {"type": "function_call_output", "output": [item.get("output")]}
    if item.get("type") == "computer_call":
        actions = {key: item[key] for key in ("action", "actions") if item.get(key) is not None}
        plain |= {
            "type": "function_call",
            "name": "computer",
            "arguments": json.dumps(actions, ensure_ascii=False),
        }
    if item.get("type") == "custom_tool_call":
        arguments = json.dumps({"input": item.get("input")}, ensure_ascii=False)
        plain |= {"type": "function_call", "arguments": arguments}
    if plain.get("type") == "function_call" and isinstance(item.get("name"), str):
        plain["name"] = _shown_name(item.get("namespace"), item["name"])
    return plain
