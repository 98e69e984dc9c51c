"""The guides' examples run in order, on tiny models, and their own assertions hold.

A block that is fenced as `py` or `bash` is a fragment, or needs a peer or a GPU. Of such a block, only the
flags of trueroll's own commands are checked.
"""

import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from tests.support.adapters import write_adapter
from tests.support.images import SMOLVLM, picture
from tests.support.served import serve_process
from tests.support.tiny import SMOL
from tests.support.vision_models import write_tiny_smolvlm
from trueroll import Engine
from trueroll.cli import build_app

ROOT = Path(__file__).parents[2]
GUIDES = {path.stem: path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("docs/guides/*.md"))}
# test_tutorial.py runs the first. The others need peers, and tests/peers runs them.
RUN_ELSEWHERE = {"tutorial", "environments", "evaluation"}
# test_training.py and test_recipes.py run the examples' scripts.
SKIPPED_COMMANDS = ("pip install ", "python examples/")
# The files that a guide takes from an earlier one.
EARLIER_RUNS = {"verify": ["rollouts.jsonl"], "compare": ["135M.jsonl", "360M.jsonl"]}
SHORT_RUN = "trueroll collect examples/tasks.jsonl --limit 2 --max-tokens 4"

_BLOCK = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)


def commands(language, source):
    """A line that is indented continues the command before it. In a console, output has no `$`."""
    for command in re.split(r"\n(?=\S)", source.replace("\\\n", "").strip()):
        if language != "console":
            yield command
        elif command.startswith("$ "):
            yield command.removeprefix("$ ")


class Reader:
    """Follows a guide in the current folder. A server runs on a free port, until the next one is started."""

    def __init__(self, servers):
        self.servers, self.address, self.names = servers, None, {}

    def follow(self, language, file_name, source):
        if file_name:
            Path(file_name).write_text(source)
        elif language == "python":
            exec(self.addressed(source), self.names)
        elif language in ("sh", "console"):
            for command in commands(language, source):
                self.run(self.addressed(command))

    def addressed(self, source):
        return re.sub(r"(127\.0\.0\.1|localhost):8000", lambda _: self.address, source)

    def run(self, command):
        program, *arguments = shlex.split(command, comments=True)
        if command.startswith(SKIPPED_COMMANDS):
            return
        if program == "curl":  # Without the flag, a 400 would pass.
            subprocess.run(command.replace("curl", "curl --fail-with-body", 1), shell=True, check=True)
            return
        assert program == "trueroll", f"Teach this test to run {command}"
        if arguments[0] == "serve":
            self.servers.close()
            _, http, _ = self.servers.enter_context(serve_process(*arguments[1:]))
            self.address = f"127.0.0.1:{http.base_url.port}"
        else:
            done = CliRunner().invoke(build_app(), arguments, catch_exceptions=False)
            assert done.exit_code == 0, done.output


def write_what_guides_assume(model):
    shutil.copytree(ROOT / "examples", "examples")
    for folder in ("checkpoints/step-7", "adapters/sql", "adapters/math"):
        write_adapter(folder, model)
    for folder in ("checkpoints/step-0", "checkpoints/step-1"):
        Path(folder).symlink_to(model)
    Path("receipts").mkdir()
    picture().save("receipts/17.png")


@pytest.mark.parametrize("name", sorted(GUIDES.keys() - RUN_ELSEWHERE))
def test_the_guide_runs(name, tiny_chat_model, tmp_path, monkeypatch):
    guide = GUIDES[name].replace(SMOL, str(tiny_chat_model)).replace("-n 8 ", "-n 2 --limit 2 ")
    if SMOLVLM in guide:
        guide = guide.replace(SMOLVLM, write_tiny_smolvlm(tmp_path / "smolvlm"))
    if "curl" in guide and not shutil.which("curl"):
        pytest.skip("curl is not installed")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CI", "1")  # TRL then sends no usage report.
    monkeypatch.setenv("no_proxy", "*")
    write_what_guides_assume(tiny_chat_model)
    with ExitStack() as servers:
        reader = Reader(servers)
        for run in EARLIER_RUNS.get(name, ()):
            reader.run(f"{SHORT_RUN} --model {tiny_chat_model} --out {run}")
        for block in _BLOCK.findall(guide):
            reader.follow(*block)
    for value in reader.names.values():
        if isinstance(value, Engine):
            value.close()
    if "trainer" in reader.names:
        reader.names["trainer"].engine.close()


def test_every_flag_that_a_guide_or_the_readme_gives_exists():
    known = get_command(build_app()).commands
    given = [
        shlex.split(found[1], comments=True)
        for page in [*GUIDES.values(), (ROOT / "README.md").read_text(encoding="utf-8")]
        for language, _, source in _BLOCK.findall(page)
        if language in ("sh", "console", "bash")
        for command in commands(language, source)
        if (found := re.search(r"(?:^| )trueroll (.*)", command))
    ]
    assert {name for name, *_ in given} == known.keys()
    for name, *arguments in given:
        flags = {flag for param in known[name].params for flag in (*param.opts, *param.secondary_opts)}
        assert {word for word in arguments if word.startswith("-")} <= flags, arguments
