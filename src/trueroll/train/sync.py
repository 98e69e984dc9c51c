"""A policy's weights on their way to an engine or a server.

The `sources` here may be FSDP2's shards. They are gathered one tensor at a time, so a GPU never holds the
whole model, and every rank has to take part in every gather.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from trueroll.core import BackendError, ModelError, PauseMode, RequestError, TruerollError
from trueroll.core.params import check_choice, refusal
from trueroll.devices.choice import open_device
from trueroll.devices.cpu import Kernels
from trueroll.devices.tensor_kernels import Source, TensorKernels
from trueroll.models import ModelConfig
from trueroll.models.adapter import Adapter
from trueroll.models.base import BaseWeights
from trueroll.models.checkpoint import Checkpoint
from trueroll.models.fingerprint import image_fingerprint
from trueroll.models.names import in_tower
from trueroll.models.weights import bias_of
from trueroll.train.parameters import as_matrices
from trueroll.train.shards import whole

if TYPE_CHECKING:
    from trueroll.engine import Engine
    from trueroll.train.remote import Server

_SERVER_TIMEOUT = 600.0  # Seconds, for each reply. A server waits as long for a silent trainer.


@torch.no_grad()
def sync_engine(
    engine: "Engine",
    config: ModelConfig,
    sources: Mapping[str, Source],
    *,
    dtype: str,
    version: str | None,
    running: PauseMode,
) -> str:
    """Returns the label that the weights got. The engine merges the adapter itself."""
    # Gather before anything can fail, so that one rank's error leaves no other rank waiting.
    sources = {name: as_matrices(Source(*map(_whole_on_host, source))) for name, source in sources.items()}
    _check_dtype("engine", engine.model.dtype, dtype)
    engine.model.config.check_same(config, "the policy's model")
    if engine.model.config.tower is None:  # It was started from a checkpoint of the text model alone.
        sources = {name: source for name, source in sources.items() if not in_tower(name)}
    tensors = {name: source.weight for name, source in sources.items()}
    tensors |= {bias_of(name): s.bias for name, s in sources.items() if s.bias is not None}
    adapters = {name: (s.a, s.b, s.scale) for name, s in sources.items() if s.a is not None}
    engine.update_weights(tensors, version=version, running=running, adapters=adapters)
    return engine.info.weight_version


@torch.no_grad()
def sync_server(
    url: str,
    config: ModelConfig,
    sources: Mapping[str, Source],
    kernels: TensorKernels,
    host_kernels: Kernels,
    *,
    dtype: str,
    version: str | None,
    running: PauseMode,
) -> str:
    """Returns the label that the weights got. Every rank calls it, and the first rank sends."""
    from trueroll.train.remote import Server  # It imports the HTTP client, which an engine does not need.

    _wait_for_ranks(url, version, running)
    check_choice("running", running, PauseMode)
    if not isinstance(version, str | None):
        raise refusal("version", version, "a string")
    gathered = _gathered(sources)

    def send() -> str:
        try:
            server = Server(url, timeout=_SERVER_TIMEOUT)
            _check_dtype(f"server at {url}", server.dtype, dtype)
            server.check_architecture(config)
            tower: dict[str, Tensor] = {}
            label = server.update_weights(_keeping_tower(_merged(gathered, kernels), tower), version, running)
            if tower:
                _check_tower(Server(url, timeout=_SERVER_TIMEOUT), label, config, tower, host_kernels)
            return label
        finally:
            _finish_gathering(gathered)

    if not dist.is_available() or not dist.is_initialized():
        return send()
    if dist.get_rank() == 0:
        return _share_outcome(send)
    _finish_gathering(gathered)
    return _receive_outcome()


@torch.no_grad()
def merged_on_host(sources: Mapping[str, Source], kernels: TensorKernels) -> dict[str, Tensor]:
    return dict(_merged(_gathered(sources), kernels))


def _check_dtype(sampler: str, sampler_dtype: str, policy_dtype: str) -> None:
    if sampler_dtype != policy_dtype:
        raise ModelError(
            f"The {sampler} computes in {sampler_dtype} and the policy in {policy_dtype}, so their logprobs "
            "would differ. Give both the same dtype."
        )


def _keeping_tower(
    tensors: Iterable[tuple[str, Tensor]], tower: dict[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors:
        if in_tower(name):
            tower[name] = tensor
        yield name, tensor


def _check_tower(
    server: "Server", label: str, config: ModelConfig, tensors: dict[str, Tensor], kernels: Kernels
) -> None:
    """A server's architecture leaves out settings such as its tower's heads, but the fingerprint has them."""
    served = server.backend.get("image_fingerprint")
    if served is None or server.backend["weight_version"] != label:
        return  # It runs no tower of its own, or another update has followed ours.
    weights, arithmetic = BaseWeights(Checkpoint.from_memory(tensors)), config.arithmetic(server.dtype)
    tower = open_device("cpu", kernels).load_tower(config, arithmetic, weights, Adapter())
    if served != image_fingerprint(server.backend["fingerprint"], tower.fingerprint):
        raise ModelError(
            "The server took the weights, but its vision tower has other settings than the policy's, so "
            "their logprobs would differ on images. Start it from the policy's checkpoint."
        )


def _whole_on_host(value: Any) -> Any:
    """A tensor that is not sharded stays on its device, where an engine can read it without a copy."""
    return whole(value).cpu() if isinstance(value, DTensor) else value


def _gathered(sources: Mapping[str, Source]) -> Iterator[tuple[str, Source]]:
    for name, source in sources.items():
        yield name, Source(*map(whole, source))


def _finish_gathering(gathered: Iterator[tuple[str, Source]]) -> None:
    """A rank with no use for the remaining tensors still gathers them, since the other ranks wait for it."""
    for _ in gathered:
        pass


def _merged(gathered: Iterable[tuple[str, Source]], kernels: TensorKernels) -> Iterator[tuple[str, Tensor]]:
    """Each tensor on the host, with its adapter merged as the engine would merge it."""
    for name, source in gathered:
        yield name, kernels.merged(as_matrices(source)).reshape(source.weight.shape).cpu()
        if source.bias is not None:
            yield bias_of(name), source.bias.cpu()


def _wait_for_ranks(url: str, version: str | None, running: PauseMode) -> None:
    """No update starts while a rank may still be sampling from the old weights."""
    if not dist.is_available() or not dist.is_initialized():
        return
    calls: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(calls, (url, version, running))
    for rank, call in enumerate(calls):
        if call != calls[0]:
            raise RequestError(
                f"Rank 0 syncs with (url, version, running) = {calls[0]} and rank {rank} with {call}, but "
                "only rank 0 sends. Give every rank the same arguments, and call sync once for each server."
            )


def _share_outcome(send: Callable[[], str]) -> str:
    try:
        label = send()
    except Exception as error:
        # Only our own errors are known to survive pickling.
        is_ours = isinstance(error, TruerollError)
        shared = error if is_ours else BackendError(f"Rank 0 could not send the weights: {error!r}")
        dist.broadcast_object_list([shared], src=0)
        raise
    dist.broadcast_object_list([label], src=0)
    return label


def _receive_outcome() -> str:
    outcome: list[Any] = [None]
    dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return str(outcome[0])
