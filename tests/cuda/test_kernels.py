"""Each kernel gives the CPU's bits, under every tile that a GPU would choose, and on faults too."""

import numpy as np
import pytest
import torch

from tests.cuda.arrays import F32, same, uneven, with_faults
from tests.cuda.gpus import tiles_of
from tests.reference import chains
from tests.support.arrays import apart, attention_shape, normal, tree_attention
from trueroll.core.arithmetic import INT16
from trueroll.devices import Batch
from trueroll.devices.cpu.tree_attention import CpuTreeAttention
from trueroll.devices.cuda import ops, paged
from trueroll.devices.cuda.cache import PagedKv
from trueroll.devices.cuda.draws import log_softmax
from trueroll.devices.cuda.layout import Layout, lay_out
from trueroll.devices.cuda.tiles import gpu_of, matmul_tiles
from trueroll.devices.cuda.tree_attention import CudaTreeAttention
from trueroll.devices.prefix_tree import PrefixTree


@pytest.fixture(scope="module")
def tiles(gpus):
    return [None, *{tile[:2]: tile for gpu in gpus for tile in matmul_tiles(gpu)}.values()]


def test_linear(cpu, put, tiles):
    x, add, norm = with_faults(uneven(0, 150, 300)), normal(1, 150, 70), normal(2, 300)
    parts, biases = [uneven(3, 50, 300), uneven(4, 20, 300)], [normal(5, 50), normal(6, 20)]
    ours, theirs = ops.pack([*map(put, parts)], [*map(put, biases)]), cpu.pack(parts, INT16, biases)
    for checks, checksums in zip(ours.checks, theirs.checksums, strict=True):
        assert checks[:, 0].cpu().numpy().tobytes() == checksums.tobytes()
    for tile in tiles:
        assert same(ops.linear(put(x), ours, add=put(add), tile=tile), cpu.linear(x, theirs) + add)
    normed = cpu.linear(cpu.rms_norm(x, norm, 1e-6, INT16), theirs)
    assert same(ops.linear(ops.to_operand(put(x), put(norm), 1e-6), ours), normed)


def test_sums_at_the_bound_are_exact(cpu, put, tiles):
    """Parallel vectors. On a GPU, this tests that a tensor core adds as it is said to."""
    x = normal(0, 32, 128) * np.abs(normal(1, 32, 128)) ** (np.arange(32, dtype=F32)[:, None] / 8)
    weights = np.vstack([x, -x, abs(x)])
    ours, wanted = ops.pack([put(weights)]), cpu.linear(x, cpu.pack([weights], INT16))
    assert (ours.integers.double() ** 2).sum(1).min() > 0.97 * 2**24
    for tile in tiles:
        assert same(ops.linear(put(x), ours, tile=tile), wanted)


def test_swiglu_alone_and_within_a_matmul(cpu, put, tiles):
    x, gate, up = with_faults(uneven(0, 9, 140)), uneven(1, 45, 140), normal(2, 45, 140)
    both = cpu.linear(x, cpu.pack([gate, up], INT16))
    wanted, gated = cpu.swiglu(both, "silu", INT16), ops.pack([put(gate), put(up)], gated=True)
    assert same(ops.swiglu(put(both)), wanted)
    for tile in tiles:
        assert same(ops.linear(put(x), gated, tile=tile), wanted)


def test_gelu_alone_and_within_a_matmul_of_one_fused_part(cpu, put):
    x, weights, bias = uneven(0, 9, 140), normal(1, 90, 140), normal(2, 90)
    both = cpu.linear(x, cpu.pack([weights], INT16, [bias]))
    with np.errstate(over="ignore"):
        wanted = chains.swiglu(*np.split(both, 2, axis=1), "gelu")
    assert same(ops.swiglu(put(both), "gelu"), wanted)
    gated = ops.pack([put(weights)], [put(bias)], gated=True)
    assert same(ops.linear(put(x), gated, activation="gelu"), wanted)


@pytest.mark.parametrize("width", [1, 1100])
def test_gate(put, width):
    x, gates = uneven(0, 9, 1100), uneven(1, 9, width)
    wanted = chains.times_sigmoid(x, gates)
    gates[6:8], wanted[6:8] = F32([[np.inf], [-np.inf]]), np.nan
    assert same(ops.gate(put(x), put(gates)), wanted)


@pytest.mark.parametrize("width", [7, 256, 2600])
def test_rms_norm_and_embedding(cpu, put, width):
    x, weight = uneven(0, 40, width), normal(1, width)
    ids = np.array([39, 3, 0, 3, 5])
    assert same(ops.embed(put(ids), ops.pack([put(x)])), cpu.rounded(x, INT16)[ids])
    x = with_faults(x)
    assert same(ops.rms_norm(put(x), put(weight), 1e-5), cpu.rms_norm(x, weight, 1e-5, INT16))


@pytest.mark.parametrize("rank", [1, 7, 18])
def test_merge_lora(cpu, put, rank):
    weight, a, b = uneven(0, 20, 150), normal(1, rank, 150), uneven(2, 20, rank)
    assert same(ops.merge_lora(put(weight), put(a), put(b), 0.7), cpu.merge_lora(weight, a, b, 0.7))


