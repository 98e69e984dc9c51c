"""A trueroll server in place of the trainer's engine.

TRL's own client needs vLLM, and merges LoRA with torch's rounding, so the bits would not be the policy's.
"""

import asyncio
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import safetensors.torch
from torch import Tensor

from trueroll.chat import Tokenizer
from trueroll.chat.text import add_text
from trueroll.core import BackendError, Mask, Request, RequestError, Sample, WeightSpan
from trueroll.gateway import Connection, ServedModel
from trueroll.gateway.clients.vllm import structured_output

_IN_FLIGHT = 256  # Requests of one rank.


class RemoteEngine:
    """`model` gives the tokenizer and the EOS ids. `timeout` is for all but sampling, which has none."""

    def __init__(self, url: str, model: str, *, needs_text: bool, timeout: float) -> None:
        self._url, self._timeout = url, timeout
        (info,) = self._call("/server_info", [None], timeout)
        if not isinstance(info, dict) or "trueroll" not in info:
            raise RequestError(f"{url} is no trueroll server, so it cannot give the policy's bits.")
        config = info["vllm_config"]["model_config"]
        if not config["return_sampling_mask"] or config["logprobs_mode"] != "processed_logprobs":
            raise RequestError(
                f"The server at {url} gives no masks or no processed logprobs. Start it with "
                "--return-sampling-mask, and no other --logprobs-mode."
            )
        if info["trueroll"]["backend"]["logits_processors"]:
            raise RequestError(
                f"The server at {url} has logits processors, which cannot be replayed. Start it without."
            )
        self.weight_version: str | None = None  # That every sample must have; all ranks set it at a sync.
        self.dtype: str = config["dtype"]
        self.tokenizer = Tokenizer.load(model)
        self.eos_token_ids = ServedModel.load(model, self.tokenizer).eos_token_ids
        self._needs_text = needs_text

    def update_weights(self, tensors: Mapping[str, Tensor], version: str) -> None:
        body = safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})
        self._call(f"/update_weights_from_safetensors?weight_version={version}", [body], self._timeout)

    def generate(self, requests: Sequence[Request]) -> list[Sample]:
        replies = self._call("/inference/v1/generate", [_body(request) for request in requests], None)
        tokenizer = self.tokenizer if self._needs_text else None
        samples = [
            add_text(_sample(request, choice), tokenizer, request)
            for request, reply in zip(requests, replies, strict=True)
            for choice in sorted(reply["choices"], key=lambda choice: choice["index"])
        ]
        versions = {span.version for sample in samples for span in sample.weight_versions}
        if self.weight_version is not None and (others := versions - {self.weight_version}):
            raise BackendError(
                f"The server sampled from the weights {min(others)!r}, and was last sent "
                f"{self.weight_version!r}. It has restarted, or another client has updated it."
            )
        return samples

    def _call(self, path: str, bodies: Sequence[Any], timeout: float | None) -> list[Any]:
        async def call_all() -> list[Any]:
            connection = Connection(self._url, os.environ.get("TRUEROLL_UPSTREAM_API_KEY"))
            slots = asyncio.Semaphore(_IN_FLIGHT)

            async def call(body: Any) -> Any:
                async with slots:
                    if timeout is not None:
                        return await connection.call(path, body, timeout=timeout)
                    ((reply,),) = [events async for events in connection.events(path, body)]
                    return reply

            try:
                return await asyncio.gather(*map(call, bodies))
            finally:
                await connection.aclose()

        with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already runs an event loop.
            return thread.submit(asyncio.run, call_all()).result()


def _body(request: Request) -> dict[str, Any]:
    params = request.params
    settings = params.to_json() | {"max_tokens": params.max_tokens, "logprobs": 0}
    del settings["logprobs_mode"]  # The server's own, which was checked.
    if settings.pop("convention", None):
        raise RequestError("With a server, settings have vLLM's meaning. Remove convention.", "convention")
    if params.grammar:
        del settings["grammar"]
        settings["structured_outputs"] = structured_output(params.grammar)
    ids = list(request.prompt_ids)
    return {"token_ids": ids, "sampling_params": settings, "sample_index": request.sample_index}


def _sample(request: Request, choice: Mapping[str, Any]) -> Sample:
    if choice["finish_reason"] == "abort":
        raise BackendError("The server aborted a sample. Let nothing else pause or update it.")
    rows = choice["sampling_mask"]
    return Sample(
        index=request.sample_index + choice["index"],
        prompt_token_ids=request.prompt_ids,
        token_ids=choice["token_ids"],
        logprobs=[entry["logprob"] for entry in choice["logprobs"]["content"]],
        logprobs_mode="processed_logprobs",
        mask=Mask.from_rows(rows) if rows else None,
        finish_reason=choice["finish_reason"],
        stop_reason=choice["stop_reason"],
        seed=choice["seed"],
        weight_versions=[WeightSpan(**span) for span in choice["weight_versions"]],
    )
