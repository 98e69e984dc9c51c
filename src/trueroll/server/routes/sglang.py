"""SGLang's native generation route and its abort."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from trueroll.protocols.sglang import NativeRequest, error_body
from trueroll.protocols.sglang_reply import Replies
from trueroll.protocols.wire import Json, Wire
from trueroll.server.frame import Served, event_stream, protocol_router, reply
from trueroll.server.routes.images import with_images
from trueroll.server.routes.peers import repeat_on_peers

router = protocol_router(error_body)


@router.post("/generate")
@router.put("/generate")
async def generate(body: NativeRequest, service: Served, http: HttpRequest) -> Response:
    started = time.monotonic()
    inputs = body.inputs()
    service.check_sample_count(len(inputs) * body.n)
    if body.return_text_in_logprobs:
        service.require_tokenizer("return_text_in_logprobs")
    inputs = [await service.encode_prompt(prompt, "text") for prompt in inputs]
    expanded = await with_images(service, inputs, body.image_sources(len(inputs)), "image_data")
    prompts = body.prompts(inputs, expanded, service.backend.info, http.headers.get("x-smg-routing-key"))
    replies = Replies(body, service.backend.info, service.token_text)
    several = body.batched or body.n > 1
    deltas = service.settings.incremental_streaming_output or body.incremental_streaming_output
    stream = service.generate([prompt.request for prompt in prompts], streaming=body.stream, sends_masks=True)

    async def chunks() -> AsyncGenerator[Json, None]:
        async with aclosing(stream):
            async for progress in stream:
                prompt, piece = prompts[progress.position], progress.piece
                index = progress.position * prompt.request.params.n + piece.index - body.sample_index
                seconds = time.monotonic() - started
                chunk = replies.write(prompt, progress.so_far(), seconds, piece if deltas else None)
                yield chunk | {"index": index} if several else chunk

    if body.stream:
        return await event_stream(chunks(), error_body)
    samples = [progress async for progress in stream]
    seconds = time.monotonic() - started
    flat = [replies.write(prompts[done.position], done.piece, seconds) for done in samples]
    return reply(flat if several else flat[0])


class AbortRequest(Wire):
    rid: str = ""
    abort_all: bool = False


@router.post("/abort_request")
async def abort_request(body: AbortRequest, service: Served, http: HttpRequest) -> Response:
    """`rid` is a request's id or, if no request has that id, a prefix of ids."""
    if body.abort_all:
        await service.abort(lambda name: True)
    elif not body.rid or await service.abort(lambda name: name == body.rid):
        return Response()
    else:
        await service.abort(lambda name: name.startswith(body.rid))
    await repeat_on_peers(service, http)
    return Response()