def test_rows_that_take_several_programs_as_on_a_gpu(cpu, put, gpus):
    x, weights, norm = uneven(0, 7, 1100), uneven(1, 11, 1100), normal(2, 1100)
    a, b, logits = normal(3, 2, 1100), normal(4, 11, 2), normal(5, 2, 4500)
    merged = cpu.merge_lora(weights, a, b, 0.5)
    theirs, normed = cpu.pack([merged], INT16), cpu.rms_norm(x, norm, 1e-6, INT16)
    with tiles_of(gpus[0]):
        ours = ops.pack([ops.merge_lora(put(weights), put(a), put(b), 0.5)])
        assert same(ops.linear(put(x), ours), cpu.linear(x, theirs))
        assert same(ops.linear(ops.to_operand(put(x), put(norm), 1e-6), ours), cpu.linear(normed, theirs))
        assert same(ops.embed(put(np.array([10, 0])), ours), cpu.rounded(merged, INT16)[[10, 0]])
        assert same(ops.swiglu(put(logits)), cpu.swiglu(logits, "silu", INT16))
        assert same(log_softmax(put(logits)), cpu.log_softmax(logits))


def test_a_matmul_of_more_than_one_band_of_tiles(cpu, put, gpus):
    x, weights, small = normal(0, 16 * 10 + 3, 20), normal(1, 40, 20), matmul_tiles(gpus[0])[0]
    ours = ops.linear(put(x), ops.pack([put(weights)]), tile=small)
    assert same(ours, cpu.linear(x, cpu.pack([weights], INT16)))


def attention(qkv, tree, config, spec, norms):
    return CudaTreeAttention(config, tree, qkv.device, torch.float32).forward(qkv, spec, norms)


def heads_of(tokens, heads, kv_heads, dim, window=0):
    shape = attention_shape(heads, kv_heads, np.geomspace(1, 1e-4, dim // 2), window)
    return normal(0, tokens, (heads + 2 * kv_heads) * dim) * F32(3), shape, [normal(1, dim), normal(2, dim)]


@pytest.mark.parametrize(
    ("lengths", "heads", "kv_heads", "dim", "window"),
    [([1, 65, 130], 6, 2, 80, 0), ([70], 2, 1, 256, 9), ([2100], 1, 1, 6, 0), ([1200, 3], 1, 1, 64, 100)],
)
def test_attention_over_whole_sequences(cpu, put, lengths, heads, kv_heads, dim, window):
    qkv, shape, norms = heads_of(sum(lengths), heads, kv_heads, dim, window)
    ours = attention(put(qkv), apart(*lengths), *shape, [*map(put, norms)])
    assert same(ours, tree_attention(cpu, qkv, apart(*lengths), *shape, norms, INT16))


@pytest.mark.parametrize("window", [0, 70])
def test_chunks_across_a_segments_edge_under_a_gpus_tiles(cpu, device, put, gpus, window):
    qkv, (config, spec), _ = heads_of(1100, 3, 1, 16, window)
    wanted = tree_attention(cpu, qkv, apart(1100), config, spec, [], INT16)
    (kv,) = PagedKv(config, 1, 18, device.torch_device).layers
    pages, start = np.random.default_rng(0).permutation(18).astype(np.int32)[None], 0
    for count in (1010, 30, 1, 58, 1):
        batch = Batch(np.zeros(count, np.int32), *np.int32([[start], [count], [count]]), pages)
        gpu = gpus[0] if start else gpu_of(device.torch_device)
        layout, rows = (
            Layout.on_device(*lay_out(batch, config, gpu), device.torch_device),
            slice(start, start + count),
        )
        assert same(paged.paged_attention(put(qkv[rows]), layout, kv, config, spec, []), wanted[rows])
        start += count


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("head", ["query", "key", "value"])
def test_a_fault_reaches_only_the_queries_that_see_it(cpu, put, head, value):
    qkv, shape, _ = heads_of(100, 1, 1, 16, window=20)
    qkv[50, 16 * ["query", "key", "value"].index(head) + 3] = value
    ours = attention(put(qkv), apart(90, 10), *shape, [])
    assert same(ours, tree_attention(cpu, qkv, apart(90, 10), *shape, [], INT16))
    assert ours.isnan().any(1).nonzero().flatten().tolist() == [*range(50, 51 if head == "query" else 70)]


@pytest.mark.parametrize("width", [1, 203, 40000])
def test_log_softmax(cpu, put, width):
    logits = with_faults(uneven(0, 10, width))
    logits[8], logits[9, 0] = -np.inf, np.inf
    assert same(log_softmax(put(logits)), cpu.log_softmax(logits))


@pytest.mark.parametrize("window", [0, 9, 600])
def test_attention_and_its_gradient_over_a_tree(cpu, put, window):
    trunk = np.arange(3, 703)
    tails = [(0, 5), (1, 640), (64, 2), (130, 3), (130, 4), (131, 530), (690, 20)]
    tree = PrefixTree(
        [trunk, *(np.concatenate([trunk[:fork], np.full(count, 1000 + count)]) for fork, count in tails)]
    )
    qkv, (config, spec), _ = heads_of(len(tree), 2, 1, 6, window)
    d_y = normal(3, len(tree), 12)
    on_cpu = CpuTreeAttention(cpu, INT16, config, tree)
    ours = CudaTreeAttention(config, tree, put(qkv).device, torch.float32)
    assert same(ours.forward(put(qkv), spec, []), on_cpu.forward(qkv, spec, []))
    wanted = on_cpu.gradient(qkv, spec, d_y)
    error = ours.gradient(put(qkv), spec, put(d_y)).cpu().numpy() - wanted
    assert np.linalg.norm(error) < 2**-24 * 500 * np.linalg.norm(wanted)
