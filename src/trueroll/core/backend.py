"""What the server and the collector are handed: our engine or a pool of upstreams."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Collection, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from trueroll.core.mask_budget import MaskBudget
from trueroll.core.params import Convention, LogprobsMode
from trueroll.core.request import Request
from trueroll.core.result import Sample

# What becomes of running requests at a pause or a weight update. They end with their partial output
# (abort), finish first (wait), or go on afterwards: from recomputed KV (recompute) or their old KV (keep).
PauseMode = Literal["abort", "wait", "recompute", "keep"]


@dataclass(frozen=True, kw_only=True)
class BackendInfo:
    model: str
    kind: str  # "trueroll" for our engine, else the upstreams' kind. For messages and records only.
    vocab_size: int
    max_model_len: int
    length_flag: str | None = None  # The setting that would raise max_model_len, if one would.
    eos_token_ids: tuple[int, ...]
    logprobs_mode: LogprobsMode  # For requests that name none.
    convention: Convention = "vllm"  # The meaning that it gives settings natively.
    returns_masks: bool = True
    weight_version: str = "default"
    max_num_seqs: int = 256
    enforces_thinking_budget: bool = False  # Given as extra_args["thinking_budget"].
    routing_shape: tuple[int, int] | None = None  # (layers, k) of a mixture of experts.
    # The ids whose embeddings an image or a video replaces. Empty if the backend takes no images. A backend
    # bans them in every request that has images, since no trainer could read a sampled one.
    placeholder_ids: tuple[int, ...] = ()
    image_fingerprint: str | None = None  # With the vision tower. Samples whose prompt has images carry it.
    adapters: Mapping[str, str] = field(default_factory=dict, hash=False)  # Live ones' paths, by name.

    # What it can do.
    chat_only: bool = False  # It makes the prompt itself, from Request.conversation.
    reads_output_start: bool = False  # Penalties, grammars and processors go on from a resumed output.
    takes_lora_names: bool = False  # A model name that is not served here may be one of its adapters.
    returns_mask_logprobs: bool = False  # At little cost. Only they tell the order of a mask's ids.
    returns_routed_experts: bool = False  # With every sample, asked or not.

    # What a bit-exact replay needs. None for upstreams.
    arithmetic: int | None = None
    dtype: str | None = None
    fingerprint: str | None = None
    architecture: tuple[tuple[str, str], ...] | None = None  # `ModelConfig.summary`.
    logits_processors: tuple[str, ...] = ()  # As module:Class. For information: never loaded from a file.

    @property
    def bit_exact(self) -> bool:
        return self.arithmetic is not None


@dataclass(frozen=True, kw_only=True)
class BackendStats:
    running: int = 0
    waiting: int = 0
    paused: bool = False
    kv_tokens_used: int = 0
    kv_tokens_total: int = 0
    # Counted from the start.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    prefilled_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0  # Guessed by speculation,
    accepted_tokens: int = 0  # and found right.


class Backend(ABC):
    """Token ids in, token ids out. Pauses and weight updates are the job of a trueroll.control `Control`."""

    @property
    @abstractmethod
    def info(self) -> BackendInfo: ...

    @abstractmethod
    def stream(self, request: Request) -> AsyncGenerator[Sample, None]:
        """Pieces of the request's samples, interleaved; each sample's last piece has a finish_reason.

        A refusal is raised before the first piece. Closing the generator aborts the request. A backend may
        run past a stop string: trueroll.chat cuts there.
        """

    async def complete(self, request: Request) -> list[Sample]:
        """The request's whole samples, by index. Cancelling the call aborts the request."""
        async with aclosing(self.stream(request)) as pieces:
            return Sample.gather([piece async for piece in pieces])

    @abstractmethod
    async def abort(self, request_ids: Collection[str] | None = None) -> int:
        """End these requests (None: all) with what they have sampled. Returns how many there were."""

    @cached_property
    def mask_budget(self) -> MaskBudget:
        """Shared with the server in front of this backend."""
        return MaskBudget()

    def stats(self) -> BackendStats:
        return BackendStats()

    def failure(self) -> str | None:
        """Why nothing can be served, or None while healthy. Never blocks."""
        return None

    def close_episode(self, episode: str) -> None:  # noqa: B027 (only a pool counts them)
        """No more requests will come under this key, so it no longer counts as load."""

    def pin_weights(self) -> dict[str, Any] | None:
        """From now on fail rather than sample from other weights, where others can change them.

        Returns what identifies them, as JSON; None if `info` says it all.
        """
        return None

    async def aclose(self) -> None:  # noqa: B027 (optional: a backend may hold nothing)
        """Release threads and connections."""
