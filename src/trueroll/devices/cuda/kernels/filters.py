"""Draws with a filter or a mask, to the bits of cpu/native/sampler.cpp.

Ids rank by z, with ties to the lower id. An id's rank key is an integer in that order, and each filter keeps
the ids down to some key. Nothing sorts: `find_cut` lists the candidates that might stay and bisects for that
key, so a row that keeps most of the vocabulary takes the same path as one that keeps five ids.
"""

import triton
import triton.language as tl

from trueroll.core.mask import WIDE
from trueroll.devices.cuda.kernels.rounding import bits_of, flushed, is_finite, own_rows
from trueroll.devices.cuda.kernels.sampling import (
    CANDIDATES,
    FILTERED,
    FORCED,
    KEPT,
    KEPT_MASS,
    LAST_KEPT,
    MASK,
    MASK_WITH_LOGPROBS,
    MASK_WORDS,
    MIN_P,
    NO_MASK,
    PACKED_MASK,
    RESULTS,
    ROW,
    SETTINGS,
    SGLANG,
    TOP_K,
    TOP_P,
    float_of,
    load_sums,
    load_z,
    log_mass,
    logarithm,
    logprob_of,
    mass_of,
    open_rows,
    random_point,
    scaled,
    store_draw,
)
from trueroll.devices.cuda.launch import device_function

ID_BITS = tl.constexpr(23)  # The low bits of a rank key, as kMaxVocabulary is 2**23.
ID_MASK = tl.constexpr(2**23 - 1)
ABOVE_ALL, BELOW_ALL = tl.constexpr(2**60), tl.constexpr(-(2**60))
WIDEST_LIST = tl.constexpr(WIDE)  # A packed mask of more ids is a bitmap.


@device_function
def rank_key(z, ids):
    """The higher key ranks first. `z` is flushed, so it is never -0."""
    bits = bits_of(z)
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << ID_BITS) | (ids ^ ID_MASK)


@device_function
def z_of(keys):
    ordered = (keys >> ID_BITS).to(tl.int32)
    return float_of(ordered ^ ((ordered >> 31) & 0x7FFFFFFF))


@device_function
def id_of(keys):
    return (~keys & ID_MASK).to(tl.int32)


@device_function
def tally(candidates, count, peak, least_key, CHUNK: tl.constexpr):
    """The count, mass and lowest key of the candidates from `least_key` up, and the next key below."""
    kept, mass = tl.zeros(count.shape, tl.int64), tl.zeros(count.shape, tl.int64)
    lowest, next_below = tl.full(count.shape, ABOVE_ALL, tl.int64), tl.full(count.shape, BELOW_ALL, tl.int64)
    for start in range(0, tl.max(count), CHUNK):
        place = start + tl.arange(0, CHUNK)[None, :]
        keys = tl.load(candidates + place, place < count, BELOW_ALL)
        stays = (keys >= least_key) & (place < count)
        kept += tl.sum(stays.to(tl.int32), 1, keep_dims=True)
        mass += tl.sum(tl.where(stays, mass_of(z_of(keys), peak), 0), 1, keep_dims=True)
        lowest = tl.minimum(lowest, tl.min(tl.where(stays, keys, ABOVE_ALL), 1, keep_dims=True))
        next_below = tl.maximum(next_below, tl.max(tl.where(stays, BELOW_ALL, keys), 1, keep_dims=True))
    return kept, mass, lowest, next_below


@device_function
def last_kept(candidates, count, peak, low, applies, most, BY_MASS: tl.constexpr, CHUNK: tl.constexpr):
    """The lowest key, from the candidate `low` up, that has no more than `most` ids or mass above it."""
    high = tl.where(applies & (count > 0), rank_key(peak, tl.zeros(count.shape, tl.int32)), low)
    while tl.max((high > low).to(tl.int32)) > 0:
        is_open = high > low
        kept, mass, lowest, next_below = tally(candidates, count, peak, (low + high + 1) >> 1, CHUNK)
        is_enough = (mass if BY_MASS else kept) > most
        # Each bound moves on to a candidate, which skips the empty stretches between keys.
        low = tl.where(is_open & is_enough, lowest, low)
        high = tl.where(is_open & ~is_enough, next_below, high)
    return low


