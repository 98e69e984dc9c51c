"""The weights that adapters are merged into."""

from copy import copy
from functools import cached_property
from typing import Any

from trueroll.core import ModelError
from trueroll.host.model_files import ModelFiles
from trueroll.models.checkpoint import Checkpoint


class BaseWeights:
    """Packed weights are rounded, and a merge comes before rounding. So each adapter reads the base again."""

    def __init__(self, source: ModelFiles | Checkpoint) -> None:
        self._source: ModelFiles | Checkpoint | None = source
        self._stamp: object = None
        # For `Packer`, by the tensors that each stacks: the matrices that no adapter has changed.
        self.shared_matrices: dict[tuple[str, ...], Any] = {}

    @cached_property
    def of_tower(self) -> "BaseWeights":
        """The same source. A tower may outlive its decoder, so it must not hold the decoder's matrices."""
        weights = copy(self)
        weights.shared_matrices = {}
        return weights

    def drop_tensors(self) -> None:
        """Those in memory are their sender's, who goes on changing them."""
        if isinstance(self._source, Checkpoint):
            self._source = self.of_tower._source = None

    def checkpoint(self) -> Checkpoint:
        source, remedy = self._source, "Update the weights from a folder, and load the adapter again."
        if source is None:
            raise ModelError(f"The base weights came as tensors, which the engine does not keep. {remedy}")
        if isinstance(source, Checkpoint):
            return source
        if self._stamp is not None and self._stamp != _stamp(source):
            raise ModelError(
                f"The base weights in {source.name} have changed or gone since loading. {remedy}"
            )
        checkpoint = Checkpoint.from_files(source)
        self._stamp = _stamp(source)
        return checkpoint


def _stamp(files: ModelFiles) -> object:
    folder = files.folder or files.require("config.json").parent
    found = [(path, path.stat()) for path in folder.glob("*.safetensors") if path.exists()]
    return {path: (status.st_ino, status.st_size, status.st_mtime_ns) for path, status in found}
