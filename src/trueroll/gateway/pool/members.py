"""Which servers make up a pool, what they must have in common, and what it can then do."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from typing import TypeVar

from trueroll.core import (
    BackendError,
    BackendInfo,
    LogprobsMode,
    RequestError,
)
from trueroll.core.params import refusal
from trueroll.gateway.clients.base import Client
from trueroll.gateway.clients.connection import Connection, UnavailableError, root_url
from trueroll.gateway.clients.dialects import model_cards
from trueroll.gateway.clients.evidence import find_sources, first_canary, is_front_end, read_evidence
from trueroll.gateway.clients.probe import router_workers
from trueroll.gateway.pool.balancer import Member, PoolLimits
from trueroll.gateway.served import ServedModel

log = logging.getLogger("trueroll.gateway")
T = TypeVar("T")


async def behind_router(
    url: str, kind: str | None, api_key: str | None, limits: PoolLimits
) -> dict[str, str | None]:
    """The servers to use for this URL, with their kinds. SGLang's router has no control routes."""

    async def ask(url: str, question: Callable[[Connection], Awaitable[T]]) -> T:
        async with aclosing(Connection(url, api_key, timeout=limits.timeout)) as connection:
            return await question(connection)

    workers = await ask(url, router_workers) if kind in (None, "sglang") else None
    if workers is None:
        return {root_url(url): kind}
    with suppress(UnavailableError):
        if workers and all([await ask(worker, model_cards) for worker in workers]):
            log.info("%s is SGLang's router. Its workers are used directly: %s.", url, ", ".join(workers))
            return dict.fromkeys(map(root_url, workers), "sglang")
    log.warning(
        "%s is SGLang's router, and its workers cannot be used directly. Through it there are no masks, "
        "logit_bias, cache_salt, routed experts or weight updates.",
        url,
    )
    return {root_url(url): "sglang-router"}


async def new_member(client: Client) -> Member:
    """For a client that has been probed."""
    sources = await find_sources(client)
    seen = await read_evidence(client, sources, client.profile.weight_version)
    canary = None if seen.fingerprint else await first_canary(client)
    if not (seen.fingerprint or canary):
        log.warning("The upstream %s gives no steady top logprobs to tell its weights by.", client.url)
    return Member(client.url, seen, canary, is_front_end(sources), client=client, sources=sources)


def behaviour(client: Client) -> str:
    """What the members of one pool must have in common, for a sample to move between them."""
    profile = client.profile
    masks = "with" if profile.returns_masks else "without"
    return f"{client.kind} ({profile.logprobs_mode} in {profile.convention}'s meaning, {masks} masks)"


def best_mode(client: Client, announced: bool) -> LogprobsMode:
    own = client.profile.logprobs_mode
    if announced and own == "raw_logprobs":
        return own
    return "processed_logprobs" if client.offers("processed_logprobs") else own


def _check_alike(first: Client, other: Client) -> None:
    if behaviour(other) != behaviour(first):
        raise BackendError(
            f"The upstreams differ: {first.url} is {behaviour(first)}, but {other.url} is "
            f"{behaviour(other)}. Start them with the same flags."
        )


def check_fits_pool(new: Client, first: Client, info: BackendInfo) -> None:
    _check_alike(first, new)
    if info.placeholder_ids and new.lacks_images:
        raise RequestError(f"The pool takes images, and {new.url} cannot: {new.lacks_images}.", "url")
    if (limit := new.profile.max_model_len) and limit < info.max_model_len:
        raise RequestError(f"{new.url} takes {limit} tokens, and the pool {info.max_model_len}.", "url")


def describe(
    clients: Sequence[Client],
    model: ServedModel,
    mode: LogprobsMode,
    max_model_len: int | None,
    limits: PoolLimits,
) -> BackendInfo:
    first = clients[0]
    for other in clients:
        _check_alike(first, other)
    own = first.profile.logprobs_mode
    if not first.offers(mode):
        raise BackendError(
            f"The gateway is to return {mode}, but the upstream {first.url} gives {own}. {first.remedy(mode)}"
        )
    stated = min((one.profile.max_model_len for one in clients if one.profile.max_model_len), default=None)
    if max_model_len and stated and max_model_len > stated:
        raise refusal("--max-model-len", max_model_len, f"at most the upstreams' limit, {stated}")
    if not (limit := max_model_len or stated or model.max_model_len):
        raise RequestError(
            "Neither the upstreams nor config.json state a length limit. Give --max-model-len."
        )
    image_processor = None if any(client.lacks_images for client in clients) else model.image_processor
    return BackendInfo(
        model=model.name,
        kind=first.kind,
        vocab_size=model.vocab_size,
        max_model_len=limit,
        eos_token_ids=model.eos_token_ids,
        logprobs_mode=mode,
        convention=first.profile.convention,
        returns_masks=first.profile.returns_masks,
        max_num_seqs=limits.max_running * len(clients),
        routing_shape=model.routing_shape,
        placeholder_ids=image_processor.placeholder_ids if image_processor else (),
        chat_only=first.chat_only,
        takes_lora_names=True,
        returns_mask_logprobs=first.returns_mask_logprobs,
        returns_routed_experts=first.profile.returns_routed_experts,
    )
