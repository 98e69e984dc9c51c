"""How each kind of server names itself, is asked for a sample, and where its answer holds the ids.

Nothing here adds a setting or judges an answer. The gateway's clients send every setting and refuse a faulty
answer; `trueroll audit` leaves settings out on purpose, and a faulty answer is its evidence.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from trueroll.gateway.clients.connection import Connection
from trueroll.protocols.sglang import NATIVE_NAMES
from trueroll.protocols.wire import Json

# What makes vLLM's OpenAI routes return ids.
RETURN_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


class Dialect(NamedTuple):
    path: str
    # From the prompt, settings under vLLM's names, and the number of top logprobs.
    body: Callable[[Any, Json, int | None], Json]


def _generate_body(token_ids: Any, settings: Json, top_logprobs: int | None) -> Json:
    return {"token_ids": token_ids, "sampling_params": settings | {"logprobs": top_logprobs}}


def _completions_body(token_ids: Any, settings: Json, top_logprobs: int | None) -> Json:
    return {"prompt": token_ids, "logprobs": top_logprobs} | settings


def _chat_body(messages: Any, settings: Json, top_logprobs: int | None) -> Json:
    return {"messages": messages, "logprobs": True, "top_logprobs": top_logprobs} | settings


def _sglang_body(token_ids: Any, settings: Json, top_logprobs: int | None) -> Json:
    return {
        "input_ids": token_ids,
        "sampling_params": {NATIVE_NAMES.get(name, name): value for name, value in settings.items()},
        "return_logprob": True,
        "top_logprobs_num": top_logprobs,
    }


GENERATE = Dialect("/inference/v1/generate", _generate_body)
COMPLETIONS = Dialect("/v1/completions", _completions_body)
CHAT = Dialect("/v1/chat/completions", _chat_body)
SGLANG = Dialect("/generate", _sglang_body)


def prompt_id_lists(answer: Mapping[str, Any], choice: Mapping[str, Any]) -> list[Any]:
    """The prompt's ids, from each place where an answer with `choices` has them."""
    places = (choice.get("message") or {}, choice, answer, answer.get("nvext") or {})
    return [ids for place in places if (ids := place.get("prompt_token_ids")) is not None]


def output_id_lists(answer: Mapping[str, Any], choice: Mapping[str, Any]) -> list[Any]:
    """The output's ids, from each of NeMo RL's, vLLM's and Dynamo's places that has them."""
    found = (
        (choice.get("message") or {}).get("generation_token_ids"),
        choice.get("token_ids"),
        (answer.get("nvext") or {}).get("completion_token_ids"),
    )
    return [ids for ids in found if ids is not None]


async def model_cards(connection: Connection) -> list[Json]:
    listed = (await connection.find("/v1/models")).get("data")
    if not isinstance(listed, list):
        return []
    return [card for card in listed if isinstance(card, dict) and "id" in card]


def other_models(cards: Sequence[Json], base: str) -> tuple[str, ...]:
    """The names that are served beside `base`: its adapters, mostly."""
    return tuple(str(card["id"]) for card in cards if card["id"] != base)


def stated_kind(card: Json) -> str | None:
    """The kind of server that a model card gives away, if any."""
    owner = card.get("owned_by")
    if owner == "sglang":
        return "sglang"
    if owner == "nvidia" or "context_window" in card:
        return "dynamo"
    return "vllm" if owner == "vllm" else None


async def sglang_info(connection: Connection, name: str) -> Json:
    """`name` is model_info or server_info. Older servers have only the route get_NAME."""
    return await connection.find(f"/{name}") or await connection.find(f"/get_{name}")
