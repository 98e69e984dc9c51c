"""Find out what an upstream is and what it really returns. A 200 proves nothing: servers drop fields.

Each upstream gets at most sixteen requests of one to three tokens (a chat-only one: up to 32). Its ids for
a text with digits, spaces, other scripts and the EOS token must equal ours. It is only a warning if it has
no tokenizer, or if Dynamo or SGLang, which follow tokenizer.json over transformers, split the text elsewhere.
"""

import asyncio
import logging
import math
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from os.path import commonprefix
from pathlib import PurePosixPath
from typing import Any, TypeVar, cast

from trueroll.chat import Tokenizer
from trueroll.core import (
    BackendError,
    LogprobsMode,
    Request,
    RequestError,
    Sample,
    SamplingParams,
    TruerollError,
)
from trueroll.gateway.clients.base import Client, Profile
from trueroll.gateway.clients.chat import ChatClient
from trueroll.gateway.clients.connection import Connection, NoRouteError, UnavailableError
from trueroll.gateway.clients.dialects import model_cards, other_models, sglang_info, stated_kind
from trueroll.gateway.clients.dynamo import DynamoClient
from trueroll.gateway.clients.own import TruerollClient
from trueroll.gateway.clients.reply import token_ids
from trueroll.gateway.clients.sglang import SglangClient, SglangRouterClient
from trueroll.gateway.clients.vllm import CompletionsClient, VllmClient

log = logging.getLogger("trueroll.gateway")
T = TypeVar("T")

# For each kind, the routes to try in turn.
KINDS: dict[str, tuple[type[Client], ...]] = {
    "trueroll": (TruerollClient,),
    "vllm": (VllmClient, CompletionsClient),
    "sglang": (SglangClient,),
    "sglang-router": (SglangRouterClient,),
    "dynamo": (DynamoClient,),
    "chat": (ChatClient,),
}
# Low ids that every vocabulary has, and words after which no model is sure of the next token.
_PROMPT = (47, 19, 61, 23, 54)
_CONVERSATION = {"messages": [{"role": "user", "content": "Say any three words."}]}
_TEXT = "Tokens don't drift:  12345.678, naïve 東京 🙂\n\tdef f(x): return x**2"
_HOT, _COLD = 2.0, 0.25
_SAME = 0.25  # Half-precision logits move a logprob by up to about 0.1 from one batch to the next.


async def detect(
    connection: Connection, kind: str | None = None, model: str | None = None, *, exact_name: bool = False
) -> Client:
    """The client for this server, from its description of itself and one request of one token.

    `model` picks among several served models; with `exact_name` it is used even if it is not listed.
    """
    if kind is not None and kind not in KINDS:
        raise RequestError(f"--upstream-kind is {kind!r}; set it to {', '.join(KINDS)}, or leave it out.")
    cards = await _patiently(lambda: model_cards(connection))
    card = _pick_card(connection, cards, model, exact_name)
    is_ours = card.get("owned_by") == "trueroll"
    engine_mode = await _engine_mode(connection) if is_ours and kind in (None, "trueroll") else None
    if engine_mode:
        kind = "trueroll"
    elif kind == "trueroll":
        raise BackendError(
            f"{connection.url} does not sample from a trueroll engine. Leave out --upstream-kind."
        )
    routes = KINDS[kind] if kind else _routes_to_try(card)
    adapters = other_models(cards, card["id"])
    profile = Profile(
        model=card["id"], is_trueroll=is_ours, seed_by_position=is_ours, needs_seed=is_ours, adapters=adapters
    )
    if engine_mode:
        profile = replace(profile, logprobs_mode=engine_mode)
    refusals = []
    for route in routes:
        client = route(connection, profile)
        try:
            profile = replace(profile, returns_routed_experts=await _sends_experts(client))
        except NoRouteError as error:
            refusals.append(str(error))
            continue
        except RequestError:
            pass  # The route is there. The probe will say what is wrong with it.
        limits = [card.get("max_model_len"), card.get("context_window")]
        if isinstance(client, SglangClient):
            stated = await sglang_info(connection, "server_info")
            if is_ours or stated.get("enable_priority_scheduling"):
                client.priority_sign = 1 if stated.get("schedule_low_priority_values_first") else -1
            limits += [stated.get("context_length"), stated.get("max_req_len")]
            if isinstance(longest := stated.get("max_req_input_len"), int):
                # Only this one, less a fixed margin, shows the room that speculative decoding reserves.
                limits.append(longest + (6 if "max_req_len" in stated else 5))
            if isinstance(cap := stated.get("sampling_mask_max_tokens"), int):
                profile = replace(profile, largest_masked_top_k=cap)
            profile = replace(profile, grammar_backend=stated.get("grammar_backend"))
            # In its deterministic mode every unseeded request gets the same seed.
            needs_seed = is_ours or stated.get("enable_deterministic_inference", True) is not False
            profile = replace(profile, convention="sglang", seed_by_position=True, needs_seed=needs_seed)
        known = [limit for limit in limits if isinstance(limit, int) and limit > 0]
        client.profile = replace(profile, max_model_len=min(known, default=None))
        return client
    raise BackendError(
        f"{connection.url} has no route of a {kind or 'vLLM, SGLang, Dynamo or chat'} server for the model "
        f"{card['id']!r}. Check the URL, --upstream-kind and --upstream-model. {refusals[0]}"
    )


