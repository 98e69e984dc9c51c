"""The collector's own time and memory, on a backend that answers at once.

    python benchmarks/collector.py [--quick] [--keep FILE]

Each size runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import asyncio
import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from trueroll.chat import Tokenizer
from trueroll.collect.collector import Collector
from trueroll.collect.options import RunOptions
from trueroll.collect.output import Output
from trueroll.collect.tasks import TaskFile
from trueroll.collect.world import World
from trueroll.core import Backend, BackendInfo, Mask, Sample, WeightSpan

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = 8
MASK_WIDTH = 8


class Instant(Backend):
    info = BackendInfo(
        model=MODEL,
        kind="fake",
        vocab_size=49152,
        max_model_len=8192,
        eos_token_ids=(2,),
        logprobs_mode="processed_logprobs",
    )

    def __init__(self, tokenizer):
        text = (
            "Let me add the two numbers one digit at a time, and then check the sum once more. The answer is"
        )
        self.replies = [[*tokenizer.encode(f"{text} {digit}."), 2] for digit in range(10)]

    async def stream(self, request):
        await asyncio.sleep(0)
        for index in range(request.sample_index, request.sample_index + request.params.n):
            ids = self.replies[(request.params.seed >> index) % 10]
            yield Sample(
                index=index,
                prompt_token_ids=request.prompt_ids,
                token_ids=ids,
                logprobs=(np.float32(ids) / -4999).tolist(),
                logprobs_mode="processed_logprobs",
                mask=Mask.from_rows(np.add.outer(ids, range(MASK_WIDTH))),
                weight_versions=[WeightSpan("default", 0, len(ids))],
                finish_reason="stop",
            )

    async def abort(self, request_ids=None):
        return 0


def measure(tasks, out):
    """Prints the seconds and peak megabytes of a run, or of resuming it if `out` exists."""
    tokenizer, world = Tokenizer.load(MODEL), World()
    started = time.perf_counter()
    task_file = TaskFile(tasks, check=world.check)
    with Output(out, resume=True) as output:
        collector = Collector(task_file, output, world, RunOptions(n=SAMPLES, seed=0, sampling={"top_k": 8}))
        summary = asyncio.run(collector.run(Instant(tokenizer), tokenizer))
    assert summary.rollouts == collector.total
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(json.dumps([time.perf_counter() - started, peak]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a smoke test")
    parser.add_argument("--keep", type=Path, help="keep the largest run's rollouts in this file")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        return measure(*arguments.one)
    print("  tasks  rollouts       s  ms/task  peak MB  file MB  resume s    MB")
    with tempfile.TemporaryDirectory() as folder:
        for count in (100, 300) if arguments.quick else (1000, 3000, 10_000):
            tasks, out = Path(folder, "tasks.jsonl"), Path(folder, f"{count}.jsonl")
            rows = (
                {"prompt": f"What is {i} + 7? Give the last digit.", "answer": (i + 7) % 10}
                for i in range(count)
            )
            tasks.write_text("".join(json.dumps(row) + "\n" for row in rows))
            command = [sys.executable, __file__, "--one", tasks, out]
            (seconds, peak), resumed = (json.loads(subprocess.check_output(command)) for _ in range(2))
            print(
                f"{count:>7} {count * SAMPLES:>9} {seconds:>7.1f} {1000 * seconds / count:>8.2f} "
                f"{peak:>8.0f} {out.stat().st_size / 2**20:>8.0f} {resumed[0]:>9.1f} {resumed[1]:>5.0f}"
            )
        if arguments.keep:
            shutil.move(out, arguments.keep)


if __name__ == "__main__":
    main()
