"""vLLM's token-in, token-out route, and the error body that all its routes share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, Literal

import msgspec
import orjson

from trueroll.core import (
    Alternatives,
    Candidate,
    Convention,
    LogprobsMode,
    Prompt,
    Request,
    RequestError,
    Sample,
    WeightSpan,
)
from trueroll.core.messages import MEDIA_FIELDS
from trueroll.core.params import refusal
from trueroll.core.parts import unsupported_part
from trueroll.core.result import ChosenOnly
from trueroll.protocols.routing import vllm_experts
from trueroll.protocols.sampling import (
    USE_THE_MODELS_SETTINGS,
    SamplingFields,
    StreamOptions,
    expanded_output_start,
)
from trueroll.protocols.wire import Fault, Json, Name, Wire, id_rows, split_rows, wire_logprob, wire_logprobs

# The release whose protocol this matches. TRL turns masks off below 0.28.0.
VERSION = "0.36.0"
REQUEST_ID_PREFIX = "generate-tokens-"

_AS_CONTENT_PARTS = 'send each image in content_parts, as {"type": "image_url", "url": "data:..."}'
_ERROR_TYPES = {
    400: "BadRequestError",
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


def error_body(fault: Fault) -> Json:
    kind = _ERROR_TYPES.get(fault.status, _ERROR_TYPES[400])
    return {"error": {"message": fault.message, "type": kind, "param": fault.param, "code": fault.status}}


class TokenSampling(SamplingFields):
    logprobs: int | None = None
    prompt_logprob_start: int = 0
    detokenize: bool = True
    banned_token_ids: list[int] = []  # Ours.


class ContentPart(Wire):
    """vLLM's `uuid` is not needed, since an image is known by the digest of its bytes."""

    type: Name
    url: str | None = None


class GenerateRequest(Wire):
    token_ids: list[int]
    sampling_params: TokenSampling = TokenSampling()
    content_parts: list[ContentPart] = []
    model: Name | None = None
    request_id: Name | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    output_mode: Literal["tokens", "text"] = "tokens"
    cache_salt: Name | None = None
    priority: int = 0
    reasoning_ended: bool = True
    # Ours: they resume an aborted sample as if it had never stopped.
    sample_index: int = 0
    output_start: int | None = None
    # Ours too: a gateway gets what it records, whatever flags this server was started with.
    return_sampling_mask: bool = False
    return_mask_logprobs: bool = False
    return_drawn_logprobs: bool = False
    logprobs_mode: LogprobsMode | None = None
    convention: Convention = "vllm"

    refused: ClassVar = {
        **MEDIA_FIELDS,
        **dict.fromkeys(("images", "image_data", "multi_modal_data", "mm_payload"), _AS_CONTENT_PARTS),
        # Features are tensors that vLLM has made of an image, and a record needs the file itself.
        **dict.fromkeys(("features", "return_prompt_features", "encode_media_fragment"), _AS_CONTENT_PARTS),
        **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs"), USE_THE_MODELS_SETTINGS),
        **dict.fromkeys(("kv_transfer_params", "ec_transfer_params"), "send the whole request to one server"),
    }

    def image_sources(self) -> list[tuple[str, str]]:
        """Each image's URL, with its place in the request."""
        sources = []
        for index, part in enumerate(self.content_parts):
            where = f"content_parts[{index}]"
            if part.type != "image_url":
                raise unsupported_part(part.type, where, "content_parts")
            if not part.url:
                raise RequestError(f"{where} has no url; {_AS_CONTENT_PARTS}.", "content_parts")
            sources.append((part.url, where))
        return sources

    def to_request(
        self, prompt: Prompt, request_id: str, *, masks: bool, affinity_key: str | None, lora_name: str | None
    ) -> Request:
        """`prompt` is `token_ids` with its images."""
        sampling = self.sampling_params
        if sampling.stop and not sampling.detokenize:
            raise RequestError("stop strings need text; set detokenize to true.", "stop")
        alternatives = sampling.logprobs
        params = sampling.to_params(
            logprobs=0 if alternatives is None and sampling.logprob_token_ids else alternatives,
            prompt_logprobs_start=sampling.prompt_logprob_start,
            return_sampling_mask=masks or self.return_sampling_mask,
            return_mask_logprobs=self.return_mask_logprobs,
            banned_token_ids=sampling.banned_token_ids,
            logprobs_mode=self.logprobs_mode,
            convention=self.convention,
        )
        if params.grammar and not self.reasoning_ended:
            raise refusal("reasoning_ended", False, "true: a grammar holds from the first token here")
        return Request(
            prompt.token_ids,
            params,
            images=prompt.images,
            request_id=request_id,
            sample_index=self.sample_index,
            output_start=expanded_output_start(self.output_start, len(self.token_ids), prompt),
            cache_salt=self.cache_salt,
            priority=self.priority,
            affinity_key=affinity_key,
            lora_name=lora_name,
        )


