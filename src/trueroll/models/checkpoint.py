"""Named tensors, from safetensors files or from memory, checked against a config."""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from trueroll.core import ModelError
from trueroll.core.arithmetic import FLOAT32, Arithmetic
from trueroll.host.model_files import ADAPTER_CONFIG, ModelFiles
from trueroll.models.config import ModelConfig
from trueroll.models.names import canonical, expert_part, in_tower, prediction_layers
from trueroll.models.specs import TowerSpec
from trueroll.models.tower_weights import stored_tower_shapes, tower_shapes
from trueroll.models.weights import EMBEDDING, is_matrix, weight_shapes

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]
# A weight's name -> LoRA's (A, B, scale): the weight becomes weight + (B @ A) * scale.
Adapters = Mapping[str, tuple[Any, Any, float]]

_SAME_MODEL = "The weights and config.json must come from the same model."
_DTYPES = ("BF16", "F16", "F32", "bfloat16", "float16", "float32")


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    source: Any  # An open file, or the tensor itself.
    key: str = ""  # In that file.
    path: Path | None = None
    parts: tuple["_Entry", ...] = ()  # In place of a source: the experts' matrices, one by one.
    transposed: bool = False  # Whether the source has the last two axes of `shape` swapped.


class Checkpoint:
    """Reads one tensor at a time, so that loading never holds two copies of a model.

    Whatever names the tensors came under, they go by those of `weight_shapes` and `tower_shapes`.
    """

    def __init__(self, name: str, entries: dict[str, _Entry]) -> None:
        self.name = name
        self._entries = entries

    @classmethod
    def from_files(cls, files: ModelFiles) -> Self:
        check_no_adapter_beside(files)
        entries: dict[str, _Entry] = {}
        for path in _shards(files):
            try:
                # Read, not mapped: a file that is cut while we load gives an error instead of a crash.
                shard = safe_open(path, "numpy", backend="pread")
            except (SafetensorError, OSError) as error:
                raise _unreadable(path, error) from None
            for name in shard.keys():  # noqa: SIM118 (not a dict)
                if name in entries:
                    raise ModelError(
                        f"{name} is in both {entries[name].path} and {path}. Save the model again."
                    )
                view = shard.get_slice(name)
                entries[name] = _Entry(tuple(view.get_shape()), view.get_dtype(), shard, name, path)
        title = f"The checkpoint of {files.name}"
        return cls(title, _renamed(title, entries))

    @classmethod
    def from_memory(cls, tensors: NamedTensors) -> Self:
        entries = {}
        for name, tensor in dict(tensors).items():
            check_tensor(name, tensor)
            entries[name] = _Entry(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), tensor)
        return cls("The update", _renamed("The update", entries))

    def with_tensors(self, tensors: NamedTensors) -> Self:
        """With these in place of its own."""
        return type(self)(self.name, self._entries | self.from_memory(tensors)._entries)

    @property
    def has_tower(self) -> bool:
        return any(map(in_tower, self._entries))

    def text(self, config: ModelConfig) -> Self:
        """The decoder's tensors, checked."""
        entries = {name: entry for name, entry in self._entries.items() if not in_tower(name)}
        if config.model_type == "qwen3_vl_moe_text":  # Its first checkpoints hold the experts transposed.
            for name, shape in weight_shapes(config).items():
                entry = entries.get(name)
                if entry and len(shape) == 3 and shape != entry.shape == (shape[0], shape[2], shape[1]):
                    entries[name] = entry._replace(shape=shape, transposed=True)
        text = type(self)(self.name, entries)
        text._check_text(config)
        return text

    def tower(self, spec: TowerSpec) -> Self:
        """The tower's tensors, checked. The convolution's may come as a matrix, and is read as one."""
        shapes, stored = tower_shapes(spec), stored_tower_shapes(spec)
        entries = {
            name: entry._replace(shape=shapes[name]) if entry.shape == stored.get(name) else entry
            for name, entry in self._entries.items()
            if in_tower(name)
        }
        tower = type(self)(self.name, entries)
        tower._check_shapes(shapes)
        return tower

    def read(self, name: str) -> NDArray[Any]:
        return as_array(self.tensor(name))

    def tensor(self, name: str) -> Any:
        """An array; or a torch tensor, on the device where it was given."""
        entry = self._entries[name]
        tensor = _fetch(entry)
        if entry.transposed:
            return tensor.swapaxes(1, 2)
        return tensor.reshape(entry.shape) if len(tensor.shape) > 3 else tensor

    def experts(self, name: str) -> Iterator[Any]:
        """Each expert's matrix in turn, as `tensor` would give it. Those stored apart are read apart."""
        entry = self._entries[name]
        if not entry.parts:
            yield from self.tensor(name)
            return
        per_expert = len(entry.parts) // entry.shape[0]
        for start in range(0, len(entry.parts), per_expert):
            yield _fetch(entry._replace(shape=entry.shape[1:], parts=entry.parts[start : start + per_expert]))

    def held_bytes(self, names: Iterable[str], arithmetic: Arithmetic) -> int:
        """What the weights take once packed: 16 bits each, unless float32 must keep more."""
        total = 0
        for name in names:
            wide = arithmetic == FLOAT32 and self._entries[name].dtype not in ("BF16", "bfloat16")
            total += math.prod(self._entries[name].shape) * (4 if wide else 2)
        return total

    def _check_text(self, config: ModelConfig) -> None:
        shapes, has_head = weight_shapes(config), "lm_head.weight" in self._entries
        if has_head:
            shapes.setdefault("lm_head.weight", shapes[f"{EMBEDDING}.weight"])
        self._check_shapes(shapes)
        if config.tie_word_embeddings and has_head:
            head, table = self.tensor("lm_head.weight"), self.tensor(f"{EMBEDDING}.weight")
            if not _are_equal(head, table):
                raise ModelError(
                    f"{self.name} has an lm_head.weight that differs from {EMBEDDING}.weight, but the config "
                    "ties them. Tie the weights, or set tie_word_embeddings to false."
                )

    def _check_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        if missing := [name for name in shapes if name not in self._entries]:
            raise ModelError(f"{self.name} lacks {_some(missing)}. {_SAME_MODEL}")
        given = self._entries
        if unknown := [name for name in given if name not in shapes]:
            raise ModelError(
                f"{self.name} holds {_some(unknown)}, for which the config has no place. {_SAME_MODEL}"
            )
        for name, entry in given.items():
            if entry.shape != shapes[name]:
                raise ModelError(
                    f"{self.name} has {name} with shape {list(entry.shape)}, but the config needs "
                    f"{list(shapes[name])}. {_SAME_MODEL}"
                )
            if entry.dtype not in _DTYPES:
                raise ModelError(
                    f"{self.name} has {name} in {entry.dtype}. Save it in bfloat16, float16 or float32."
                )


