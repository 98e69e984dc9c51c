"""A vLLM-style server that takes only messages. It makes the prompt, so we check that it made ours."""

from collections.abc import Mapping
from typing import Any

from trueroll.core import Request, RequestError
from trueroll.core.parts import embedded_image, image_source, is_image_part
from trueroll.gateway.clients.base import given
from trueroll.gateway.clients.dialects import CHAT, output_id_lists, prompt_id_lists
from trueroll.gateway.clients.dynamo import engine_data, routed_experts, settle
from trueroll.gateway.clients.reply import OTHER_IMAGE_SETTINGS, MalformedError, UpstreamReply, token_ids
from trueroll.gateway.clients.vllm import (
    CompletionsClient,
    add_entries,
    as_entries,
    entry_id,
    read_ending,
    vllm_extras,
)


class ChatClient(CompletionsClient):
    kind = "chat"
    dialect = CHAT
    chat_only = True
    lacks_images = None

    def check(self, request: Request) -> None:
        if request.conversation is None or request.output_start is not None:
            raise RequestError(
                "A chat-only upstream cannot be given token ids or a text prompt. Send messages, or use an "
                "upstream of another kind.",
                "prompt",
            )
        super().check(request)

    def body(self, reply: UpstreamReply) -> dict[str, Any]:
        request, params = reply.request, reply.request.params
        count = params.logprobs or 0
        count += count > 0  # The sampled token takes one of the places, even if it is not among the best.
        conversation = self._conversation(reply)
        settings = self.settings(reply) | vllm_extras(params, "vllm_xargs")
        body = self.dialect.body(conversation["messages"], settings, count)
        # Not streamed: the chunks that a tool parser holds back take their ids with them.
        return body | conversation | self.envelope(request) | {"stream": False}

    async def read_batch(self, events: list[dict[str, Any]], reply: UpstreamReply) -> None:
        for answer in events:
            if not _prompts(answer, reply):
                asked = {"model": self.envelope(reply.request)["model"]} | self._conversation(reply)
                answer["prompt_token_ids"] = (await self.connection.call("/tokenize", asked))["tokens"]
            self.read(answer, reply)

    def read(self, event: dict[str, Any], reply: UpstreamReply) -> None:
        choice, nvext = event["choices"][0], event.get("nvext") or {}
        message = choice.get("message") or {}
        reply.prompt_ids = _agreed("prompt ids", _prompts(event, reply), reply)
        if not reply.prompt_ids:
            raise MalformedError("has an empty list of prompt ids")
        prefix = list((reply.request.conversation or {}).get("required_prefix_token_ids") or ())
        if reply.prompt_ids[: len(prefix)] != prefix:
            raise MalformedError(
                "is for a prompt that does not begin with the earlier turns' ids: the server ignores "
                "required_prefix_token_ids, so use it with --upstream-kind vllm"
            )
        if reply.request.images:
            self._locate_images(reply)
        entries = (choice.get("logprobs") or {}).get("content") or []
        whole = engine_data(nvext, reply)
        found = output_id_lists(event, choice)
        if whole:
            found.append(whole.completion_token_ids)
        ids = _agreed("output ids", found or [[entry_id(entry) for entry in as_entries(entries)]], reply)
        if not entries and not whole:
            entries = [{"logprob": logprob} for logprob in message.get("generation_log_probs") or ()]
        if entries or not whole:
            add_entries(reply, ids, entries)
        if whole:
            settle(reply, whole)
        if not reply.ids and choice["finish_reason"] != "abort":
            raise MalformedError("has neither token ids nor logprobs")
        read_ending(reply, choice, event)
        if not reply.finish_reason:
            raise MalformedError("has no finish reason")
        reply.routed_experts = reply.routed_experts or message.get("routed_experts") or routed_experts(nvext)
        reply.check_usage(event.get("usage"))

    def _conversation(self, reply: UpstreamReply) -> dict[str, Any]:
        """The same for the chat request and for /tokenize, so that both make the same prompt."""
        conversation = reply.request.conversation or {}
        messages = [
            {key: value for key, value in message.items() if value is not None}
            for message in conversation["messages"]
        ]
        for message in messages:
            if isinstance(parts := message.get("content"), list):
                message["content"] = [self._part(part, reply) for part in parts]
        return given(**conversation) | {"messages": messages}

    def _part(self, part: Any, reply: UpstreamReply) -> Any:
        if not is_image_part(part):
            return part
        flat = self.image_part(embedded_image(image_source(part), "messages"), reply)
        return {"type": "image_url", "image_url": {"url": flat["url"]}, "uuid": flat["uuid"]}

    def _locate_images(self, reply: UpstreamReply) -> None:
        """The upstream's text may differ from ours, but each image must have the ids that we give it."""
        processor, images = self.profile.image_processor, [span.image for span in reply.request.images]
        assert processor and reply.prompt_ids
        try:
            reply.image_spans = processor.locate(reply.prompt_ids, images).images
        except RequestError:
            raise MalformedError(f"has other ids for an image than we do: {OTHER_IMAGE_SETTINGS}") from None


def _prompts(answer: Mapping[str, Any], reply: UpstreamReply) -> list[Any]:
    """The prompt's ids, from each place where this answer has them."""
    found = prompt_id_lists(answer, answer["choices"][0])
    if whole := engine_data(answer.get("nvext") or {}, reply):
        found.append(whole.prompt_token_ids)
    return found


def _agreed(name: str, found: list[Any], reply: UpstreamReply) -> list[int]:
    if any(token_ids(name, ids, reply.vocab_size) != found[0] for ids in found):
        raise MalformedError(f"has two lists of {name} that differ")
    return found[0]
