"""Tiles are timed once. Only a real GPU times anything, so here a stand-in says which tile is the fastest."""

import json

import pytest

from tests.cuda.gpus import tiles_of
from tests.support.tiny import write_tiny_model
from trueroll.core import BackendError
from trueroll.core.arithmetic import INT16
from trueroll.devices import Model
from trueroll.devices.cuda import tiles, tuning


@pytest.fixture
def model(tmp_path, device, monkeypatch):
    monkeypatch.setattr(tiles, "chosen", {})
    monkeypatch.setattr(tuning, "_NARROWEST", 0)
    return Model.load(write_tiny_model(tmp_path, num_hidden_layers=1), INT16, device)


def test_the_choice_is_used_and_kept_and_a_damaged_file_is_timed_again(model, gpus, tmp_path, monkeypatch):
    timed, kept, gpu = [], tmp_path / "cache/tiles.json", gpus[0]
    monkeypatch.setattr(tuning, "_fastest", lambda trial, _: timed.append(trial.key) or trial.candidates[-1])
    with tiles_of(gpu):
        tuning.time_tiles(model, kept)
        count, chosen = len(timed), dict(tiles.chosen)
        assert tiles.matmul_tile(gpu, 3, 120, 128) == tiles.matmul_tiles(gpu)[-1]
        assert tiles.attention_tile(gpu, "many", 3, 16) == tiles.attention_tiles(gpu, "many", 3, 16)[-1]
        tiles.chosen.clear()
        tuning.time_tiles(model, kept)
        assert (len(timed), tiles.chosen) == (count, chosen)
        for damage in ('{"a', "[3]", json.dumps(dict.fromkeys(timed, (1, 1, 1, 1)))):
            kept.write_text(damage)
            timed.clear()
            tuning.time_tiles(model, kept)
            assert (len(timed), tiles.chosen) == (count, chosen)


def test_a_tile_that_changes_a_bit_refuses_the_gpu(device, put, monkeypatch):
    monkeypatch.setattr(tuning, "record", lambda step, _: step)
    monkeypatch.setattr(tuning, "_seconds", lambda replay, _: -replay().item())
    one = tuning._varied(1, 2, device.torch_device)[0, 1:]
    assert tuning._fastest(tuning._Trial("a sum", [1, 2], lambda: lambda _: one), device.torch_device) == 1
    with pytest.raises(BackendError, match="different bits for a sum"):
        tuning._fastest(tuning._Trial("a sum", [1, 2], lambda: lambda tile: one * tile), device.torch_device)
