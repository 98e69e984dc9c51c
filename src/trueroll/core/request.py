"""The one request type: token ids and settings."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, Self

from trueroll.core.errors import ContextLengthError, RequestError
from trueroll.core.images import Image, ImageSpan
from trueroll.core.params import SamplingParams, is_integer, refusal, token_id_tuple
from trueroll.core.token_ids import PromptIds


class CheckedIds(NamedTuple):
    """The first `length` of `ids` are known to be ints from 0 to `highest`."""

    ids: PromptIds
    length: int
    highest: int

    @classmethod
    def of(cls, ids: Sequence[int], known: Self | None) -> Self:
        """Check all that is not known yet."""
        if known is None or known.ids is not ids or not known.length:
            whole = token_id_tuple("prompt", ids)
            return cls(whole, len(whole), max(whole, default=0))
        rest = token_id_tuple("prompt", known.ids[known.length :])
        return cls(known.ids, len(ids), max((known.highest, *rest)))


@dataclass(frozen=True)
class Request:
    prompt_ids: Sequence[int]
    params: SamplingParams = field(default_factory=SamplingParams)
    _: KW_ONLY
    images: tuple[ImageSpan, ...] = ()  # Those that `prompt_ids` stand for, in order.
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    # The group's samples are numbered from here. A draw depends on (seed, sample index, position) alone.
    sample_index: int = 0
    # To resume: prompt_ids[output_start:] is output already sampled. It counts for penalties, grammars,
    # min_tokens and stop strings, but not against max_tokens, and is not returned again.
    output_start: int | None = None
    cache_salt: str | None = None
    priority: int = 0  # Lower runs first.
    lora_name: str | None = None  # The adapter that samples it. None is the base model.

    # For upstreams.
    affinity_key: str | None = None  # Requests with one key stick to one upstream.
    return_routed_experts: bool = False
    keep_mask_order: bool = False  # Fill Mask.likeliest_first, if the upstream sends rows in that order.
    # What a chat-only upstream is sent: messages, tools, chat_template_kwargs, required_prefix_token_ids.
    conversation: Mapping[str, Any] | None = None

    # `replace` carries this along, so that a long prompt's ids are checked once. Ignored for other ids.
    checked: CheckedIds | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        checked = CheckedIds.of(self.prompt_ids, self.checked)
        object.__setattr__(self, "prompt_ids", checked.ids)
        object.__setattr__(self, "checked", checked)
        length = len(self.prompt_ids)
        if not isinstance(self.params, SamplingParams):
            raise refusal("params", self.params, "a SamplingParams")
        if not length:
            raise RequestError("The prompt is empty; give it at least one token.", "prompt")
        if not is_integer(self.sample_index) or not 0 <= self.sample_index < 2**31:
            raise refusal("sample_index", self.sample_index, f"a whole number from 0 to {2**31 - 1}")
        start = self.output_start
        if start is not None and not (is_integer(start) and 1 <= start <= length):
            raise refusal("output_start", start, f"a position from 1 to the prompt's length, {length}")
        if self.params.max_tokens is not None:
            limit = self.params.max_tokens + length - (start or length)
            if self.params.min_tokens > limit:
                raise refusal("min_tokens", self.params.min_tokens, f"at most the output limit, {limit}")
        if not is_integer(self.priority):
            raise refusal("priority", self.priority, "a whole number")
        if self.cache_salt is not None and not isinstance(self.cache_salt, str):
            raise refusal("cache_salt", self.cache_salt, "a string")
        object.__setattr__(self, "images", _checked_spans(self.images, start or length))

    def check_fits(self, vocab_size: int, max_model_len: int, flag: str | None = None) -> None:
        """Refuse ids that the model lacks, and a prompt that leaves no room for output."""
        params = self.params
        if len(self.prompt_ids) + (params.max_tokens != 0) > max_model_len:
            raise ContextLengthError(len(self.prompt_ids), max_model_len, flag)
        assert self.checked
        check_vocabulary("prompt", self.checked.highest, vocab_size)
        for name, ids in params.id_lists().items():
            check_vocabulary(name, max(ids, default=0), vocab_size)

    def output_limit(self, max_model_len: int) -> int:
        """How many tokens may be sampled: max_tokens, clamped to the room left."""
        room = max_model_len - len(self.prompt_ids)
        return room if self.params.max_tokens is None else min(room, self.params.max_tokens)


def _checked_spans(spans: Sequence[ImageSpan], prompt_length: int) -> tuple[ImageSpan, ...]:
    if not isinstance(spans, tuple | list):
        raise refusal("images", spans, "a tuple of ImageSpans")
    previous_end = 0
    for span in spans:
        if not isinstance(span, ImageSpan) or not isinstance(span.image, Image):
            raise refusal("images", type(span).__name__, "ImageSpans, as ImageProcessor.expand makes them")
        is_whole = is_integer(span.start) and is_integer(span.end)
        if not is_whole or not previous_end <= span.start < span.end <= prompt_length:
            expected = f"spans in order and apart, within the prompt's {prompt_length} ids"
            raise refusal("images", (span.start, span.end), expected)
        previous_end = span.end
    return tuple(spans)


def check_vocabulary(name: str, token_id: int, vocab_size: int) -> None:
    if token_id >= vocab_size:
        raise RequestError(
            f"Token id {token_id} is out of vocabulary (in {name}): this model's ids run from 0 to "
            f"{vocab_size - 1}. Use the model's own tokenizer.",
            name,
        )
