"""Where a model runs. Every device gives the bits of the NumPy code in tests/reference/."""

from trueroll.devices.base import Batch, Cache, Device, Model, Outputs
