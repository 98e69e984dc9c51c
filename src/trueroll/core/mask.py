"""The sampling mask: the ids that each token was drawn from.

Inside a JSON string, or at a high temperature, that is most of the vocabulary: 600 kB of ids for one token.
So a wide row is held as a compressed bitmap, the same bytes that a rollout file stores.
"""

import zlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

WIDE = 1024  # A row of more ids than this is held as a bitmap.
MAX_BITMAP_BYTES = 2**19  # Uncompressed. Four million ids: far past any vocabulary.
_ROW_OVERHEAD_BYTES = 64  # Python's object, and the pointer to it.


class Bitmap(NamedTuple):
    """Id i is bit i % 8, lowest first, of byte i // 8."""

    compressed: bytes  # By zlib.
    width: int  # How many ids it holds.

    @classmethod
    def of(cls, ids: NDArray[np.int32]) -> Self:
        bits = np.zeros(int(ids.max()) + 1, np.bool_)
        bits[ids] = True
        return cls.of_bits(np.packbits(bits, bitorder="little").tobytes(), int(np.count_nonzero(bits)))

    @classmethod
    def of_bits(cls, bits: bytes, width: int) -> Self:
        """`bits` end with the byte of the highest id."""
        # A bitmap has runs but few repeated strings, so zlib's search for those would be wasted.
        deflater = zlib.compressobj(strategy=zlib.Z_RLE)
        return cls(deflater.compress(bits) + deflater.flush(), width)

    def ids(self) -> NDArray[np.int32]:
        packed = np.frombuffer(zlib.decompress(self.compressed), np.uint8)
        return np.flatnonzero(np.unpackbits(packed, bitorder="little").view(np.bool_)).astype(np.int32)

    def holds(self, token_id: int) -> bool:
        byte, bit = divmod(token_id, 8)
        packed = zlib.decompress(self.compressed)
        return 0 <= byte < len(packed) and bool(packed[byte] >> bit & 1)


PackedRow = bytes | Bitmap  # The bytes are those of the ids, as int32.


def pack_row(ids: NDArray[np.int32]) -> PackedRow:
    """Loses nothing: a row that a bitmap cannot give back, such as one out of order, stays as it is."""
    if len(ids) <= WIDE:
        return ids.tobytes()
    ascending = (ids[1:] > ids[:-1]).all()
    in_range = ids[0] >= 0 and ids[-1] < 8 * MAX_BITMAP_BYTES
    return Bitmap.of(ids) if ascending and in_range else ids.tobytes()


def pack_rows(ids: NDArray[np.int32], offsets: Sequence[int]) -> list[PackedRow]:
    """Row t is ids[offsets[t]:offsets[t + 1]]."""
    data = ids.tobytes()
    return [
        data[4 * start : 4 * end] if end - start <= WIDE else pack_row(ids[start:end])
        for start, end in pairwise(offsets)
    ]


def unpack_row(row: PackedRow) -> NDArray[np.int32]:
    return row.ids() if isinstance(row, Bitmap) else np.frombuffer(bytearray(row), np.int32)


def row_width(row: PackedRow) -> int:
    return row.width if isinstance(row, Bitmap) else len(row) // 4


def row_nbytes(row: PackedRow) -> int:
    return _ROW_OVERHEAD_BYTES + len(row.compressed if isinstance(row, Bitmap) else row)


