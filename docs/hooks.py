"""MkDocs hooks that write the reference of flags, routes and Python names from the code.

A page holds a marker such as `<!-- generated: flags -->`, and each build puts the text in its place.
"""

import html
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
from fastapi.routing import APIRoute
from pydantic import BaseModel
from typer.main import get_command

from trueroll.cli import build_app
from trueroll.control.routes import ROUTES as CONTROL_ROUTES
from trueroll.server.routes import ROUTERS

PUBLIC_PACKAGES = ("", ".collect", ".rollouts", ".train", ".chat", ".sampling", ".core")
# No `__all__` has these. The trainers need an extra of their own, and the rest of their packages is internal.
OTHER_PUBLIC_NAMES = {
    "trueroll.train": ["GRPOTrainer", "RLOOTrainer"],
    "trueroll.vision": ["ImageLimits"],
    "trueroll.episodes": ["Episodes"],
}
ROUTE_HEADINGS = {
    "text": "Chats and completions",
    "vllm": "vLLM's token routes",
    "sglang": "SGLang's token routes",
    "tokens": "Tokenising",
    "view": "The viewer",
    "control": "Pauses, weights and adapters",
}


def on_page_markdown(markdown: str, **_: Any) -> str:
    writers = {"flags": flags, "routes": routes, "python": python_names}
    return re.sub(r"<!-- generated: (\w+) -->", lambda marker: "\n".join(writers[marker[1]]()), markdown)


def flags() -> Iterator[str]:
    for name, command in get_command(build_app()).commands.items():
        ctx = command.context_class(command, info_name=f"trueroll {name}")
        yield f"## trueroll {name}\n\n{inspect.cleandoc(command.help)}\n"
        yield f"```text\n{command.get_usage(ctx)}\n```\n"
        for title, parameters in command.sections(ctx).items():
            records = [param.get_help_record(ctx) for param in parameters if param.name != "help"]
            if records:
                yield f"### {title}\n\n| Name | Meaning |\n|---|---|"
                yield from (f"| `{spelling}` | {_cell(meaning)} |" for spelling, meaning in records)
                yield ""


def routes() -> Iterator[str]:
    # The paths of one handler are aliases. Each control route has a handler of its own.
    by_handler: dict[Any, list[APIRoute]] = {}
    for router in ROUTERS:
        for route in router.routes:
            by_handler.setdefault(route.endpoint, []).append(route)
    by_module: dict[str, list[list[APIRoute]]] = {}
    for handler, aliases in by_handler.items():
        by_module.setdefault(handler.__module__.rpartition(".")[2], []).append(aliases)
    for module, members in by_module.items():
        yield f"## {ROUTE_HEADINGS.get(module, module.capitalize())}\n"
        for aliases in members:
            yield from _route(aliases)


def _route(aliases: list[APIRoute]) -> Iterator[str]:
    route = aliases[-1]  # Decorators apply from the bottom up, so this one is written first.
    first, *others = sorted(map(_spelling, reversed(aliases)), key=lambda spelling: "{" in spelling)
    yield f"### `{first}`\n"
    if others:
        yield f"Also {', '.join(f'`{other}`' for other in others)}.\n"
    yield f"{inspect.getdoc(route.endpoint) or ''}\n"
    if control := CONTROL_ROUTES.get(route.path):
        if control.engine_lacks:
            yield f"The engine answers 404. {control.engine_lacks}\n"
        if control.runs_code:
            upstreams = "" if control.runs_code == "always" else " to vLLM"
            yield f"A gateway passes it on{upstreams} only with `--allow-upstream-code`.\n"
    for title, parameters in (("Query", route.dependant.query_params), ("Body", route.dependant.body_params)):
        if names := [name for parameter in parameters for name in _field_names(parameter)]:
            yield f"{title}: {', '.join(f'`{name}`' for name in names)}.\n"


def python_names() -> Iterator[str]:
    """mkdocstrings' directives. It reads the source, so the build needs no torch."""
    package = griffe.load("trueroll", search_paths=[Path(__file__).parents[1] / "src"])
    exports = {
        f"trueroll{suffix}": list((package[suffix[1:]] if suffix else package).exports)
        for suffix in PUBLIC_PACKAGES
    }
    for module in exports | OTHER_PUBLIC_NAMES:
        yield f"## `{module}`\n"
        for name in exports.get(module, []) + OTHER_PUBLIC_NAMES.get(module, []):
            if module == "trueroll" or name not in exports["trueroll"]:
                yield f"::: {module}.{name}\n"


def _spelling(route: APIRoute) -> str:
    return f"{', '.join(sorted(route.methods))} {route.path_format}"


def _field_names(parameter: Any) -> list[str]:
    model = parameter.field_info.annotation
    if isinstance(model, type) and issubclass(model, BaseModel):
        return [field.alias or name for name, field in model.model_fields.items()]
    return [parameter.alias]


def _cell(text: str) -> str:
    """Plain text, in a cell of a Markdown table."""
    return re.sub(r"([|*_\[\]])", r"\\\1", html.escape(" ".join(text.split()), quote=False))
