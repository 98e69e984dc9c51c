"""`reference/delta.py`. A row of x, WIDTH wide, is a token's q, k, v, z, b and a; the first three take CONV.

A layer's `recent` inputs are [slots, TAPS - 1, CONV], a ring in which a token's place follows from its
position. Its `states` are [slots, HEADS, KEY_DIM, VALUE_DIM]. `sequences` are those of a `Layout`.
"""

import triton
import triton.language as tl

from trueroll.devices.cuda.kernels.rounding import (
    divide,
    exp,
    finite_or_nan,
    fma,
    own_rows,
    rms_scale,
    times_sigmoid,
    tree_sum,
)
from trueroll.devices.cuda.launch import device_function


@device_function
def in_ring(slot, position, TAPS: tl.constexpr):
    RING: tl.constexpr = TAPS - 1 if TAPS > 1 else 1
    return slot.to(tl.int64) * RING + position % RING


@triton.jit(do_not_specialize=["tokens"])
def convolve(
    x,
    conv,
    recent,
    positions,
    owners,
    sequences,
    qkv,
    tokens,
    query_scale,
    WIDTH: tl.constexpr,
    CONV: tl.constexpr,
    TAPS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    SPAN: tl.constexpr,  # A multiple of KEY_DIM.
    ROWS: tl.constexpr,
):
    """The convolution and its SiLU. Then each key head gets length 1, and each query head `query_scale`."""
    token, columns = own_rows(ROWS), tl.program_id(1) * SPAN + tl.arange(0, SPAN)[None, :]
    live, real = token < tokens, columns < CONV
    sequence = sequences + 4 * tl.load(owners + token, live, 0)
    position, start, slot = tl.load(positions + token, live, 0), tl.load(sequence + 1), tl.load(sequence + 3)
    total = tl.zeros((ROWS, SPAN), tl.float32)
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        earlier = position - back
        kept = recent + in_ring(slot, earlier, TAPS) * CONV
        source = tl.where((earlier >= start) | (back == 0), x + (token - back) * WIDTH, kept)
        inputs = tl.load(source + columns, live & (earlier >= 0) & real, 0.0)
        total = fma(inputs, tl.load(conv + columns * TAPS + tap, real, 0.0), total)
    total = times_sigmoid(total, total)

    heads = tl.reshape(total, (ROWS * SPAN // KEY_DIM, KEY_DIM))
    units = tl.reshape(heads * divide(1.0, tl.sqrt_rn(tree_sum(heads * heads) + 1e-6)), (ROWS, SPAN))
    units = tl.where(columns < KEY_HEADS * KEY_DIM, units * query_scale, units)
    total = tl.where(columns < 2 * KEY_HEADS * KEY_DIM, units, total)
    tl.store(qkv + token * CONV + columns, total, live & real)


@triton.jit(do_not_specialize=["sequence_count"])
def keep_inputs(
    x,
    recent,
    sequences,
    sequence_count,
    WIDTH: tl.constexpr,
    CONV: tl.constexpr,
    TAPS: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Each sequence's last inputs go to its ring, once `convolve` has read the old ones."""
    number, columns = own_rows(ROWS), tl.program_id(1) * SPAN + tl.arange(0, SPAN)[None, :]
    sequence, live = sequences + 4 * number, number < sequence_count
    first, start = tl.load(sequence, live, 0).to(tl.int64), tl.load(sequence + 1, live, 0)
    count, slot = tl.load(sequence + 2, live, 0), tl.load(sequence + 3, live, 0)
    for back in tl.static_range(1, TAPS):
        offset = count - back
        inside = (offset >= 0) & (columns < CONV)
        inputs = tl.load(x + (first + offset) * WIDTH + columns, inside, 0.0)
        tl.store(recent + in_ring(slot, start + offset, TAPS) * CONV + columns, inputs, inside)


@device_function
def softplus(x):
    e = exp(-tl.abs(x))
    ratio = divide(e, e + 2.0)
    square, series = ratio * ratio, tl.full(x.shape, 2 / 13, tl.float32)
    for term in tl.static_range(6):
        series = fma(series, square, 2 / (11 - 2 * term))
    return fma(series, ratio, tl.where(x > 0, x, 0.0))


@triton.jit(do_not_specialize=["tokens"])
def gates(
    x,
    a_log,
    dt_bias,
    decays,
    betas,
    tokens,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
):
    token, head = own_rows(ROWS), tl.arange(0, SPAN)[None, :]
    real = head < HEADS
    inside, b = (token < tokens) & real, x + token * WIDTH + (WIDTH - 2 * HEADS) + head
    tl.store(betas + token * HEADS + head, times_sigmoid(1.0, finite_or_nan(tl.load(b, inside, 0.0))), inside)
    log_rate = tl.load(a_log + head, real, 0.0)
    rate = exp(-tl.abs(log_rate))
    rate = tl.where(log_rate > 0, divide(1.0, rate), rate)
    time = softplus(finite_or_nan(tl.load(b + HEADS, inside, 0.0) + tl.load(dt_bias + head, real, 0.0)))
    tl.store(decays + token * HEADS + head, exp(-(rate * time)), inside)


@triton.jit
def recur(
    y,
    qkv,
    decays,
    betas,
    states,
    sequences,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
):
    """One sequence, token by token. A row is one value column of a head, whose state stays in registers."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = HEADS * VALUE_DIM
    sequence = sequences + 4 * tl.program_id(1)
    first, start, count = tl.load(sequence).to(tl.int64), tl.load(sequence + 1), tl.load(sequence + 2)
    top, d = tl.program_id(0) * ROWS, tl.arange(0, KEY_DIM)[None, :]
    row = top + tl.arange(0, ROWS)[:, None]
    # Rows that share a head load its query and key once.
    head = top // VALUE_DIM if VALUE_DIM % ROWS == 0 else tl.minimum(row // VALUE_DIM, HEADS - 1)
    live = row < tl.where(count > 0, VALUES, 0)  # A sequence of no tokens is padding.
    states += tl.load(sequence + 3).to(tl.int64) * (VALUES * KEY_DIM)
    states += (head * KEY_DIM + d) * VALUE_DIM + (row - head * VALUE_DIM)
    state = tl.where(start > 0, tl.load(states, live, 0.0), 0.0)

    key_columns = head // (HEADS // KEY_HEADS) * KEY_DIM + d
    for offset in range(count):
        token = first + offset
        inputs = qkv + token * (2 * KEYS + VALUES)
        query, key = tl.load(inputs + key_columns), tl.load(inputs + KEYS + key_columns)
        state = state * tl.load(decays + token * HEADS + head)
        error = tl.load(inputs + 2 * KEYS + row, live, 0.0) - tree_sum(state * key)
        state = fma(error * tl.load(betas + token * HEADS + head), key, state)
        tl.store(y + token * VALUES + row, tree_sum(state * query), live)
    tl.store(states, state, live)


@triton.jit(do_not_specialize=["tokens"])
def gate_heads(
    x,
    heads,
    norm,
    y,
    tokens,
    eps,
    WIDTH: tl.constexpr,
    CONV: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
):
    """silu(z) * rms_norm(head). A row is one head of a token."""
    row, d = own_rows(ROWS), tl.arange(0, SPAN)[None, :]
    token, real = row // HEADS, d < VALUE_DIM
    inside = (token < tokens) & real
    head = tl.load(heads + row * VALUE_DIM + d, inside, 0.0)
    normed = head * rms_scale(head, VALUE_DIM, eps) * tl.load(norm + d, real, 0.0)
    z = tl.load(x + token * WIDTH + CONV + row % HEADS * VALUE_DIM + d, inside, 0.0)
    tl.store(y + row * VALUE_DIM + d, times_sigmoid(z, z) * normed, inside)
