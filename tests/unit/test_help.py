"""`--help` lists every flag once, in groups, with the common ones first."""

import re

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from trueroll.cli import COMMANDS, build_app
from trueroll.cli.help import COMMON, GROUPS


def flags_of(name):
    command = get_command(build_app()).commands[name]
    return {param.opts[0] for param in command.params if param.param_type_name == "option"}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_listed_once(name):
    shown = CliRunner().invoke(build_app(), [name, "--help"]).output
    listed = re.findall(r"^  (-[\w-]+)", shown, re.MULTILINE)
    assert sorted(listed) == sorted({*flags_of(name), "--help"})
    common = COMMON.get(name, "").split()
    assert listed[: len(common)] == common


def test_the_groups_name_exactly_the_flags_that_are_not_common():
    wanted = {flag for name, common in COMMON.items() for flag in flags_of(name) - set(common.split())}
    assert sorted(" ".join(GROUPS.values()).split()) == sorted(wanted)
