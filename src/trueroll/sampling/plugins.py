"""Loading logits processors, and keeping each one's rows in step with the engine's batch."""

import logging
import os
import sys
from collections.abc import Iterable, Sequence
from pkgutil import resolve_name
from typing import Any

from trueroll.core import BackendError, MissingExtraError, RequestError, SamplingParams, TruerollError
from trueroll.sampling import vllm_compat
from trueroll.sampling.processors import (
    BatchUpdate,
    Logits,
    LogitsProcessor,
    MoveDirectionality,
    OutputIds,
    ProcessorConfig,
    check_returned,
)
from trueroll.sampling.trace import Trace

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUPS = ("trueroll.logits_processors", "vllm.logits_processors")


class ProcessorError(BackendError):
    def __init__(self, name: str, error: Exception) -> None:
        super().__init__(f"The logits processor {name} failed: {type(error).__name__}: {error}")
        self.__cause__ = error


class Plugin:
    """One processor, ours or vLLM's, behind one NumPy interface."""

    def __init__(self, cls: type[Any], config: ProcessorConfig) -> None:
        self.name = f"{cls.__module__}:{cls.__qualname__}"
        self._class, self._config = cls, config
        self._rows: list[Trace] = []
        self._native = issubclass(cls, LogitsProcessor)
        self._directions = MoveDirectionality if self._native else vllm_compat.directions()
        try:
            self._start()
            self.argmax_invariant = bool(self._instance.is_argmax_invariant())
        except TruerollError:
            raise
        except Exception as error:
            raise _refusal(self.name, f"did not start ({type(error).__name__}: {error})") from error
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

    def update(self, traces: list[Trace]) -> bool:
        """Make row i that of traces[i]. Returns whether the processor has anything to do."""
        try:
            self._instance.update_state(None if traces == self._rows else self._rearrange(traces))
            self._rows = traces
            return not (hasattr(self._instance, "is_idle") and self._instance.is_idle())
        except Exception as error:
            self._start()  # Half an update leaves state on unknown rows.
            raise ProcessorError(self.name, error) from error
        finally:
            self._blame(traces)

    def apply(self, logits: Logits) -> None:
        try:
            given = logits if self._native else vllm_compat.as_tensor(logits)
            result = self._instance.apply(given)
            if result is not given:
                check_returned(result, given)
                given[:] = result
        except Exception as error:
            raise ProcessorError(self.name, error) from error
        finally:
            self._blame(self._rows)

    def _start(self) -> None:
        arguments = (self._config,) if self._native else vllm_compat.constructor_arguments(self._config)
        self._instance = self._class(*arguments)
        self._rows = []

    def _view(self, params: SamplingParams) -> Any:
        return params if self._native else vllm_compat.SamplingParams.like(params, self._config.eos_token_ids)

    def _blame(self, traces: list[Trace]) -> None:
        for trace in traces:
            if trace.live.error and not trace.error:
                trace.error = ProcessorError(self.name, trace.live.error)

    def _rearrange(self, wanted: list[Trace]) -> BatchUpdate:
        """As vLLM does it: newcomers take the lowest free rows, the highest rows fill holes, swaps follow."""
        staying = set(wanted)
        left: list[tuple[int, OutputIds]] = [
            (row, trace.live) for row, trace in enumerate(self._rows) if trace not in staying
        ]
        holes = [row for row, _ in reversed(left)]
        row_of = {trace: row for row, trace in enumerate(self._rows) if trace in staying}
        added: list[tuple[int, Any, list[int], list[int]]] = []
        for trace in wanted:
            if trace not in row_of:
                row_of[trace] = holes.pop() if holes else len(row_of)
                prompt_ids = trace.tokens[: trace.recipe.output_start].tolist()
                added.append((row_of[trace], self._view(trace.recipe.params), prompt_ids, trace.live))
        at = {row: trace for trace, row in row_of.items()}
        moved = []
        for row in sorted((row for row in at if row >= len(wanted)), reverse=True):
            hole = holes.pop()
            moved.append((row, hole, self._directions.UNIDIRECTIONAL))
            at[hole] = at.pop(row)
            row_of[at[hole]] = hole
        for row, trace in enumerate(wanted):
            if (current := row_of[trace]) != row:
                moved.append((row, current, self._directions.SWAP))
                at[current] = at[row]
                row_of[at[row]] = current
        return BatchUpdate(len(wanted), holes, added, moved, left)


def find_processors(given: Iterable[str | type] | str | type | None) -> Sequence[type]:
    """Each is a class, `module:Class`, or the name of an entry point. Nothing loads unasked."""
    return [_find(one) for one in ([given] if isinstance(given, str | type) else given or ())]


def _find(given: Any) -> type:
    found = _import(given) if isinstance(given, str) else given
    if not isinstance(found, type):
        raise _refusal(given, "is not a class", "Give the class itself, or module:Class.")
    if hasattr(found, "apply") and not hasattr(found, "update_state"):
        raise _refusal(
            given,
            "is written for vLLM's slot interface (add_request, apply(logits, ctx)), which is not supported",
            "Port it to the batch-update interface (update_state, apply(logits)).",
        )
    if not hasattr(found, "apply"):
        raise _refusal(given, "has no apply method", "Subclass trueroll.LogitsProcessor.")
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
        problem = f"cannot be imported ({type(error).__name__}: {error})"
        raise _refusal(name, problem, "Give module:Class, for a module on Python's path.") from error


def _entry_point(name: str) -> str:
    from importlib.metadata import entry_points

    installed = {
        entry.name: entry for group in ENTRY_POINT_GROUPS[::-1] for entry in entry_points(group=group)
    }
    if name not in installed:
        names = ", ".join(sorted(installed)) or "none"
        raise _refusal(name, f"is no installed entry point (there are: {names})", "Give module:Class.")
    return f"{installed[name].module}:{installed[name].attr}"


def _refusal(name: object, problem: str, remedy: str = "Repair it or leave it out.") -> RequestError:
    return RequestError(f"The logits processor {name!r} {problem}. {remedy}", "logits_processors")