async def _engine_mode(connection: Connection) -> LogprobsMode | None:
    """The logprobs mode of one of our servers. None if it is a gateway before another kind of server."""
    match await _patiently(lambda: connection.find("/server_info")):
        case {"trueroll": {"backend": {"kind": "trueroll", "logprobs_mode": mode}}}:
            return cast(LogprobsMode, mode)
    return None


async def router_workers(connection: Connection) -> list[str] | None:
    """None unless this is SGLang's router. Else its workers' URLs, if each of them can serve a request."""
    with suppress(UnavailableError):  # `detect` says what is wrong.
        if (await connection.find("/get_server_info")).get("router_manager") is not None:
            workers = (await connection.find("/workers")).get("workers") or []
            if not all(worker.get("worker_type", "regular") == "regular" for worker in workers):
                return []  # Prefill and decode are apart.
            # A worker is listed once for each data-parallel rank, as URL@RANK.
            return sorted({re.sub(r"@\d+$", "", worker["url"]) for worker in workers})
    return None


async def probe(client: Client, tokenizer: Tokenizer | None = None) -> Profile:
    """Measure the upstream with a few short requests, and set the client's profile. Raises if it is unfit."""
    client.profile = replace(client.profile, returns_masks=False, masks_need_top_k=False)
    try:
        found = await _masks(client)
        hot, cold = [await _best_tokens(client, temperature) for temperature in (_HOT, _COLD)]
    except RequestError as error:
        raise BackendError(f"A request that every {client.kind} server takes was refused. {error}") from None
    if isinstance(client, TruerollClient):  # It gives each request the mode that the request names.
        mode = client.profile.logprobs_mode
    else:
        mode = logprobs_mode(hot.logprobs, cold.logprobs, client.profile.vocab_size)
    if client.kind == "dynamo" and mode == "unfiltered_logprobs":  # Only SGLang workers report those.
        found |= {"convention": "sglang", "needs_seed": True}
    client.profile = replace(
        client.profile,
        logprobs_mode=mode,
        weight_version=cold.weight_versions[-1].version if cold.weight_versions else None,
        has_tokenizer=tokenizer is not None and await _same_tokenizer(client, tokenizer),
        **found,
    )
    client.profile = replace(client.profile, takes_stream_interval=await _takes_stream_interval(client))
    return client.profile


def logprobs_mode(hot: list[float], cold: list[float], vocab_size: int) -> LogprobsMode:
    """From what is reported for the best token, when a filter keeps only that one, at two temperatures."""
    if all(abs(value) < 1e-6 for value in hot + cold):
        return "processed_logprobs"
    follows_temperature = abs(hot[0] - cold[0]) > _SAME
    if all(-math.log(vocab_size) - _SAME <= value <= 1e-3 for value in hot + cold):
        return "unfiltered_logprobs" if follows_temperature else "raw_logprobs"
    return "processed_logits" if follows_temperature else "raw_logits"


def _routes_to_try(card: dict[str, Any]) -> tuple[type[Client], ...]:
    kind = stated_kind(card)
    if kind in ("sglang", "dynamo"):
        return KINDS[kind]
    return (*KINDS["vllm"], SglangClient, ChatClient)  # Other servers copy vLLM's card.


def _pick_card(
    connection: Connection, cards: list[dict[str, Any]], model: str | None, exact_name: bool
) -> dict[str, Any]:
    named = [card for card in cards if card["id"] == model]
    if named or exact_name or not cards:
        return named[0] if named else {"id": model or "default"}
    bases = [card for card in cards if not card.get("parent")] or cards  # The others are LoRA adapters.
    short = PurePosixPath(model or "").name
    alike = [
        card for card in bases if short in (PurePosixPath(str(card.get(key))).name for key in ("id", "root"))
    ]
    if alike or len({card.get("root") or card["id"] for card in bases}) == 1:
        return (alike or bases)[0]
    names = connection.quote([card["id"] for card in bases])
    raise BackendError(f"{connection.url} serves several models, {names}. Name one with --upstream-model.")


async def _patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    for pause in (0.1, 0.5, 1.5):
        try:
            return await attempt()
        except UnavailableError:
            await asyncio.sleep(pause)
    return await attempt()


