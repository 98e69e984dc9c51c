"""Writes the page: markup, an index of all episodes, the script, then images and chunks of episodes.

All that comes from the file is in base64, so none of it can be read as markup.
"""

import base64
import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib.resources import files
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import orjson

from trueroll.chat import Tokenizer
from trueroll.chat.local import local_tokenizer
from trueroll.core import DataError
from trueroll.core.items import Json
from trueroll.rollouts import Rollout
from trueroll.rollouts.compare import PairBy, Run, compare, headline, metrics_table
from trueroll.rollouts.groups import EpisodeNumbers
from trueroll.rollouts.writer import writing
from trueroll.viewer.episode import Gaps, episode
from trueroll.viewer.gallery import Gallery, Numbering
from trueroll.viewer.index import Index

_CHUNK = 64  # Episodes that the page unpacks together.
_NOTES = 3  # Those that the page spells out.
_SCRIPTS = ("data", "episode", "images", "tokens", "place", "tasks", "summary", "charts", "page")
_END = b'<template id="end"></template>\n'  # By which the script knows that the page is whole.
_OPENING = b'<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="trueroll view">\n'


class Source(NamedTuple):
    name: str
    rollouts: Iterable[tuple[Rollout, Gaps | None]]


def write_page(
    sources: Sequence[Source],
    out: Path,
    *,
    by: PairBy | None = None,
    tokenizer: Tokenizer | None = None,
    notes: Sequence[str] = (),
) -> int:
    """One run, or two side by side. Returns the number of episodes. `notes` may grow as they are read.

    Only a page of ours is ever replaced.
    """
    index, runs = Index(), [Run(source.name) for source in sources if len(sources) > 1]
    with writing(out):
        _check_replaceable(out)
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".trueroll-") as folder:
            with Path(folder, "chunks").open("w+b") as chunks, Path(folder, "page").open("wb") as page:
                episodes = _episodes(sources, index, runs, Gallery(chunks).number)
                while batch := list(islice(episodes, _CHUNK)):
                    chunks.write(_packed(f"chunk-{(len(index) - 1) // _CHUNK}", batch))
                for run, source in enumerate(sources):
                    if run not in index.columns["run"]:
                        raise DataError(" ".join([f"{source.name} holds no rollouts.", *notes[:1]]))
                report = compare(runs[0], runs[1], by, top=0) if runs else None
                data = index.to_json(report["paired_by"] if report else by or "group")
                data["runs"] = [source.name for source in sources]
                data["comparison"] = report and {"headline": headline(report), "table": metrics_table(report)}
                page.write(_head(index, data, tokenizer, notes))
                chunks.seek(0)
                shutil.copyfileobj(chunks, page)
                page.write(_END)
            os.replace(page.name, out)
    return sum(index.columns["counted"])


def _episodes(
    sources: Sequence[Source], index: Index, runs: Sequence[Run], number_of: Numbering
) -> Iterator[Json]:
    """Each is added to the index, and to its run if there are two to compare."""
    for run, source in enumerate(sources):
        numbers, seen = EpisodeNumbers(), 0
        numbered = ((numbers.of(pair[0]), pair) for pair in source.rollouts)
        for number, adjacent in groupby(numbered, itemgetter(0)):
            branches = [pair for _, pair in adjacent]
            rows, shown = [row for row, _ in branches], episode(branches, number_of)
            index.add(run, rows, shown, counted=number == seen)
            seen += number == seen
            for row in rows if runs else ():
                runs[run].add(row)
            yield shown | {"run": run}


def _check_replaceable(out: Path) -> None:
    if out.is_file():
        with out.open("rb") as file:
            if file.read(len(_OPENING)) in (_OPENING, b""):
                return
    if out.exists():
        raise DataError(f"{out} exists and is not a page of trueroll view. Name another file with --out.")


def _head(index: Index, data: Json, tokenizer: Tokenizer | None, notes: Sequence[str]) -> bytes:
    tokenizers = {run: tokenizer or local_tokenizer(model) for run, model in index.models.items()}
    subtitle = [*dict.fromkeys(index.models.values()), *notes[:_NOTES]]
    if len(notes) > _NOTES:
        subtitle.append(f"And {len(notes) - _NOTES:,} more notices.")
    if None in tokenizers.values():
        subtitle.append("Tokens are shown as ids: --tokenizer MODEL shows their text.")
    data = data | {
        "subtitle": " · ".join(filter(None, subtitle)),
        "chunk": _CHUNK,
        "has": index.has | {"text": None not in tokenizers.values()},
        "vocabularies": {str(run): vocabulary(own, index.token_ids[run]) for run, own in tokenizers.items()},
    }
    return _document("written", _packed("index", data))


@cache
def live_page() -> bytes:
    """The page that a server sends. It holds no data, and asks that server for it."""
    return _document("live", b'<link rel="icon" href="data:,">\n', "connect-src 'self'")


def _document(source: str, extra_markup: bytes, *permissions: str) -> bytes:
    """`source` names the script that gets the episodes."""
    markup, style = _resource("page.html"), _resource("page.css")
    script = '"use strict";\n' + "".join(_resource(f"{name}.js") for name in (*_SCRIPTS, source))
    own_code = f"style-src '{_digest(style)}'", f"script-src '{_digest(script)}'"
    policy = "; ".join(["default-src 'none'", "form-action 'none'", "img-src data:", *own_code, *permissions])
    top = (
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width">\n'
        f"<title>Rollouts</title>\n<style>{style}</style>\n{markup}"
    )
    return _OPENING + top.encode() + extra_markup + f"<script>{script}</script>\n".encode()


def vocabulary(tokenizer: Tokenizer | None, token_ids: set[int]) -> dict[str, str]:
    """Each token's bytes, as the characters of Latin-1."""
    pieces = {token: tokenizer.token_bytes(token) for token in token_ids} if tokenizer else {}
    return {str(token): piece.decode("latin-1") for token, piece in pieces.items() if piece}


def _resource(name: str) -> str:
    return files("trueroll.viewer").joinpath(name).read_text("utf-8")


def _digest(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _packed(name: str, value: object) -> bytes:
    try:
        data = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    except TypeError:  # A lone surrogate, or an integer past 64 bits.
        data = json.dumps(value, default=lambda array: orjson.loads(orjson.dumps(array.tolist()))).encode()
    body = base64.b64encode(zlib.compress(data, 1))
    return b'<script type="application/octet-stream" id="%s">%s</script>\n' % (name.encode(), body)
