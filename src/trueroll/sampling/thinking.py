"""An example of a logits processor: a cap on the tokens spent between <think> and </think>."""

import codecs
from collections.abc import Callable
from typing import Any

import numpy as np

from trueroll.core import RequestError, SamplingParams
from trueroll.sampling.processors import AdapterLogitsProcessor, Logits, ProcessorConfig

_OPEN, _CLOSE = b"<think>", b"</think>"


class ThinkingBudget(AdapterLogitsProcessor):
    """With extra_args={"thinking_budget": N}, forces </think> once the output has thought for N tokens."""

    def __init__(self, config: ProcessorConfig) -> None:
        super().__init__(config)
        if config.tokenizer is None:
            raise RequestError("ThinkingBudget reads text; leave out --skip-tokenizer-init.")

    @classmethod
    def validate_params(cls, params: SamplingParams) -> None:
        budget = (params.extra_args or {}).get("thinking_budget")
        if budget is not None and (type(budget) is not int or budget < 0):
            raise ValueError(f"thinking_budget is {budget!r:.80}; set it to a whole number from 0.")

    def new_req_logits_processor(self, params: SamplingParams) -> Callable[..., Logits] | None:
        budget = (params.extra_args or {}).get("thinking_budget")
        return None if budget is None else _Budget(self.config.tokenizer, budget, bool(params.grammar))


def _ends_inside_character(text: bytes) -> bool:
    return codecs.utf_8_decode(text, "ignore", False)[1] < len(text)


class _Budget:
    """All its state follows from the ids, so a resumed request continues where it stopped.

    A grammar allows </think> only between characters, and only once: a later <think> is part of a value.
    """

    def __init__(self, tokenizer: Any, budget: int, has_grammar: bool) -> None:
        self._tokenizer = tokenizer
        self._left = budget
        self._read: int | None = None  # Output ids seen.
        self._tail = b""  # A marker may be spelt by several tokens.
        self._thinking = False
        self._has_grammar = has_grammar
        self._has_closed = False

    def __call__(self, prompt_ids: list[int], output_ids: list[int], logits: Logits) -> Logits:
        if self._read is None:  # Some templates end the prompt by opening the block.
            ending = b"".join(map(self._tokenizer.token_bytes, prompt_ids[-2 * len(_OPEN) :]))
            self._thinking = ending.rstrip().endswith(_OPEN)
        for token in output_ids[self._read :]:
            self._left -= self._thinking
            text = self._tail + self._tokenizer.token_bytes(token)
            if (opened := text.rfind(_OPEN)) != (closed := text.rfind(_CLOSE)):
                self._thinking = opened > closed
                self._has_closed |= not self._thinking
            self._tail = text[-len(_CLOSE) :]
        self._read = len(output_ids)
        if self._has_grammar and (self._has_closed or _ends_inside_character(self._tail)):
            return logits
        if self._thinking and self._left <= 0:
            begun = max(size for size in range(len(_CLOSE)) if self._tail.endswith(_CLOSE[:size]))
            forced = self._tokenizer.encode(_CLOSE[begun:].decode(), add_special_tokens=False)[0]
            logits[:] = -np.inf
            logits[forced] = 0
        return logits
