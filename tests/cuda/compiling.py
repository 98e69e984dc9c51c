"""Compiles what real models launch, for GPUs that need not be there: python -m tests.cuda.compiling H100

Tensors have no memory, and each launch only compiles. Prints a line of JSON for each kernel.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

os.environ["TRITON_INTERPRET"] = "0"

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from tests.cuda.gpus import GPUS, tiles_of
from tests.support.tiny import tiny_config
from trueroll.devices import Batch
from trueroll.devices.cpu import Kernels
from trueroll.devices.cuda import delta, ops, paged, tower
from trueroll.devices.cuda.cache import PagedKv, States
from trueroll.devices.cuda.draws import log_softmax
from trueroll.devices.cuda.experts import mix_experts, route
from trueroll.devices.cuda.layout import Layout, lay_out
from trueroll.devices.cuda.sampler import CudaSampler
from trueroll.devices.cuda.tiles import gpu_of, matmul_tiles
from trueroll.devices.draws import DRAW, Bitmasks, DrawBatch, Report
from trueroll.models import DeltaSpec, ExpertsSpec, ModelConfig, TowerSpec

NOWHERE = torch.device("meta")
HIDDEN, INNER, VOCAB, HEADS, KV_HEADS, DIM = 4096, 12288, 151936, 32, 8, 128  # Qwen3-8B
# Approximate, flushing, or free to be fused by the assembler, which a float operation without .rn is.
INEXACT = re.compile(r"\b\w+(?:\.\w+)*\.(?:approx|full|ftz)[.\w]*|\b(?:add|sub|mul)\.f(?:32|64)(?:x2)?\b")


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=NOWHERE)


def matrix(outputs, inputs, gated=False):
    return ops.Matrix(empty(outputs, inputs, dtype=torch.float16), empty(outputs), None, inputs, gated, [])


def layout_of(config, sequences, count, start):
    columns = np.int32([[start], [count], [1]]).repeat(sequences, 1)
    batch = Batch(np.zeros(sequences * count, np.int32), *columns, np.zeros((sequences, 99), np.int32))
    return Layout.on_device(*lay_out(batch, config, gpu_of(NOWHERE)), NOWHERE)


def attend(sequences, count, start, heads=HEADS, kv_heads=KV_HEADS, dim=DIM, turned=DIM):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": dim}
    config = ModelConfig.from_dict(tiny_config("qwen3", **sizes))
    spec = replace(config.layers[0].attention, rope_frequencies=(1.0,) * (turned // 2))
    (kv,) = PagedKv(config, 1, 99, NOWHERE).layers
    qkv = empty(sequences * count, (heads + 2 * kv_heads) * dim)
    paged.paged_attention(qkv, layout_of(config, sequences, count, start), kv, config, spec, [empty(dim)] * 2)


def recur(sequences, count):
    """Qwen3-Next's."""
    spec = DeltaSpec(key_heads=16, value_heads=32, key_dim=128, value_dim=128, conv_size=4)
    layout = layout_of(ModelConfig.from_dict(tiny_config()), sequences, count, 0)
    weights = empty(spec.conv_width, 1, 4), empty(32), empty(32), empty(128)
    x = empty(sequences * count, spec.conv_width + spec.output_width + 64)
    delta.cached_delta(x, layout, *States([spec], 9, NOWHERE).layers, spec, weights, 1e-6)


def run_experts(tokens):
    """Qwen3-Next's, and GLM-4.5's router as if it had groups."""
    spec, hidden = ExpertsSpec(count=512, per_token=10, intermediate_size=512, renormalize=True), 2048
    routing = route(empty(tokens, 512), spec)
    matrices = matrix(512 * 1024, hidden, True), matrix(512 * hidden, 512)
    slots = empty(tokens, dtype=torch.int32)
    mix_experts(ops.to_operand(empty(tokens, hidden)), *routing, *matrices, slots)
    grouped = replace(spec, count=160, per_token=8, sigmoid=True, groups=8, groups_per_token=4)
    route(empty(tokens, 160), grouped, empty(160))


