"""Models that are packed from one checkpoint share the matrices that their adapters leave alone."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from trueroll.models.fingerprint import Fingerprint

T = TypeVar("T")


class _Packed(NamedTuple):
    matrix: Any
    digests: dict[str, bytes]  # What it adds to a fingerprint, by the tensors that went into it.


@dataclass(frozen=True)
class Sharing:
    """One model's view of what has been packed from a checkpoint, for one device and arithmetic."""

    changed: frozenset[str] = frozenset()  # The tensors that this model adapts or replaces.
    packed: dict[Hashable, _Packed] = field(default_factory=dict)

    def reused(self) -> set[str]:
        """The tensors that need no new memory."""
        return {name for one in self.packed.values() if self._is_plain(one) for name in one.digests}

    def matrix(self, key: Hashable, fingerprint: Fingerprint, pack: Callable[[], T]) -> T:
        """`pack()`, which adds its tensors to the fingerprint; or what it gave for an earlier model."""
        one = self.packed.get(key)
        if one and self._is_plain(one):
            fingerprint.digests |= one.digests
            return one.matrix  # type: ignore[no-any-return]
        earlier, fingerprint.digests = fingerprint.digests, {}
        matrix = pack()
        one = _Packed(matrix, fingerprint.digests)
        fingerprint.digests = earlier | one.digests
        if self._is_plain(one):
            self.packed[key] = one
        return matrix

    def _is_plain(self, one: _Packed) -> bool:
        return self.changed.isdisjoint(one.digests)
