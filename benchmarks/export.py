"""The CPU time of `trueroll export`, and of reading rollouts into a batch, beside another commit's.

    mkdir /tmp/release && git archive 93730ad src | tar -x -C /tmp/release
    python benchmarks/export.py --against /tmp/release [--quick]

The other checkout needs no build. Each checkout reads its own export, and both must give the same batches.
"""

import argparse
import contextlib
import gc
import hashlib
import inspect
import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
import types
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
VOCABULARY = 150_000
MASK_IDS = 20


class Workload(NamedTuple):
    rows: int
    turns: int
    prompt: int  # The ids that each turn adds to the context.
    output: int
    masks: bool = False


WORKLOADS = {
    "RLVR": Workload(768, 1, 1000, 2000),
    "RLVR, masks": Workload(256, 1, 1000, 2000, masks=True),
    "30 turns": Workload(16, 30, 700, 300),
}
SMALL = WORKLOADS["RLVR"]._replace(rows=8)


def write_rows(path, workload):
    import numpy as np

    from trueroll.core import Mask, SamplingParams, WeightSpan
    from trueroll.rollouts import RolloutWriter, Turn, episode_rows

    random, length = np.random.default_rng(0), workload.output
    reply = {"type": "message", "role": "assistant", "content": "word " * length}
    with RolloutWriter(path) as writer:
        for row in range(workload.rows):
            turns, context = [], []
            for number in range(workload.turns):
                context += random.integers(VOCABULARY, size=workload.prompt).tolist()
                sets = random.integers(1, VOCABULARY // MASK_IDS, (length, MASK_IDS)).cumsum(1)
                token_ids = sets[np.arange(length), random.integers(MASK_IDS, size=length)].tolist()
                turn = Turn(
                    prompt_token_ids=tuple(context),
                    token_ids=token_ids,
                    logprobs=(-random.standard_exponential(length, np.float32)).tolist(),
                    mask=Mask.from_rows(sets) if workload.masks else None,
                    items=[reply],
                    id=number,
                    parent=number - 1 if number else None,
                    params=SamplingParams(max_tokens=length, top_k=MASK_IDS * workload.masks, seed=row),
                    finish_reason="length",
                    weight_versions=[WeightSpan("1", 0, length)],
                )
                turns.append(turn)
                context += token_ids
            writer.append(episode_rows(turns, episode=str(row), reward=float(row % 2), group=str(row // 8)))


def export_jobs():
    from trueroll.cli import main

    def export(path):
        sys.argv = [
            "trueroll",
            "export",
            str(path),
            "--out",
            str(path.with_suffix(".parquet")),
            "--overwrite",
        ]
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                main()
        except SystemExit as ending:
            if ending.code:
                raise

    return {"export": export}


def batch_jobs():
    import trueroll

    # The package's own imports would need the kernels, which a batch does not.
    package = sys.modules["trueroll.train"] = types.ModuleType("trueroll.train")
    package.__path__ = [str(Path(trueroll.__file__).with_name("train"))]
    from trueroll.rollouts import read_rollouts
    from trueroll.train.batch import RolloutBatch

    arrays = {"arrays": True} if "arrays" in inspect.signature(read_rollouts).parameters else {}
    return {
        "from_parquet": lambda path: RolloutBatch.from_parquet(path.with_suffix(".parquet")),
        "read_rollouts": lambda path: sum(1 for _ in read_rollouts(path)),
        "from_rollouts": lambda path: RolloutBatch.from_rollouts(read_rollouts(path)),
        "from_rollouts, arrays": lambda path: RolloutBatch.from_rollouts(read_rollouts(path, **arrays)),
    }


def digest(result):
    names = ("input_ids", "loss_mask", "logprobs", "mask_offsets", "mask_ids", "rewards", "episode_ids")
    tensors = [getattr(result, name) for name in names if hasattr(result, name)]
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def work(checkout, kind, folder):
    """Runs in a process of its own, and prints the CPU seconds and a digest for each job and workload."""
    sys.path.insert(0, str(Path(checkout, "src")))
    sys.meta_path.insert(0, PathFinder)  # Before the finder of an editable install.
    import trueroll

    if not Path(trueroll.__file__).is_relative_to(checkout):
        sys.exit(f"{checkout} has no src/trueroll.")
    jobs = export_jobs() if kind == "export" else batch_jobs()
    first_name, first_job = next(iter(jobs.items()))
    first_job(Path(folder, "small.jsonl"))
    results = {f"{first_name}: {SMALL.rows} rows, with start-up": (time.process_time(), None)}
    for name, job in jobs.items():
        for workload in WORKLOADS:
            gc.collect()  # So that no job pays for the garbage of another.
            started = time.process_time()
            result = job(Path(folder, f"{workload}.jsonl"))
            results[f"{name}: {workload}"] = time.process_time() - started, digest(result)
            del result
    print(json.dumps(results))


def measure(checkout, folder):
    results = {}
    for kind in ("export", "batch"):
        command = [sys.executable, __file__, "--work", checkout, kind, folder]
        results |= json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--against", type=Path, required=True, help="a checkout of another commit")
    parser.add_argument("--quick", action="store_true", help="a smoke test")
    options = parser.parse_args()
    rounds, divisor = (1, 4) if options.quick else (3, 1)
    with tempfile.TemporaryDirectory() as folder:
        write_rows(Path(folder, "small.jsonl"), SMALL)
        for name, workload in WORKLOADS.items():
            write_rows(Path(folder, f"{name}.jsonl"), workload._replace(rows=workload.rows // divisor))
        pairs = [(measure(options.against.resolve(), folder), measure(ROOT, folder)) for _ in range(rounds)]

    print(f"{'CPU seconds':40}{'other':>8}{'this':>8}{'ratio':>8}  range")
    for name in pairs[0][0]:
        if any(other[name][1] != this[name][1] for other, this in pairs):
            sys.exit(f"The two checkouts differ in {name}.")
        others, ours = ([pair[side][name][0] for pair in pairs] for side in (0, 1))
        ratios = [other / this for other, this in zip(others, ours, strict=True)]
        medians = "".join(f"{statistics.median(values):8.2f}" for values in (others, ours, ratios))
        print(f"{name:40}{medians}  {min(ratios):.1f} to {max(ratios):.1f}")
    print("Rows: " + "; ".join(f"{name} {workload.rows // divisor}" for name, workload in WORKLOADS.items()))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(*sys.argv[2:])
    else:
        main()
