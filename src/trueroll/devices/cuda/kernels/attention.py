"""Paged attention. Heads are padded with zeros from DIM to SPAN, a power of two.

A layer's keys and values are integers [pages, KV heads, PAGE, SPAN] and steps [pages, KV heads, PAGE].
"""

import triton
import triton.language as tl

from trueroll.devices.cuda.kernels.rounding import (
    LEVELS,
    PAGE,
    SEGMENT_PAGES,
    TINY,
    divide,
    exp2,
    fma,
    is_finite,
    largest,
    length,
    nearest,
    nearest_integer,
    own_rows,
    rms_scale,
    to_radius,
)
from trueroll.devices.cuda.launch import device_function

NO_PEAK = tl.constexpr(-(2.0**30))
UNIT = tl.constexpr(2.0**22)  # The mass of a weight of 1.


@triton.jit(do_not_specialize=["tokens"])
def store_heads(
    qkv,
    query_norm,
    key_norm,
    rope_table,
    positions,
    axes,  # If given, a token has three positions, and these say which of them each frequency reads.
    slots,  # Page * PAGE + place in it. A token with a slot of -1 is padding, and leaves no KV.
    queries,
    query_steps,
    keys,
    key_steps,
    values,
    value_steps,
    tokens,
    eps,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,  # Of the dimensions that rotate, which come first.
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Norms, rotates and rounds. A row is one query head of a token, or one key head with its value."""
    row, d = own_rows(ROWS), tl.arange(0, SPAN)[None, :]
    token, head = row // (HEADS + KV_HEADS), row % (HEADS + KV_HEADS)
    live, is_query, real, low = token < tokens, head < HEADS, d < DIM, d < HALF
    source, opposite = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM, tl.where(low, d + HALF, d - HALF)
    x, partner = tl.load(source + d, live & real, 0.0), tl.load(source + opposite, live & real, 0.0)
    if query_norm is not None:
        scale = rms_scale(x, DIM, eps)
        x = x * scale * norm_weights(query_norm, key_norm, is_query, d, real)
        partner = partner * scale * norm_weights(query_norm, key_norm, is_query, opposite, real)
    if HALF > 0:
        if axes is None:
            position = tl.load(positions + token, live, 0)
        else:
            position = tl.load(positions + 3 * token + tl.load(axes + d % HALF), live, 0)
        cosines = rope_table + position.to(tl.int64) * (2 * HALF) + d % HALF
        straight, cross = x * tl.load(cosines), partner * tl.load(cosines + HALF)
        x = tl.where(d < 2 * HALF, tl.where(low, straight - cross, straight + cross), x)

    # A masked slot must add exactly nothing, so no value's step may be NaN. The key carries the fault
    # instead, to the queries that really see it.
    value = tl.load(source + KV_HEADS * DIM + d, live & real & ~is_query, 0.0)
    top = largest(value, TINY)
    sound = is_finite(top)
    whole, step = to_radius(x, tl.where(sound, length(x), float("nan")))
    tl.store(queries + (token * HEADS + head) * SPAN + d, whole, live & is_query)
    tl.store(query_steps + token * HEADS + head, step, live & is_query)

    slot = tl.load(slots + token, live, -1).to(tl.int64)
    at, stored = (slot // PAGE * KV_HEADS + head - HEADS) * PAGE + slot % PAGE, (slot >= 0) & ~is_query
    tl.store(keys + at * SPAN + d, whole, stored)
    tl.store(key_steps + at, step, stored)
    levels = tl.where(sound, nearest(value, divide(LEVELS, top)), 0.0)
    tl.store(values + at * SPAN + d, levels.to(tl.float16), stored)
    tl.store(value_steps + at, tl.where(sound, top * (1 / LEVELS), 0.0), stored)


@device_function
def norm_weights(query_norm, key_norm, is_query, d, real):
    return tl.where(is_query, tl.load(query_norm + d, real, 0.0), tl.load(key_norm + d, real, 0.0))


@device_function
def with_segment(peak, mass, out, segment_peak, segment_mass, segment_out):
    new_peak = tl.maximum(peak, segment_peak)
    old, new = exp2(peak - new_peak), exp2(segment_peak - new_peak)
    return new_peak, fma(segment_mass, new, mass * old), fma(segment_out, new, out * old)


@triton.jit(do_not_specialize=["tokens", "table_width", "window"])
def attend(
    y,  # [tokens, heads, DIM]; if SPLIT, one for each segment, and so are `peaks` and `masses`.
    peaks,
    masses,
    queries,
    query_steps,
    keys,
    key_steps,
    values,
    value_steps,
    tiles,  # Each is (its first token, that one's position, how many tokens, their sequence).
    tables,
    tokens,
    table_width,
    window,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    SPLIT: tl.constexpr,  # Each segment has its own program, and `join_segments` follows.
    CAUSAL: tl.constexpr,
):
    """One tile of queries and one KV head. A row is one query head of a token."""
    tile, kv_head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    first, start, count = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    table = tables + tl.load(tile + 3).to(tl.int64) * table_width
    row, d, slot = tl.arange(0, ROWS)[:, None], tl.arange(0, SPAN)[None, :], tl.arange(0, PAGE)
    live, position = row // GROUP < count, start + row // GROUP
    head = ((first + row // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
    query = tl.load(queries + head * SPAN + d, live, 0.0)
    query_step = tl.load(query_steps + head, live, 0.0) * scale

    first_page, end_page = tl.maximum(start + 1 - window, 0) // PAGE, (start + count + (PAGE - 1)) // PAGE
    if not CAUSAL:
        position, end_page = tl.full((ROWS, 1), 0, tl.int32) + (tokens - 1), (tokens + (PAGE - 1)) // PAGE
    first_segment = first_page // SEGMENT_PAGES
    end_segment = (end_page + (SEGMENT_PAGES - 1)) // SEGMENT_PAGES
    if SPLIT:
        first_segment, end_segment = tl.program_id(2), tl.minimum(tl.program_id(2) + 1, end_segment)
    total_peak, total_mass = tl.full((ROWS, 1), NO_PEAK, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    for segment in range(first_segment, end_segment):
        peak, mass = tl.full((ROWS, 1), NO_PEAK, tl.float32), tl.zeros((ROWS, 1), tl.float32)
        out = tl.zeros((ROWS, SPAN), tl.float32)
        low = tl.maximum(first_page, segment * SEGMENT_PAGES)
        for page in range(low, tl.minimum(end_page, (segment + 1) * SEGMENT_PAGES)):
            at = (tl.load(table + page).to(tl.int64) * KV_HEADS + kv_head) * PAGE
            key = tl.load(keys + at * SPAN + (slot[:, None] * SPAN + d))
            scores = tl.dot(query, tl.trans(key)) * tl.load(key_steps + at + slot)[None, :] * query_step
            back = position - page * PAGE - slot[None, :]
            scores = tl.where(back.to(tl.uint32) < window.to(tl.uint32), scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.ceil(tl.max(scores, 1, keep_dims=True)))
            weights, shrink = exp2(scores - new_peak), exp2(peak - new_peak)
            units = tl.sum(nearest_integer(weights, UNIT), 1, keep_dims=True)
            peak, mass = new_peak, fma(mass, shrink, units)

            weights = weights * tl.load(value_steps + at + slot)[None, :]
            top = largest(weights, 2.0**-100)  # A NaN score reaches the output through this.
            levels = nearest(weights, divide(LEVELS, top)).to(tl.float16)
            value = tl.load(values + at * SPAN + (slot[:, None] * SPAN + d))
            out = fma(tl.dot(levels, value), top * (1 / LEVELS), out * shrink)

        inside = live & (d < DIM)
        if SPLIT:
            part = head + tokens.to(tl.int64) * (KV_HEADS * GROUP) * segment
            tl.store(peaks + part, peak, live)
            tl.store(masses + part, mass, live)
            tl.store(y + part * DIM + d, out, inside)
        else:
            # The total waits in `y`, as the registers have no room for it.
            written = live & (d < tl.where(first_segment < segment, DIM, 0))
            total = tl.load(y + head * DIM + d, written, 0.0, volatile=True)
            total_peak, total_mass, total = with_segment(total_peak, total_mass, total, peak, mass, out)
            factor = tl.where(end_segment - 1 == segment, divide(UNIT, total_mass), 1.0)
            tl.store(y + head * DIM + d, total * factor, inside)
            tl.debug_barrier()  # Another thread may be the one to read it.


@triton.jit(do_not_specialize=["tokens"])
def join_segments(
    y,
    outs,
    peaks,
    masses,
    positions,
    tokens,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
):
    head, d = own_rows(ROWS), tl.arange(0, SPAN)[None, :]
    live = head // HEADS < tokens
    last = tl.load(positions + head // HEADS, live, 0) // (SEGMENT_PAGES * PAGE)
    peak, mass = tl.full((ROWS, 1), NO_PEAK, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    out = tl.zeros((ROWS, SPAN), tl.float32)
    for segment in range(tl.max(last) + 1):
        part, seen = head + tokens.to(tl.int64) * HEADS * segment, live & (last >= segment)
        its_peak, its_mass = tl.load(peaks + part, seen, NO_PEAK), tl.load(masses + part, seen, 0.0)
        its_out = tl.load(outs + part * DIM + d, seen & (d < DIM), 0.0)
        peak, mass, out = with_segment(peak, mass, out, its_peak, its_mass, its_out)
    tl.store(y + head * DIM + d, out * divide(UNIT, mass), live & (d < DIM))
