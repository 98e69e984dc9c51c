"""Two things that trainers send as pickles. Only their literals are read: no opcode is ever run."""

import math
import pickletools
from typing import Any

from trueroll.control.operations import TensorSpec
from trueroll.core import ModelError

NCCL_ID_BYTES = 128
_LITERAL_OPCODES = {"SHORT_BINUNICODE", "BINUNICODE", "SHORT_BINBYTES", "BINBYTES"}
_LITERAL_OPCODES |= {"BININT", "BININT1", "BININT2", "LONG1"}


def nccl_id(pickled: bytes) -> bytes:
    """From the ctypes structure that vLLM puts in the rendezvous store."""
    strings = [literal for literal in _literals(pickled) if isinstance(literal, bytes)]
    found = [string for string in strings if len(string) == NCCL_ID_BYTES]
    if len(found) != 1:
        raise ModelError("The trainer's store holds no NCCL id. Make the group with vLLM's trainer_init.")
    return found[0]


def tensors_by_dtype(pickled: bytes) -> list[list[TensorSpec]]:
    """From prime-rl's `{dtype: [(name, torch.Size, number of elements), ...]}`.

    Its literals are each dtype's name and each tensor's, the latter followed by its shape and its count.
    """
    entries: list[tuple[str, list[int]]] = []
    for literal in _literals(pickled):
        if isinstance(literal, str) and literal not in ("torch", "Size"):
            entries.append((literal, []))
        elif isinstance(literal, int) and entries:
            entries[-1][1].append(literal)

    groups: dict[str, list[TensorSpec]] = {}
    dtype = None
    for name, numbers in entries:
        if not numbers:
            dtype = name
        elif dtype and min(numbers) >= 0 and math.prod(numbers[:-1]) == numbers[-1]:
            groups.setdefault(dtype, []).append(TensorSpec(name, dtype, numbers[:-1]))
        else:
            raise ModelError(f"The trainer's description of {name:.200} is not in prime-rl's form.")
    return list(groups.values())


def _literals(pickled: bytes) -> list[Any]:
    try:
        return [value for opcode, value, _ in pickletools.genops(pickled) if opcode.name in _LITERAL_OPCODES]
    except ValueError as error:
        raise ModelError(
            f"What the trainer sent to describe its group or weights is damaged: {error}."
        ) from None