def _request(**settings: Any) -> Request:
    # Labelled as logits, which may have any sign, until we know what they are.
    params = SamplingParams(max_tokens=1, top_k=2, seed=0, ignore_eos=True, logprobs_mode="raw_logits")
    return Request(_PROMPT, replace(params, **settings), conversation=_CONVERSATION)


async def _sends_experts(client: Client) -> bool:
    """Ask for one token, and tell whether its routed experts come unasked."""
    body = client.body(client.expect(_request())) | {"stream": False}
    body.pop("stream_options", None)
    match await _patiently(lambda: client.connection.call(client.dialect.path, body)):
        case {"choices": [{"routed_experts": experts}]}:
            return experts is not None
    return False


async def _best_tokens(client: Client, temperature: float) -> Sample:
    # Not top_k=1, which keeps ties in vLLM and is greedy, without a temperature, in SGLang.
    # A reasoning model is sure of a chat reply's first tokens, so that their raw logprobs are 0 as well.
    count = 32 if client.chat_only else 3
    request = _request(max_tokens=count, temperature=temperature, top_p=1e-6)
    sample = await _patiently(lambda: client.sample(request))
    if not sample.token_ids:
        raise BackendError(f"The upstream {client.url} returned no token ids when asked for {count}.")
    return sample


async def _masks(client: Client) -> dict[str, Any]:
    """Whether masks come back, and whether the server then insists on top_k."""
    plain = client.profile

    async def works(request: Request, masked: bool, failure: type[Exception]) -> bool:
        client.profile = replace(plain, returns_masks=masked)
        try:
            await _patiently(lambda: client.sample(request))
        except UnavailableError:
            raise
        except failure:
            return False
        finally:
            client.profile = plain
        return True

    has_route = type(client) in (TruerollClient, VllmClient, SglangClient)
    masks = has_route and await works(_request(), True, Exception)
    # A vLLM that returns masks insists on top_k on every route; SGLang only when asked for a mask.
    insists = not await works(_request(top_k=0, top_p=1e-6), masks, RequestError)
    return {"returns_masks": masks, "masks_need_top_k": insists}


async def _takes_stream_interval(client: Client) -> bool:
    """Whether three tokens can be had in two events, with the versions of the weights that made them."""
    profile = client.profile
    if client.kind not in ("vllm", "sglang") or profile.is_trueroll or profile.weight_version is None:
        return False
    reply = client.expect(_request(max_tokens=3))
    reply.stream_interval = 2
    try:
        await client.fill(reply)
    except TruerollError:  # SGLang refuses a setting that it does not know.
        return False
    return len(reply.ids) == 3 and reply.num_arrivals == 2 and reply.spans is not None


def _from_difference(ids: list[int], others: list[int]) -> str:
    """A few of `ids`, from the first place where they differ from `others`."""
    start = len(commonprefix([ids, others]))  # noqa: RUF071 (ids)
    return f"[…, {', '.join(map(str, ids[start : start + 6]))}, …]"


async def _same_tokenizer(client: Client, tokenizer: Tokenizer) -> bool:
    eos = "" if tokenizer.eos_token_id is None else tokenizer.decode([tokenizer.eos_token_id])
    text = f"{_TEXT}{eos}Then{eos} then{eos}"  # Tokenizers differ in the space that follows a special token.
    try:
        with client.reading():
            if (theirs := await _patiently(lambda: client.tokenize(text))) is not None:
                token_ids("ids for a text", theirs, 2**63)
    except (RequestError, UnavailableError):  # Started without a tokenizer, or behind a router.
        theirs = None
    if theirs is None:
        log.warning("The upstream %s does not tokenize text, so its vocabulary is unchecked.", client.url)
        return False
    ours = [tokenizer.encode(text, add_special_tokens=special) for special in (False, True)]
    if theirs in ours:
        return True
    their_part, our_part = _from_difference(theirs, ours[0]), _from_difference(ours[0], theirs)
    difference = f"it reads a test text as {their_part}, and we as {our_part}"
    same_text = any(
        tokenizer.decode(theirs) == tokenizer.decode(ids) and theirs[-1] == ids[-1] for ids in ours
    )
    if not same_text:
        raise BackendError(
            f"The upstream {client.url} has another tokenizer than ours: {difference}. Give trueroll the "
            "model that the upstream runs."
        )
    if client.kind not in ("dynamo", "sglang"):
        raise BackendError(
            f"The upstream {client.url} splits text by other rules than ours: {difference}. Give both the "
            "same tokenizer files and the same version of transformers."
        )
    # These two keep to tokenizer.json where transformers does not, so no setting could make us agree.
    log.warning("The upstream %s splits text by other rules: %s. It is sent our ids.", client.url, difference)
    return True
