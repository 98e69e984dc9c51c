"""The engine's sizes: what the user asked for, checked, and defaults for the rest."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trueroll.core import ModelError
from trueroll.core.params import is_integer, refusal
from trueroll.kernels import PAGE_SIZE
from trueroll.models import Model

# In a pool of the default size, the prefix cache takes new memory only up to this many tokens.
_IDLE_TOKENS = 32768
_CGROUP_FILES = (
    ("sys/fs/cgroup", "memory.max", "anon"),
    ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
)


def check_sizes(**sizes: int | None) -> None:
    for name, value in sizes.items():
        if value is not None and not (is_integer(value) and 1 <= value < 2**31):
            raise refusal(name, value, f"a whole number from 1 to {2**31 - 1}")


@dataclass(frozen=True)
class Capacity:
    max_model_len: int
    flag: str  # The one that would raise max_model_len.
    pages: int
    max_idle_pages: int | None

    @classmethod
    def plan(cls, model: Model, max_model_len: int | None, kv_cache_tokens: int | None, seqs: int) -> Self:
        longest = model.config.max_position_embeddings
        if max_model_len is not None and max_model_len > longest:
            raise refusal("max_model_len", max_model_len, f"at most this model's own limit, {longest}")
        longest = max_model_len or longest
        affordable = available_memory() // model.kv_bytes_per_token
        if kv_cache_tokens is not None and kv_cache_tokens > affordable:
            raise refusal("kv_cache_tokens", kv_cache_tokens, f"at most what memory holds, {affordable}")
        tokens = kv_cache_tokens or min(affordable // 2, seqs * (longest + PAGE_SIZE) + _IDLE_TOKENS)
        if tokens < 1:
            raise ModelError(
                "The weights leave no memory for the KV cache. Free some, or use a smaller model."
            )
        return cls(
            max_model_len=min(longest, tokens),
            flag="--kv-cache-tokens" if tokens < longest else "--max-model-len",
            pages=-(-tokens // PAGE_SIZE) + 1,  # The scheduler's spare page.
            max_idle_pages=None if kv_cache_tokens else _IDLE_TOKENS // PAGE_SIZE,
        )


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that this process may still take: the least that the machine and any cgroup above it allow."""
    machine = _field(root / "proc/meminfo", "MemAvailable:") * 1024
    rooms = [machine or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    groups = [line.split(":", 2)[2] for line in _read(root / "proc/self/cgroup").splitlines()]
    for mount, limit_file, usage in _CGROUP_FILES:
        for group in {part for path in [*groups, "/"] for part in (Path(path), *Path(path).parents)}:
            folder = root / f"{mount}{group}"
            if (limit := _read(folder / limit_file).strip()).isdecimal():
                rooms.append(int(limit) - _field(folder / "memory.stat", usage))
    return max(min(rooms), 0)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _field(path: Path, name: str) -> int:
    lines = map(str.split, _read(path).splitlines())
    return next((int(words[1]) for words in lines if words[:1] == [name]), 0)
