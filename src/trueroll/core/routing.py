"""Which experts a mixture of experts chose, and the encodings in which servers send them."""

import base64
import io
import math
from dataclasses import dataclass, replace
from tokenize import TokenError
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

# npy     vLLM: a .npy file in base64.
# int32   SGLang: bare little-endian int32 in base64, with no shape.
# object  Dynamo and prime-rl: {"data": base64, "shape": [...], "start": 0, "dtype": "uint8"}.
# nrlre1  NeMo RL: "nrlre1:DTYPE:POSITIONSxLAYERSxK:base64".
# lists   NeMo Gym: nested lists of ids.
RoutingEncoding = Literal["npy", "int32", "object", "nrlre1", "lists"]

UNROUTED = -1  # In place of an expert's id, at a position for which none is known.
_MAX_EXPERT = 2**15 - 1
_NPY_PREFIX = "k05VTVBZ"  # The format's magic bytes, in base64.


@dataclass(frozen=True, eq=False)
class Routing:
    """`ids[t, layer]` are the k experts that the token at position `start + t` went through.

    Positions count from the first token of the prompt. A sample's last token is never fed to the model, so
    its routing ends one position before the sample does.
    """

    ids: NDArray[np.integer]  # [positions, layers, k]
    start: int = 0
    encoding: RoutingEncoding = "npy"  # The encoding that it was decoded from.

    def __post_init__(self) -> None:
        ids = self.ids
        if ids.ndim != 3 or 0 in ids.shape[1:] or ids.dtype.kind not in "iu":
            raise ValueError(f"Routing needs integers of shape [positions, layers, k], not {ids.shape}.")
        if ids.min(initial=0) < UNROUTED or ids.max(initial=0) > _MAX_EXPERT:
            raise ValueError(f"An expert's id must lie between {UNROUTED} and {_MAX_EXPERT}.")
        if type(self.start) is not int or self.start < 0:
            raise ValueError(f"Routing cannot start at position {self.start!r:.40}.")

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Routing) and self.start == other.start and np.array_equal(self.ids, other.ids)
        )

    @property
    def end(self) -> int:
        return self.start + len(self.ids)

    def until(self, end: int) -> Self:
        return replace(self, ids=self.ids[: max(end - self.start, 0)])

    def continued_by(self, later: Self) -> Self | None:
        """These positions, then the further positions of `later`. None if the two do not fit together."""
        if later.ids.shape[1:] != self.ids.shape[1:] or not later.start <= self.end <= later.end:
            return None
        return replace(self, ids=np.concatenate([self.ids, later.ids[self.end - later.start :]]))

    @staticmethod
    def evident_encoding(value: Any) -> RoutingEncoding | None:
        """The only encoding that a text can be in, by its first characters."""
        if not isinstance(value, str):
            return None
        if value.startswith("nrlre1:"):
            return "nrlre1"
        return "npy" if value.startswith(_NPY_PREFIX) else "int32"

    @classmethod
    def decode(cls, value: Any, shape: tuple[int, int] | None = None) -> Self | None:
        """None if `value` is in no known encoding. SGLang's can be read only with `shape`, (layers, k)."""
        encoding = cls.evident_encoding(value)
        try:
            match value:
                case {"data": str(data), "shape": list(stated)}:
                    # Without a dtype, the shape fits the data only if an id is one byte.
                    ids = _array(data, value.get("dtype", "uint8"), stated)
                    return cls(ids, value.get("start", 0), "object")
                case list():
                    return cls(np.array(value), encoding="lists")
                case str() if encoding == "nrlre1":
                    _, dtype, sizes, data = value.split(":")
                    return cls(_array(data, dtype, list(map(int, sizes.split("x")))), encoding="nrlre1")
                case str() if encoding == "npy":
                    return cls(_read_npy(base64.b64decode(value, validate=True)))
                case str() if shape is not None:
                    ids = np.frombuffer(base64.b64decode(value, validate=True), "<i4")
                    return cls(ids.reshape(-1, *shape), encoding="int32")
        except (ValueError, TypeError, OverflowError, SyntaxError, TokenError):
            pass  # A damaged .npy header raises SyntaxError or TokenError.
        return None

    def encode(self, encoding: RoutingEncoding | None = None) -> Any:
        """As a JSON value; by default in the encoding that it came in. Only `object` can say `start`."""
        encoding = encoding or self.encoding
        ids = np.ascontiguousarray(self.ids, self.ids.dtype.newbyteorder("<"))
        if encoding == "object":
            return {
                "data": to_base64(ids),
                "shape": list(ids.shape),
                "start": self.start,
                "dtype": ids.dtype.name,
            }
        if self.start:
            raise ValueError(f"The {encoding} encoding cannot hold routing that starts at {self.start}.")
        if encoding == "lists":
            return ids.tolist()
        if encoding == "int32":
            return to_base64(ids.astype("<i4"))
        if encoding == "nrlre1":
            signed = ids if ids.dtype.name in ("int8", "int16", "int32") else ids.astype("<i2")
            return f"nrlre1:{signed.dtype.name}:{'x'.join(map(str, ids.shape))}:{to_base64(signed)}"
        file = io.BytesIO()
        np.save(file, ids)
        return base64.b64encode(file.getvalue()).decode()


def to_base64(array: NDArray[Any]) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _array(data: str, dtype: str, shape: list[int]) -> NDArray[Any]:
    if dtype not in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"):
        raise ValueError(f"{dtype!r:.40} is no type of an expert's id")
    return np.frombuffer(base64.b64decode(data, validate=True), dtype).reshape(shape)


def _read_npy(data: bytes) -> NDArray[Any]:
    """The header is checked first, since np.load allocates whatever it claims."""
    file = io.BytesIO(data)
    np.lib.format.read_magic(file)
    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    if math.prod(shape) * dtype.itemsize != len(data) - file.tell():
        raise ValueError("the .npy header does not describe its data")
    return np.load(io.BytesIO(data), allow_pickle=False)
