"""A trueroll server in place of the trainer's engine.

TRL's own client needs vLLM, and merges LoRA with torch's rounding, so the bits would not be the policy's.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlencode

import safetensors.torch
from torch import Tensor

from trueroll.chat import Tokenizer, add_text
from trueroll.control.routes import SAFETENSORS
from trueroll.core import BackendError, BackendInfo, PauseMode, Request, RequestError, Sample, TruerollError
from trueroll.core.params import refusal
from trueroll.gateway.clients.base import Client, Profile
from trueroll.gateway.clients.connection import Connection, NoRouteError
from trueroll.gateway.clients.own import TruerollClient
from trueroll.models import ModelConfig

T = TypeVar("T")

_IN_FLIGHT = 256  # Samples of one rank.
# A server refuses a body that takes over half of its free memory, and each body is copied on both sides.
_BUCKET_BYTES = 2**28


class Server:
    """A `trueroll serve` that runs an engine, or a gateway in front of such servers."""

    def __init__(self, url: str, *, timeout: float) -> None:
        self._url, self._timeout = url, timeout
        try:
            self.info = self._call("/server_info")
        except NoRouteError:
            self.info = {}
        match self.info:
            case {"trueroll": {"backend": {"kind": "trueroll"} as backend}}:
                self.backend: dict[str, Any] = backend
            case _:
                raise RequestError(
                    f"{url} runs no trueroll engine, so it cannot give the policy's bits. Start `trueroll "
                    "serve MODEL`, or save the model and POST its folder to /update_weights_from_disk."
                )
        # A gateway passes on the dtype and the architecture of an upstream.
        if not (self.info["dtype"] and self.info.get("trueroll_architecture")):
            raise BackendError(
                f"The server at {url} does not state its dtype and architecture. If it is a gateway, check "
                "that its upstreams are up. Otherwise upgrade it."
            )
        self.dtype: str = self.info["dtype"]

    def check_architecture(self, config: ModelConfig) -> None:
        """The server checks the tensors' shapes, but no shape tells a norm's epsilon or RoPE's base."""
        config.check_served(self.info["trueroll_architecture"], "the policy's model")

    def update_weights(
        self, tensors: Iterable[tuple[str, Tensor]], version: str | None, running: PauseMode = "recompute"
    ) -> str:
        """Returns the server's label for these weights. It reads `tensors` one bucket at a time."""
        is_gateway = not self.backend["bit_exact"]
        if is_gateway and running != "recompute":
            raise refusal(
                "running", running, "recompute for a gateway. For another mode, pause it around the sync"
            )
        # Every bucket names the version, so that the server never mixes it with another update's buckets.
        query = {"bucket": "true", "running": running}
        if version is not None:
            query["weight_version"] = version
        self._call("/begin_weight_update", {})
        try:
            for body in _buckets(tensors):
                self._call(f"{SAFETENSORS}?{urlencode(query)}", body)
        except BaseException:
            # A gateway holds its samples while an update is open. Ending half an update drops it, with a 400.
            with suppress(TruerollError):
                self._call("/end_weight_update", {})
            raise
        return str(self._call("/end_weight_update", {})["weight_version"])

    def run(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        async def connected() -> T:
            key = os.environ.get("TRUEROLL_UPSTREAM_API_KEY")
            async with aclosing(Connection(self._url, key, timeout=self._timeout)) as connection:
                return await work(connection)

        with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already runs an event loop.
            return thread.submit(asyncio.run, connected()).result()

    def _call(self, path: str, body: Any = None) -> Any:
        return self.run(lambda connection: connection.call(path, body))


def _buckets(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[bytes]:
    """Bodies of safetensors. A tensor that is larger than a bucket goes alone."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > _BUCKET_BYTES:
            yield safetensors.torch.save(bucket)
            bucket, size = {}, 0
        bucket[name] = tensor.contiguous()
        size += tensor.nbytes
    yield safetensors.torch.save(bucket)


class RemoteEngine:
    """`model` gives the tokenizer. `timeout` is for connecting; sampling has none."""

    def __init__(self, url: str, model: str, *, needs_text: bool, timeout: float) -> None:
        self._server, self._needs_text = Server(url, timeout=timeout), needs_text
        server, backend = self._server.info, self._server.backend
        if backend["logits_processors"]:
            raise RequestError(
                f"The server at {url} has logits processors, which cannot be replayed. Start it without."
            )
        self.tokenizer = Tokenizer.load(model)
        self._profile = Profile(
            model=server["served_model_name"],
            max_model_len=backend["max_model_len"],
            vocab_size=backend["vocab_size"],
            image_processor=self.tokenizer.image_processor,
            returns_masks=True,
            has_tokenizer=not server["skip_tokenizer_init"],
        )
        self.dtype = self._server.dtype
        self.eos_token_ids: tuple[int, ...] = tuple(backend["eos_token_ids"])
        facts = ("model", "kind", "vocab_size", "max_model_len", "logprobs_mode")
        self.info = BackendInfo(**{name: backend[name] for name in facts}, eos_token_ids=self.eos_token_ids)

    def generate(self, requests: Sequence[Request], label: str) -> list[Sample]:
        """Every token must come from the weights with this label."""
        samples = self._server.run(partial(self._sample_all, requests))
        if any(sample.finish_reason == "abort" for sample in samples):
            raise BackendError("The server aborted a sample. Let nothing else pause or update it.")
        labels = {span.version for sample in samples for span in sample.weight_versions}
        if others := labels - {label}:
            raise BackendError(
                f"The server sampled from the weights {min(others)!r}, and was last sent {label!r}. It has "
                "restarted, or another client has updated it."
            )
        return samples

    async def _sample_all(self, requests: Sequence[Request], connection: Connection) -> list[Sample]:
        client, slots = TruerollClient(connection, self._profile), asyncio.Semaphore(_IN_FLIGHT)
        for request in requests:
            client.check(request)

        async def sample(request: Request, index: int) -> Sample:
            single = replace(
                request, params=replace(request.params, n=1), sample_index=request.sample_index + index
            )
            async with slots:
                return await self._sample(client, single)

        return await asyncio.gather(
            *(sample(request, index) for request in requests for index in range(request.params.n))
        )

    async def _sample(self, client: Client, request: Request) -> Sample:
        sample = await client.sample(request, heard=lambda: None)  # With `heard`, it sets no time-out.
        if sample.token_ids and not sample.weight_versions:
            raise BackendError("The server did not say which weights it sampled from. Upgrade it.")
        sample = replace(sample, seed=request.params.seed)
        return add_text(sample, self.tokenizer if self._needs_text else None, request)
