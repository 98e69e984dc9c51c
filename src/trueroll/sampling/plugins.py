"""Loading logits processors, and keeping each one's rows in step with the engine's batch."""

import logging
import os
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

import numpy as np

from trueroll.core import BackendError, MissingExtraError, RequestError, SamplingParams, TruerollError
from trueroll.core.errors import needs_extra
from trueroll.devices.draws import HostProcessor
from trueroll.host.threads import describe
from trueroll.sampling import vllm_compat
from trueroll.sampling.processors import (
    AdapterLogitsProcessor,
    BatchUpdate,
    Logits,
    LogitsProcessor,
    MoveDirectionality,
    OutputIds,
    ProcessorConfig,
    edit_in_place,
)
from trueroll.sampling.state import SampleState
from trueroll.sampling.vllm_slots import SlotRunner, uses_slots

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUPS = ("trueroll.logits_processors", "vllm.logits_processors")


class ProcessorError(BackendError):
    def __init__(self, name: str, error: Exception) -> None:
        super().__init__(f"The logits processor {name} failed: {describe(error)}")
        self.__cause__ = error


class Plugin:
    """One processor, ours or vLLM's. Ours get NumPy arrays, and vLLM's get tensors on `torch_device`."""

    def __init__(self, cls: type[Any], config: ProcessorConfig, torch_device: Any = "cpu") -> None:
        self.name = f"{cls.__module__}:{cls.__qualname__}"
        self._class, self._config, self._torch_device = cls, config, torch_device
        self._rows: list[SampleState] = []
        self._native = issubclass(cls, LogitsProcessor) and not issubclass(cls, vllm_compat.LogitsProcessor)
        self._uses_slots = uses_slots(cls)
        self._directions = MoveDirectionality if self._native else vllm_compat.directions()
        try:
            self._start()
            self.argmax_invariant = bool(self._processor.is_argmax_invariant())
        except TruerollError:
            raise
        except Exception as error:
            raise _refusal(self.name, f"did not start ({describe(error)})") from error
        logger.info("Loaded the logits processor %s.", self.name)

    def validate(self, params: SamplingParams) -> None:
        try:
            if validate_params := getattr(self._class, "validate_params", None):
                validate_params(self._view(params))
        except ValueError as error:
            message = f"The logits processor {self.name} refuses the request: {error}"
            raise RequestError(message, "extra_args") from None
        except Exception as error:
            raise ProcessorError(self.name, error) from error

    def update(self, states: list[SampleState]) -> bool:
        """Make row i that of states[i]. Returns whether the processor has anything to do."""
        try:
            self._processor.update_state(None if states == self._rows else self._rearrange(states))
            self._rows = states
            return not (hasattr(self._processor, "is_idle") and self._processor.is_idle())
        except Exception as error:
            self._start()  # Half an update leaves its own state on unknown rows.
            raise ProcessorError(self.name, error) from error
        finally:
            self._blame(states)

    def for_draw(self) -> HostProcessor:
        """After `update`. A processor that is written per request is handed only its requests' rows."""
        is_per_request = type(self._processor).apply is AdapterLogitsProcessor.apply
        rows = sorted(self._processor.req_info) if is_per_request else None
        draws = np.arange(len(self._rows)) if rows is None else np.array(rows, np.intp)
        apply = partial(self._apply, rows)
        return HostProcessor(draws, apply, self.argmax_invariant, not self._native, self._uses_slots)

    def _apply(self, rows: list[int] | None, logits: Logits) -> None:
        try:
            given = logits if self._native else self._torch.as_tensor(logits)  # It shares their memory.
            if rows is not None:
                self._processor.apply(dict(zip(rows, given, strict=True)))
            else:
                edit_in_place(self._processor.apply, given)
        except Exception as error:
            raise ProcessorError(self.name, error) from error
        finally:
            self._blame(self._rows)

    def _start(self) -> None:
        self._rows = []
        if self._native:
            self._processor = self._class(self._config)
            return
        with needs_extra("A logits processor written for vLLM", "train"):
            import torch
        self._torch = torch
        vllm_config, device = vllm_compat.vllm_config(self._config), torch.device(self._torch_device)
        if self._uses_slots:
            self._processor = SlotRunner(self._class, self._config, vllm_config, torch, device)
        else:
            self._processor = self._class(vllm_config, device, False)

    def _view(self, params: SamplingParams) -> Any:
        return params if self._native else vllm_compat.SamplingParams.like(params, self._config.eos_token_ids)

    def _blame(self, states: list[SampleState]) -> None:
        for state in states:
            if state.processor_output_ids.error and not state.error:
                state.error = ProcessorError(self.name, state.processor_output_ids.error)

    def _rearrange(self, wanted: list[SampleState]) -> BatchUpdate:
        """As vLLM does it: newcomers take the lowest free rows, the highest rows fill holes, swaps follow."""
        staying = set(wanted)
        left: list[tuple[int, OutputIds]] = [
            (row, state.processor_output_ids) for row, state in enumerate(self._rows) if state not in staying
        ]
        holes = [row for row, _ in reversed(left)]
        row_of = {state: row for row, state in enumerate(self._rows) if state in staying}
        added: list[tuple[int, Any, list[int], list[int]]] = []
        for state in wanted:
            if state not in row_of:
                row_of[state] = holes.pop() if holes else len(row_of)
                prompt_ids = state.tokens[: state.spec.output_start].tolist()
                added.append(
                    (row_of[state], self._view(state.spec.params), prompt_ids, state.processor_output_ids)
                )
        at = {row: state for state, row in row_of.items()}
        moved = []
        for row in sorted((row for row in at if row >= len(wanted)), reverse=True):
            hole = holes.pop()
            moved.append((row, hole, self._directions.UNIDIRECTIONAL))
            at[hole] = at.pop(row)
            row_of[at[hole]] = hole
        for row, state in enumerate(wanted):
            if (current := row_of[state]) != row:
                moved.append((row, current, self._directions.SWAP))
                at[current] = at[row]
                row_of[at[row]] = current
        return BatchUpdate(len(wanted), holes, added, moved, left)