def check_tensor(name: str, tensor: Any) -> None:
    if not (hasattr(tensor, "shape") and hasattr(tensor, "dtype")):
        raise ModelError(f"{name} is a {type(tensor).__name__}; give a NumPy array or a torch tensor.")


def check_adapters(adapters: Adapters, shapes: Mapping[str, tuple[int, ...]]) -> None:
    for name, (a, b, scale) in adapters.items():
        if not is_matrix(name, shapes.get(name, ())):
            raise ModelError(f"An adapter names {name}, which is no matrix of this model. Check the name.")
        *experts, outputs, inputs = shapes[name]
        a_shape, b_shape = list(np.shape(a)), list(np.shape(b))
        rank = a_shape[-2] if len(a_shape) > 1 else 0
        fits = a_shape == [*experts, rank, inputs] and b_shape == [*experts, outputs, rank]
        if not fits or not math.isfinite(scale):
            stack = "".join(f"{count}, " for count in experts)
            raise ModelError(
                f"The adapter of {name} has A {a_shape}, B {b_shape} and scale {scale}; it needs "
                f"A [{stack}rank, {inputs}], B [{stack}{outputs}, rank] and a finite scale."
            )


def as_array(tensor: Any) -> NDArray[Any]:
    """A NumPy view of an array or a torch tensor; a copy only if it is on another device."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return np.asarray(tensor)
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    return np.asarray(tensor.numpy())


def _renamed(title: str, given: dict[str, _Entry]) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {}
    experts: dict[tuple[str, int], dict[int, _Entry]] = {}

    def put(place: dict[Any, _Entry], key: object, entry: _Entry, name: str) -> None:
        if place.setdefault(key, entry) is not entry:
            raise ModelError(f"{title} holds {name} under two names. Give each tensor once.")

    unused = prediction_layers(list(given))
    for original, entry in given.items():
        if (name := canonical(original)) is None or original.startswith(unused):
            continue
        if part := expert_part(name):
            put(experts.setdefault((part.tensor, part.per_expert), {}), part.place, entry, name)
        else:
            put(entries, name, entry, name)
    for (name, per_expert), parts in experts.items():
        put(entries, name, _stacked(f"{title} has {name}", parts, per_expert), name)
    return entries


def _stacked(subject: str, parts: dict[int, _Entry], per_expert: int) -> _Entry:
    count, first = max(parts) // per_expert + 1, parts[min(parts)]
    for index in range(count * per_expert):
        part = parts.get(index)
        if part is None or len(part.shape) != 2 or (part.shape, part.dtype) != (first.shape, first.dtype):
            raise ModelError(
                f"{subject} expert by expert, but a matrix of expert {index // per_expert} is missing, or "
                "unlike the first in shape or dtype. Save the model again."
            )
    shape = (count, per_expert * first.shape[0], first.shape[1])
    return _Entry(shape, first.dtype, None, parts=tuple(parts[index] for index in sorted(parts)))


def _fetch(entry: _Entry) -> Any:
    if entry.parts:
        parts, torch = [_fetch(part) for part in entry.parts], sys.modules.get("torch")
        if torch and all(isinstance(part, torch.Tensor) and part.device == parts[0].device for part in parts):
            return torch.stack([part.detach() for part in parts]).reshape(entry.shape)
        return np.stack([as_array(part) for part in parts]).reshape(entry.shape)
    if entry.path is None:
        return entry.source
    try:
        return np.asarray(entry.source.get_tensor(entry.key))
    except (SafetensorError, OSError) as error:
        raise _unreadable(entry.path, error) from None


def _are_equal(first: Any, second: Any) -> bool:
    if _place(first) == _place(second):
        return True
    if hasattr(first, "data_ptr") and hasattr(second, "data_ptr") and first.device == second.device:
        return bool((first == second).all())  # Tensors on a GPU stay there.
    return np.array_equal(as_array(first), as_array(second))


def _place(tensor: Any) -> object:
    """Equal for two views of the same values, which then need not be read."""
    if hasattr(tensor, "data_ptr"):
        return tensor.device, tensor.data_ptr(), tensor.stride(), tensor.dtype
    return getattr(tensor, "__array_interface__", id(tensor))


def check_no_adapter_beside(files: ModelFiles) -> None:
    """Weights beside an adapter may be its base, or the result of merging it. Nothing in them says which."""
    if files.folder and not files.is_adapter and files.find(ADAPTER_CONFIG):
        raise ModelError(
            f"{files.name} holds both a whole model's weights and an adapter, which may or may not be merged "
            f"into them. Move {ADAPTER_CONFIG} and adapter_model.safetensors to a folder of their own, and "
            "give the folder that you mean."
        )


def _shards(files: ModelFiles) -> list[Path]:
    if single := files.find("model.safetensors"):
        return [single]
    index = "model.safetensors.index.json"
    if files.find(index) is None:
        raise ModelError(
            f"The model {files.name!r} has neither model.safetensors nor {index}. Only safetensors are "
            "read: load it with transformers and call save_pretrained."
        )
    weight_map = files.read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(name, str) and PurePosixPath(name).name == name for name in weight_map.values()
    ):
        raise ModelError(
            f"The {index} of {files.name} must map tensors to files beside it. Save the model again."
        )
    return [files.require(name) for name in sorted(set(weight_map.values()))]


def _unreadable(path: Path, error: Exception) -> ModelError:
    return ModelError(f"Cannot read {path}: it is cut short or damaged ({error}). Download or save it again.")


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more tensors" if len(names) > 1 else "")
