"""What one step costs the host of a GPU, at 256 rows and 151,936 ids.

    python benchmarks/gpu_step.py --model MODEL                # On a GPU: host time, and the whole step's.
    ../shared/gpu-sim/run python benchmarks/gpu_step.py        # In the simulator: syncs and bytes too.

Host time is the engine thread's CPU time, less its wait for the draws. In the simulator no kernel runs: the
results are those of Zipf logits, and neither torch's operations nor Triton's launches count as host time.
"ahead" is the share of steps whose successor was launched before their tokens were read.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

sys.path.append(str(Path(__file__).parents[1]))
if IS_SIMULATED := "SIM_BUILD" in os.environ:
    import fakegpu

    from tests.support import simulator

    fakegpu.install()
    simulator.complete()

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.tiny import write_tiny_model
from trueroll import Engine, SamplingParams
from trueroll.core.mask import WIDE
from trueroll.devices.cuda import sampler
from trueroll.devices.cuda.kernels import sampling as kernels
from trueroll.devices.cuda.launch import Download

VOCAB, GROUPS, GROUP_SIZE, PROMPT, STEPS = 151_936, 32, 8, 512, 16
FILTERS = {"top_k": 50, "top_p": 0.95}
WIDE_ROWS = "top-p alone, 5% wide"
CASES: dict[str, dict[str, Any]] = {
    "no filter": {},
    "top-k and top-p, no masks": FILTERS | {"return_sampling_mask": False},
    "top-k and top-p": FILTERS,
    WIDE_ROWS: {"top_p": 0.95, "temperature": 0.15},  # Random weights have flat logits.
    "top-5 logprobs": FILTERS | {"logprobs": 5},
    "penalties": FILTERS | {"repetition_penalty": 1.1, "presence_penalty": 0.5},
}
LARGE, SMALL_WORK = (
    100_000,
    (
        torch.ops.aten._to_copy,
        torch.ops.aten.copy_,
        torch.ops.aten.cat,
        torch.ops.aten.new_empty,
        torch.ops.aten.new_zeros,
    ),
)
COUNTS: Counter[str] = fakegpu.COUNT if IS_SIMULATED else Counter()
rng = np.random.default_rng(0)


class Mark(NamedTuple):
    host: float
    wall: float
    is_ahead: bool
    counts: Counter[str]


class HostClock:
    def __init__(self) -> None:
        self._left_out = 0.0

    def now(self) -> float:
        return time.thread_time() - self._left_out

    def stopped_in(self, call: Any) -> Any:
        def stopped(*arguments: Any, **options: Any) -> Any:
            before = self.now()
            try:
                return call(*arguments, **options)
            finally:
                self._left_out += self.now() - before

        return stopped


def nucleus(slope: float) -> np.ndarray:
    """The ids that top-p 0.95 keeps of Zipf logits."""
    masses = np.arange(1, VOCAB + 1.0) ** -slope
    return np.sort(rng.permutation(VOCAB)[: masses.cumsum().searchsorted(0.95 * masses.sum()) + 1])


def fill_in_results(drawn: Any, settings: np.ndarray) -> None:
    """Stands in for the sampler's kernels."""
    results, masks, end = drawn.results.elem.numpy(), drawn.masks.elem.numpy(), 0
    results[:, kernels.TOKEN.value] = rng.integers(VOCAB, size=len(results))
    for draw in np.flatnonzero(settings["want_mask"]):
        ids = FLAT if draw % 20 == 0 and not settings["top_k"][draw] else SHARP
        words = (
            np.packbits(np.isin(np.arange(VOCAB), ids), bitorder="little").view("i4")
            if len(ids) > WIDE
            else ids
        )
        results[draw, [kernels.KEPT.value, kernels.MASK_WORDS.value]] = len(ids), len(words)
        masks[end : end + len(words)] = words
        end += len(words)
    COUNTS["mask bytes"] += 4 * end


SHARP, FLAT = nucleus(2.0), nucleus(1.3)


