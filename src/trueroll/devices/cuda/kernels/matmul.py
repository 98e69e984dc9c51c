"""Weights, operands and their product. Integers are float16 [rows, blocks * BLOCK], padded with zeros."""

import triton
import triton.language as tl

from trueroll.devices.cuda.kernels.rounding import (
    BLOCK,
    bits_of,
    finite_or_nan,
    flushed,
    fma,
    gated,
    is_finite,
    length,
    own_rows,
    rms_scale,
    times_sigmoid,
    to_radius,
)
from trueroll.devices.cuda.launch import device_function

BAND = tl.constexpr(8)  # Tiles of rows that pass over the weights together, while those are in L2.


@device_function
def load_weights(pointers, inside):
    """bfloat16 arrives as int16: the interpreter's own conversion is not exact."""
    values = tl.load(pointers, inside, 0)
    if values.dtype == tl.int16:
        values = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@device_function
def checksum_terms(values, columns):
    """`checksum` of cpu/native/primitives.cpp adds these up."""
    mixed = values.to(tl.uint32, bitcast=True) + columns.to(tl.uint32) * 0x9E3779B1
    mixed = (mixed ^ (mixed >> 16)) * 0x85EBCA6B
    return mixed ^ (mixed >> 13)


@triton.jit(do_not_specialize=["rows", "first", "every", "run"])
def pack(weights, integers, steps, checks, rows, width, first, every, run, ROWS: tl.constexpr):
    """From row `first` on, each `every` runs of `run` rows are interleaved: gates, and then their ups.

    checks[r] is the checksum of row r of `weights`, and whether it is not finite.
    """
    row, blocks = own_rows(ROWS), tl.cdiv(width, BLOCK)
    live, target = row < rows, first + (row // (run * every) * run + row % run) * every + row // run % every
    size_bits = tl.zeros((ROWS, 1), tl.int32)
    for block in range(blocks):
        columns = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        values = load_weights(weights + row * width + columns, live & (columns < width))
        size_bits = tl.maximum(size_bits, bits_of(length(values)) & 0x7FFFFFFF)
    size = size_bits.to(tl.float32, bitcast=True)

    checksum, faults = tl.zeros((ROWS, BLOCK), tl.uint32), tl.zeros((ROWS, BLOCK), tl.int32)
    for block in range(blocks):
        columns = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        values = load_weights(weights + row * width + columns, live & (columns < width))
        whole, step = to_radius(values, size)
        tl.store(integers + target * (blocks * BLOCK) + columns, whole, live)
        tl.store(steps + target, step, live)
        rounded = whole.to(tl.float32) * step
        checksum += tl.where(columns < width, checksum_terms(rounded, columns), 0)
        faults |= tl.where(is_finite(rounded), 0, 1)
    tl.store(checks + 2 * row, bits_of(tl.sum(checksum, 1, keep_dims=True)), live)
    tl.store(checks + 2 * row + 1, tl.max(faults, 1, keep_dims=True), live)


@triton.jit(do_not_specialize=["rows", "rank"])
def merge_lora(weights, a, b, merged, rows, width, rank, scale, ROWS: tl.constexpr):
    """weights + (b @ a) * scale. The product is arithmetic 1's chain: in pairs, the odd index first."""
    row, columns = own_rows(ROWS), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (columns < width)
    product = tl.zeros((ROWS, BLOCK), tl.float32)
    for turn in range(rank + rank % 2):
        k = tl.full((1, 1), turn, tl.int64) ^ 1
        left = tl.load(b + row * rank + k, (row < rows) & (k < rank), 0.0)
        right = tl.load(a + k * width + columns, (columns < width) & (k < rank), 0.0)
        product = flushed(fma(flushed(left), flushed(right), product))
    at = row * width + columns
    tl.store(merged + at, product * scale + load_weights(weights + at, inside), inside)


@triton.jit(do_not_specialize=["rows"])
def embed(ids, integers, steps, y, rows, WIDTH: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr):
    row, columns = own_rows(ROWS), tl.program_id(1) * SPAN + tl.arange(0, SPAN)[None, :]
    inside = (row < rows) & (columns < WIDTH)
    token = tl.load(ids + row, row < rows, 0).to(tl.int64)
    whole = tl.load(integers + token * ((WIDTH + BLOCK - 1) // BLOCK * BLOCK) + columns, inside, 0.0)
    tl.store(y + row * WIDTH + columns, whole.to(tl.float32) * tl.load(steps + token), inside)


@device_function
def load_inputs(x, norm, eps, row, rows, columns, WIDTH: tl.constexpr):
    """With a norm's weight, `columns` must cover the row."""
    values = tl.load(x + row * WIDTH + columns, (row < rows) & (columns < WIDTH), 0.0)
    if norm is not None:
        values = values * rms_scale(values, WIDTH, eps) * tl.load(norm + columns, columns < WIDTH, 0.0)
    return values


@triton.jit(do_not_specialize=["rows"])
def rms_norm(x, norm, y, rows, eps, WIDTH: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr):
    row, columns = own_rows(ROWS), tl.arange(0, SPAN)[None, :]
    values = load_inputs(x, norm, eps, row, rows, columns, WIDTH)
    tl.store(y + row * WIDTH + columns, values, (row < rows) & (columns < WIDTH))


@triton.jit(do_not_specialize=["rows"])
def to_operand(
    x, norm, integers, steps, rows, eps, WIDTH: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr
):
    """`steps` is [blocks, rows]."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    EACH: tl.constexpr = SPAN // BLOCK
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)[None, :]
    values = load_inputs(x, norm, eps, own_rows(ROWS), rows, columns, WIDTH)
    values = tl.reshape(values, (ROWS * EACH, BLOCK))
    whole, step = to_radius(values, length(values))

    index = tl.arange(0, ROWS * EACH)[:, None]
    row = tl.program_id(0).to(tl.int64) * ROWS + index // EACH
    block = tl.program_id(1).to(tl.int64) * EACH + index % EACH
    live = (row < rows) & (block < BLOCKS)
    tl.store(integers + (row * BLOCKS + block) * BLOCK + tl.arange(0, BLOCK)[None, :], whole, live)
    tl.store(steps + block * rows + row, step, live)


@triton.jit(do_not_specialize=["rows"])
def swiglu(x, y, rows, GELU: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr):
    row, columns = own_rows(ROWS), tl.program_id(1) * SPAN + tl.arange(0, SPAN)[None, :]
    inside, gates = (row < rows) & (columns < WIDTH), x + row * (2 * WIDTH) + columns
    values = gated(tl.load(gates, inside, 0.0), tl.load(gates + WIDTH, inside, 0.0), GELU)
    tl.store(y + row * WIDTH + columns, values, inside)


@triton.jit(do_not_specialize=["rows"])
def gate(
    x, gates, y, rows, ONE_GATE: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr
):
    row, columns = own_rows(ROWS), tl.program_id(1) * SPAN + tl.arange(0, SPAN)[None, :]
    inside, at = (row < rows) & (columns < WIDTH), row * WIDTH + columns
    own = tl.load(gates + row, row < rows, 0.0) if ONE_GATE else tl.load(gates + at, inside, 0.0)
    tl.store(y + at, times_sigmoid(tl.load(x + at, inside, 0.0), finite_or_nan(own)), inside)


@device_function
def gate_pairs(total, GELU: tl.constexpr):
    """The columns alternate between gate and up."""
    gates, ups = tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))
    return gated(gates, ups, GELU)


@triton.jit(do_not_specialize=["rows"])
def linear(
    y,
    x,
    x_steps,
    weights,
    weight_steps,
    bias,
    add,
    rows,
    OUTPUTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    GATED: tl.constexpr,  # The weights' rows alternate between gate and up.
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DESCRIPTORS: tl.constexpr,  # `x` and `weights` are tensor descriptors, not pointers.
):
    PER_BAND: tl.constexpr = BAND * ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    band, within = tl.program_id(0) // PER_BAND, tl.program_id(0) % PER_BAND
    height = tl.minimum((rows + (ROWS - 1)) // ROWS - band * BAND, BAND)
    top, left = (band * BAND + within % height) * ROWS, within // height * COLUMNS
    row, column = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
    # Past an edge, a tile reads real rows again, so that the loop needs no mask.
    read_row, read_column = row % rows, column % OUTPUTS
    if not DESCRIPTORS:
        x += read_row[:, None].to(tl.int64) * (BLOCKS * BLOCK) + tl.arange(0, BLOCK)[None, :]
        weights += read_column[:, None].to(tl.int64) * (BLOCKS * BLOCK) + tl.arange(0, BLOCK)[None, :]

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range(BLOCKS):
        if DESCRIPTORS:
            inputs, outputs = x.load([top, block * BLOCK]), weights.load([left, block * BLOCK])
        else:
            inputs, outputs = tl.load(x + block * BLOCK), tl.load(weights + block * BLOCK)
        step = tl.load(x_steps + rows.to(tl.int64) * block + read_row)
        total = fma(tl.dot(inputs, tl.trans(outputs)), step[:, None], total)
    total = total * tl.load(weight_steps + read_column)[None, :]
    if bias is not None:
        total += tl.load(bias + read_column)[None, :]

    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    if GATED:
        total, column = gate_pairs(total, GELU), left // 2 + tl.arange(0, COLUMNS // 2)
    at = row[:, None].to(tl.int64) * WIDTH + column[None, :]
    inside = (row[:, None] < rows) & (column[None, :] < WIDTH)
    if add is not None:
        total += tl.load(add + at, inside, 0.0)
    tl.store(y + at, total, inside)