def find_processors(given: Iterable[str | type] | str | type | None) -> Sequence[type]:
    """Each is a class, `module:Class`, or the name of an entry point. Nothing loads unasked."""
    if isinstance(given, str | type):
        given = [given]
    return [_find(processor) for processor in given or ()]


def _find(given: Any) -> type:
    found = _import(given) if isinstance(given, str) else given
    if not isinstance(found, type):
        raise _refusal(given, "is not a class", "Give the class itself, or module:Class.")
    if not (hasattr(found, "apply") and (hasattr(found, "update_state") or uses_slots(found))):
        raise _refusal(given, "lacks a processor's methods", "Subclass trueroll.LogitsProcessor.")
    return found


def _import(name: str) -> Any:
    target = name if ":" in name else _entry_point(name)
    if os.getcwd() not in sys.path and "" not in sys.path:  # As `python -m` would have it, but last.
        sys.path.append(os.getcwd())
    try:
        try:
            return resolve_name(target)
        except ImportError as error:
            if (error.name or "").partition(".")[0] != "vllm":
                raise
            vllm_compat.provide_vllm_modules()
            return resolve_name(target)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            raise MissingExtraError(f"The logits processor {name}", "train") from None
        problem = f"cannot be imported ({describe(error)})"
        raise _refusal(name, problem, "Give module:Class, for a module on Python's path.") from error


def _entry_point(name: str) -> str:
    installed = {
        entry.name: entry for group in ENTRY_POINT_GROUPS[::-1] for entry in entry_points(group=group)
    }
    if name not in installed:
        names = ", ".join(sorted(installed)) or "none"
        raise _refusal(name, f"is no installed entry point (there are: {names})", "Give module:Class.")
    return f"{installed[name].module}:{installed[name].attr}"


def _refusal(name: object, problem: str, remedy: str = "Repair it or leave it out.") -> RequestError:
    return RequestError(f"The logits processor {name!r} {problem}. {remedy}", "logits_processors")
