"""GPU-GROUP: trueroll beside transformers and vLLM, in its default and batch-invariant modes.

docs/guides/gpu.md has the command.

The engines run one after another, as each takes the whole GPU. Each first warms
up, which compiles its kernels and records its graphs. An engine that fails does not stop the others.
"""

import argparse
import json
import os
import random
import signal
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

from speed import Worker, WorkerError, Workload

from trueroll.host.model_files import ModelFiles
from trueroll.models import ModelConfig

GPU_GROUP = Workload(32, 512, 8, 512)
ENGINES = ("trueroll", "transformers", "vLLM", "vLLM-invariant")
Prompts = list[list[int]]


class Contender(NamedTuple):
    module: str
    python: str
    options: dict[str, Any]
    environment: dict[str, str]
    repeats: int
    warm_up: Workload


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen3-1.7B", help="it needs no tokenizer")
    parser.add_argument("--vllm", metavar="PYTHON", help="a Python that has vLLM")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, help="by default, all that are there")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--transformers-repeats", type=int, default=1, help="its rounds are the longest")
    names = ("PROMPTS", "LENGTH", "SAMPLES", "NEW")
    parser.add_argument("--shape", type=int, nargs=4, metavar=names, default=GPU_GROUP[:4])
    parser.add_argument("--json", type=Path, help="also write the rates here, after each round")
    flags = parser.parse_args()
    flags.engines = flags.engines or (ENGINES if flags.vllm else ENGINES[:2])
    if not flags.vllm and any(name.startswith("vLLM") for name in flags.engines):
        parser.error("timing vLLM needs --vllm PYTHON")
    if min(flags.repeats, flags.transformers_repeats) < 1:
        parser.error("an engine needs at least one round")
    return flags


def contender(name: str, flags: argparse.Namespace, interpreted: bool) -> Contender:
    load = Workload(*flags.shape)
    has_tokenizer = ModelFiles(flags.model).find("tokenizer.json") is not None
    options = {"model": flags.model, "threads": None, "skip_tokenizer_init": not has_tokenizer}
    if name == "trueroll":
        options |= {"device": "cuda", "dtype": "int16"}
        return Contender("trueroll", sys.executable, options, {}, flags.repeats, load)
    if name == "transformers":
        options |= {"device": "cpu" if interpreted else "cuda"}
        warm_up = load._replace(new=min(load.new, 8))  # It compiles nothing, so a few steps are enough.
        return Contender("transformers_gpu", sys.executable, options, {}, flags.transformers_repeats, warm_up)
    options |= {"dtype": "bfloat16", "cores": sorted(os.sched_getaffinity(0)), "max_num_seqs": 256}
    environment = {"VLLM_BATCH_INVARIANT": "1" if name == "vLLM-invariant" else "0"}
    return Contender("vllm", flags.vllm, options, environment, flags.repeats, load)


def print_row(name: str, rates: dict[str, list[float]], drift: float) -> None:
    median, spread = statistics.median(rates[name]), 1 - min(rates[name]) / max(rates[name])
    ratio = f"{statistics.median(rates['trueroll']) / median:.2f}" if "trueroll" in rates else "-"
    print(f"{name:16}{median:9.0f}{len(rates[name]):8}{spread:8.1%}{ratio:>7}{drift:9.2g}", flush=True)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # The engine under way is then ended too.
    flags = parse_flags()
    load, ids = Workload(*flags.shape), range(100, ModelConfig.load(flags.model).vocab_size)

    def prompts_of(round_number: int) -> Prompts:
        """Every engine gets the same prompts, and no round finds an earlier round's in a prefix cache."""
        rng = random.Random(round_number)
        return [rng.choices(ids, k=load.length) for _ in range(load.prompts)]

    if interpreted := os.environ.get("TRITON_INTERPRET") == "1":
        print("In Triton's interpreter, with no GPU: the rates mean nothing.")
    print(
        f"{flags.model}: {load.prompts} prompts of {load.length} tokens x {load.n} samples x {load.new} new"
    )
    print("tokens/s is the median of the rounds, and ratio is ours over theirs.")
    print("drift is the largest change in a logprob between alone and in a batch.")
    print(f"{'':16}{'tokens/s':>9}{'rounds':>8}{'spread':>8}{'ratio':>7}{'drift':>9}", flush=True)
    rates: dict[str, list[float]] = {}
    failed = []
    for name in flags.engines:
        engine = contender(name, flags, interpreted)
        worker = Worker(engine.module, engine.python, engine.options, engine.environment)
        try:
            worker.rate(engine.warm_up, [prompts_of(0)])
            for round_number in range(1, 1 + engine.repeats):
                rate = worker.rate(load, [prompts_of(round_number)])
                rates.setdefault(name, []).append(rate)
                if flags.json:
                    flags.json.write_text(json.dumps(rates))
            drift = worker.batch_drift([prompt[:48] for prompt in prompts_of(0)])
            print_row(name, rates, drift)
            if name == "trueroll" and drift:
                failed.append("trueroll, whose drift must be 0")
        except WorkerError as error:
            print(f"{name}: {error}", flush=True)
            failed.append(name)
        finally:
            worker.stop()
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
