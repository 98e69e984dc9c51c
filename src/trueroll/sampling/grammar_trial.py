"""The program of the worker process that compiles a grammar on trial, under limits on time and memory.

A compile in our own process can be neither bounded nor stopped, so it is begun only once the trial has
shown what it costs.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import llguidance

_STACK_BYTES = 2**21  # No more than a thread of the parent has, so that an overflow happens here first.


def answer(notation: "llguidance.GrammarFormat", text: str) -> str:
    """The grammar in llguidance's own form. A ValueError says why it cannot be put in that form."""
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_compile, notation, text).result()


def _compile(notation: "llguidance.GrammarFormat", text: str) -> str:
    try:
        source = llguidance.grammar_from(notation, text)
        llguidance.LLMatcher.validate_grammar(source)  # The parent has the tokenizer, and finds faults.
    except (ValueError, RecursionError):
        raise
    except BaseException:  # Memory ran out, or Rust panicked. The parent refuses the grammar as too large.
        os._exit(1)
    return source
