"""What a logits processor is written against: vLLM's batch-update contract, on NumPy."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from trueroll.core import SamplingParams

Logits = NDArray[np.float32]
State = TypeVar("State")


class MoveDirectionality(Enum):
    UNIDIRECTIONAL = auto()  # a goes to b, and a is left empty.
    SWAP = auto()


class OutputIds(list[int]):
    """A sample's live output: one object for the sample's whole life, which outlasts its rows."""

    def __init__(self) -> None:
        self.parked: dict[int, tuple[object, Any]] = {}  # id(entries): (entries, this sample's state)
        self.error: Exception | None = None


@dataclass(frozen=True)
class BatchUpdate:
    """Apply `removed`, then `added`, then each of `moved` in turn. No row is both removed and added."""

    batch_size: int
    removed: Sequence[int]
    # (row, params, prompt ids, live output ids). A sample is added again after a preemption.
    added: Sequence[tuple[int, Any, list[int], list[int]]]
    moved: Sequence[tuple[int, int, MoveDirectionality]]
    _left: Sequence[tuple[int, OutputIds]] = field(default=(), repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class ProcessorConfig:
    model: str
    vocab_size: int
    max_model_len: int
    max_num_seqs: int  # No batch has more rows.
    eos_token_ids: tuple[int, ...]
    tokenizer: Any = None  # A trueroll.chat.Tokenizer, or None under skip_tokenizer_init.


class LogitsProcessor(ABC):
    """One instance serves the engine, and keeps its per-sample state by row of the batch."""

    def __init__(self, config: ProcessorConfig) -> None:
        self.config = config

    @classmethod  # noqa: B027 (optional)
    def validate_params(cls, params: SamplingParams) -> None:
        """Raise ValueError to refuse a request at admission."""

    def is_argmax_invariant(self) -> bool:
        """Asked once. If true, `apply` sees logits after temperature, and never affects a greedy row."""
        return False

    def is_idle(self) -> bool:
        """Asked after each `update_state`. If true, `apply` is skipped and the step costs nothing extra."""
        return False

    @abstractmethod
    def update_state(self, batch_update: BatchUpdate | None) -> None:
        """Called before each draw, with None if the rows are unchanged."""

    @abstractmethod
    def apply(self, logits: Logits) -> Logits:
        """Takes float32 [batch_size, vocab], which it may edit in place; returns the logits to use."""


def process_dict_updates(
    entries: dict[int, State],
    batch_update: BatchUpdate | None,
    new_state: Callable[[Any, list[int], list[int]], State | None],
) -> bool:
    """Keep a dictionary by row in step with the batch. Returns whether it changed.

    `new_state(params, prompt_ids, output_ids)` gives a sample's state, or None for none. It is called once
    per sample: a preempted sample's state is put aside, and comes back with it.
    """
    if batch_update is None:
        return False
    before = dict(entries)
    for row, gone in getattr(batch_update, "_left", ()):
        gone.parked[id(entries)] = (entries, entries.pop(row, None))
    for row in batch_update.removed:
        entries.pop(row, None)
    for row, params, prompt_ids, output_ids in batch_update.added:
        entries.pop(row, None)
        if parked := getattr(output_ids, "parked", {}).pop(id(entries), None):
            state = parked[1]
        else:
            state = _for_one_sample(output_ids, new_state, params, prompt_ids, output_ids)
        if state is not None:
            entries[row] = state
    for source, target, direction in batch_update.moved:
        moving, displaced = entries.pop(source, None), entries.pop(target, None)
        if moving is not None:
            entries[target] = moving
        if displaced is not None and direction.name == "SWAP":
            entries[source] = displaced
    return entries.keys() != before.keys() or any(entries[row] is not before[row] for row in before)


def _for_one_sample(output_ids: list[int], function: Callable[..., Any], *arguments: Any) -> Any:
    """An error here is known to be this sample's, so the rest of the batch need not notice."""
    try:
        return function(*arguments)
    except Exception as error:
        if not isinstance(output_ids, OutputIds):
            raise
        output_ids.error = error


class AdapterLogitsProcessor(LogitsProcessor):
    """A processor written per request: implement `new_req_logits_processor`."""

    def __init__(self, config: ProcessorConfig) -> None:
        super().__init__(config)
        self.req_info: dict[int, partial[Any]] = {}  # By row. The last bound argument is the output ids.

    @abstractmethod
    def new_req_logits_processor(self, params: Any) -> Callable[..., Any] | None:
        """Called once per sample. Returns None to leave the sample alone, or a callable.

        The callable takes (output_ids, logits) or (prompt_ids, output_ids, logits), with the logits of one
        row, and returns the row to use.
        """

    def is_idle(self) -> bool:
        return not self.req_info and type(self).apply is AdapterLogitsProcessor.apply

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        process_dict_updates(self.req_info, batch_update, self._new_state)

    def apply(self, logits: Any) -> Any:
        for row, bound in self.req_info.items():
            _for_one_sample(bound.args[-1], edit_in_place, bound, logits[row])
        return logits

    def _new_state(self, params: Any, prompt_ids: list[int], output_ids: list[int]) -> partial[Any] | None:
        if (function := self.new_req_logits_processor(params)) is None:
            return None
        if len(inspect.signature(function).parameters) == 3:
            return partial(function, prompt_ids, output_ids)
        return partial(function, output_ids)


def edit_in_place(processor: Callable[[Any], Any], given: Any) -> None:
    result = processor(given)
    if (shape := getattr(result, "shape", None)) != given.shape:
        found = type(result).__name__ if shape is None else f"shape {tuple(shape)}"
        raise TypeError(f"it returned {found}; it must return logits of shape {tuple(given.shape)}")
    if result is not given:
        given[:] = result
