"""A request's messages as keys by which earlier turns are found.

A key is a chained digest. Keys are stored, so that a server finds the turns from before a restart.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from trueroll.chat import Tokenizer
from trueroll.chat.formats import thinking_marks
from trueroll.chat.prefix_check import gist
from trueroll.chat.template import Conversation
from trueroll.core import RequestError
from trueroll.core.messages import Message, Tools, images_of
from trueroll.episodes.echo import addition
from trueroll.episodes.node import Lineage, Node, TemplateInputs
from trueroll.rollouts.jsonfile import dumps
from trueroll.rollouts.store import digest


def vocabulary_key(tokenizer: Tokenizer) -> bytes:
    """The first key of every history. Stored ids mean nothing to a server with another tokenizer."""
    some_ids = range(0, tokenizer.vocab_size, max(tokenizer.vocab_size // 256, 1))
    return digest(dumps([sorted(tokenizer.added_tokens.items()), list(map(tokenizer.token_piece, some_ids))]))


def reasoning_digest(text: str) -> str:
    return digest(text.encode(errors="surrogatepass")).hex()


class History:
    def __init__(self, conversation: Conversation, raw: Sequence[Any], first_key: bytes) -> None:
        self.conversation = conversation
        self.messages = conversation.messages
        self.raw = raw
        self.reply_indices = [
            index for index, message in enumerate(self.messages) if message.role == "assistant"
        ]
        self._marks = thinking_marks(conversation.template)
        # The start of each image's digest, which is enough to name the cause of a fork.
        images = images_of(self.messages) if conversation.has_images else ()
        self.image_names = [image.digest[:12] for image in images]
        self.keys = [first_key]  # keys[n] stands for the first n messages.
        self.reasoning: dict[int, str] = {}
        places: dict[str, str] = {}  # A client may rename calls, so a result is known by its call's place.
        for index, message in enumerate(self.messages):
            for number, call in enumerate(message.tool_calls):
                places[call.id] = f"{index}.{number}"
            if message.tool_call_id and message.tool_call_id in places:
                message = message._replace(tool_call_id=places[message.tool_call_id])
            key, reasoning = self.extend(self.keys[-1], message)
            self.keys.append(key)
            if message.role == "assistant":
                self.reasoning[index] = reasoning
        try:
            printed = json.dumps([conversation.tools, conversation.variables], sort_keys=True)
        except (TypeError, ValueError, RecursionError):
            raise RequestError("tools and chat_template_kwargs must be plain JSON.", "tools") from None
        self.template_inputs = TemplateInputs(
            conversation.tools, conversation.variables, digest(printed.encode())
        )
        system_messages = 1 if self.messages[0].role in ("system", "developer") else 0
        self.preamble_key = digest(self.keys[system_messages] + self.template_inputs.digest)

    def extend(self, key: bytes, message: Message) -> tuple[bytes, str]:
        """The key with one more message, and that message's reasoning."""
        fields, reasoning = gist(message, self._marks)
        return digest(key + dumps(fields)), reasoning

    def agrees_with(self, lineage: Lineage, reply_index: int) -> bool:
        """Keys leave reasoning out. A client may drop it, but other reasoning is an edit."""
        return all(
            lineage.reasoning.get(index) == reasoning_digest(text)
            for index, text in self.reasoning.items()
            if text and index <= reply_index
        )

    def addition_to(self, node: Node, index: int, tools: Tools) -> str | None:
        """What the message at `index` adds to this turn's reply. None if it is another reply."""
        if self.conversation.continue_final and index == len(self.messages) - 1:
            return None  # The model is to go on from these very words.
        return addition(node, tools, self.messages[index], self.messages[:index], self._marks)

    def client_ids(self, index: int) -> tuple[Any, ...]:
        """NeMo Gym's prompt and generation ids on a message, unchecked. Empty without a generation."""
        message = self.raw[index] if isinstance(self.raw[index], Mapping) else {}
        prompt, output = message.get("prompt_token_ids"), message.get("generation_token_ids")
        if not prompt or not output:
            return ()
        if not isinstance(prompt, list | tuple) or not isinstance(output, list | tuple):
            raise RequestError(f"The token fields of messages[{index}] must be lists of ids.", "messages")
        return (*prompt, *output)
