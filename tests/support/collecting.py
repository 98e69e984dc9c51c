"""`trueroll collect` in this process, on a model whose replies are scripted as text."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.chat_models import TEMPLATES
from tests.support.commands import run_main
from tests.support.scripted import ScriptedBackend
from tests.support.tiny import SMOL
from trueroll.chat import Tokenizer
from trueroll.cli import collect as command

EXAMPLES = Path(__file__).parents[2] / "examples"


@functools.cache
def tokenizer(template=None):
    """SmolLM2's, with its own chat template or one of those that trl ships."""
    return Tokenizer.load(SMOL, template and TEMPLATES / f"{template}.jinja")


def speaking(say, **info):
    """A backend that answers with `say(prompt text, sample index)` and an end of turn."""
    words = tokenizer()

    def script(request, index):
        return [*words.encode(say(words.decode(request.prompt_ids), index), add_special_tokens=False), 2]

    return ScriptedBackend(script, chunk=1000, **info)


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@dataclass
class Ran:
    code: int
    out: str
    err: str
    path: Path

    @property
    def rows(self):
        return read_jsonl(self.path)

    @property
    def failures(self):
        return read_jsonl(self.path.with_name(f"{self.path.stem}_failures.jsonl"))


@pytest.fixture
def trueroll(capsys):
    return functools.partial(run_main, capsys)


@pytest.fixture
def collect(trueroll, monkeypatch, tmp_path):
    def run(tasks, backend, *flags, template=None, words=None, out="out.jsonl", seed=0):
        async def open_backend(*_):
            return backend, words or tokenizer(template)

        monkeypatch.setattr(command, "open_backend", open_backend)
        tasks = tasks if isinstance(tasks, Path) else write_jsonl(tmp_path / "tasks.jsonl", tasks)
        flags += () if seed is None else ("--seed", seed)
        return Ran(
            *trueroll("collect", tasks, "--model", "m", "--out", tmp_path / out, *flags), tmp_path / out
        )

    return run