def draw(rows):
    sampler, settings = CudaSampler(Kernels(threads=1), NOWHERE), np.zeros(rows, DRAW)
    sampler.restrict(empty(rows, VOCAB), Bitmasks(np.arange(rows), np.zeros((rows, VOCAB // 8), np.uint8)))
    for top_k, top_p, mode in ((0, 1, "raw_logits"), (50, 1, "raw_logprobs"), (0, 0.9, "raw_logprobs")):
        settings["temperature"], settings["top_k"], settings["top_p"] = 1, top_k, top_p
        sampler.start(
            empty(rows, VOCAB), np.arange(rows), DrawBatch(settings, [Report(mode, True, 5)] * rows)
        )
    log_softmax(empty(rows, VOCAB))


def read_an_image(rows):
    """Qwen3-VL's tower."""
    sizes = dict.fromkeys(("layers", "intermediate_size", "output_size", "merge", "table_side"), 1)
    sizes |= {"hidden_size": 1152, "heads": 16, "rope_frequencies": (1.0,) * 36}
    spec, x = TowerSpec(kind="qwen", patch_shape=(), norm_eps=0, placeholder_id=0, **sizes), empty(rows, 1152)
    tower.gelu(tower.layer_norm(x, empty(1152), empty(1152), 1e-6), "erf")
    tower.ViewAttention(spec, np.zeros((3000 + rows, 3), np.int32), NOWHERE)(empty(3000 + rows, 3 * 1152))


def launch_all(extra):
    """`extra` changes every size that varies from step to step."""
    weights = empty(HIDDEN + extra, HIDDEN, dtype=torch.bfloat16)
    ops.pack([weights])
    ops.merge_lora(weights, empty(16 + extra, HIDDEN), empty(len(weights), 16 + extra), 2.0)
    rows = 1 + extra
    ops.embed(empty(rows, dtype=torch.int32), matrix(VOCAB, HIDDEN))
    ops.rms_norm(empty(rows, HIDDEN), empty(HIDDEN), 1e-6)
    ops.swiglu(empty(rows, 2 * INNER))
    ops.linear(empty(rows, HIDDEN), matrix(2 * INNER, HIDDEN, True), activation="gelu")
    ops.gate(empty(rows, HIDDEN), empty(rows, HIDDEN))
    for tokens, outputs in ((rows, VOCAB), (48 + extra, VOCAB), (2048 + extra, (HEADS + 2 * KV_HEADS) * DIM)):
        ops.linear(empty(tokens, HIDDEN), matrix(outputs, HIDDEN))
        normed = ops.to_operand(empty(tokens, HIDDEN), empty(HIDDEN), 1e-6)
        ops.linear(normed, matrix(2 * INNER, HIDDEN, True))
        ops.linear(empty(tokens, INNER), matrix(HIDDEN, INNER), add=empty(tokens, HIDDEN))
    for tile in matmul_tiles(gpu_of(NOWHERE)):  # The self-test runs each.
        ops.linear(empty(rows, HIDDEN), matrix(VOCAB, HIDDEN), tile=tile)
    for count, start in ((1, 0), (1, 3000), (30 + extra, 3000), (2000 + extra, 3000)):
        attend(rows, count, start + extra)
    attend(rows, 1, extra, heads=16)  # Qwen3-1.7B
    for count in (1, 2000 + extra):
        attend(rows, count, 3000 + extra, heads=16, kv_heads=2, dim=256, turned=64)  # Qwen3-Next
        recur(rows, count)
        run_experts(rows * count)
    draw(rows)
    read_an_image(rows)


@triton.jit
def control(x):
    """Does what no kernel may, so that the checks are seen to fail."""
    square = x + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    values = tl.load(square)
    halves = values.to(tl.float16)
    tl.store(square, (tl.dot(halves, halves) + values) / tl.sum(values, 1, keep_dims=True))


def float_sums(ttir):
    """How many terms each float `tl.sum` has. With more than two, its value depends on the layout."""
    reductions = re.findall(r'"tt\.reduce".*?axis = (\d+)(.*?)\}\) : \(tensor<([\dx]+)x', ttir, re.DOTALL)
    return sorted({int(shape.split("x")[int(axis)]) for axis, body, shape in reductions if "addf" in body})


def describe(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "registers": registers,
        "spilled": stack,
        "shared": kernel.metadata.shared,
        "tensor_cores": bool(re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", ptx)),
        "inexact": sorted(set(INEXACT.findall(ptx))),
        "float_sums": float_sums(kernel.asm["ttir"]),
        # A product that starts from a running sum has been folded into the tensor core's accumulator.
        "accumulates": any(
            not start.startswith("%cst") for start in re.findall(r"tt\.dot \S+ \S+ (\S+)", kernel.asm["ttir"])
        ),
    }


def compile_for(name):
    gpu, run, seen = GPUS[name], triton.JITFunction.run, set()
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", gpu.capability, 32),
        get_current_device=lambda: name,
        get_current_stream=lambda _: 0,
    )

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            print(json.dumps({"gpu": name, "recompiled": extra > 0} | describe(kernel)), flush=True)

    triton.runtime.driver.set_active(driver)
    with tiles_of(gpu), mock.patch.object(triton.JITFunction, "run", compile_only):
        extra = 0
        control[(1,)](empty(256), enable_fp_fusion=False)
        for extra in (0, 2, 15):
            launch_all(extra)


if __name__ == "__main__":
    for gpu_name in sys.argv[1:] or GPUS:
        compile_for(gpu_name)
