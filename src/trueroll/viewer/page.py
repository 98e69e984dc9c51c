"""Writes the page: markup, an index of all rollouts, the script, then the rollouts in chunks.

All that comes from the file is compressed and in base64, so none of it can be read as markup.
"""

import base64
import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

import orjson

from trueroll.chat import Tokenizer
from trueroll.chat.local import local_tokenizer
from trueroll.core import DataError
from trueroll.core.items import Json
from trueroll.rollouts import Rollout
from trueroll.rollouts.writer import writing
from trueroll.viewer.episode import Gaps, episode

_CHUNK = 64  # Rollouts that the page unpacks together.
_OPENING = b'<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="trueroll view">\n'


class _Index:
    """What the page needs for its summary, filters and sorting: a few numbers per rollout."""

    def __init__(self) -> None:
        names = ("task", "repeat", "reward", "counted", "tokens", "truncated", "forks", "gap")
        self.columns: dict[str, list[Any]] = {name: [] for name in names}
        self.tasks: list[tuple[int, str]] = []
        self.token_ids: set[int] = set()
        self.has = {"logprob": False, "mask": False, "gap": False}
        self.model: str | None = None
        self._places: dict[object, int] = {}
        self._sizes: list[int] = []

    def add(self, rollout: Rollout, shown: Json) -> None:
        inputs, turns = shown["messages"][: shown["inputs"]], shown["turns"]
        # Older Gym files and served episodes have no task index: equal prompts are one task.
        key = (hash(str(inputs)),) if rollout.task_index is None else rollout.task_index
        task = self._places.setdefault(key, len(self.tasks))
        if task == len(self.tasks):
            title = next((text for role, text, _ in reversed(inputs) if role == "user"), "")
            self.tasks.append((task if rollout.task_index is None else rollout.task_index, title[:120]))
            self._sizes.append(0)
        gaps = [abs(gap) for turn in turns for gap in turn["gaps"] or () if not isinstance(gap, str)]
        values = {
            "task": task,
            "repeat": self._sizes[task] if rollout.rollout_index is None else rollout.rollout_index,
            "reward": rollout.reward,
            "counted": int(rollout.branch == 0),  # An episode's branches all carry its one reward.
            "tokens": sum(len(turn["ids"]) for turn in turns),
            "truncated": int(rollout.truncated),
            "forks": sum(turn["fork"] is not None for turn in turns),
            "gap": max(gaps, default=None),
        }
        for name, value in values.items():
            self.columns[name].append(value)
        self._sizes[task] += 1
        for turn in turns:
            self.token_ids.update(turn["context"], turn["ids"])
            self.has["logprob"] = True
            self.has["mask"] |= turn["widths"] is not None
        self.has["gap"] |= bool(gaps)
        if self.model is None and rollout.turns:
            self.model = rollout.turns[0].model or str(rollout.row["response"].get("model") or "")


def write_page(
    rollouts: Iterable[tuple[Rollout, Gaps | None]],
    out: Path,
    *,
    title: str,
    tokenizer: Tokenizer | None = None,
    notes: Iterable[str] = (),
) -> int:
    """Returns the number of rollouts. `notes` is read after them. Only a page of ours is ever replaced."""
    index, rest = _Index(), iter(rollouts)
    with writing(out):
        _check_replaceable(out)
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".trueroll-") as folder:
            with Path(folder, "chunks").open("w+b") as chunks, Path(folder, "page").open("wb") as page:
                while batch := [(one, episode(one, gaps)) for one, gaps in islice(rest, _CHUNK)]:
                    name = f"chunk-{len(index.columns['task']) // _CHUNK}"
                    chunks.write(_packed(name, [shown for _, shown in batch]))
                    for rollout, shown in batch:
                        index.add(rollout, shown)
                if not index.tasks:
                    raise DataError(" ".join([f"{title} holds no rollouts.", *notes]))
                page.write(_head(index, title, tokenizer or local_tokenizer(index.model), list(notes)))
                chunks.seek(0)
                shutil.copyfileobj(chunks, page)
            os.replace(page.name, out)
    return len(index.columns["task"])


def _check_replaceable(out: Path) -> None:
    if out.is_file():
        with out.open("rb") as file:
            if file.read(len(_OPENING)) in (_OPENING, b""):
                return
    if out.exists():
        raise DataError(f"{out} exists and is not a page of trueroll view. Name another file with --out.")


def _head(index: _Index, title: str, tokenizer: Tokenizer | None, notes: list[str]) -> bytes:
    if index.has["logprob"] and tokenizer is None:
        notes.append("Tokens are shown as ids: --tokenizer MODEL shows their text.")
    pieces = {token: tokenizer.token_bytes(token) for token in index.token_ids} if tokenizer else {}
    data = index.columns | {
        "title": title,
        "subtitle": " · ".join(filter(None, [index.model, *notes])),
        "chunk": _CHUNK,
        "tasks": index.tasks,
        "has": index.has | {"text": tokenizer is not None},
        "vocabulary": {str(token): piece.decode("latin-1") for token, piece in pieces.items() if piece},
    }
    markup, style, script = (
        files("trueroll.viewer").joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    policy = f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'"
    top = (
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width">\n'
        f"<title>Rollouts</title>\n<style>{style}</style>\n{markup}"
    )
    return _OPENING + top.encode() + _packed("index", data) + f"<script>{script}</script>\n".encode()


def _digest(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _packed(name: str, value: object) -> bytes:
    try:
        data = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    except TypeError:  # A lone surrogate, or an integer past 64 bits.
        data = json.dumps(value, default=lambda array: orjson.loads(orjson.dumps(array.tolist()))).encode()
    body = base64.b64encode(zlib.compress(data, 1))
    return b'<script type="application/octet-stream" id="%s">%s</script>\n' % (name.encode(), body)
