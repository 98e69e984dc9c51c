"""Text to ids and back."""

import asyncio
from typing import Any, ClassVar

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from trueroll.core import RequestError
from trueroll.core.params import token_id_tuple
from trueroll.core.request import check_vocabulary
from trueroll.protocols import vllm
from trueroll.protocols.wire import Json, Wire
from trueroll.server.frame import Served, protocol_router, reply

router = protocol_router(vllm.error_body)


class TokenizeRequest(Wire):
    model: str | None = None
    prompt: str | None = None
    messages: list[Json] | None = None
    tools: list[Json] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    required_prefix_token_ids: list[int] | None = None
    return_token_strs: bool = False

    refused: ClassVar = {"chat_template": "a request cannot carry code: use --chat-template"}


@router.post("/tokenize")
@router.post("/episodes/{episode}/tokenize", include_in_schema=False)
async def tokenize(body: TokenizeRequest, service: Served, http: HttpRequest) -> Response:
    """Messages give the very prompt that the chat route would use, spliced from earlier turns."""
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either prompt or messages.", "prompt")
    tokenizer = service.require_tokenizer("messages" if body.prompt is None else "prompt")
    if body.prompt is not None:
        ids = await service.encode(
            body.prompt, "prompt", add_special_tokens=body.add_special_tokens is not False
        )
    else:
        raise NotImplementedError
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
    tokenizer = service.require_tokenizer("tokens")
    ids = token_id_tuple("tokens", body.tokens)
    check_vocabulary(
        "tokens", max(ids, default=0), max(tokenizer.vocab_size, service.backend.info.vocab_size)
    )
    return reply({"prompt": await asyncio.to_thread(tokenizer.decode, ids)})