def simulate(clock: HostClock, folder: str) -> str:
    """Returns a model with Qwen3-8B's depth and vocabulary, and almost no width."""
    fakegpu.DRY[0] = True
    dispatch = fakegpu.Gpu.__torch_dispatch__.__func__

    def without_large_work(cls: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """To read or free the memory of all logits would take the host's time, and empty its caches."""
        sizes = [arg.numel() for arg in tree_leaves(args) if isinstance(arg, torch.Tensor)]
        if max(sizes, default=0) < LARGE or op.is_view or op.overloadpacket in SMALL_WORK:
            return dispatch(cls, op, types, args, kwargs)
        if op._schema.is_mutable:
            return args[0]
        shapes = op(
            *tree_map_only(
                torch.Tensor,
                lambda arg: torch.empty_strided(arg.shape, arg.stride(), dtype=arg.dtype, device="meta"),
                args,
            ),
            **kwargs or {},
        )
        return tree_map_only(
            torch.Tensor,
            lambda out: fakegpu.Gpu(torch.from_numpy(np.zeros(out.shape, str(out.dtype)[6:]))),
            shapes,
        )

    fakegpu.Gpu.__torch_dispatch__ = classmethod(clock.stopped_in(without_large_work))
    launch_draws, fill_in = sampler.launch_draws, clock.stopped_in(fill_in_results)

    def with_results(logits: Any, settings: np.ndarray, *rest: Any) -> Any:
        fill_in(drawn := launch_draws(logits, settings, *rest), settings)
        return drawn

    sampler.launch_draws = with_results
    mock.patch("trueroll.engine.engine.require_exact").start()
    mock.patch(
        "trueroll.models.fingerprint.Fingerprint.add", lambda own, name, *_: own.digests.update({name: b""})
    ).start()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 1}
    return write_tiny_model(folder, "qwen3", vocab_size=VOCAB, num_hidden_layers=36, head_dim=16, **sizes)


def steps_of(engine: Engine, clock: HostClock, prompts: Any, params: Any) -> list[Mark]:
    marks: list[Mark] = []
    runner = engine.loop.runner
    engine.loop.after_step = lambda: marks.append(
        Mark(clock.now(), time.perf_counter(), runner.is_ahead, COUNTS.copy())
    )
    engine.generate(prompts, params)
    return marks


def print_row(name: str, marks: list[Mark]) -> None:
    host, wall = (
        1e3 * statistics.median(after[part] - before[part] for before, after in pairwise(marks))
        for part in (0, 1)
    )
    row = f"{name:28}{host:8.2f}{statistics.mean(mark.is_ahead for mark in marks):7.0%}"
    each = {key: count / (len(marks) - 1) for key, count in (marks[-1].counts - marks[0].counts).items()}
    if IS_SIMULATED:
        copied = each["h2d bytes"] + each["d2h bytes"] - each.get("mask bytes", 0)
        print(f"{row}{each['sync']:7.1f}{copied / 1e3:18.0f}", flush=True)
    else:
        print(f"{row}{wall:9.2f}", flush=True)


def prompts(count: int, length: int) -> list[list[int]]:
    return rng.integers(VOCAB, size=(count, length)).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", required=not IS_SIMULATED, help="with 151,936 ids; see random_model.py")
    flags, clock = parser.parse_args(), HostClock()
    Download.wait = clock.stopped_in(Download.wait)
    with tempfile.TemporaryDirectory() as folder:
        model = simulate(clock, folder) if IS_SIMULATED else flags.model
        with Engine(model, device="cuda", skip_tokenizer_init=True, kv_cache_tokens=200_000) as engine:
            print(
                f"{'':28}{'host ms':>8}{'ahead':>7}"
                + ("  syncs  kB besides masks" if IS_SIMULATED else "  step ms")
            )
            for name, settings in CASES.items():
                params = SamplingParams(n=GROUP_SIZE, max_tokens=STEPS + 8, ignore_eos=True, **settings)
                print_row(name, steps_of(engine, clock, prompts(GROUPS, PROMPT), params)[-STEPS - 2 : -2])

            # A chunk of a long prompt joins each step, once the group ahead of it has started.
            params = [SamplingParams(n=255, max_tokens=3 * STEPS, ignore_eos=True, **FILTERS)]
            params += [SamplingParams(max_tokens=1, **FILTERS)]
            with mock.patch.object(engine.loop.scheduler, "_max_tokens", 300):
                marks = steps_of(engine, clock, [*prompts(1, 300), *prompts(1, 1000)], params)
            print_row("a prefill among the decodes", marks[5 : 5 + STEPS])

            if IS_SIMULATED:
                COUNTS.clear()
                engine.update_weights(model)
                syncs = COUNTS["sync"]
                engine.generate(
                    prompts(GROUPS, PROMPT), SamplingParams(n=GROUP_SIZE, max_tokens=6, ignore_eos=True)
                )
                print(
                    f"An update makes {syncs} syncs. Graphs recorded after it: {COUNTS['graphs recorded']}."
                )


if __name__ == "__main__":
    main()
