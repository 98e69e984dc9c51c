"""Draws on the GPU are the CPU's, and only their results leave it."""

import weakref
from array import array
from itertools import product
from typing import get_args

import numpy as np
import pytest

from tests.cuda.gpus import GPUS, tiles_of
from tests.support.arrays import normal
from trueroll.core import LogprobsMode
from trueroll.devices.cuda import sampler as cuda_sampler
from trueroll.devices.cuda.sampler import CudaSampler
from trueroll.devices.draws import DRAW, Bitmasks, DrawBatch, Report
from trueroll.devices.edits import EditTable
from trueroll.devices.sampler import Sampler

F32 = np.float32


def settings_of(rows, **choices):
    """Every combination, for every row."""
    choices = {"row": range(rows), "temperature": [1], "top_p": [1], "forced": [-1]} | choices
    combinations = list(product(*choices.values()))
    settings, rng = np.zeros(len(combinations), DRAW), np.random.default_rng(0)
    for name, column in zip(choices, zip(*combinations, strict=True), strict=True):
        settings[name] = column
    for name in ("seed", "sample", "position"):
        settings[name] = rng.integers(0, np.iinfo(DRAW[name]).max, len(settings), DRAW[name])
    return settings


def hard_rows(width):
    logits = normal(0, 10, width) * F32([[6], [0.5], [3], [1e-39], [1], [1], [1], [1], [1], [1e37]])
    logits[2] = np.round(logits[2])  # Ties, also across each cut.
    logits[4] = np.where(np.arange(width) % (width // 8) == 1, 0, -np.inf)  # Top-p lands on an id's edge.
    logits[5, 3], logits[6, 3], logits[7] = np.nan, np.inf, -np.inf
    logits[8] = 1
    return logits


def assert_same_draws(ours, theirs):
    assert ours.ok.tolist() == theirs.ok.tolist()
    for name in ("tokens", "logprobs", "peak", "log_total"):
        assert getattr(ours, name)[theirs.ok].tobytes() == getattr(theirs, name)[theirs.ok].tobytes(), name
    for name in ("mask_offsets", "mask_ids", "mask_logprobs"):
        assert getattr(ours, name).tobytes() == getattr(theirs, name).tobytes(), name


@pytest.mark.parametrize("width", [203, 20000])
def test_draws_with_no_filter(cpu, device, put, width):
    logits = hard_rows(width)
    settings = settings_of(10, temperature=[1, 0.7, 2e-38], forced=[-1, -1, 5], want_mask=[0, 1])
    assert_same_draws(device.sampler.sample(put(logits), settings), cpu.sample(logits, settings))


@pytest.mark.parametrize("width", [203, 2000])
def test_draws_with_filters(cpu, device, put, width):
    logits = hard_rows(width)
    filters = {
        "top_k": [0, 5, 15, 1500],
        "top_p": [1, 0.5, 0.97],
        "min_p": [0, 0.05],
        "sglang": [0, 1],
    }
    settings = settings_of(10, temperature=[0, 0.7], **filters)
    settings["want_mask"] = np.arange(len(settings)) % 3 > 0
    settings["forced"][::5] = np.resize([1, 0, logits[0].argmax()], len(settings[::5]))
    assert_same_draws(device.sampler.sample(put(logits), settings), cpu.sample(logits, settings))


def test_draws_under_a_gpus_tiles(cpu, device, put):
    logits, settings = normal(0, 2, 4500) * F32([[1], [4]]), settings_of(2, top_p=[1, 1, 0.8])
    with tiles_of(GPUS["H100"]):
        assert_same_draws(device.sampler.sample(put(logits), settings), cpu.sample(logits, settings))


def assert_same_results(cpu, sampler, logits, settings, reports):
    batch, rows = DrawBatch(settings, reports), settings["row"]
    drawing, theirs = (
        sampler.start(sampler.upload(logits), rows, batch),
        Sampler(cpu).start(logits, rows, batch).result(),
    )
    ours, ok = drawing.result(), np.array(theirs.ok)
    assert (ours.ok, ours.masks, ours.reported) == (theirs.ok, theirs.masks, theirs.reported)
    assert F32(ours.logprobs)[ok].tobytes() == F32(theirs.logprobs)[ok].tobytes()
    assert drawing.token_ids.tolist() == ours.token_ids == np.where(ok, theirs.token_ids, 0).tolist()
    return theirs


@pytest.fixture
def copies(monkeypatch):
    """The bytes of each copy to the host."""
    sizes, download = [], CudaSampler.download

    class Noted(cuda_sampler.Download):
        def __init__(self, groups):
            sizes.append(sum(tensor.nbytes for group in groups for tensor in group))
            super().__init__(groups)

    monkeypatch.setattr(cuda_sampler, "Download", Noted)
    monkeypatch.setattr(CudaSampler, "download", lambda self, x: sizes.append(x.nbytes) or download(self, x))
    return sizes


@pytest.mark.parametrize("report", [None, Report("raw_logprobs", True, 20, (5,))])
@pytest.mark.parametrize(
    "choice",
    [{}, {"temperature": [0]}, {"top_k": [40]}, {"top_p": [0.9], "want_mask": [1]}, {"min_p": [0.1]}],
)
def test_a_batch_is_one_small_copy_back_though_a_row_keeps_most_ids(cpu, device, copies, choice, report):
    logits = normal(0, 3, 9000) * F32([[4], [0.1], [4]])
    assert_same_results(cpu, device.sampler, logits, settings_of(3, **choice), [report] * 3)
    (size,) = copies
    assert size < logits.nbytes / 6


def test_a_draw_that_asks_for_every_logprob_does_not_widen_the_others(cpu, device, copies):
    logits, reports = normal(0, 16, 3000), [Report("raw_logprobs", True, count) for count in [-1] + [1] * 15]
    assert_same_results(cpu, device.sampler, logits, settings_of(16), reports)
    assert sum(copies) < 4 * logits[0].nbytes


def test_a_device_that_returns_its_memory_keeps_no_edit_tables(device):
    table = EditTable(array("i", range(8)))
    device.sampler.gather_entries([table])
    kept = weakref.ref(device.sampler._edit_tables._entries)
    device.return_memory()
    assert kept() is None
    assert device.sampler.gather_entries([table])[0].flatten().tolist() == list(table.words)


def test_masks_that_outgrow_the_copy_take_a_second_one_once(cpu, device, copies, monkeypatch):
    monkeypatch.setattr(cuda_sampler, "_SPARE_MASK_WORDS", 10)
    sampler, logits = CudaSampler(cpu, device.torch_device), normal(0, 3, 3001) * F32([[4], [0.1], [1]])
    for so_far in (2, 3):
        assert_same_results(cpu, sampler, logits, settings_of(3, top_p=[0.9], want_mask=[1]), [None] * 3)
        assert len(copies) == so_far


@pytest.mark.parametrize("mode", get_args(LogprobsMode))
def test_top_logprobs_and_ranks(cpu, device, mode):
    logits, counts = hard_rows(2000), [None, 0, 3, 20, 600, -1, 1]
    settings = settings_of(10, temperature=[1, 0.7], top_p=[1, 0.9], forced=[-1, 7, 1], want_mask=[0, 1])
    reports = [
        Report(mode, at % 11 > 0, counts[at % 7], (1999, 1, 7)[: at % 13], at % 5 == 0, at % 17 == 0)
        for at in range(len(settings))
    ]
    assert len(assert_same_results(cpu, device.sampler, logits, settings, reports).reported) > 150


def test_modes_share_a_batch(cpu, device):
    reports = [None, *(Report(mode, True, 2) for mode in get_args(LogprobsMode)), Report("raw_logprobs")]
    settings = settings_of(7, temperature=[0.8], top_k=[9], want_mask=[1])
    assert_same_results(cpu, device.sampler, normal(0, 7, 100), settings, reports)


def test_bitmasks(cpu, device, put):
    logits, bits = normal(0, 4, 203), np.random.default_rng(0).integers(0, 256, (2, 28), np.uint8)
    ours, bitmasks = put(logits), Bitmasks(np.array([3, 1]), bits)
    device.sampler.restrict(ours, bitmasks)
    Sampler(cpu).restrict(logits, bitmasks)
    assert np.isinf(logits).any() and ours.cpu().numpy().tobytes() == logits.tobytes()
