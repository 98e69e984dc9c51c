"""A trueroll server in place of the trainer's engine.

TRL's own client needs vLLM, and merges LoRA with torch's rounding, so the bits would not be the policy's.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import TypeVar

import safetensors.torch
from torch import Tensor

from trueroll.chat import Tokenizer, add_text
from trueroll.core import BackendError, Request, RequestError, Sample
from trueroll.gateway.clients.base import Client, Profile
from trueroll.gateway.clients.connection import Connection
from trueroll.gateway.clients.own import TruerollClient

T = TypeVar("T")

_IN_FLIGHT = 256  # Samples of one rank.


class RemoteEngine:
    """`model` gives the tokenizer. `timeout` is for all but sampling, which has none."""

    def __init__(self, url: str, model: str, *, needs_text: bool, timeout: float) -> None:
        self._url, self._timeout, self._needs_text = url, timeout, needs_text
        server = self._run(lambda connection: connection.call("/server_info"))
        match server:
            case {"trueroll": {"backend": {"kind": "trueroll"} as backend}}:
                if backend["logits_processors"]:
                    raise RequestError(
                        f"The server at {url} has logits processors, which cannot be replayed. Start it "
                        "without."
                    )
            case _:
                raise RequestError(f"{url} runs no trueroll engine, so it cannot give the policy's bits.")
        self._profile = Profile(
            model=server["served_model_name"],
            max_model_len=backend["max_model_len"],
            vocab_size=backend["vocab_size"],
            returns_masks=True,
            has_tokenizer=not server["skip_tokenizer_init"],
        )
        self.dtype: str = backend["dtype"]
        self.eos_token_ids: tuple[int, ...] = tuple(backend["eos_token_ids"])
        self.tokenizer = Tokenizer.load(model)

    def update_weights(self, tensors: Mapping[str, Tensor], version: str) -> str:
        """Returns the server's label for these weights: "0+1" if other weights have been "0"."""
        body = safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})
        path = f"/update_weights_from_safetensors?weight_version={version}"
        answer = self._run(lambda connection: connection.call(path, body))
        return str(answer["weight_version"])

    def generate(self, requests: Sequence[Request], label: str) -> list[Sample]:
        """Every token must come from the weights with this label."""
        samples = self._run(partial(self._sample_all, requests))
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

    def _run(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        async def connected() -> T:
            key = os.environ.get("TRUEROLL_UPSTREAM_API_KEY")
            async with aclosing(Connection(self._url, key, timeout=self._timeout)) as connection:
                return await work(connection)

        with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already runs an event loop.
            return thread.submit(asyncio.run, connected()).result()
