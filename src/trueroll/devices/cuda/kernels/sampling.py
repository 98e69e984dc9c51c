"""What cpu/native/sampler.h defines, but for the filters (filters.py). Masses are int64."""

import triton
import triton.language as tl

from trueroll.devices.cuda.kernels.rounding import bits_of, divide, exp, flushed, is_finite, own_rows
from trueroll.devices.cuda.launch import device_function

SQRT_HALF = tl.constexpr(float.fromhex("0x1.6a09e667f3bcdp-1"))
LN2 = tl.constexpr(float.fromhex("0x1.62e42fefa39efp-1"))

# The int64 columns of a draw's settings. TEMPERATURE and MIN_P are a float32's and a float64's bits, and
# TOP_P is in units of 2**-62. FILTERED is 1 if a filter is set, and MASK is one of the forms below.
SETTINGS = tl.constexpr(12)
ROW, TEMPERATURE, SEED, POSITION, SAMPLE, FORCED = map(tl.constexpr, range(6))
TOP_K, TOP_P, MIN_P, SGLANG, FILTERED, MASK = map(tl.constexpr, range(6, 12))
NO_MASK, PACKED_MASK, MASK_WITH_LOGPROBS = map(tl.constexpr, range(3))
# The int64 columns of its result, floats as their bits. The last five are written by filters.py.
RESULTS = tl.constexpr(9)
TOKEN, LOGPROB, PEAK, LOG_TOTAL = map(tl.constexpr, range(4))
CANDIDATES, LAST_KEPT, KEPT, KEPT_MASS, MASK_WORDS = map(tl.constexpr, range(4, 9))


@device_function
def float_of(bits):
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@device_function
def scaled(logits, temperature):
    """z. It never falls as the logit grows, so the largest logit gives the peak."""
    return flushed(divide(flushed(logits), temperature))


@device_function
def mass_of(z, peak):
    return tl.where(is_finite(peak), exp(z - peak) * 2.0**40, 0.0).to(tl.int64)


@device_function
def log_mass(total):
    return logarithm(total.to(tl.float64) * tl.full((1, 1), 2.0**-40, tl.float64))


@device_function
def logarithm(x):
    """In float64, by the series of atanh."""
    bits = x.to(tl.int64, bitcast=True)
    exponent = (bits >> 52) - 1022
    mantissa = ((bits & (2**52 - 1)) | (1022 << 52)).to(tl.float64, bitcast=True)
    small = mantissa < tl.full((1, 1), SQRT_HALF, tl.float64)
    mantissa, exponent = tl.where(small, mantissa * 2, mantissa), tl.where(small, exponent - 1, exponent)
    ratio = (mantissa - 1) / (mantissa + 1)  # In float64, `/` is rounded as IEEE says.
    series = tl.full(x.shape, 0, tl.float64)
    for term in tl.static_range(11):
        series = series * (ratio * ratio) + tl.full((1, 1), 1 / (21 - 2 * term), tl.float64)
    return exponent.to(tl.float64) * tl.full((1, 1), LN2, tl.float64) + ratio * 2 * series


@device_function
def logprob_of(z, peak, log_total):
    return ((z - peak).to(tl.float64) - log_total).to(tl.float32) + 0.0


@device_function
def open_rows(logits, tops, settings, draw, VOCAB: tl.constexpr):
    """Each draw's logits, temperature and peak. Without settings, draw i is of row i at temperature 1."""
    if settings is None:
        row, temperature = draw, 1.0
    else:
        row = tl.load(settings + draw * SETTINGS + ROW)
        temperature = float_of(tl.load(settings + draw * SETTINGS + TEMPERATURE))
    return logits + row * VOCAB, temperature, scaled(tl.load(tops + row), temperature)


@device_function
def load_z(row, ids, temperature, VOCAB: tl.constexpr):
    return scaled(tl.load(row + ids, ids < VOCAB, float("-inf")), temperature)


@triton.jit(do_not_specialize=["draws"])
def chunk_masses(
    logits, tops, settings, sums, draws, VOCAB: tl.constexpr, CHUNK: tl.constexpr, ROWS: tl.constexpr
):
    draw = tl.minimum(own_rows(ROWS), draws - 1)  # Here and below, rows past the end repeat the last one.
    row, temperature, peak = open_rows(logits, tops, settings, draw, VOCAB)
    z = load_z(row, tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)[None, :], temperature, VOCAB)
    tl.store(sums + draw * tl.num_programs(1) + tl.program_id(1), tl.sum(mass_of(z, peak), 1, keep_dims=True))


