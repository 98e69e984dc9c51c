"""STEP: one whole GRPO step, beside stock transformers and stock TRL. See docs/design/performance.md.

    python benchmarks/rl_step.py [--loops own trl] [--workloads GROUP SHORT TURNS] [--against PYTHON]

Each side trains in a process of its own, and the sides take turns step by step.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

SIDES = Path(__file__).parent / "trainers"
WORKLOADS = {
    "GROUP": {"prompts": 4, "length": 256, "n": 8, "new": 64, "turns": 1},
    "SHORT": {"prompts": 4, "length": 16, "n": 8, "new": 64, "turns": 1},
    "TURNS": {"prompts": 2, "length": 256, "n": 4, "new": 40, "turns": 4},
}


class Side:
    def __init__(self, python, script, options):
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (lives as long as the process)
        self.process = subprocess.Popen(
            [python, SIDES / script, json.dumps(options)],
            env=os.environ | {"CI": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},  # With CI, TRL reports no usage.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
        )
        self.steps = []

    def step(self):
        print(file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            self.log.seek(0)
            sys.exit(f"{self.process.args} failed:\n{self.log.read()[-3000:]}")
        return json.loads(line)

    def stop(self):
        self.process.kill()
        self.process.wait()


def compare(flags, loop, workload):
    script, stock = ("own_loop.py", "transformers") if loop == "own" else ("trl_loop.py", "TRL")
    settings = {"trueroll": (sys.executable, {"exact": True, "precision": flags.precisions[0]})}
    if flags.against and loop == "own":
        settings["the other trueroll"] = flags.against, {"exact": True}
    for precision in flags.precisions:
        settings[f"{stock} {precision}"] = sys.executable, {"exact": False, "precision": precision}
    shared = WORKLOADS[workload] | {"model": flags.model, "checkpointing": flags.checkpointing}
    with ExitStack() as stack:
        sides = {}
        for name, (python, options) in settings.items():
            sides[name] = Side(python, script, shared | options)
            stack.callback(sides[name].stop)
            sides[name].step()  # To warm up, and to make the optimiser's state.
        for _ in range(flags.rounds):
            for side in sides.values():
                side.steps.append(side.step())
    print(
        f"\n{workload}, in {'our own loop' if loop == 'own' else 'TRL'}: median seconds, and theirs over ours"
    )
    ours = [step["seconds"]["step"] for step in sides["trueroll"].steps]
    for name, side in sides.items():
        parts = {part: [step["seconds"][part] for step in side.steps] for part in side.steps[0]["seconds"]}
        ratios = [theirs / own for theirs, own in zip(parts["step"], ours, strict=True)]
        seconds = "  ".join(f"{part} {statistics.median(values):5.2f}" for part, values in parts.items())
        ratio = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:22} {seconds}  {ratio}  peak {side.steps[-1]['peak'] / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--loops", nargs="+", choices=["own", "trl"], default=["own", "trl"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--precisions",
        nargs="+",
        choices=["float32", "bfloat16"],
        default=["float32", "bfloat16"],
        help="of the stock side; bfloat16 is autocast over float32 weights, and is slow on a CPU without it",
    )
    parser.add_argument("--checkpointing", action="store_true", help="gradient checkpointing, on both sides")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", metavar="PYTHON", help="one with another commit of trueroll installed")
    flags = parser.parse_args()
    for loop in flags.loops:
        for workload in flags.workloads:
            if loop == "own" or WORKLOADS[workload]["turns"] == 1:  # Stock TRL has turns only with tools.
                compare(flags, loop, workload)
