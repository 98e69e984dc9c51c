"""What a tool's JSON schema says of its arguments, for notations that write strings without quotes.

A schema is the client's, so any part of it may have any shape. What cannot be read says nothing.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from trueroll.core.items import JSON_TYPES
from trueroll.core.messages import Tools

Schema = Mapping[str, Any]

_MAX_STEPS = 1000  # References may form a cycle, or double at each level.


def functions(tools: Tools) -> dict[str, Mapping[str, Any]]:
    described = (child(tool, "function") or tool for tool in tools or ())
    return {function["name"]: function for function in described if isinstance(function.get("name"), str)}


def child(holder: Any, key: str) -> Schema:
    value = holder.get(key) if isinstance(holder, Mapping) else None
    return value if isinstance(value, Mapping) else {}


def listed(schema: Schema, key: str) -> list[Any]:
    value = schema.get(key)
    return value if isinstance(value, list) else []


def alternatives(schema: Schema, root: Schema) -> list[Schema]:
    """Schemas of which a value fits one. Each has one `type` or none, and an enum's values are `const`s."""
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MAX_STEPS):
        if not pending:
            break
        current = pending.pop()
        if "const" in current:
            found.append(_constant(current["const"]))
        elif values := listed(current, "enum"):
            found += map(_constant, [*values, None] if current.get("nullable") is True else values)
        elif options := _options(current, root):
            pending += reversed(options)
        else:
            found.append(current)
    return found


def argument_alternatives(parameters: Schema, key: str) -> list[Schema]:
    """Those of one argument. Empty if the tool does not describe it."""
    shapes = alternatives(parameters, parameters)
    declared = [schema for shape in shapes if (schema := child(child(shape, "properties"), key))]
    others = [schema for shape in shapes if (schema := child(shape, "additionalProperties"))]
    return [option for schema in declared or others for option in alternatives(schema, parameters)]


def _constant(value: Any) -> Schema:
    return {"type": JSON_TYPES.get(type(value)), "const": value}


def _options(schema: Schema, root: Schema) -> list[Schema]:
    """The schema with one of its keywords spelt out. Empty if none is left."""

    def without(key: str) -> Schema:
        return {name: value for name, value in schema.items() if name != key}

    if schema.get("nullable") is True:  # OpenAPI's spelling.
        return [without("nullable"), {"type": "null"}]
    if isinstance(reference := schema.get("$ref"), str):
        return [_merged(_referred(reference, root), without("$ref"))]
    if parts := listed(schema, "allOf"):  # One at a time, since each may be a reference.
        first, *others = parts
        return [_merged(first, {**schema, "allOf": others})]
    for key in ("anyOf", "oneOf"):
        if options := listed(schema, key):
            return [_merged(without(key), option) for option in options]
    return [{**schema, "type": name} for name in listed(schema, "type")]


def _merged(*parts: Any) -> Schema:
    """Properties, `required` and `allOf` add up. Of any other keyword, the last counts."""
    schemas = [part for part in parts if isinstance(part, Mapping)]
    merged = {key: value for schema in schemas for key, value in schema.items()}
    if "properties" in merged:
        merged["properties"] = {k: v for schema in schemas for k, v in child(schema, "properties").items()}
    for key in merged.keys() & {"required", "allOf"}:
        merged[key] = [item for schema in schemas for item in listed(schema, key)]
        if not merged[key]:
            del merged[key]
    return merged


def _referred(reference: str, root: Schema) -> Schema:
    document, *path = unquote(reference).split("/")
    target = root if document == "#" else {}
    for step in path:
        target = child(target, step.replace("~1", "/").replace("~0", "~"))
    return target
