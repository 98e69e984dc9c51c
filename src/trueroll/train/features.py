"""The tower's part of a pass: it runs once for each distinct view.

Under FSDP2, ranks must gather and reduce in one order, but each has its own number of views. So the tower is
gathered whole, once, before the decoder runs. A rank with no view runs a blank one if another rank has any.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueroll.devices.tensor_kernels import Source, TensorKernels
from trueroll.models import TowerSpec, tower
from trueroll.models.views import View
from trueroll.train.checksum import checksum
from trueroll.train.functions import checkpointing
from trueroll.train.parameters import as_matrices, tower_layers
from trueroll.train.shards import whole
from trueroll.train.tower_ops import AutogradTowerOps
from trueroll.train.views import ShownView
from trueroll.vision.cache import BoundedCache

_KEPT_BYTES = 2**28


class TowerFeatures:
    """Keeps a frozen tower's features, since a group may be scored in several passes, and more than once."""

    def __init__(self, kernels: TensorKernels) -> None:
        self._kernels = kernels
        self._kept: BoundedCache[Tensor] = BoundedCache(_KEPT_BYTES, lambda features: features.nbytes)

    def of(
        self, views: Sequence[ShownView], base: Any, spec: TowerSpec, shards: Mapping[str, Source]
    ) -> Tensor:
        """The views' features, end to end. `base` is the transformers model, and `shards` are its tower's."""
        sources = {name: as_matrices(Source(*map(whole, source))) for name, source in shards.items()}
        ops = AutogradTowerOps(self._kernels, spec, sources)
        run_layer = checkpointing(tower.layer, tower_layers(base, spec))

        def encode(view: ShownView) -> Tensor:
            return tower.forward(ops, spec, view.load(), run_layer)

        if not views:
            return tower.forward(ops, spec, _blank_view(spec), run_layer)
        tensors = (value for source in shards.values() for value in source if isinstance(value, Tensor))
        if any(tensor.requires_grad for tensor in tensors):
            return torch.cat([encode(view) for view in views])
        weights = spec, checksum(sources.values())
        return torch.cat([self._kept.get((weights, view.key), partial(encode, view)) for view in views])


def _blank_view(spec: TowerSpec) -> View:
    """One token's patches."""
    return View(np.zeros((spec.merge**2, np.prod(spec.patch_shape)), np.float32), spec.merge, spec.merge)
