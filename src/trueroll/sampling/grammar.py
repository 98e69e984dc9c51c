"""Structured output through llguidance: which ids a grammar allows next.

No grammar may hold up the engine thread. Compiling is done on other threads, and so are the masks of a
grammar that has shown itself slow. Where a mask is computed does not change it.
"""

import resource
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from trueroll.core import BackendError, Grammar, RequestError, TruerollError
from trueroll.core.errors import needs_extra
from trueroll.host.threads import DaemonThreads, describe, is_abandoned
from trueroll.host.worker_pool import WorkerPool
from trueroll.host.worker_process import WorkerEndedError, WorkerProcess

T = TypeVar("T")

MAX_COMPILE_SECONDS = 5  # Of CPU time.
MAX_COMPILE_MB = 1024
MAX_TOKEN_SECONDS = 1.0  # Of CPU time, to take one token and compute the next mask.
_SLOW_SECONDS = 0.002  # A JSON schema's mask takes about a twentieth of this.
_LARGE_SPEC = 2**17  # Characters. Larger grammars queue apart, so that usual ones never wait for them.


class Matcher:
    """One sample's place in its grammar, and the ids that are allowed there."""

    def __init__(self, state: Any, compiler: "GrammarCompiler") -> None:
        self._state, self._compiler = state, compiler
        self.bitmask = b""  # Of the ids that may come next, lowest bit first.
        self._recent_seconds = 0.0  # The slowest of the last few tokens.
        self._prefetch: Future[bool] | None = None

    def copy(self) -> "Matcher":
        twin = Matcher(self._state.deep_copy(), self._compiler)
        twin.bitmask, twin._recent_seconds = self.bitmask, self._recent_seconds
        return twin

    @property
    def is_slow(self) -> bool:
        return self._recent_seconds > _SLOW_SECONDS

    def prefetch_if_slow(self, token_id: int) -> Future[bool] | None:
        """The next call must be `advance(token_id)`, which will not block once the future is done."""
        if self.is_slow:
            self._prefetch = self._compiler.slow_masks.submit(_guarded, self._step, token_id)
        return self._prefetch

    def advance(self, token_id: int) -> bool:
        """False if the grammar does not allow this id."""
        prefetch, self._prefetch = self._prefetch, None
        return prefetch.result() if prefetch else self._step(token_id)

    def start(self, output_so_far: Sequence[int]) -> None:
        for token_id in output_so_far:
            if is_abandoned():
                return
            if not self._consume(token_id):
                raise _refusal("does not allow the output that this request resumes", self._state.get_error())
        self._compute_mask()

    def _step(self, token_id: int) -> bool:
        self._recent_seconds *= 0.8
        if self._consume(token_id):
            self._compute_mask()
            return True
        if self.bitmask[token_id // 8] >> token_id % 8 & 1:  # Allowed, so the fault is the grammar's.
            raise _refusal("cannot be followed further", self._state.get_error())
        return False

    def _consume(self, token_id: int) -> bool:
        if self.is_slow:
            return self._compiler.consume_without_gil(self._state, token_id)
        with self._timed():
            return bool(self._state.consume_token(token_id))

    def _compute_mask(self) -> None:
        with self._timed():
            self.bitmask = self._state.compute_bitmask()
        if self._state.is_error():
            raise _refusal("cannot be followed further", self._state.get_error())

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.thread_time()
        yield
        seconds = time.thread_time() - started
        if seconds > MAX_TOKEN_SECONDS:
            raise _refusal("is too slow", f"one token took over {MAX_TOKEN_SECONDS:g} s; it may be ambiguous")
        self._recent_seconds = max(seconds, self._recent_seconds)


class GrammarCompiler:
    """Thread-safe. Indexes the vocabulary at first use, which takes about a second."""

    def __init__(
        self, tokenizer_json: Callable[[], str], vocab_size: int, eos_token_ids: Sequence[int]
    ) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._eos_token_ids = list(eos_token_ids)
        self._tokenizer: Any = None
        self._executor: Any = None
        self._lock = threading.Lock()
        self._trials = WorkerPool(_start_trial)
        self._usual_compiles = DaemonThreads(3, "trueroll-grammar")
        self._large_compiles = DaemonThreads(1, "trueroll-grammar")
        self.slow_masks = DaemonThreads(2, "trueroll-grammar")

    def submit(self, grammar: Grammar, output_so_far: Sequence[int]) -> Future[Matcher]:
        """Cancel the future to give the work up. It fails only with a TruerollError."""
        large = isinstance(grammar.spec, str) and len(grammar.spec) > _LARGE_SPEC
        threads = self._large_compiles if large else self._usual_compiles
        return threads.submit(_guarded, self.compile, grammar, output_so_far)

    def compile(self, grammar: Grammar, output_so_far: Sequence[int]) -> Matcher:
        with needs_extra("Structured output", "grammar"):
            import llguidance
        try:
            with self._lock:
                self._tokenizer = self._tokenizer or llguidance.LLTokenizer(
                    self._tokenizer_json(), n_vocab=self._vocab_size, eos_token=self._eos_token_ids or None
                )
        except ValueError as error:
            raise _refusal("cannot be used with this model's tokenizer", str(error)) from None
        try:
            source = self._on_trial(grammar)
            limits = llguidance.LLParserLimits(verbose_errors=False)
            state = llguidance.LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        except WorkerEndedError as ended:
            raise _too_large(ended) from None
        except (ValueError, RecursionError) as error:
            raise _refusal("is not valid", str(error)) from None
        if state.is_error():
            raise _refusal("is not valid", state.get_error())
        matcher = Matcher(state, self)
        matcher.start(output_so_far)
        return matcher

    def consume_without_gil(self, state: Any, token_id: int) -> bool:
        """llguidance lets go of the GIL for this only in a batch of two or more, so one is made up."""
        import llguidance

        filler = llguidance.LLMatcher(self._tokenizer, "start: /a/", log_level=0)
        self._executor = self._executor or llguidance.LLExecutor(2)
        return bool(self._executor.consume_token_par([(state, token_id), (filler, token_id)])[0])

    def _on_trial(self, grammar: Grammar) -> str:
        notation, text = _format_and_text(grammar)
        with self._trials.borrow() as trial:
            try:
                return str(trial.ask(notation, text, cpu_seconds=MAX_COMPILE_SECONDS, abandoned=is_abandoned))
            finally:
                if len(text) > _LARGE_SPEC:
                    trial.kill()  # It would keep the memory that it took.


def _start_trial() -> WorkerProcess:
    program = Path(__file__).with_name("grammar_trial.py")
    return WorkerProcess(program, memory_limit=(resource.RLIMIT_DATA, MAX_COMPILE_MB * 2**20), may_crash=True)


def _guarded(work: Callable[..., T], *arguments: Any) -> T:
    """The engine thread expects no error but a TruerollError."""
    try:
        return work(*arguments)
    except TruerollError:
        raise
    except BaseException as error:  # A panic in Rust is not an Exception.
        raise BackendError(f"The grammar library failed ({describe(error)}).") from None


def _too_large(ended: WorkerEndedError) -> RequestError:
    if ended.out_of_time:
        return _refusal("is too large", f"compiling it takes over {MAX_COMPILE_SECONDS} s")
    detail = f"compiling it takes over {MAX_COMPILE_MB} MB, or nests too deep (status {ended.status})"
    return _refusal("is too large", detail)


def _format_and_text(grammar: Grammar) -> tuple[Any, str]:
    """For llguidance."""
    if grammar.kind not in ("json_schema", "regex", "choice", "lark") or not isinstance(grammar.spec, str):
        raise ValueError("its kind must be json_schema, regex, choice or lark, and its spec a string")
    if grammar.kind == "choice":
        # As Lark alternatives, they would compile in quadratic time, and only 2,000 could be open at once.
        return "regex", grammar.choice_regex()
    return grammar.notation, grammar.spec


def _refusal(problem: str, detail: str) -> RequestError:
    return RequestError(f"The grammar {problem}: {' '.join(detail.split()):.300}. Correct it.", "grammar")
