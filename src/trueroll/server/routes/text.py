"""The routes that answer in text: OpenAI's three, with Dynamo's extensions, and Anthropic's."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, nullcontext
from typing import Any, NamedTuple

from fastapi import APIRouter
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from trueroll.chat.stream import Progress
from trueroll.core import Request
from trueroll.protocols import anthropic, vllm
from trueroll.protocols.chat_completions import ChatRequest
from trueroll.protocols.completions import CompletionRequest, CompletionWriter
from trueroll.protocols.conversation import ConversationRequest
from trueroll.protocols.openai import Context, ParsedPiece, TextRequest, Writer
from trueroll.protocols.responses import ResponsesRequest
from trueroll.protocols.wire import Json
from trueroll.server.chat import ServedTurn
from trueroll.server.episode_ids import EPISODE, episode_id
from trueroll.server.frame import Served, event_stream, protocol_router, reply
from trueroll.server.service import Service

openai_router = protocol_router(vllm.error_body)
anthropic_router = protocol_router(anthropic.error_body)


class _Answer(NamedTuple):
    """What a call needs to be answered, once its prompts are made."""

    requests: Sequence[Request]
    writer: Writer
    turn: ServedTurn | None = None  # On the chat routes.

    async def read(self, progress: Progress) -> ParsedPiece:
        parsed = ParsedPiece(progress.position, progress.piece, progress.whole)
        return parsed if self.turn is None else await self.turn.read(parsed)


@openai_router.post("/v1/completions")
async def completions(body: CompletionRequest, service: Served, http: HttpRequest) -> Response:
    options = _options(body, "cmpl-", service, http)
    options["affinity_key"] = episode_id(http, body.session_id)
    if "episode" in http.path_params:  # Elsewhere this is a trainer's route, where a wrong name must fail.
        options["lora_name"] = await service.agent_lora_name(options["lora_name"])
    prompts, params = body.prompts(), body.params()
    service.check_sample_count(len(prompts) * params.n)
    requests, echoes = [], []
    for prompt in prompts:
        ids = await service.encode_prompt(prompt, "prompt", add_special_tokens=body.add_special_tokens)
        requests.append(Request(ids, params, **options))
        if body.echo:
            decode = service.require_tokenizer("echo").decode
            echoes.append(prompt if isinstance(prompt, str) else await asyncio.to_thread(decode, ids))
    writer = CompletionWriter(body, _context(requests, body, service), echoes=echoes)
    return await _respond(body, service, nullcontext(_Answer(requests, writer)))


def _with_episodes(router: APIRouter, *paths: str) -> Any:
    """Serve a handler at /v1/PATH, and below an episode's base URL at each of `paths`."""

    def register(handler: Any) -> Any:
        router.post(paths[0])(handler)
        for path in sorted(paths, key=len, reverse=True):  # An id may hold slashes, and would take a /v1.
            router.post(EPISODE + path, include_in_schema=False)(handler)
        return handler

    return register


@_with_episodes(openai_router, "/v1/chat/completions")
async def chat_completions(body: ChatRequest, service: Served, http: HttpRequest) -> Response:
    return await _respond(body, service, _turn(body, service, http))


@_with_episodes(openai_router, "/v1/responses")
async def responses(body: ResponsesRequest, service: Served, http: HttpRequest) -> Response:
    return await _respond(body, service, _turn(body, service, http))


# Anthropic's clients add /v1 themselves, so an episode's base URL works with or without it.
@_with_episodes(anthropic_router, "/v1/messages", "/v1/v1/messages")
async def messages(body: anthropic.MessagesRequest, service: Served, http: HttpRequest) -> Response:
    return await _respond(body, service, _turn(body, service, http))


@_with_episodes(anthropic_router, "/v1/messages/count_tokens", "/v1/v1/messages/count_tokens")
async def count_tokens(body: anthropic.MessagesRequest, service: Served, http: HttpRequest) -> Response:
    """The length of the very prompt that /v1/messages would use."""
    turn = ServedTurn(service, body, episode_id(http, body.session_id))
    return reply({"input_tokens": len(await turn.prompt_ids())})


@asynccontextmanager
async def _turn(body: ConversationRequest, service: Service, http: HttpRequest) -> AsyncIterator[_Answer]:
    options = _options(body, body.id_prefix, service, http)
    named = options["lora_name"]
    options["lora_name"] = await service.agent_lora_name(named)
    warnings = [] if options["lora_name"] == named else ["base_model_answered"]
    turn = ServedTurn(service, body, episode_id(http, body.session_id))
    async with turn.started(options, warnings) as request:
        yield _Answer([request], body.writer(_context([request], body, service)), turn)


async def _respond(
    body: TextRequest, service: Service, started: AbstractAsyncContextManager[_Answer]
) -> Response:
    """Entering `started` makes a chat's prompt. A stream enters it itself, since it outlives this call."""

    def generate(answer: _Answer) -> AbstractAsyncContextManager[AsyncIterator[Progress]]:
        chat = answer.turn is not None  # It parses its own text, and has no way to say "abort".
        return aclosing(service.generate(answer.requests, streaming=body.stream, text=not chat, hold=chat))

    if not body.stream:
        async with started as answer, generate(answer) as samples:
            return reply(answer.writer.reply([await answer.read(sample) async for sample in samples]))

    async def events() -> AsyncGenerator[Json, None]:
        nonlocal answer  # Its writer also writes the error event, below.
        async with started as answer, generate(answer) as stream:
            async for progress in stream:
                for event in answer.writer.events(await answer.read(progress)):
                    yield event

    return await event_stream(
        events(), lambda fault: answer.writer.error_event(fault), named=body.named_events
    )


def _options(body: TextRequest, id_prefix: str, service: Service, http: HttpRequest) -> Json:
    """Keyword arguments of Request."""
    # An agent that changes only its base URL still sends the name of the model that it was written for.
    any_name = "episode" in http.path_params
    name = http.headers.get("x-request-id") or body.request_id or uuid.uuid4().hex
    options = body.request_options() | {
        "request_id": body.rid or id_prefix + name,
        "lora_name": service.lora_name(body.model, any_name=any_name),
    }
    return options | {"cache_salt": http.headers.get("x-tenant-id") or options["cache_salt"]}


def _context(requests: Sequence[Request], body: TextRequest, service: Service) -> Context:
    named = requests[0].lora_name or body.model in service.model_names
    model = body.model if body.model and named else service.model_name
    token_bytes = service.tokenizer.token_bytes if service.tokenizer else None
    return Context(requests, model, service.backend.info.max_model_len, token_bytes, service.token_text)
