"""What an upstream can show of the weights that it holds.

Evidence is read at each health check, around each update, at each resume, and before a reply's first token is
passed on if a connection was opened since the last reading (for Dynamo: always). So a restart between two
health checks yields no token.

The canary is taken at the start, after an update or a restart, and before an upstream returns. `collect` also
takes one at each health check, so it finds a large change under the same label some seconds late.

Paths are no evidence: trainers overwrite them, and replicas mount them in different places.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from math import isfinite
from typing import Any

from trueroll.control.replicas import Evidence
from trueroll.core import Request, RequestError, SamplingParams, TruerollError
from trueroll.core.canary import Canary, canaries_agree
from trueroll.gateway.clients.base import Client, given
from trueroll.gateway.clients.connection import Connection, UnavailableError
from trueroll.gateway.clients.dialects import sglang_info

Source = Callable[[Connection], Awaitable[dict[str, Any]]]

# As low ids, which every vocabulary has, and as a message for a chat-only upstream.
_CANARY_PROMPTS = {
    (40, 72, 69, 13, 51): "Name an animal.",
    (18, 11, 19, 29, 20, 11): "Pick a number.",
    (66, 33, 58, 47): "Write one line of code.",
    (25, 62, 44, 70, 36, 55, 28): "Begin a story.",
}
_CANARY_SECONDS = 10.0  # Updates wait for a canary, which may queue behind samples.
_START_TIME = re.compile(r"^process_start_time_seconds\S* (\S+)$", re.MULTILINE)


async def find_sources(client: Client) -> list[Source]:
    """The routes on which this upstream tells something. None of them samples, so they work under a pause."""
    candidates: list[Source] = [_dynamo_workers if client.kind == "dynamo" else _start_time]
    if client.profile.weight_version is not None:
        candidates.append(_sglang_version if client.kind.startswith("sglang") else _vllm_version)
    if client.kind == "vllm":
        candidates.append(_vllm_pause)
    if "trueroll" in await client.connection.find("/version"):
        candidates = [_trueroll]
    return [source for source in candidates if await source(client.connection)]


async def read_evidence(client: Client, sources: Sequence[Source], version: str | None) -> Evidence:
    """`version` stands where no source tells one."""
    fields: dict[str, Any] = {"version": version}
    for source in sources:
        if not (told := await source(client.connection)):
            raise UnavailableError(
                f"The upstream {client.url} no longer says which weights it has. Start it with the flags "
                "that it had."
            )
        fields |= told
    return Evidence(**fields, refusals=client.connection.refusals)


def is_front_end(sources: Sequence[Source]) -> bool:
    """Whether the weights are in other processes than the one that we are connected to."""
    return _dynamo_workers in sources


async def _trueroll(connection: Connection) -> dict[str, Any]:
    match await connection.find("/server_info"):
        case {"trueroll": {"backend": {"weight_version": version, "fingerprint": fingerprint}} as ours}:
            processes = frozenset([ours["instance"]]) if "instance" in ours else None
            paused = ours.get("stats", {}).get("paused")
            return given(
                version=version,
                fingerprint=ours["backend"].get("image_fingerprint") or fingerprint,
                text_fingerprint=fingerprint,
                processes=processes,
                paused=paused,
            )
    return {}


async def _vllm_version(connection: Connection) -> dict[str, Any]:
    return _version(await connection.find("/weight_info"))


async def _vllm_pause(connection: Connection) -> dict[str, Any]:
    return given(paused=(await connection.find("/is_paused")).get("is_paused"))


async def _sglang_version(connection: Connection) -> dict[str, Any]:
    return _version(await sglang_info(connection, "model_info"))


def _version(answer: dict[str, Any]) -> dict[str, Any]:
    version = answer.get("weight_version")
    return {} if version is None else {"version": str(version)}


async def _start_time(connection: Connection) -> dict[str, Any]:
    with suppress(RequestError):
        metrics = await connection.call("/metrics", timeout=min(connection.timeout, 15.0))
        if times := _START_TIME.findall(str(metrics)):
            return {"processes": frozenset(times)}
    return {}


async def _dynamo_workers(connection: Connection) -> dict[str, Any]:
    instances = (await connection.find("/health")).get("instances")
    if not isinstance(instances, list):
        return {}
    workers = [one for one in instances if isinstance(one, dict) and one.get("endpoint") == "generate"]
    return {"processes": frozenset(str(one.get("instance_id")) for one in workers)}


async def take_canary(client: Client, seconds: float = _CANARY_SECONDS) -> Canary:
    params = SamplingParams(
        max_tokens=1,
        top_k=20,
        logprobs=5,
        seed=0,
        ignore_eos=True,
        return_sampling_mask=False,
        logprobs_mode=client.profile.logprobs_mode,
    )

    async def best_tokens(ids: tuple[int, ...], text: str) -> list[tuple[int, float]]:
        conversation = {"messages": [{"role": "user", "content": text}]}
        sample = await client.sample(Request(ids, params, conversation=conversation))
        top = sample.alternatives[0].top if sample.alternatives else ()
        return [(one.token_id, round(one.logprob, 3)) for one in top if isfinite(one.logprob)]

    try:
        async with asyncio.timeout(seconds):
            canary = [await best_tokens(ids, text) for ids, text in _CANARY_PROMPTS.items()]
    except TimeoutError:
        raise UnavailableError(f"The upstream {client.url} gave no canary in {seconds:g} s.") from None
    if not all(canary):
        raise UnavailableError(f"The upstream {client.url} gave no top logprobs.")
    return canary


async def first_canary(client: Client) -> Canary | None:
    """None if the upstream gives no top logprobs, or does not even agree with itself."""
    with suppress(TruerollError):
        canary = await take_canary(client, client.connection.timeout)
        if canaries_agree(canary, await take_canary(client, client.connection.timeout)):
            return canary
    return None
