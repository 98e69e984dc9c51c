"""Times the tiles on the user's GPU, at a model's shapes. Sums are exact, so no choice changes a bit."""

import json
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from trueroll.core import BackendError
from trueroll.devices.base import Batch, Model
from trueroll.devices.cuda import ops, tiles
from trueroll.devices.cuda.cache import PagedKv
from trueroll.devices.cuda.graphs import record
from trueroll.devices.cuda.launch import default_stream
from trueroll.devices.cuda.layout import PAGE, Layout, head_span, lay_out
from trueroll.devices.cuda.paged import paged_attention
from trueroll.devices.cuda.tiles import AttentionWork, Gpu, gpu_of
from trueroll.models import ModelConfig

logger = logging.getLogger(__name__)

_NARROWEST = 512  # In a narrower model a launch takes longer than its kernel, whatever the tile.
_MATRICES = 8  # Of one shape, multiplied in turn, so that the weights come from memory and not from L2.
# Sequences, the tokens that each feeds, and its length after those.
_ATTENTION_LOADS: dict[AttentionWork, tuple[int, int, int]] = {
    "few": (8, 1, 1024),
    "many": (128, 1, 512),
    "prefill": (4, 512, 1024),
}

Run = Callable[[Any], Tensor]  # Takes a tile.


class _Trial(NamedTuple):
    key: str
    candidates: Sequence[Any]
    prepare: Callable[[], Run]


def time_tiles(model: Model, kept: Path) -> None:
    """Fills `tiles.chosen` for this model: from the file `kept`, and by timing what that lacks."""
    device = model.device.torch_device
    gpu = gpu_of(device)
    if gpu is None or model.config.hidden_size < _NARROWEST:
        return
    choices = {}
    with suppress(OSError, ValueError, TypeError):
        choices = dict(json.loads(kept.read_bytes()))
    before = dict(choices)
    for trial in (*_matmul_trials(model, gpu), *_attention_trials(model.config, gpu, device)):
        if choices.get(trial.key) not in [list(tile) for tile in trial.candidates]:
            if choices == before:
                logger.info("Timing the kernels' tiles on this GPU, once for each shape of model.")
            with torch.inference_mode(False), default_stream(device):
                choices[trial.key] = list(_fastest(trial, device))
        tiles.chosen[gpu, trial.key] = trial.candidates[0]._make(choices[trial.key])
    if choices != before:
        with suppress(OSError):  # With no cache folder, they are timed at every start.
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_text(json.dumps(choices))


def _fastest(trial: _Trial, device: torch.device) -> Any:
    run, seconds, expected = trial.prepare(), {}, None
    for tile in trial.candidates:
        try:
            bits = run(tile).view(torch.int32)  # This compiles the kernel, which a recording must not do.
        except OutOfResources:  # The first candidate is known to fit, and the others may not.
            if expected is None:
                raise
            continue
        expected = bits if expected is None else expected
        if not torch.equal(bits, expected):
            raise BackendError(
                f"On {device}, {tile} and {trial.candidates[0]} give different bits for {trial.key}, so its "
                "rollouts would not be exact. Use --device cpu, and report this."
            )
        replay = record(partial(run, tile), device)
        seconds[tile] = min(_seconds(replay, device) for _ in range(4))
    return min(seconds, key=seconds.__getitem__)


def _seconds(replay: Callable[[], None], device: torch.device) -> float:
    stream = torch.cuda.current_stream(device)
    stream.synchronize()
    started = time.perf_counter()
    for _ in range(3):
        replay()
    stream.synchronize()
    return time.perf_counter() - started


def _matmul_trials(model: Model, gpu: Gpu) -> Iterator[_Trial]:
    by_shape = defaultdict(list)
    for matrix in model.packed.matrices.values():
        by_shape[tuple(matrix.integers.shape), matrix.gated].append(matrix)
    for ((outputs, inputs), _), matrices in by_shape.items():
        is_head = outputs == model.config.vocab_size
        for rows in tiles.TIMED_ROWS:
            if not is_head or rows <= 256:  # The sampler takes no more at once.
                candidates = [
                    tile for tile in tiles.matmul_tiles(gpu) if rows / 8 <= tile.rows <= max(rows, 64)
                ]
                candidates = candidates or [tile for tile in tiles.matmul_tiles(gpu) if tile.rows >= 64]
                prepare = partial(_products, matrices[:_MATRICES], rows)
                yield _Trial(tiles.matmul_key(rows, outputs, inputs), candidates, prepare)


def _products(matrices: list[ops.Matrix], rows: int) -> Run:
    x = ops.to_operand(_varied(rows, matrices[0].inputs, matrices[0].integers.device))

    def run(tile: tiles.MatmulTile) -> Tensor:
        y = None
        for matrix in matrices:
            y = ops.linear(x, matrix, y, tile=tile)
        return y

    return run


def _attention_trials(config: ModelConfig, gpu: Gpu, device: torch.device) -> Iterator[_Trial]:
    group, span = config.num_attention_heads // config.num_key_value_heads, head_span(config)
    for work, load in _ATTENTION_LOADS.items():
        prepare = partial(_attentions, config, device, *load)
        yield _Trial(
            tiles.attention_key(work, group, span), tiles.attention_tiles(gpu, work, group, span), prepare
        )


def _attentions(config: ModelConfig, device: torch.device, sequences: int, fed: int, length: int) -> Run:
    spec = next(iter(config.attention_layers.values()))
    pages = np.arange(sequences * length // PAGE, dtype=np.int32).reshape(sequences, -1)
    (kv,) = PagedKv(config, 1, pages.size, device).layers
    for tensor, scale in zip(kv, (300, 0.003, 300, 0.01), strict=True):
        values = _varied(len(tensor), tensor[0].numel(), device).view(tensor.shape) * scale
        tensor.copy_(values.round() if scale > 1 else values.abs())
    width = (config.num_attention_heads + 2 * config.num_key_value_heads) * config.head_dim
    qkv = _varied(sequences * fed, width, device)
    starts, counts, outputs = (np.full(sequences, value, np.int32) for value in (length - fed, fed, 1))
    batch = Batch(np.zeros(len(qkv), np.int32), starts, counts, outputs, pages)
    layouts: dict[tiles.AttentionTile, Layout] = {}

    def run(tile: tiles.AttentionTile) -> Tensor:
        if tile not in layouts:
            layouts[tile] = Layout.on_device(*lay_out(batch, config, gpu_of(device), tile=tile), device)
        return [paged_attention(qkv, layouts[tile], kv, config, spec, ()) for _ in range(4)][-1]

    return run


def _varied(rows: int, width: int, device: torch.device) -> Tensor:
    """Values from -1 to 1. They leave torch's generator alone, which is the trainer's."""
    return torch.arange(rows * width, device=device).remainder(10007).float().sin().view(rows, width)
