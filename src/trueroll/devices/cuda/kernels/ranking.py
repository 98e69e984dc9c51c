"""What a report tells of a draw: values, ranks and the top ids, as devices/ranking.py defines them.

A query is a draw's settings, with the row and the temperature of the reported distribution, and a result with
that distribution's peak and total. A query with a mask ranks within the mask, where other ids are at -inf.
"""

import triton
import triton.language as tl

from trueroll.devices.cuda.kernels.filters import BELOW_ALL, rank_key
from trueroll.devices.cuda.kernels.rounding import bits_of, divide, flushed, own_rows
from trueroll.devices.cuda.kernels.sampling import (
    LAST_KEPT,
    LOG_TOTAL,
    MASK,
    NO_MASK,
    PEAK,
    RESULTS,
    ROW,
    SETTINGS,
    TEMPERATURE,
    float_of,
    logprob_of,
    scaled,
)
from trueroll.devices.cuda.launch import device_function


@device_function
def values_of(logits, queries, results, query, ids, VOCAB: tl.constexpr, AS_LOGITS: tl.constexpr):
    """For these ids: their values, whether the mask leaves them out, and the values by which they rank."""
    own, result = queries + query * SETTINGS, results + query * RESULTS
    temperature, has_mask = float_of(tl.load(own + TEMPERATURE)), tl.load(own + MASK) != NO_MASK
    own_logits = tl.load(logits + tl.load(own + ROW) * VOCAB + ids, ids < VOCAB, float("-inf"))
    z = scaled(own_logits, temperature)
    if AS_LOGITS:
        reported = divide(own_logits, temperature)
        ranked = flushed(reported)
    else:
        log_total = tl.load(result + LOG_TOTAL).to(tl.float64, bitcast=True)
        reported = logprob_of(z, float_of(tl.load(result + PEAK)), log_total)
        ranked = flushed(tl.where(has_mask, reported, divide(own_logits, temperature)))
    is_out = has_mask & (rank_key(z, ids) < tl.load(result + LAST_KEPT))
    return reported, is_out, tl.where(is_out, float("-inf"), ranked)


@triton.jit(do_not_specialize=["count"])
def rank_keys(
    logits,
    queries,
    results,
    keys,  # Padded to whole chunks.
    count,
    VOCAB: tl.constexpr,
    AS_LOGITS: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
):
    query = tl.minimum(own_rows(ROWS), count - 1)
    ids = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)[None, :]
    _, _, ranked = values_of(logits, queries, results, query, ids, VOCAB, AS_LOGITS)
    own_keys = tl.where(ids < VOCAB, rank_key(ranked, ids), BELOW_ALL)
    tl.store(keys + query * (tl.num_programs(1) * CHUNK) + ids, own_keys)


@triton.jit(do_not_specialize=["count", "width"])
def count_ranks(
    logits,
    queries,
    results,
    asked,  # [queries, width] ids.
    ranks,  # [queries, width, chunks]: how many ids of the chunk score at least as high.
    count,
    width,
    VOCAB: tl.constexpr,
    AS_LOGITS: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
):
    query = tl.minimum(own_rows(ROWS), count - 1)
    ids = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)[None, :]
    _, _, ranked = values_of(logits, queries, results, query, ids, VOCAB, AS_LOGITS)
    for column in range(width):
        at = query * width + column
        least = values_of(logits, queries, results, query, tl.load(asked + at), VOCAB, AS_LOGITS)[2]
        as_high = tl.sum(((ranked >= least) & (ids < VOCAB)).to(tl.int32), 1, keep_dims=True)
        tl.store(ranks + at * tl.num_programs(1) + tl.program_id(1), as_high)


@triton.jit(do_not_specialize=["count", "width"])
def reported_values(
    logits,
    queries,
    results,
    asked,
    values,  # Like `asked`: the bits of each id's value.
    count,
    width,
    VOCAB: tl.constexpr,
    AS_LOGITS: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
):
    query = tl.minimum(own_rows(ROWS), count - 1)
    column = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)[None, :]
    ids = tl.load(asked + query * width + column, column < width, 0)
    reported, is_out, _ = values_of(logits, queries, results, query, ids, VOCAB, AS_LOGITS)
    # The first id is the token. Its draw tells whether it was possible.
    reported = tl.where(is_out & (column > 0), float("-inf"), reported)
    tl.store(values + query * width + column, bits_of(reported), column < width)
