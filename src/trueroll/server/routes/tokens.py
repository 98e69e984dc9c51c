"""Text to ids and back."""

import asyncio
from collections.abc import Sequence
from typing import ClassVar

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from trueroll.core import RequestError
from trueroll.core.params import refusal, token_id_tuple
from trueroll.core.request import check_vocabulary
from trueroll.protocols import vllm
from trueroll.protocols.chat_completions import ChatRequest
from trueroll.protocols.wire import Json, MessageList, Wire
from trueroll.server.chat import ServedTurn
from trueroll.server.episode_ids import EPISODE, episode_id
from trueroll.server.frame import Served, protocol_router, reply

router = protocol_router(vllm.error_body)


class TokenizeRequest(ChatRequest):
    """A prompt, or whatever chat takes."""

    messages: MessageList[Json] = []
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    refused: ClassVar = {"add_special_tokens": ""}


@router.post("/tokenize")
@router.post(EPISODE + "/tokenize", include_in_schema=False)
async def tokenize(body: TokenizeRequest, service: Served, http: HttpRequest) -> Response:
    """Messages give the very prompt that the chat route would use, spliced from earlier turns."""
    if (body.prompt is None) != bool(body.messages):
        raise RequestError("Give either prompt or messages.", "prompt")
    if "episode" not in http.path_params:
        service.lora_name(body.model)
    tokenizer = service.require_tokenizer("messages" if body.prompt is None else "prompt")
    ids: Sequence[int]
    if body.prompt is not None:
        ids = await service.encode(
            body.prompt, "prompt", add_special_tokens=body.add_special_tokens is not False
        )
    elif body.add_special_tokens:
        raise refusal("add_special_tokens", True, "false: the chat template writes the special tokens")
    else:
        ids = await ServedTurn(service, body, episode_id(http, body.session_id)).prompt_ids()
    return reply(
        {
            "count": len(ids),
            "max_model_len": service.backend.info.max_model_len,
            "tokens": ids,
            "token_strs": list(map(tokenizer.token_piece, ids)) if body.return_token_strs else None,
        }
    )


class DetokenizeRequest(Wire):
    model: str | None = None
    tokens: list[int]


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, service: Served) -> Response:
    service.lora_name(body.model)
    tokenizer = service.require_tokenizer("tokens")
    ids = token_id_tuple("tokens", body.tokens)
    check_vocabulary(
        "tokens", max(ids, default=0), max(tokenizer.vocab_size, service.backend.info.vocab_size)
    )
    return reply({"prompt": await asyncio.to_thread(tokenizer.decode, ids)})


@router.get("/tokenizer_info")
async def tokenizer_info(service: Served) -> Response:
    """vLLM's route, from which lm-eval's remote tokenizer takes the special tokens and the chat template."""
    return reply(service.require_tokenizer("tokenizer_info").description())