@device_function
def load_sums(sums, draw, CHUNKS: tl.constexpr, SPAN: tl.constexpr):
    chunk = tl.arange(0, SPAN)[None, :]
    return tl.load(sums + draw * CHUNKS + chunk, chunk < CHUNKS, 0)


@triton.jit(do_not_specialize=["draws"])
def log_softmax(
    logits,
    tops,
    sums,
    y,
    draws,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
):
    draw, ids = tl.minimum(own_rows(ROWS), draws - 1), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)[None, :]
    row, temperature, peak = open_rows(logits, tops, None, draw, VOCAB)
    total = tl.sum(load_sums(sums, draw, (VOCAB + CHUNK - 1) // CHUNK, SPAN), 1, keep_dims=True)
    logprobs = logprob_of(load_z(row, ids, temperature, VOCAB), peak, log_mass(total))
    tl.store(y + draw * VOCAB + ids, tl.where(is_finite(peak), logprobs, float("nan")), ids < VOCAB)


@device_function
def random_point(own_settings, total):
    """In [0, total), by Philox4x32-10."""
    seed = tl.load(own_settings + SEED).to(tl.uint64, bitcast=True)
    position, sample = tl.load(own_settings + POSITION), tl.load(own_settings + SAMPLE)
    zero = tl.full(total.shape, 0, tl.uint32)
    low, high, _, _ = tl.philox(seed, position.to(tl.uint32), sample.to(tl.uint32), zero, zero)
    return tl.umulhi((high.to(tl.uint64) << 32) | low.to(tl.uint64), total.to(tl.uint64)).to(tl.int64)


@device_function
def store_draw(result, token, logprob, peak, log_total, wanted):
    """A row that cannot be drawn from gets id 0, as the next step may read its token before the host has."""
    tl.store(result + TOKEN, tl.where(is_finite(peak), token, 0), wanted)
    tl.store(result + LOGPROB, bits_of(logprob), wanted)
    tl.store(result + PEAK, bits_of(peak), wanted)
    tl.store(result + LOG_TOTAL, log_total.to(tl.int64, bitcast=True), wanted)


@triton.jit(do_not_specialize=["draws"])
def draw_unfiltered(
    logits,
    tops,
    settings,
    sums,
    results,
    draws,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
):
    """The first id whose running mass passes the random point, or the forced one."""
    draw = tl.minimum(own_rows(ROWS), draws - 1)
    row, temperature, peak = open_rows(logits, tops, settings, draw, VOCAB)
    masses = load_sums(sums, draw, (VOCAB + CHUNK - 1) // CHUNK, SPAN)
    total = tl.sum(masses, 1, keep_dims=True)
    point = random_point(settings + draw * SETTINGS, total)
    before = tl.cumsum(masses, 1) <= point
    point -= tl.sum(tl.where(before, masses, 0), 1, keep_dims=True)
    first = tl.sum(before.to(tl.int32), 1, keep_dims=True) * CHUNK
    z = load_z(row, first + tl.arange(0, CHUNK)[None, :], temperature, VOCAB)
    token = first + tl.sum((tl.cumsum(mass_of(z, peak), 1) <= point).to(tl.int32), 1, keep_dims=True)
    forced = tl.load(settings + draw * SETTINGS + FORCED).to(tl.int32)
    token = tl.where(forced < 0, token, forced)

    log_total = log_mass(total)
    logprob = logprob_of(load_z(row, token, temperature, VOCAB), peak, log_total)
    store_draw(results + draw * RESULTS, token, logprob, peak, log_total, draw >= 0)


@triton.jit(do_not_specialize=["rows", "mask_bytes"])
def restrict(
    logits, draws, masks, rows, mask_bytes, VOCAB: tl.constexpr, CHUNK: tl.constexpr, ROWS: tl.constexpr
):
    row, ids = own_rows(ROWS), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)[None, :]
    inside = (row < rows) & (ids < VOCAB)
    byte = tl.load(masks + row * mask_bytes + ids // 8, inside & (ids // 8 < mask_bytes), 255).to(tl.int32)
    target = logits + tl.load(draws + row, row < rows, 0) * VOCAB + ids
    tl.store(target, float("-inf"), inside & ((byte >> (ids % 8)) & 1 == 0))
