"""Structured output through llguidance: which ids a grammar allows next."""

import json
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trueroll.core import Grammar, MissingExtraError, RequestError
from trueroll.sampling.processors import Logits

_GBNF = re.compile(r"^[ \t]*root\s*::=", re.MULTILINE)


class Matcher:
    """One sample's place in its grammar."""

    def __init__(self, state: Any) -> None:
        self._state = state

    def copy(self) -> "Matcher":
        return Matcher(self._state.deep_copy())

    def advance(self, token_id: int) -> bool:
        """False if the grammar does not allow this id."""
        return bool(self._state.consume_token(token_id))

    def restrict(self, logits: Logits) -> None:
        allowed = np.frombuffer(self._state.compute_logit_bias(), np.uint8, len(logits))
        if self._state.is_error():
            raise _refusal("cannot be followed further", self._state.get_error())
        np.putmask(logits, allowed == 0, np.float32(-np.inf))


class GrammarCompiler:
    """Thread-safe. Indexes the vocabulary at first use, which takes about a second."""

    def __init__(
        self, tokenizer_json: Callable[[], str], vocab_size: int, eos_token_ids: Sequence[int]
    ) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._eos_token_ids = list(eos_token_ids)
        self._tokenizer: Any = None
        self._lock = threading.Lock()

    def compile(self, grammar: Grammar, output_so_far: Sequence[int]) -> Matcher:
        try:
            import llguidance
        except ImportError:
            raise MissingExtraError("Structured output", "grammar") from None
        try:
            with self._lock:
                self._tokenizer = self._tokenizer or llguidance.LLTokenizer(
                    self._tokenizer_json(), n_vocab=self._vocab_size, eos_token=self._eos_token_ids or None
                )
        except ValueError as error:
            raise _refusal("cannot be used with this model's tokenizer", str(error)) from None
        try:
            source = llguidance.grammar_from(_format_of(grammar), grammar.spec)
            limits = llguidance.LLParserLimits(verbose_errors=False)
            state = llguidance.LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        except (ValueError, RecursionError) as error:
            raise _refusal("is not valid", str(error)) from None
        if state.is_error():
            raise _refusal("is not valid", state.get_error())
        if not state.consume_tokens(list(output_so_far)):
            raise _refusal("does not allow the output that this request resumes", state.get_error())
        return Matcher(state)


def _format_of(grammar: Grammar) -> Any:
    """llguidance's name for it. vLLM and SGLang take GBNF in the field that also takes Lark."""
    if grammar.kind not in ("json_schema", "regex", "choice", "lark") or not isinstance(grammar.spec, str):
        raise ValueError("its kind must be json_schema, regex, choice or lark, and its spec a string")
    if grammar.kind == "choice":
        choices = json.loads(grammar.spec)
        if not isinstance(choices, list) or not choices or not all(isinstance(one, str) for one in choices):
            raise ValueError("a choice is a JSON list of one or more strings")
    return "gbnf" if grammar.kind == "lark" and _GBNF.search(grammar.spec) else grammar.kind


def _refusal(problem: str, detail: str) -> RequestError:
    return RequestError(f"The grammar {problem}: {' '.join(detail.split()):.300}. Correct it.", "grammar")
