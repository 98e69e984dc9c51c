"""`reference/experts.py`. A pair is a token with one of its experts: number token * PER_TOKEN + its place.

The host never learns how many tokens an expert has, so it waits for nothing, and a graph can record it all.
"""

import triton
import triton.language as tl

from trueroll.devices.cuda.kernels.matmul import gate_pairs
from trueroll.devices.cuda.kernels.rounding import (
    BLOCK,
    divide,
    exp,
    fma,
    is_finite,
    largest,
    own_rows,
    times_sigmoid,
    tree_sum,
)
from trueroll.devices.cuda.launch import device_function


@device_function
def best(merits, numbers, allowed, count):
    """Marks the columns of the `count` best numbers. Ties go to the lower."""
    chosen = tl.zeros(merits.shape, tl.int1)
    for _ in range(count):
        left = allowed & ~chosen
        top = tl.max(tl.where(left, merits, float("-inf")), 1, keep_dims=True)
        first = tl.min(tl.where(left & (merits == top), numbers, merits.shape[1]), 1, keep_dims=True)
        chosen |= left & (numbers == first)
    return chosen


@device_function
def sum_of_best_two(merits, allowed):
    merits = tl.where(allowed, merits, float("-inf"))
    top = tl.max(merits, 1, keep_dims=True)
    tied = tl.sum((merits == top).to(tl.int32), 1, keep_dims=True) > 1
    return top + tl.where(tied, top, tl.max(tl.where(merits < top, merits, float("-inf")), 1, keep_dims=True))


@triton.jit(do_not_specialize=["tokens"])
def route(
    logits,
    bias,
    ids,
    weights,
    tokens,
    scaling,
    EXPERTS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_PER_TOKEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A token with a logit or bias that is not finite gets the first experts, and weights of NaN."""
    token, expert = own_rows(ROWS), tl.arange(0, SPAN)[None, :]
    real = expert < EXPERTS
    merits = tl.load(logits + token * EXPERTS + expert, (token < tokens) & real, 0.0)
    sound = is_finite(largest(merits, 0.0))
    if bias is not None:
        biases = tl.load(bias + expert, real, 0.0)
        sound &= is_finite(largest(biases, 0.0))
    merits = tl.where(real, tl.where(sound, merits, 0.0), float("-inf"))
    if SIGMOID:
        scores = times_sigmoid(1.0, merits)
        merits = scores if bias is None else scores + tl.where(sound, biases, 0.0)
    else:
        scores = exp(merits - tl.max(merits, 1, keep_dims=True))

    if GROUPS_PER_TOKEN < GROUPS:
        group, group_merits = expert // (EXPERTS // GROUPS), tl.zeros((ROWS, SPAN), tl.float32)
        for number in range(GROUPS):
            group_merits = tl.where(group == number, sum_of_best_two(merits, group == number), group_merits)
        merits = tl.where(best(group_merits, group, real, GROUPS_PER_TOKEN), merits, float("-inf"))
    chosen = best(merits, expert, real, PER_TOKEN)

    if RENORMALIZE:
        scores = divide(scores, tree_sum(tl.where(chosen, scores, 0.0)) + 1e-20)
    elif not SIGMOID:
        scores = divide(scores, tree_sum(scores))
    pair, stored = token * PER_TOKEN + tl.cumsum(chosen.to(tl.int32), 1) - 1, chosen & (token < tokens)
    tl.store(ids + pair, tl.broadcast_to(expert, (ROWS, SPAN)), stored)
    tl.store(weights + pair, tl.where(sound, scores * scaling, float("nan")), stored)


@triton.jit(do_not_specialize=["tokens"])
def group_pairs(ids, slots, counts, members, tokens, PER_TOKEN: tl.constexpr, SPAN: tl.constexpr):
    """Lists each expert's pairs in its row of `members`. Their order varies, and changes no bit."""
    pair = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    live = pair // PER_TOKEN < tokens
    if slots is not None:  # Padding must not make a step read more experts.
        live &= tl.load(slots + pair // PER_TOKEN, live, -1) >= 0
    expert = tl.load(ids + pair, live, 0).to(tl.int64)
    place = tl.atomic_add(counts + expert, 1, live, sem="relaxed")
    tl.store(members + expert * tokens + place, pair, live)


@triton.jit(do_not_specialize=["tokens"])
def grouped_linear(
    y,  # A row for each pair.
    x,
    x_steps,
    weights,  # The experts' matrices, one below the other.
    weight_steps,
    counts,  # Padded with zeros to SPAN.
    members,
    tokens,
    PER_TOKEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    GATED: tl.constexpr,  # It is gate_up_proj: x has a row for each token, and not for each pair.
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """`linear` for each expert. Tiles that read the same weights run together, while those are in L2."""
    experts = tl.arange(0, SPAN)
    programs = (tl.load(counts + experts) + (ROWS - 1)) // ROWS * ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    earlier = tl.cumsum(programs, 0) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32)).to(tl.int64)
    if expert == SPAN:  # The grid is large enough for any routing.
        return
    count, within = tl.load(counts + expert), tl.program_id(0) - tl.sum(tl.where(earlier, programs, 0))
    height = (count + (ROWS - 1)) // ROWS
    place, left = within % height * ROWS + tl.arange(0, ROWS), within // height * COLUMNS
    # Past an edge, a tile reads real rows again, so that the loop needs no mask.
    pair = tl.load(members + expert * tokens + place % count).to(tl.int64)
    output = expert * OUTPUTS + (left + tl.arange(0, COLUMNS)) % OUTPUTS
    row, rows = (pair // PER_TOKEN, tokens) if GATED else (pair, tokens * PER_TOKEN)
    x += row[:, None] * (BLOCKS * BLOCK) + tl.arange(0, BLOCK)[None, :]
    weights += output[:, None] * (BLOCKS * BLOCK) + tl.arange(0, BLOCK)[None, :]

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range(BLOCKS):
        sums = tl.dot(tl.load(x + block * BLOCK), tl.trans(tl.load(weights + block * BLOCK)))
        total = fma(sums, tl.load(x_steps + rows.to(tl.int64) * block + row)[:, None], total)
    total = total * tl.load(weight_steps + output)[None, :]

    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    if GATED:
        total, left = gate_pairs(total, False), left // 2
    column = left + tl.arange(0, total.shape[1])[None, :]
    tl.store(y + pair[:, None] * WIDTH + column, total, (place[:, None] < count) & (column < WIDTH))


@triton.jit(do_not_specialize=["tokens"])
def mix(
    outputs,
    weights,
    y,
    tokens,
    PER_TOKEN: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
):
    token, columns = own_rows(ROWS), tl.program_id(1) * SPAN + tl.arange(0, SPAN)[None, :]
    inside, total = (token < tokens) & (columns < WIDTH), tl.zeros((ROWS, SPAN), tl.float32)
    for place in range(PER_TOKEN):
        pair = token * PER_TOKEN + place
        weight = tl.load(weights + pair, token < tokens, 0.0)
        total = fma(tl.load(outputs + pair * WIDTH + columns, inside, 0.0), weight, total)
    tl.store(y + token * WIDTH + columns, total, inside)
