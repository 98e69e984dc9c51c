"""How a kernel starts: on a GPU, or under TRITON_INTERPRET=1 in Triton's interpreter, on host tensors."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray

INTERPRETED: bool = triton.knobs.runtime.interpret

# A product and a sum are two roundings unless a kernel says `fma`, and denormals are kept.
_EXACT = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
_PART_ITEMS = 2**23
_interpreter = threading.Lock()  # Its state is global.


def device_function(function: Callable[..., Any]) -> Any:
    """For what kernels call. The interpreter would set itself up anew at each call of a `triton.jit`."""
    return function if INTERPRETED else triton.jit(function)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """On the current stream of the GPU that holds the first argument, a tensor."""
    if 0 in grid:
        return
    if INTERPRETED:
        with _interpreter, np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN")
            kernel[grid](*arguments, **options)
    else:
        with torch.cuda.device(arguments[0].get_device()):
            kernel[grid](*arguments, **options, **_EXACT)


@contextmanager
def default_stream(device: torch.device) -> Iterator[None]:
    """An engine's work all goes on it, whichever thread asks, and so runs in order."""
    if device.type != "cuda":
        yield
    else:
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.default_stream(device)):
            yield


def host_tensor(array: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def staged(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """For a copy that waits for no kernel. torch reuses the pinned memory only once the copy has run."""
    return host_tensor(array).pin_memory() if device.type == "cuda" else host_tensor(array)


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    return staged(array, device).to(device, non_blocking=True, copy=True)


def upload_in_parts(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """For weights. torch keeps the pinned memory that it has used, so no part of that is large."""
    if device.type != "cuda":
        return tensor
    target = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    for part, source in zip(
        target.view(-1).split(_PART_ITEMS), tensor.flatten().split(_PART_ITEMS), strict=True
    ):
        part.copy_(source.pin_memory(), non_blocking=True)
    return target


class Download:
    """Starts one copy of some tensors to the host. `wait` does not wait for work that is launched later."""

    def __init__(self, groups: Sequence[Sequence[torch.Tensor]]) -> None:
        """Each tensor's items are 4 or 8 bytes wide."""
        self._layout = [[(tensor.shape, tensor.dtype) for tensor in group] for group in groups]
        tensors = [tensor for group in groups for tensor in group if tensor.numel()]
        words = torch.cat([_dense(tensor).view(torch.int32) for tensor in tensors])
        self._words, self._copied = words, None
        if words.is_cuda:
            self._words = torch.empty(words.shape, dtype=words.dtype).pin_memory()
            self._words.copy_(words, non_blocking=True)
            self._copied = torch.cuda.Event()
            self._copied.record(torch.cuda.current_stream(words.device))

    def wait(self) -> list[list[NDArray[Any]]]:
        if self._copied is not None:
            self._copied.synchronize()
        words = self._words.numpy()
        groups: list[list[NDArray[Any]]] = []
        for group in self._layout:
            groups.append([])
            for shape, dtype in group:
                size = shape.numel() * dtype.itemsize // 4
                groups[-1].append(words[:size].view(str(dtype).removeprefix("torch.")).reshape(shape))
                words = words[size:]
        return groups


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Flat, with a stride of 1. torch leaves any stride to a tensor of one item."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,))
