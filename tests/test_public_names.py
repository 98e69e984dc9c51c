"""What a release offered stays. `python -m tests.test_public_names` adds today's names to the list."""

import inspect
from importlib import import_module
from pathlib import Path

import typer

from trueroll.cli import build_app
from trueroll.server.routes import ROUTERS

PINNED = Path(__file__).with_name("public_names.txt")
MODULES = ("trueroll", *(f"trueroll.{name}" for name in ("collect", "core", "rollouts", "sampling", "train")))


def parameters(name, function):
    """A parameter that can be given by position is pinned to its place."""
    for place, spec in enumerate(inspect.signature(function).parameters.values()):
        if spec.name != "self" and not spec.name.startswith("_"):
            yield f"{name}({spec.name})" + f" at {place}" * (spec.kind <= spec.POSITIONAL_OR_KEYWORD)


def members(name, value):
    yield name
    if inspect.isfunction(value):
        yield from parameters(name, value)
    elif inspect.isclass(value):
        for base in value.__mro__:
            if not base.__module__.startswith("trueroll"):
                continue
            for member in {*vars(base), *vars(base).get("__annotations__", ())}:
                if member == "__init__" or not member.startswith("_"):
                    yield f"{name}.{member}"
                    found = getattr(value, member, None)
                    if inspect.isfunction(found) or inspect.ismethod(found):
                        yield from parameters(f"{name}.{member}", found)


def python_names():
    seen = set()
    for module in map(import_module, MODULES):
        lazy = ["GRPOTrainer"] * (module.__name__ == "trueroll.train")
        for name in [*module.__all__, *lazy]:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            yield from [full] if id(value) in seen else members(full, value)
            seen.add(id(value))


def flags():
    for name, command in typer.main.get_command(build_app()).commands.items():
        for param in command.params:
            yield from (f"trueroll {name} {flag}" for flag in [*param.opts, *param.secondary_opts])


def routes():
    for router in ROUTERS:
        yield from (f"{method} {route.path_format}" for route in router.routes for method in route.methods)


def current():
    return {*python_names(), *flags(), *routes()}


def pinned():
    return set(PINNED.read_text().splitlines())


def test_no_public_name_flag_or_route_is_gone():
    assert sorted(pinned() - current()) == []


def test_each_new_one_is_pinned():
    assert sorted(current() - pinned()) == [], __doc__


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | current())))
