"""A chat turn as the server runs it: its prompt comes from the episodes, and its replies go into them."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from trueroll.chat import ReplyParser
from trueroll.chat.turn import ChatTurn
from trueroll.chat.warnings import WARNINGS
from trueroll.core import Request, RequestError, Sample
from trueroll.core.parts import holds_image
from trueroll.core.request import CheckedIds
from trueroll.episodes import PlannedPrompt
from trueroll.host.threads import DaemonThreads
from trueroll.protocols.conversation import ConversationRequest
from trueroll.protocols.openai import ParsedPiece
from trueroll.protocols.wire import Json
from trueroll.server.service import Service

# A slow template holds its thread for seconds, and asyncio has only a few.
_RENDERING = DaemonThreads(64, "trueroll-prompt")


class ServedTurn:
    """Enter `started`, generate from the request that it gives, and `read` each piece that comes."""

    def __init__(self, service: Service, body: ConversationRequest, episode: str | None) -> None:
        """`episode` is the id that the request's URL or session gives."""
        self._body, self._info = body, service.backend.info
        self._tokenizer = service.require_tokenizer(body.history_field)
        self._episodes = service.require_episodes()
        self._image_limits = service.settings.image_limits
        self._call = call = body.to_call()
        body.check_image_settings(call)
        self._episode = episode or call.episode
        self._record_is_readable = service.settings.recording or self._episode is not None
        self._prompt: PlannedPrompt | None = None  # Stays None if the client gave the prompt as ids.
        self._parsers: dict[int, ReplyParser] = {}  # By sample index.
        if call.prompt_ids is not None and (self._episode or body.required_prefix_token_ids):
            raise RequestError(
                "input_ids or nvext.token_data replaces the messages, so it cannot go on from an episode or "
                "from required_prefix_token_ids. Send one or the other.",
                "nvext.token_data",
            )

    async def prompt_ids(self) -> Sequence[int]:
        """The very prompt that `started` would use. Leaves no trace."""
        return self._call.prompt_ids or (await self._begin(peek=True)).token_ids

    @asynccontextmanager
    async def started(self, options: Json, warnings: Sequence[str] = ()) -> AsyncIterator[Request]:
        """The request, with `options` among its fields. `warnings` go into the reply and the record."""
        call = self._call
        masks = self._record_is_readable and self._info.returns_masks and call.prompt_ids is None
        params = self._body.to_params(return_sampling_mask=masks, **call.overrides)
        call = replace(call, warnings=[*call.warnings, *warnings])
        if call.prompt_ids is not None:
            self._check_no_images()
            self._turn = ChatTurn(call, params, self._tokenizer, self._info)
            self._request = self._turn.request(tuple(call.prompt_ids), 0, **options)
            yield self._request
            return

        # A thread cannot be cancelled: if the client leaves, what it claimed is released when it ends.
        begun = self._begin(peek=False)
        try:
            self._prompt = prompt = await asyncio.shield(begun)
            self._turn = ChatTurn(
                replace(call, messages=prompt.messages), params, self._tokenizer, self._info
            )
            self._check_template(prompt)
            # The backend has admitted or sampled the ids of earlier turns.
            checked = CheckedIds(prompt.token_ids, prompt.remembered, self._info.vocab_size - 1)
            options = options | {
                "affinity_key": prompt.episode_of(0),
                "checked": checked,
                "images": prompt.images,
            }
            self._request = self._turn.request(prompt.token_ids, prompt.prefix_length, **options)
            yield self._request
        finally:
            begun.add_done_callback(self._release)

    async def read(self, parsed: ParsedPiece) -> ParsedPiece:
        """Fills in what the text says. A sample is recorded before its last piece is returned."""
        return self._read(parsed) if parsed.whole is None else await asyncio.to_thread(self._read, parsed)

    def _check_no_images(self) -> None:
        """Given ids replace the messages, so the model would not see an image in those."""
        if any(map(holds_image, self._call.messages)):
            raise RequestError(
                "input_ids or nvext.token_data replaces the messages, and these hold an image. Leave out the "
                "ids, or send them with the images to /generate or /inference/v1/generate.",
                "messages",
            )

    def _check_template(self, prompt: PlannedPrompt) -> None:
        call = self._call
        if "reasoning_not_parsed" in prompt.warnings and not call.include_reasoning:
            raise RequestError(
                f"The reasoning cannot be left out of the reply. {WARNINGS['reasoning_not_parsed']}",
                "include_reasoning",
            )
        if "template_ignores_tools" not in prompt.warnings or call.tool_mode != "auto" or call.answer_format:
            return  # The template shows the tools, none may be called, or a grammar names them.
        # Some agents describe their tools in the system prompt as well.
        text = "\n".join(message.content for message in prompt.messages)
        for tool in call.listed_tools:
            if (name := tool["function"]["name"]) not in text:
                raise RequestError(
                    f"The chat template ignores tools, and no message names {name!r:.80}, so the model would "
                    "not know of it. Describe the tools in the system prompt, or give --chat-template with "
                    "one that supports tools.",
                    "tools",
                )

    def _begin(self, peek: bool) -> asyncio.Future[PlannedPrompt]:
        body, call = self._body, self._call
        stop = call.overrides.get("stop", body.stop)
        return asyncio.wrap_future(
            _RENDERING.submit(
                self._episodes.begin,
                call.messages,
                call.listed_tools,
                episode=self._episode,
                required_prefix=body.required_prefix_token_ids,
                stop=[stop] if isinstance(stop, str) else stop,
                peek=peek,
                image_limits=self._image_limits,
                **call.template_options(),
            )
        )

    def _release(self, begun: asyncio.Future[PlannedPrompt]) -> None:
        if not begun.cancelled() and begun.exception() is None:
            self._episodes.release(begun.result())

    def _read(self, parsed: ParsedPiece) -> ParsedPiece:
        if parsed.piece.index not in self._parsers:
            self._parsers[parsed.piece.index] = self._turn.parser(self._request)
        parser = self._parsers[parsed.piece.index]
        deltas = parser.feed(parsed.piece)
        if not self._call.include_reasoning:
            deltas = [delta for delta in deltas if delta.kind != "reasoning"]
        if parsed.whole is None:
            return parsed._replace(deltas=deltas)

        message = parser.message
        episode = self._record(parsed.whole, message, parser.warnings)
        if not self._call.include_reasoning:
            message.pop("reasoning_content", None)
        return parsed._replace(
            deltas=deltas, message=message, episode=episode, reasoning_tokens=parser.reasoning_tokens
        )

    def _record(self, sample: Sample, message: Json, parser_warnings: Sequence[str]) -> Json | None:
        """Returns the reply's `episode` field."""
        if self._prompt is None:
            return None
        warnings = [*self._turn.warnings, *parser_warnings]
        turn = self._episodes.commit(
            self._prompt, sample, self._request.params, self._info, message, warnings
        )
        warnings = [*self._prompt.warnings, *warnings]
        self._tokenizer.log_once(warnings)
        return {
            "id": turn.episode if self._record_is_readable else None,
            "turn": turn.turn,
            "fork": turn.fork,
            "warnings": warnings,
        }
