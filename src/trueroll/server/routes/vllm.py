"""vLLM's token-in, token-out route and its aborts."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from trueroll.core import Request
from trueroll.core.params import refusal
from trueroll.protocols import vllm
from trueroll.protocols.wire import Json, Wire
from trueroll.server.frame import Served, event_stream, protocol_router, reply
from trueroll.server.routes.images import with_images
from trueroll.server.routes.peers import repeat_on_peers
from trueroll.server.service import Service

router = protocol_router(vllm.error_body)


@router.post("/inference/v1/generate")
async def generate_tokens(body: vllm.GenerateRequest, service: Served, http: HttpRequest) -> Response:
    text = body.output_mode == "text"
    if text:
        service.require_tokenizer("output_mode")
    request = await _request(body, service, http, masks=service.settings.return_sampling_mask)
    if body.stream:
        return await event_stream(_chunks(body, request, service), vllm.error_body)
    stream = service.generate([request], streaming=False, text=text, sends_masks=True)
    samples = [progress.piece async for progress in stream]
    generated = sum(len(sample.token_ids) for sample in samples)
    return reply(
        {
            "request_id": request.request_id,
            "model": body.model or service.model_name,
            "created": int(time.time()),
            "output_mode": body.output_mode,
            "choices": [vllm.choice(body, request, sample, sample.weight_versions) for sample in samples],
            "usage": vllm.usage(len(request.prompt_ids), generated, samples[0].cached_tokens),
            "prompt_logprobs": vllm.prompt_logprobs(samples[0], service.token_text),
            "prompt_token_ids": None,
            "mm_placeholders": None,
            "logprobs_mode": samples[0].logprobs_mode,
        }
        | dict.fromkeys(_NEVER_FILLED)
        | _prompt_fields(body, request, service)
    )


@router.post("/skyrl/v1/generate")
async def generate_for_skyrl(body: vllm.GenerateRequest, service: Served, http: HttpRequest) -> Response:
    """SkyRL's route for a mixture of experts: the same, with the routing as it packs it."""
    if body.stream:
        raise refusal("stream", True, "false, or use /inference/v1/generate")
    request = await _request(body, service, http, masks=False)
    choices = []
    async for progress in service.generate([request], streaming=False, text=False):
        sample = progress.piece
        packed = {"routed_experts": vllm.skyrl_routed_experts(sample)}
        choices.append(vllm.choice(body, request, sample, sample.weight_versions) | packed)
    return reply({"choices": choices})


async def _request(
    body: vllm.GenerateRequest, service: Service, http: HttpRequest, *, masks: bool
) -> Request:
    service.check_prompt_length(body.token_ids)
    (prompt,) = await with_images(service, [body.token_ids], [body.image_sources()], "content_parts")
    name = http.headers.get("x-request-id") or body.request_id or uuid.uuid4().hex
    return body.to_request(
        prompt,
        vllm.REQUEST_ID_PREFIX + name,
        masks=masks,
        affinity_key=http.headers.get("x-session-id"),
        lora_name=service.lora_name(body.model),
    )


def _prompt_fields(body: vllm.GenerateRequest, request: Request, service: Service) -> Json:
    return vllm.prompt_fields(request, service.backend.info.placeholder_ids) if body.return_token_ids else {}


_NEVER_FILLED = (
    "prompt_token_id_logprobs",
    "metrics",
    "kv_transfer_params",
    "ec_transfer_params",
)


async def _chunks(
    body: vllm.GenerateRequest, request: Request, service: Service
) -> AsyncGenerator[Json, None]:
    options = body.stream_options
    head = {"request_id": request.request_id, "output_mode": body.output_mode}
    once = _prompt_fields(body, request, service)
    generated = cached = 0
    stream = service.generate([request], streaming=True, text=body.output_mode == "text", sends_masks=True)
    async with aclosing(stream):
        async for progress in stream:
            piece, whole = progress.piece, progress.whole
            head["logprobs_mode"] = piece.logprobs_mode
            generated += len(piece.token_ids)
            cached = max(cached, piece.cached_tokens)
            usage = vllm.usage(len(request.prompt_ids), generated, cached)
            spans = None if whole is None else whole.weight_versions
            if piece.prompt_logprobs and piece.index == request.sample_index:
                once["prompt_logprobs"] = vllm.prompt_logprobs(piece, service.token_text)
            chunk = {
                "choices": [vllm.choice(body, request, piece, spans)],
                "usage": usage if options.include_usage and options.continuous_usage_stats else None,
            }
            yield head | once | chunk
            once = {}
    if options.include_usage:
        yield head | {"choices": [], "usage": usage}


class AbortRequests(Wire):
    request_ids: list[str] = []


@router.post("/abort_requests")
async def abort_requests(body: AbortRequests, service: Served, http: HttpRequest) -> Response:
    """Aborts every request if none is named."""
    return reply({"status": "aborted", "aborted": await _abort(body, service, http, default=True)})


@router.post("/inference/v1/abort_requests")
async def abort_token_requests(body: AbortRequests, service: Served, http: HttpRequest) -> Response:
    await _abort(body, service, http, default=False)
    return Response()


async def _abort(body: AbortRequests, service: Service, http: HttpRequest, default: bool) -> int:
    names = {prefix + name for name in body.request_ids for prefix in ("", vllm.REQUEST_ID_PREFIX)}
    count = await service.abort(lambda name: name in names if names else default)
    return count + sum(answer["aborted"] for answer in await repeat_on_peers(service, http) if answer)