def prompt_fields(request: Request, placeholder_ids: Sequence[int]) -> Json:
    """What `return_token_ids` adds to a reply: the expanded ids, and where each image lies in them."""
    ids = request.prompt_ids
    if not request.images:
        return {"prompt_token_ids": ids}
    ranges = []
    for span in request.images:
        is_embed = [token in placeholder_ids for token in ids[span.start : span.end]]
        ranges.append(
            {"offset": span.start, "length": len(is_embed), "is_embed": None if all(is_embed) else is_embed}
        )
    hashes = [span.image.digest for span in request.images]
    return {"prompt_token_ids": ids, "mm_placeholders": {"image": ranges}, "mm_hashes": {"image": hashes}}


def chosen_first(scores: Alternatives) -> list[Candidate]:
    """The chosen id, the best ids, then the ids named in logprob_token_ids; each id once."""
    if not scores.top and not scores.named:
        return [scores.chosen]
    unique: dict[int, Candidate] = {}
    for candidate in (scores.chosen, *scores.top, *scores.named):
        unique.setdefault(candidate.token_id, candidate)
    return list(unique.values())


def skyrl_routed_experts(sample: Sample) -> object:
    """SkyRL's client takes only the narrowest dtype that holds the ids."""
    if (routing := sample.routing) is None:
        return None
    fits_a_byte = routing.ids.min(initial=0) >= 0 and routing.ids.max(initial=0) < 2**8
    return replace(routing, ids=routing.ids.astype("uint8" if fits_a_byte else "int16")).encode("object")


def weight_spans(spans: Sequence[WeightSpan]) -> list[Json]:
    return [{"version": span.version, "start": span.start, "end": span.end} for span in spans]


def prompt_logprobs(sample: Sample, decode: Callable[[int], str] | None) -> list[Json | None] | None:
    """`decode` gives one id's text; None where there is no tokenizer."""
    if sample.prompt_logprobs is None:
        return None
    return [
        scores
        and {
            str(token): {
                "logprob": wire_logprob(logprob),
                "rank": rank,
                "decoded_token": decode and decode(token),
            }
            for token, logprob, rank in chosen_first(scores)
        }
        for scores in sample.prompt_logprobs
    ]


def usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
        "completion_tokens_details": None,
    }


class _Entry(msgspec.Struct, gc=False):
    """Clients read one of two shapes, the integer or the string, so every entry has both."""

    token_id: int
    token: str
    logprob: float
    rank: int | None


class _ChosenEntry(_Entry, gc=False):
    top_logprobs: Sequence[_Entry]


def _chosen_entry(scores: Alternatives) -> _ChosenEntry:
    shown = [
        _Entry(token, f"token_id:{token}", wire_logprob(logprob), rank)
        for token, logprob, rank in chosen_first(scores)
    ]
    chosen = shown[0]
    return _ChosenEntry(chosen.token_id, chosen.token, chosen.logprob, chosen.rank, shown)


def _logprobs(sample: Sample) -> orjson.Fragment:
    """As JSON text. Most of a reply is these entries, and dicts would take twice the time."""
    positions = sample.alternatives or ()
    if isinstance(positions, ChosenOnly):
        ids = positions.token_ids
        names = [f"token_id:{token}" for token in ids]
        columns = (ids, names, wire_logprobs(positions.logprobs), positions.ranks)
        entries = list(map(_ChosenEntry, *columns, zip(map(_Entry, *columns))))
    else:
        entries = list(map(_chosen_entry, positions))
    return orjson.Fragment(msgspec.json.encode({"content": entries}))


def choice(
    body: GenerateRequest, request: Request, sample: Sample, spans: Sequence[WeightSpan] | None
) -> Json:
    """A whole sample or a piece of a stream. `spans` cover the whole output, once it has ended."""
    mask = sample.mask if request.params.return_sampling_mask else None
    fields = {
        "index": sample.index - request.sample_index,
        "token_ids": sample.token_ids,
        "finish_reason": sample.finish_reason,
        "stop_reason": sample.stop_reason,
        "logprobs": None if request.params.logprobs is None else _logprobs(sample),
        "sampling_mask": id_rows(mask.ids, mask.offsets) if mask else None,
        "weight_versions": None if spans is None else weight_spans(spans),
        "routed_experts": vllm_experts(sample, body.sampling_params.routed_experts_prompt_start),
    }
    if mask and mask.logprobs is not None:
        fields["sampling_mask_logprobs"] = split_rows(mask.logprobs.tolist(), mask.offsets)
    if body.return_drawn_logprobs:
        fields["drawn_logprobs"] = sample.drawn_logprobs
    if sample.finish_reason:
        fields["seed"] = sample.seed
    return fields | {"text": sample.text or ""} if body.output_mode == "text" else fields
