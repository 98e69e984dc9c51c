"""Grammars, allowed and banned ids, bias, min_tokens and penalties, as the arrays of a DrawBatch."""

from array import array
from collections.abc import Collection
from concurrent.futures import Future
from functools import cached_property
from typing import Any

import numpy as np

from trueroll.core import Request, RequestError
from trueroll.devices.draws import Bitmasks, SparseEdits
from trueroll.devices.edits import (
    BIAS,
    ENTRY_WORDS,
    FLAGS,
    ID,
    IN_PROMPT,
    IS_BANNED,
    IS_STOP,
    NO_BIAS,
    OUTPUT_COUNT,
    EditTable,
)
from trueroll.sampling.grammar import Matcher

_NO_BIAS_BITS = int(np.float32(NO_BIAS).view(np.int32))


class Constraints:
    """A request's constraints, as they stand before its first output token."""

    def __init__(self, request: Request, stop_ids: Collection[int], vocab_size: int, scoring: bool) -> None:
        self.params = params = request.params
        self.scoring = scoring
        self.prompt_length = len(request.prompt_ids)
        self.output_start = request.output_start or self.prompt_length
        self.has_penalty = params.has_penalty
        self.has_state = self.has_penalty or params.grammar is not None  # Neither can take a token back.
        self.matcher: Matcher | None = None  # The engine sets it once the grammar has compiled.

        self.allowed_bitmask = b""
        if params.allowed_token_ids is not None:
            allowed = np.zeros(vocab_size, np.bool_)
            allowed[list(params.allowed_token_ids)] = True
            self.allowed_bitmask = np.packbits(allowed, bitorder="little").tobytes()

        # The repetition penalty covers prompt and output under vllm, and the output alone under sglang.
        covers_prompt = params.repetition_penalty != 1 and params.convention == "vllm"
        prompt = np.array(request.prompt_ids[: self.output_start] if covers_prompt else (), np.int32)
        stops = np.array(list(stop_ids) if params.min_tokens else (), np.int32)
        biased = np.array(list(params.logit_bias), np.int32)
        banned = np.array(params.banned_token_ids, np.int32)
        ids = np.unique(np.concatenate([prompt, stops, biased, banned]))
        entries = np.zeros((len(ids), ENTRY_WORDS), np.int32)
        entries[:, ID], entries[:, BIAS] = ids, _NO_BIAS_BITS
        entries.view(np.float32)[ids.searchsorted(biased), BIAS] = list(params.logit_bias.values())
        for flag, flagged in ((IN_PROMPT, prompt), (IS_STOP, stops), (IS_BANNED, banned)):
            entries[ids.searchsorted(flagged), FLAGS] |= flag
        self.table = EditTable(array("i", entries.tobytes()))

        # A row of `SparseEdits.settings`, by whether the sample is short of min_tokens.
        penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        self.edit_settings = [
            array("f", [too_short, params.convention == "sglang", *penalties]).tobytes()
            for too_short in (0, 1)
        ]


class ConstraintState:
    """A sample's state. It follows from `tokens` alone, so chunking and preemption cannot disturb it."""

    def __init__(self, constraints: Constraints, tokens: "array[int]") -> None:
        self.constraints, self._tokens = constraints, tokens
        self.table = EditTable(constraints.table.words[:]) if constraints.has_penalty else constraints.table
        self._num_read = constraints.output_start  # Of the tokens.

    @cached_property
    def matcher(self) -> Matcher | None:
        return self.constraints.matcher and self.constraints.matcher.copy()

    @cached_property
    def _entry_of_id(self) -> dict[int, int]:
        return {token: entry for entry, token in enumerate(self.constraints.table.words[ID::ENTRY_WORDS])}

    def advance_to(self, position: int) -> None:
        """Take in the tokens before `position`."""
        constraints = self.constraints
        while constraints.has_state and self._num_read < position:
            token = self._tokens[self._num_read]
            if constraints.has_penalty:
                self._count(token)
            # The output that a request resumes went through the matcher when it was compiled.
            if self.matcher and self._num_read >= constraints.prompt_length:
                self._match(self.matcher, token)
            self._num_read += 1

    def prefetch_grammar(self) -> Future[Any] | None:
        """Once a drawn token is in `tokens`: start on the next bitmask elsewhere, if the grammar is slow."""
        if self.constraints.scoring or not self.matcher:
            return None
        return self.matcher.prefetch_if_slow(self._tokens[self._num_read])

    def _count(self, token: int) -> None:
        table, new_entry = self.table, len(self._entry_of_id)
        entry = self._entry_of_id.setdefault(token, new_entry)
        if entry == new_entry:
            table.words.extend((token, _NO_BIAS_BITS, 0, 0))
        table.words[ENTRY_WORDS * entry + OUTPUT_COUNT] += 1
        table.changed.append(entry)

    def _match(self, matcher: Matcher, token: int) -> None:
        if matcher.advance(token):
            return
        if not self.constraints.scoring:
            message = f"A logits processor chose the id {token}, which the grammar forbids. Drop one of them."
            raise RequestError(message, "grammar")
        self.matcher = None  # That id has scored -inf, and the grammar has nothing to say past it.


class BatchConstraints:
    """Gathers a batch's constraints."""

    def __init__(self) -> None:
        self._grammars: dict[int, bytes] = {}  # By draw, as are the next two.
        self._allowed_ids: dict[int, bytes] = {}
        self._tables: dict[int, EditTable] = {}
        self._settings: list[bytes] = []  # Of the draws that have entries.

    def add(self, draw: int, state: ConstraintState, position: int) -> None:
        state.advance_to(position)
        constraints, params = state.constraints, state.constraints.params
        if state.matcher:
            self._grammars[draw] = state.matcher.bitmask
        if constraints.allowed_bitmask:
            self._allowed_ids[draw] = constraints.allowed_bitmask
        if state.table.words:
            moves_on = constraints.scoring and constraints.has_penalty  # Within this batch.
            self._tables[draw] = EditTable(state.table.words[:]) if moves_on else state.table
            too_short = position - constraints.output_start < params.min_tokens
            self._settings.append(constraints.edit_settings[too_short])

    def arrays(self) -> tuple[Bitmasks | None, Bitmasks | None, SparseEdits | None]:
        """The grammars, the allowed ids and the edits."""
        return _bitmasks(self._grammars), _bitmasks(self._allowed_ids), self._edits()

    def _edits(self) -> SparseEdits | None:
        if not self._tables:
            return None
        settings = np.frombuffer(bytearray().join(self._settings), np.float32).reshape(len(self._tables), -1)
        return SparseEdits(np.array(list(self._tables)), list(self._tables.values()), settings)


def _bitmasks(by_draw: dict[int, bytes]) -> Bitmasks | None:
    if not by_draw:
        return None
    bits = np.frombuffer(bytearray().join(by_draw.values()), np.uint8)
    return Bitmasks(np.array(list(by_draw)), bits.reshape(len(by_draw), -1))
