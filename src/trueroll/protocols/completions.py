"""OpenAI's /v1/completions, with vLLM's token extensions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from trueroll.core import Alternatives, BackendError, RequestError, Sample, SamplingParams
from trueroll.protocols import vllm
from trueroll.protocols.openai import ChoicesRequest, ChoicesWriter, ParsedPiece
from trueroll.protocols.wire import Json, wire_logprob

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class CompletionRequest(ChoicesRequest):
    prompt: list[int] | str | list[list[int]] | list[str] = []
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True

    refused: ClassVar = {
        "suffix": "write the model's fill-in-the-middle tokens into the prompt",
        "required_prefix_token_ids": "send the whole prompt as token ids",
    }

    def prompts(self) -> Sequence[str | list[int]]:
        prompt: Any = self.prompt
        if self.nvext.token_data is not None:
            return [self.nvext.token_data]
        return prompt if prompt and isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]

    def params(self) -> SamplingParams:
        self.nvext.check(len(self.prompts()) * self.n)
        overrides = self.overrides(self.logprobs)
        if self.echo and (alternatives := overrides["logprobs"]) is not None:
            if self.prompt_logprobs not in (None, alternatives):
                raise RequestError(
                    "With echo, logprobs also scores the prompt; leave out prompt_logprobs.",
                    "prompt_logprobs",
                )
            overrides["prompt_logprobs"] = alternatives
        return self.to_params(grammar=self.response_format.to_grammar(), **overrides)


@dataclass
class CompletionWriter(ChoicesWriter):
    reply_object = chunk_object = "text_completion"

    body: CompletionRequest
    echoes: Sequence[str] = ()  # The text of each prompt, if the body asks for that.
    # Where each choice's next token begins in its text.
    _offsets: dict[tuple[int, int], int] = field(default_factory=dict)

    def choice(self, parsed: ParsedPiece, streaming: bool) -> Json:
        body, piece, key = self.body, parsed.piece, (parsed.position, parsed.piece.index)
        first = key not in self._offsets
        echo = self.echoes[parsed.position] if body.echo and first else ""
        self._offsets.setdefault(key, len(echo))
        logprobs = None
        if self.context.requests[0].params.logprobs is not None:
            logprobs = self._columns(piece.token_ids, piece.alternatives or (), self._offsets[key])
            self._offsets[key] += sum(map(self._width, piece.token_ids))
            if body.echo and first:
                echoed = self._echoed(piece, echo)
                logprobs = {name: echoed[name] + column for name, column in logprobs.items()}
        scored = body.prompt_logprobs is not None
        return {
            "text": echo + (piece.text or ""),
            "logprobs": logprobs,
            "prompt_logprobs": vllm.prompt_logprobs(piece, self.context.token_text) if scored else None,
            "prompt_token_ids": piece.prompt_token_ids if body.return_token_ids and first else None,
        }

    def _echoed(self, piece: Sample, text: str) -> Json:
        # Counted from the end, since the text lacks a BOS that the tokenizer added.
        ids = piece.prompt_token_ids
        return self._columns(ids, piece.prompt_logprobs or (), len(text) - sum(map(self._width, ids)))

    def _columns(self, ids: Sequence[int], scores: Sequence[Alternatives | None], offset: int) -> Json:
        if len(scores) != len(ids):
            raise BackendError(f"The backend scored {len(scores)} of {len(ids)} tokens; it must score all.")
        offsets = []
        for token in ids:
            offsets.append(max(offset, 0))
            offset += self._width(token)
        return {
            "tokens": list(map(self._name, ids)),
            "token_logprobs": [row and wire_logprob(row.chosen.logprob) for row in scores],
            "top_logprobs": [
                row and {self._name(token): wire_logprob(value) for token, value, _ in vllm.chosen_first(row)}
                for row in scores
            ],
            "text_offset": offsets,
        }

    def _name(self, token: int) -> str:
        if self.body.return_tokens_as_token_ids or self.context.token_bytes is None:
            return f"token_id:{token}"
        data = self.context.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            # OpenAI's spelling of part of a character. These are keys, so must differ.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _width(self, token: int) -> int:
        """How many characters begin in the token."""
        spell = self.context.token_bytes
        return len(spell(token).translate(None, _CONTINUATION_BYTES)) if spell else 0
