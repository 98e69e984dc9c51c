"""Damaged files through every reader. Each is read or refused with a message; anything else is a crash.

TRUEROLL_FUZZ sets the number of files for each test. With -s, each prints how many it read and refused.
"""

import asyncio
import copy
import gzip
import io
import json
import os
import random
import shutil
from collections import Counter
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.collecting import read_jsonl, speaking, tokenizer
from tests.support.rows import gym_row, sampled_rows, tokens_of
from tests.support.turns import places
from trueroll import Engine, SamplingParams
from trueroll.audit.checkpoints import Checkpoints
from trueroll.audit.verifier import Verifier
from trueroll.collect.collector import Collector
from trueroll.collect.options import RunOptions
from trueroll.collect.output import Output
from trueroll.collect.tasks import TaskFile
from trueroll.collect.world import World
from trueroll.core import TruerollError
from trueroll.core.items import TOKEN_FIELDS
from trueroll.rollouts import Recorder, read_rollouts
from trueroll.rollouts.parquet import write_parquet
from trueroll.viewer.page import Source, write_page

FILES = int(os.environ.get("TRUEROLL_FUZZ", "40"))
pytestmark = pytest.mark.timeout(300 + FILES)

VALUES = [None, True, False, -1, 0, 1, 3, 2**31, 2**63, 10**400, 0.5, 1e308, float("nan"), -float("inf")]
VALUES += ["", "x", "\ud83d", "\0", "{}", "assistant", [], [[]], [{}], [None], [1, 2], {}, {"type": []}]
BYTES = [b'"', b"\\", b",", b";", b"\n", b"\r", b"\0", b"\xff\xfe", b"{", b"}", b"[", b"]", b"-", b"9" * 5000]
TOOL = {"type": "function", "name": "f", "parameters": {"type": "object"}}
REQUEST = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "1"},
    ],
    "instructions": "Be brief.",
    "tools": [TOOL],
    "tool_choice": "auto",
    "temperature": 0.5,
    "reasoning": {"effort": "low"},
    "text": {"format": {"type": "text"}},
    "metadata": {"extra_body": {"top_k": 5, "stop": ["x"]}, "chat_template_kwargs": '{"a": 1}'},
}
TASKS = [
    {"prompt": "2 + 2?", "answer": [4, "four"], "agent_ref": {"name": "a"}},
    {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": TOOL}], "answer": "1/2"},
    {"responses_create_params": REQUEST, "_ng_task_index": 7},
]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def with_wrong_values(chance, rows):
    rows = copy.deepcopy(rows)
    for _ in range(chance.choice([1, 1, 2, 3])):
        # By kind of place first, or nearly every change would fall on a token id.
        kinds = {}
        for path in places(rows):
            kinds.setdefault(tuple(step for step in path if isinstance(step, str)), []).append(path)
        *path, key = chance.choice(chance.choice(list(kinds.values()) or [[(None,)]]))
        target = rows
        for step in path:
            target = target[step]
        if key is not None and chance.random() < 0.15:
            del target[key]
        elif key is not None:
            target[key] = copy.deepcopy(chance.choice(VALUES))
    return rows


def with_wrong_bytes(chance, data):
    for _ in range(chance.choice([1, 1, 2, 5])):
        start = chance.randrange(len(data) + 1)
        end = start + chance.choice([0, 0, 1, 1, 7, len(data)])
        new = chance.choice([b"", chance.randbytes(1), chance.choice(BYTES), data[start // 2 : start]])
        data = data[:start] + new + data[end:]
    return data


def damaged(chance, rows, *others):
    """The rows with wrong values, or one of their files with wrong bytes."""
    if chance.random() < 0.6:
        return lines(with_wrong_values(chance, rows))
    return with_wrong_bytes(chance, chance.choice([lines(rows), *others]))


def other_forms(rows):
    return (
        json.dumps(rows, indent=1).encode(),
        lines(rows).decode().encode("utf-16"),
        gzip.compress(lines(rows), mtime=0),
    )


def fuzz(attempt):
    outcomes = Counter()
    for seed in range(FILES):
        try:
            attempt(random.Random(seed))
            outcomes["read"] += 1
        except TruerollError:
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise
    print(f"\n{attempt.__name__}: {outcomes['read']} read, {outcomes['refused']} refused")
    assert outcomes.keys() == {"read", "refused"}


def run(tasks, out, **mode):
    """Also demands that no rollout failed on an error that is not one of ours."""
    world = World()
    task_file = TaskFile(tasks, check=world.check)
    with Output(out, **mode) as output:
        collector = Collector(task_file, output, world, RunOptions(n=2, seed=0, retries=0))
        summary = asyncio.run(collector.run(speaking(lambda *_: "4"), tokenizer("qwen2_5")))
    summary.lines()
    if summary.failed:
        assert not any(row["_ng_failure_traceback"] for row in read_jsonl(output.failures_path))


def test_task_files(tmp_path):
    pq.write_table(pa.Table.from_pylist(TASKS[1:2]), parquet := io.BytesIO())
    table = b'Sums\nPrompt;answer;tools\n"2 + 2; go";4;[]\nSay "hi";hi;\n'

    def tasks(chance):
        path = tmp_path / "tasks"
        path.write_bytes(damaged(chance, TASKS, *other_forms(TASKS), table, table, parquet.getvalue()))
        run(path, tmp_path / "out.jsonl", overwrite=True)

    fuzz(tasks)


def test_rollout_files(tmp_path):
    rows = [row for path in sorted(Path(__file__).parent.glob("format-*.jsonl")) for row in read_jsonl(path)]

    def rollouts(chance):
        path, some = tmp_path / "r.jsonl", chance.sample(rows, 2)
        path.write_bytes(damaged(chance, some, *other_forms(some)))
        str(Verifier(Checkpoints()).verify(path))
        readable = ((rollout, None) for rollout in read_rollouts(path, on_error=lambda *_: None))
        write_page([Source("r", readable)], tmp_path / "r.html", tokenizer=tokenizer())
        write_parquet(read_rollouts(path), tmp_path / "r.parquet")

    fuzz(rollouts)


def test_rollout_files_under_a_model(tmp_path, tiny_model):
    params = SamplingParams(max_tokens=3, top_k=5, seed=1, logit_bias={3: 1}, repetition_penalty=1.1)
    with Engine(tiny_model, threads=1, skip_tokenizer_init=True) as engine:
        ours = sampled_rows(engine, params)[0]
    theirs = gym_row(([5, 6], [7], [-1.0]), ([5, 6, 7, 8], [9], [-2.0]), temperature=0.7, top_k=9)
    checkpoints = Checkpoints([f"default={tiny_model}"], threads=1)

    def scored(chance):
        path = tmp_path / "r.jsonl"
        rows = with_wrong_values(chance, [ours if chance.random() < 0.9 else theirs])
        path.write_bytes(lines(rows))
        report = Verifier(checkpoints).verify(path)
        json.dumps(report.to_json(), allow_nan=False)
        if report.verdict != "exact":
            raise TruerollError(str(report))
        assert all(tokens_of(rows[0])[name] == tokens_of(ours)[name] for name in TOKEN_FIELDS)

    with closing(checkpoints):
        fuzz(scored)


def test_files_to_resume(tmp_path):
    (tasks := tmp_path / "tasks.jsonl").write_bytes(lines(TASKS[:2]))
    run(tasks, out := tmp_path / "out.jsonl")
    rows = read_jsonl(out)[:3]

    def resumed(chance):
        out.write_bytes(damaged(chance, rows))
        run(tasks, out, resume=True)

    fuzz(resumed)


def test_journals_of_open_episodes(tmp_path):
    [journal] = Path(__file__).with_name("format-1-served.jsonl.open").iterdir()
    entries = read_jsonl(journal)

    def journals(chance):
        shutil.rmtree(folder := tmp_path / "r.jsonl.open", ignore_errors=True)
        folder.mkdir()
        (tmp_path / "r.jsonl.store").unlink(missing_ok=True)
        (folder / "e.journal").write_bytes(damaged(chance, entries))
        (path := tmp_path / "r.jsonl").write_bytes(b"")
        list(read_rollouts(path, on_error=lambda *_: None))
        Recorder(path).close()

    fuzz(journals)