@device_function
def most_mass_above(own_settings, total):
    """An id stays if the mass above it is less than p * total; for SGLang, if it is not more."""
    top_p, total = tl.load(own_settings + TOP_P).to(tl.uint64), total.to(tl.uint64)
    high, low = tl.umulhi(top_p, total), top_p * total
    whole, is_whole = ((high << 2) | (low >> 62)).to(tl.int64), (low << 2) == 0
    return tl.where(is_whole & (tl.load(own_settings + SGLANG) == 0), whole - 1, whole)


@device_function
def takes_a_cut(own_settings):
    return (tl.load(own_settings + FILTERED) != 0) | (tl.load(own_settings + MASK) != NO_MASK)


@triton.jit(do_not_specialize=["draws"])
def find_cut(
    logits,
    tops,
    settings,
    sums,  # None if no top-p is of a whole row's mass.
    bucket_tops,  # Each row's largest logit in each of BUCKETS parts, falling. None without top-k.
    all_candidates,  # Room for VOCAB rank keys for each draw. They come to lie in the order of their ids.
    results,
    draws,
    VOCAB: tl.constexpr,
    BUCKETS: tl.constexpr,
    CHUNK: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
):
    draw = tl.minimum(own_rows(ROWS), draws - 1)
    own, candidates = settings + draw * SETTINGS, all_candidates + draw * VOCAB
    row, temperature, peak = open_rows(logits, tops, settings, draw, VOCAB)
    top_k, has_top_p = tl.load(own + TOP_K), tl.load(own + TOP_P) < 2**62
    min_p = tl.load(own + MIN_P).to(tl.float64, bitcast=True)
    of_whole_row = has_top_p & ((tl.load(own + SGLANG) != 0) | ((top_k == 0) & (min_p == 0)))
    least_gap = tl.where(
        min_p > tl.full((1, 1), 2.0**-60, tl.float64), logarithm(min_p).to(tl.float32), -28.0
    )

    # Two shortcuts keep the list short, and leave out only what a filter would.
    least_z, least_mass = tl.full((ROWS, 1), float("-inf"), tl.float32), tl.full((ROWS, 1), 1, tl.int64)
    if bucket_tops is not None:  # k buckets hold an id that is at least this high.
        kth = bucket_tops + tl.load(own + ROW) * BUCKETS + top_k - 1
        least_z = scaled(tl.load(kth, (top_k > 0) & (top_k <= BUCKETS), float("-inf")), temperature)
    whole_mass = least_mass
    if sums is not None:  # Lighter ids hold, between them, under half of what top-p cuts off.
        whole_mass = tl.sum(load_sums(sums, draw, (VOCAB + CHUNK - 1) // CHUNK, SPAN), 1, keep_dims=True)
        too_light = (whole_mass - most_mass_above(own, whole_mass)) // (2 * VOCAB)
        least_mass = tl.maximum(tl.where(of_whole_row, too_light, 1), 1)

    count, is_wanted = tl.zeros((ROWS, 1), tl.int32), takes_a_cut(own)
    for start in range(0, VOCAB, CHUNK):
        ids = start + tl.arange(0, CHUNK)[None, :]
        z = load_z(row, ids, temperature, VOCAB)
        listed = (
            is_wanted & (z >= least_z) & (mass_of(z, peak) >= least_mass) & (flushed(z - peak) >= least_gap)
        )
        tl.store(candidates + count + tl.cumsum(listed.to(tl.int32), 1) - 1, rank_key(z, ids), listed)
        count += tl.sum(listed.to(tl.int32), 1, keep_dims=True)
    tl.debug_barrier()  # Other threads read the list.

    _, _, cut, _ = tally(candidates, count, peak, BELOW_ALL, CHUNK)
    cut = last_kept(candidates, count, peak, cut, top_k > 0, top_k - 1, False, CHUNK)
    _, mass, _, _ = tally(candidates, count, peak, cut, CHUNK)
    most = most_mass_above(own, tl.where(of_whole_row, whole_mass, mass))
    cut = last_kept(candidates, count, peak, cut, has_top_p, most, True, CHUNK)
    kept, mass, _, _ = tally(candidates, count, peak, cut, CHUNK)

    form, result = tl.load(own + MASK), results + draw * RESULTS
    packed_words = tl.where(kept > WIDEST_LIST, (VOCAB + 31) // 32, kept)
    words = tl.where(form == PACKED_MASK, packed_words, tl.where(form == MASK_WITH_LOGPROBS, 2 * kept, 0))
    tl.store(result + CANDIDATES, count)
    tl.store(result + LAST_KEPT, cut)
    tl.store(result + KEPT, kept)
    tl.store(result + KEPT_MASS, mass)
    tl.store(result + MASK_WORDS, words)


@triton.jit(do_not_specialize=["draws"])
def draw_filtered(
    logits,
    tops,
    settings,
    all_candidates,
    results,
    mask_ends,  # The running sum of MASK_WORDS.
    masks,  # int32, end to end. A mask is a bitmap, or its ids and then any logprobs of those.
    draws,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Walks the kept ids to the random point, and writes them out on the way."""
    draw = tl.minimum(own_rows(ROWS), draws - 1)
    own, result = settings + draw * SETTINGS, results + draw * RESULTS
    row, temperature, peak = open_rows(logits, tops, settings, draw, VOCAB)
    count, cut = tl.load(result + CANDIDATES).to(tl.int32), tl.load(result + LAST_KEPT)
    kept, total, form = tl.load(result + KEPT), tl.load(result + KEPT_MASS), tl.load(own + MASK)
    mask = masks + tl.load(mask_ends + draw) - tl.load(result + MASK_WORDS)
    is_bitmap = (form == PACKED_MASK) & (kept > WIDEST_LIST)

    point, log_total = random_point(own, total), log_mass(total)
    token, walked = tl.zeros((ROWS, 1), tl.int32), tl.zeros((ROWS, 1), tl.int32)
    for start in range(0, tl.max(count), CHUNK):
        place = start + tl.arange(0, CHUNK)[None, :]
        keys = tl.load(all_candidates + draw * VOCAB + place, place < count, BELOW_ALL)
        stays = keys >= cut
        masses = tl.where(stays, mass_of(z_of(keys), peak), 0)
        ends = tl.cumsum(masses, 1)
        token += tl.sum(
            tl.where((ends - masses <= point) & (point < ends), id_of(keys), 0), 1, keep_dims=True
        )
        point -= tl.sum(masses, 1, keep_dims=True)

        entry = mask + walked + tl.cumsum(stays.to(tl.int32), 1) - 1
        tl.store(entry, id_of(keys), stays & (form != NO_MASK) & ~is_bitmap)
        logprobs = logprob_of(z_of(keys), peak, log_total)
        tl.store(entry + kept, bits_of(logprobs), stays & (form == MASK_WITH_LOGPROBS))
        walked += tl.sum(stays.to(tl.int32), 1, keep_dims=True)

    for start in range(0, tl.max(is_bitmap.to(tl.int32)) * VOCAB, CHUNK):
        ids = start + tl.arange(0, CHUNK)[None, :]
        is_kept = rank_key(load_z(row, ids, temperature, VOCAB), ids) >= cut
        words = tl.sum(tl.reshape(is_kept.to(tl.int32) << (ids % 32), (ROWS, CHUNK // 32, 32)), 2)
        word = start // 32 + tl.arange(0, CHUNK // 32)[None, :]
        tl.store(mask + word, words, is_bitmap & (32 * word < VOCAB))

    forced = tl.load(own + FORCED).to(tl.int32)
    token = tl.where(forced < 0, token, forced)
    z = load_z(row, token, temperature, VOCAB)
    is_possible = (rank_key(z, token) >= cut) | (tl.load(own + FILTERED) == 0)
    logprob = tl.where(is_possible & is_finite(peak), logprob_of(z, peak, log_total), float("-inf"))
    store_draw(result, token, logprob, peak, log_total, takes_a_cut(own))