class Mask:
    """The ids that each token was drawn from, as CSR: row t is ids[offsets[t]:offsets[t + 1]], ascending.

    `ids` is built when first read, and takes four bytes an id from then on. `row` unpacks one row only.
    """

    packed_rows: tuple[PackedRow, ...]
    logprobs: NDArray[np.float32] | None  # Of the distribution drawn from, aligned with `ids`.
    # `ids` with each row in order of probability, from an upstream that tells that order but no logprobs.
    likeliest_first: NDArray[np.int32] | None = None

    def __init__(
        self, offsets: NDArray[np.int64], ids: NDArray[np.int32], logprobs: NDArray[np.float32] | None = None
    ) -> None:
        self.packed_rows = tuple(pack_rows(np.asarray(ids, np.int32), np.asarray(offsets).tolist()))
        self.logprobs = logprobs

    @classmethod
    def from_packed(
        cls,
        rows: Iterable[PackedRow],
        logprobs: NDArray[np.float32] | None = None,
        likeliest_first: NDArray[np.int32] | None = None,
    ) -> Self:
        mask = cls.__new__(cls)
        mask.packed_rows, mask.logprobs, mask.likeliest_first = tuple(rows), logprobs, likeliest_first
        return mask

    @classmethod
    def from_rows(cls, rows: Sequence[Any], logprobs: Sequence[Any] | None = None) -> Self:
        """From one list or array of ids per token."""
        packed = (pack_row(np.asarray(row, np.int32)) for row in rows)
        return cls.from_packed(packed, None if logprobs is None else _concatenate(logprobs))

    @classmethod
    def join(cls, masks: Sequence[Self]) -> Self:
        scored = [mask.logprobs for mask in masks if mask.logprobs is not None]
        logprobs = _concatenate(scored) if len(scored) == len(masks) else None
        likeliest_first = None
        if any(mask.likeliest_first is not None for mask in masks):  # One without rows tells no order.
            ordered = [mask.ids if mask.likeliest_first is None else mask.likeliest_first for mask in masks]
            likeliest_first = np.concatenate(ordered)
        rows = chain.from_iterable(mask.packed_rows for mask in masks)
        return cls.from_packed(rows, logprobs, likeliest_first)

    @cached_property
    def _has_bitmaps(self) -> bool:
        """Without any, the rows can be measured and joined with no Python code for each."""
        return Bitmap in set(map(type, self.packed_rows))

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        if self._has_bitmaps:
            return np.cumsum([0, *map(row_width, self.packed_rows)], dtype=np.int64)
        return np.cumsum([0, *map(len, self.packed_rows)], dtype=np.int64) // 4

    @cached_property
    def ids(self) -> NDArray[np.int32]:
        if not self._has_bitmaps:
            return np.frombuffer(bytearray().join(self.packed_rows), np.int32)  # type: ignore[arg-type]
        flat = bytearray()
        for row in self.packed_rows:
            flat += row.ids().data if isinstance(row, Bitmap) else row
        return np.frombuffer(flat, np.int32)

    @property
    def id_count(self) -> int:
        """`len(ids)`, without building them."""
        rows = self.packed_rows
        return sum(map(row_width, rows)) if self._has_bitmaps else sum(map(len, rows)) // 4

    @property
    def nbytes(self) -> int:
        """The memory that its packed rows and logprobs take."""
        arrays = sum(array.nbytes for array in (self.logprobs, self.likeliest_first) if array is not None)
        if self._has_bitmaps:
            return arrays + sum(map(row_nbytes, self.packed_rows))
        return arrays + _ROW_OVERHEAD_BYTES * len(self) + 4 * self.id_count

    def __len__(self) -> int:
        return len(self.packed_rows)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mask) or len(self) != len(other):
            return False
        # One set has many compressed forms.
        return all(
            ours == theirs or np.array_equal(unpack_row(ours), unpack_row(theirs))
            for ours, theirs in zip(self.packed_rows, other.packed_rows, strict=True)
        )

    def __repr__(self) -> str:
        return f"<Mask of {len(self)} rows and {self.id_count} ids>"

    def row(self, position: int) -> NDArray[np.int32]:
        return unpack_row(self.packed_rows[position])

    def head(self, count: int) -> Self:
        rows = self.packed_rows[:count]
        logprobs = None if self.logprobs is None else self.logprobs[: self.offsets[len(rows)]]
        ordered = None if self.likeliest_first is None else self.likeliest_first[: self.offsets[len(rows)]]
        return self.from_packed(rows, logprobs, ordered)

    def tolist(self) -> list[list[int]]:
        return [
            row.ids().tolist() if isinstance(row, Bitmap) else memoryview(row).cast("i").tolist()
            for row in self.packed_rows
        ]

    def occurrences(self, token_ids: Sequence[int]) -> NDArray[np.int64]:
        """How often each row names its own token: once, in a sound mask."""
        listed = self.from_packed(b"" if isinstance(row, Bitmap) else row for row in self.packed_rows)
        owners = np.repeat(np.arange(len(self)), np.diff(listed.offsets))
        hits = owners[listed.ids == np.array(token_ids)[owners]]
        counts = np.bincount(hits, minlength=len(self))
        for position, row in enumerate(self.packed_rows):
            if isinstance(row, Bitmap):
                counts[position] = row.holds(int(token_ids[position]))
        return counts


def _concatenate(logprobs: Sequence[Any]) -> NDArray[np.float32]:
    return np.concatenate([np.empty(0, np.float32), *logprobs], dtype=np.float32, casting="unsafe")
