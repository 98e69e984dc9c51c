"""The engine's sizes: what the user asked for, checked, and defaults for the rest."""

from dataclasses import dataclass
from typing import Self

from trueroll.core import ModelError
from trueroll.core.params import is_integer, refusal
from trueroll.devices import Model
from trueroll.engine.scheduling import PagePool, Pools, SlotPool, WindowPool
from trueroll.engine.scheduling.pages import window_span

# In a pool of the default size, the prefix cache takes new memory only up to this many tokens and states.
_IDLE_TOKENS = 32768
_IDLE_STATES = 64
_FEWEST_SLOTS = 2  # A parent's and its fork's.
_MOST_PAGES = 2**24 - 1


def check_sizes(**sizes: int | None) -> None:
    for name, value in sizes.items():
        if value is not None and not (is_integer(value) and 1 <= value < 2**31):
            raise refusal(name, value, f"a whole number from 1 to {2**31 - 1}")


@dataclass(frozen=True)
class Capacity:
    max_model_len: int
    flag: str | None  # The setting that would raise max_model_len. None at the model's own limit.
    pools: Pools

    @classmethod
    def plan(
        cls,
        model: Model,
        max_model_len: int | None,
        kv_cache_tokens: int | None,
        seqs: int,
        batched_tokens: int,
    ) -> Self:
        """`kv_cache_tokens` is the memory that so many tokens would take if no window freed any."""
        longest = model.config.max_position_embeddings
        if max_model_len is not None and max_model_len > longest:
            raise refusal("max_model_len", max_model_len, f"at most this model's own limit, {longest}")
        longest = max_model_len or longest
        room, on_use = model.device.kv_room(model, batched_tokens), model.device.commits_kv_on_use
        token_bytes = max(model.kv_bytes_per_token + model.window_bytes_per_token, 1)
        share = room.free_bytes // 2 if on_use else room.free_bytes  # The host's memory has other users.
        wanted = seqs * (longest + model.page_size) + _IDLE_TOKENS

        affordable = max(room.free_bytes - _FEWEST_SLOTS * model.state_bytes, 0) // token_bytes
        if kv_cache_tokens is not None and kv_cache_tokens > affordable:
            raise refusal("kv_cache_tokens", kv_cache_tokens, f"at most {affordable}, under {room.limit}")
        if kv_cache_tokens:
            running = min(seqs, _pages(kv_cache_tokens, model.page_size))  # Each has a page of its own.
            slots = _count_slots(model, share - kv_cache_tokens * token_bytes, running)
            budget = kv_cache_tokens
        else:
            slots = _count_slots(model, max(share // 2, share - wanted * token_bytes), seqs)
            budget = min((share - slots * model.state_bytes) // token_bytes, wanted, affordable)
        if budget < 1:
            raise ModelError(
                f"The weights leave no room for a KV cache under {room.limit}. Raise it, or use a "
                "smaller model."
            )

        size, bounds_idle = model.page_size, on_use and not kv_cache_tokens
        max_idle = _IDLE_TOKENS // size if bounds_idle else None
        tokens, windows = budget, None
        if model.window_bytes_per_token:
            window = max(spec.window for spec in model.config.attention_layers.values())
            in_windows = _window_tokens(model, window, budget, longest, seqs, batched_tokens)
            windows = WindowPool(_pages(in_windows, size), size, max_idle, window=window)
            if in_windows >= windows.span * size:  # Then only the other layers bound a sequence's length.
                left = budget * token_bytes - in_windows * model.window_bytes_per_token
                tokens = min(_full_tokens(model, left, wanted), max(wanted, budget))
            if not model.kv_bytes_per_token:  # No memory bounds such pages, but their keys take some.
                max_idle = max(_IDLE_TOKENS, in_windows, longest) // size
        flag = None
        if tokens < longest:
            flag = f"--kv-cache-tokens (at most {affordable})" if budget < affordable else room.limit
        elif longest < model.config.max_position_embeddings:
            flag = f"--max-model-len (at most {model.config.max_position_embeddings})"
        pages = PagePool(_pages(tokens, size), size, max_idle)
        states = SlotPool(slots, _IDLE_STATES if on_use else None) if slots else None
        return cls(min(longest, tokens), flag, Pools(pages, windows, states))


def _pages(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size) + 1  # The scheduler's spare page.


def _count_slots(model: Model, free_bytes: int, seqs: int) -> int:
    """At best one for each sequence, and as many again and more for the prefix cache."""
    if not model.state_bytes:
        return 0
    return max(min(free_bytes // model.state_bytes, 2 * seqs + _IDLE_STATES), _FEWEST_SLOTS)


def _window_tokens(model: Model, window: int, budget: int, longest: int, seqs: int, chunk: int) -> int:
    """How many tokens the windowed layers get to hold: as many as the others, unless fewer will do."""
    one_sequence = window_span(window, model.page_size) * model.page_size
    tokens = min(budget, seqs * one_sequence + chunk + _IDLE_TOKENS)
    # They give up to half of that to the full layers, if those could not hold one sequence of `longest`.
    lacking = max(longest - budget, 0) * model.kv_bytes_per_token
    yielding = budget + -lacking // model.window_bytes_per_token
    return min(tokens, max(yielding, tokens // 2, one_sequence))


def _full_tokens(model: Model, free_bytes: int, wanted: int) -> int:
    tokens = free_bytes // model.kv_bytes_per_token if model.kv_bytes_per_token else wanted
    return min(tokens, _MOST_PAGES * model.page_size)
