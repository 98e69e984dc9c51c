"""The weights that transformers holds as buffers, which a trainer's `named_parameters()` leaves out."""

from typing import Any

import numpy as np

from trueroll.devices import Model
from trueroll.engine.transfer.staging import Arrays
from trueroll.models import NamedTensors
from trueroll.models.names import canonical
from trueroll.models.weights import weight_shapes

_BUFFERS = (".e_score_correction_bias",)


def read_buffers(model: Model) -> Arrays:
    """Copies, from the checkpoint that this model has just been packed from."""
    names = [name for name in weight_shapes(model.config) if name.endswith(_BUFFERS)]
    if not names:
        return {}
    assert model.base
    checkpoint = model.base.checkpoint()
    return {name: np.array(checkpoint.read(name)) for name in names}


def with_buffers(tensors: NamedTensors, buffers: Arrays) -> dict[str, Any]:
    """The tensors, and each of the buffers that they lack."""
    given = dict(tensors)
    given_names = set(map(canonical, given))
    return given | {name: values for name, values in buffers.items() if name not in given_names}
