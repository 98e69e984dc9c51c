"""Times trueroll beside other CPU engines, in turns, on Linux. docs/design/performance.md has the method.

Each engine runs in its own process. transformers takes part by default; the others, given their flags.
"""

import argparse
import ctypes.util
import json
import math
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from trueroll.devices.cpu import Kernels
from trueroll.models import ModelConfig
from trueroll.models.weights import output_layer, weight_shapes

HERE = Path(__file__).parent
AVX2_ONLY = {
    "TRUEROLL_ISA": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


class Workload(NamedTuple):
    prompts: int
    length: int  # Tokens added to each prompt per turn.
    n: int
    new: int
    turns: int = 1

    @property
    def counted(self) -> int:
        return self.prompts * self.turns * (self.length if self.new == 1 else self.n * self.new)


WORKLOADS = {
    "GROUP": Workload(4, 256, 8, 64),
    "SINGLE": Workload(1, 32, 1, 128),
    "PREFILL": Workload(1, 1024, 1, 1),
    "LONG": Workload(2, 2048, 8, 256),
    "AGENT": Workload(16, 100, 1, 40, turns=6),
}


class WorkerError(RuntimeError):
    """An engine's process ended. The message has the end of its output."""


class Worker:
    def __init__(self, kind: str, python: str, options: dict[str, Any], environment: dict[str, str]) -> None:
        if kind in ("vllm", "transformers") and (tcmalloc := ctypes.util.find_library("tcmalloc_minimal")):
            environment = environment | {"LD_PRELOAD": tcmalloc}
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (lives as long as the process)
        self.process = subprocess.Popen(
            [python, HERE / "engines/worker.py", kind, json.dumps(options)],
            env=os.environ | environment | {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
            bufsize=1,
            start_new_session=True,
        )

    def generate(
        self, prompts: list[list[int]], n: int, new: int, **variant: bool
    ) -> tuple[float, list[Any]]:
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):  # The worker has ended, and its log says why.
            print(json.dumps({"prompts": prompts, "n": n, "new": new, **variant}), file=self.process.stdin)
        if not (line := self.process.stdout.readline()):
            self.log.seek(0)
            raise WorkerError(f"{self.process.args} failed:\n{self.log.read()[-3000:]}")
        reply = json.loads(line)
        assert [len(ids) for ids, _ in reply["samples"]] == [new] * n * len(prompts), "a sample is short"
        return reply["seconds"], reply["samples"]

    def rate(self, workload: Workload, additions: list[list[list[int]]]) -> float:
        histories: list[list[int]] = [[] for _ in range(workload.prompts)]
        total = 0.0
        for added in additions:
            histories = [history + ids for history, ids in zip(histories, added, strict=True)]
            seconds, samples = self.generate(histories, workload.n, workload.new, reuse=workload.turns > 1)
            histories = [history + ids for history, (ids, _) in zip(histories, samples, strict=False)]
            total += seconds
        return workload.counted / total

    def batch_drift(self, prompts: list[list[int]]) -> float:
        """The largest change in a greedy logprob between a prompt alone and in a batch, while ids agree."""
        batched, drift = self.generate(prompts, 1, 16, greedy=True)[1], 0.0
        for prompt, together in zip(prompts[:4], batched, strict=False):
            (alone,) = self.generate([prompt], 1, 16, greedy=True)[1]
            for token, logprob, other_token, other in zip(*alone, *together, strict=False):
                if token != other_token:
                    break
                drift = max(drift, abs(logprob - other))
        return drift

    def peak_megabytes(self) -> float:
        """Summed over its processes; a bare driver of a server is left out."""
        peaks = {}
        for status in Path("/proc").glob("[0-9]*/status"):
            try:
                if os.getsid(pid := int(status.parent.name)) == self.process.pid:
                    peaks[pid] = int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
            except (OSError, IndexError):
                continue
        serves = self.process.args[2] in ("llamacpp", "vllm")  # type: ignore[index]
        return sum(peak for pid, peak in peaks.items() if not (serves and pid == self.process.pid))

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def build_probe(folder: str, avx2: bool) -> Path:
    probe = Path(folder, "machine")
    target = ["-mavx2", "-mfma"] if avx2 else ["-march=native"]
    flags = ["-O3", "-ffp-contract=fast", "-pthread", *target]
    subprocess.run(["c++", *flags, HERE / "machine.cpp", "-o", probe], check=True)
    return probe


def machine_limits(probe: Path, threads: int) -> tuple[float, float]:
    """GFLOPS and GB/s."""
    gflops, bandwidth = subprocess.check_output([probe, str(threads)]).split()
    return float(gflops), float(bandwidth)


def least_work(config: ModelConfig, workload: Workload) -> tuple[float, float]:
    """The GFLOP that a workload needs, and the GB of 16-bit weights and KV that its steps must read."""
    shapes = weight_shapes(config)
    sizes = {name: math.prod(shape) for name, shape in shapes.items() if ".layers." in name}
    experts = sum(size for name, size in sizes.items() if name.endswith("_proj"))
    chosen = max((spec.per_token / spec.count for spec in config.expert_layers.values()), default=0)
    layers = sum(sizes.values()) - experts * (1 - chosen)  # The weights that one token reads.
    head = math.prod(shapes[f"{output_layer(config)}.weight"])
    per_key = 4 * len(config.attention_layers) * config.head_dim  # Times heads: FLOP, or bytes of KV.
    prompts, length, n, new, turns = workload
    # Those that a step reads, if its tokens choose their experts evenly and independently.
    stepped = sum(sizes.values()) - experts * (1 - chosen) ** (prompts * n)
    flop = read = 0.0
    for turn in range(turns):
        context = turn * (length + new) + length
        prefill = 2 * layers + per_key * config.num_attention_heads * (context - length / 2)
        prefill *= 1 - 1 / config.num_hidden_layers  # The last layer only needs a prompt's KV.
        decode = 2 * (layers + head) + per_key * config.num_attention_heads * (context + new / 2)
        flop += prompts * (length * prefill + n * (new - 1) * decode)
        read += new * (
            2 * (stepped + head) + per_key * config.num_key_value_heads * prompts * (context + n * new / 2)
        )
    return flop / 1e9, read / 1e9


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--dtype", nargs="+", default=["int16"], help="ours; any after the first run as peers"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=Kernels().threads)
    parser.add_argument("--avx2", action="store_true", help="hold all to AVX2 (give an AVX2 llama-server)")
    parser.add_argument("--transformers", nargs="*", default=["float32", "bfloat16"], metavar="DTYPE")
    parser.add_argument("--openvino", nargs=2, metavar=("PYTHON", "EXPORT"))
    parser.add_argument("--llama-server", nargs="+", metavar=("BINARY", "GGUF"))
    parser.add_argument("--vllm", metavar="PYTHON")
    parser.add_argument("--vllm-dtype", default="bfloat16", help="float32 is faster on a CPU without bf16")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    return parser.parse_args()


def engines(flags: argparse.Namespace) -> dict[str, tuple[str, str, dict[str, Any]]]:
    """name: (module, Python, options)"""
    found: dict[str, tuple[str, str, dict[str, Any]]] = {}
    for dtype in flags.dtype:
        name = f"trueroll {dtype}" if found else "trueroll"
        found[name] = ("trueroll", sys.executable, {"dtype": dtype})
    if flags.openvino:
        found["OpenVINO GenAI"] = ("openvino", flags.openvino[0], {"export": flags.openvino[1]})
    for gguf in (flags.llama_server or [])[1:]:
        options = {"server": flags.llama_server[0], "gguf": gguf}
        found[f"llama.cpp {Path(gguf).stem.rpartition('-')[2]}"] = ("llamacpp", sys.executable, options)
    if flags.vllm:
        cores = sorted(os.sched_getaffinity(0))[: flags.threads]
        found[f"vLLM {flags.vllm_dtype}"] = ("vllm", flags.vllm, {"cores": cores, "dtype": flags.vllm_dtype})
    for dtype in flags.transformers:
        found[f"transformers {dtype}"] = ("transformers", sys.executable, {"dtype": dtype})
    return found


def print_table(rates: dict[str, list[float]], workers: dict[str, Worker]) -> None:
    """Two ratios, ours over theirs: of the best rounds, and the median of those within a round."""
    ours = rates["trueroll"]
    print(f"{'':24}{'tokens/s':>9}{'spread':>8}{'ratio':>7}{'median':>8}{'peak MB so far':>16}")
    for name, theirs in rates.items():
        best, peak = max(theirs), workers[name].peak_megabytes()
        median = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
        figures = f"{best:9.0f}{1 - min(theirs) / best:8.1%}{max(ours) / best:7.2f}{median:8.2f}{peak:16.0f}"
        print(f"{name:24}{figures}", flush=True)


def main() -> None:
    flags, rng = parse_flags(), random.Random(0)
    config = ModelConfig.load(flags.model)
    print(f"{flags.model}, {flags.dtype[0]}, {flags.threads} threads")

    def prompts(count: int, length: int) -> list[list[int]]:
        return [rng.choices(range(100, config.vocab_size), k=length) for _ in range(count)]

    rates: dict[str, dict[str, list[float]]] = {}
    with ExitStack() as stack:
        probe = build_probe(stack.enter_context(tempfile.TemporaryDirectory()), flags.avx2)
        limits = [machine_limits(probe, flags.threads)]
        workers: dict[str, Worker] = {}
        for name, (kind, python, options) in engines(flags).items():
            options |= {"model": flags.model, "threads": flags.threads}
            workers[name] = Worker(kind, python, options, AVX2_ONLY if flags.avx2 else {})
            stack.callback(workers[name].stop)
            workers[name].generate(prompts(1, 8), 1, 2)
        for title in flags.workloads:
            load = WORKLOADS[title]
            rates[title] = {name: [] for name in workers}
            for worker in workers.values():  # Warm up on the workload's own shapes.
                worker.generate(
                    prompts(load.prompts, load.length), load.n, min(load.new, 4), reuse=load.turns > 1
                )
            for _ in range(flags.repeats):
                additions = [prompts(load.prompts, load.length) for _ in range(load.turns)]
                for name, worker in workers.items():
                    rates[title][name].append(worker.rate(load, additions))
                limits.append(machine_limits(probe, flags.threads))  # A shared machine's pace varies.
            gflops, bandwidth = map(max, zip(*limits, strict=True))
            pace = max(rates[title]["trueroll"]) / load.counted
            gflop, gigabytes = (amount * pace for amount in least_work(config, load))
            print(
                f"\n{title}: trueroll uses {gflop / gflops:.0%} of {gflops:.0f} GFLOPS, "
                f"and {gigabytes / bandwidth:.0%} of {bandwidth:.1f} GB/s"
            )
            print_table(rates[title], workers)
        print("\nLargest change in a logprob between alone and in a batch of 16:")
        batch = prompts(16, 48)
        for name, worker in workers.items():
            print(f"{name:24}{worker.batch_drift(batch):9.2g}")
    if flags.json:
        flags.json.write_text(json.dumps(rates))


if __name__ == "__main__":
    main()
