"""SGLang's /generate request. Its settings keep SGLang's meaning, which differs from vLLM's."""

import uuid
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from trueroll.core import (
    BackendInfo,
    ContextLengthError,
    Grammar,
    Prompt,
    Request,
    RequestError,
    SamplingParams,
)
from trueroll.core.messages import MEDIA_FIELDS
from trueroll.core.params import refusal
from trueroll.protocols.sampling import (
    USE_A_PROCESSOR,
    USE_THE_MODELS_SETTINGS,
    CommonSampling,
    RefusedBudget,
    expanded_output_start,
    joined_salt,
    json_grammar,
    one_grammar,
)
from trueroll.protocols.wire import Fault, Json, Name, Wire

VERSION = "1.0.1"  # The release whose protocol this matches.

# SamplingParams' names for the fields that SGLang spells otherwise.
NATIVE_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "seed": "sampling_seed"}
_SLIME_MASKS = "return_top_p_token_ids"
_PROMPTS = ("input_ids", "text", "image_data")


def error_body(fault: Fault) -> Json:
    """SGLang has a nested shape and a flat one, and its clients read either."""
    message = fault.message
    if overflow := fault.overflow:
        message = (
            f"Input length ({overflow.length} tokens) exceeds the maximum allowed length ({overflow.limit} "
            f"tokens). {message}"
            if overflow.length >= overflow.limit
            else f"Requested token count exceeds the model's maximum context length. This model's maximum "
            f"context length is {overflow.limit} tokens on this server, and the prompt has "
            f"{overflow.length}. Lower max_new_tokens, or set it to null."
        )
    kind = "BadRequestError" if fault.status < 500 else "InternalServerError"
    flat = {"message": message, "type": kind, "param": fault.param, "code": fault.status}
    return {"object": "error", **flat, "error": flat | {"retryable": fault.status == 503}}


class NativeSampling(CommonSampling, extra="forbid"):
    max_new_tokens: int | None = 128
    use_remaining_context: bool = False
    min_new_tokens: int = 0
    sampling_seed: int | None = None
    json_schema: str | Json | None = None
    regex: str | None = None
    ebnf: str | None = None
    custom_params: Json = {}
    no_stop_trim: bool = False
    # Accepted, with nothing to do: text is the tokenizer's own, and chunks go out as they come.
    spaces_between_special_tokens: bool = True
    stream_interval: int | None = None

    nullable: ClassVar = ("max_new_tokens",)
    refused: ClassVar = {
        "stop_regex": "use stop or stop_token_ids",
        "structural_tag": "use json_schema, regex or ebnf",
        "beam_width": "sample with n instead",
        "watermark": USE_A_PROCESSOR,
    }

    def to_params(self, **reporting: Any) -> SamplingParams:
        if self.top_k == 0:
            raise refusal("top_k", 0, "-1 (off) or at least 1")
        unbounded = self.use_remaining_context and "max_new_tokens" not in self.model_fields_set
        grammars = {
            "json_schema": json_grammar(self.json_schema) if self.json_schema else None,
            "regex": Grammar("regex", self.regex) if self.regex else None,
            "ebnf": Grammar("lark", self.ebnf) if self.ebnf else None,
        }
        extra_args = {key: value for key, value in self.custom_params.items() if key != _SLIME_MASKS}
        settings: Json = self.settings() | {
            "max_tokens": None if unbounded else self.max_new_tokens,
            "min_tokens": self.min_new_tokens,
            "seed": self.sampling_seed,
            "temperature": 0 if 0 <= self.temperature < 1e-6 else self.temperature,
            "grammar": one_grammar(grammars),
            "extra_args": extra_args or None,
            "stop": self.stop or (),
            "stop_token_ids": () if self.ignore_eos else self.stop_token_ids,
            "include_stop_str_in_output": self.no_stop_trim,
        }
        return SamplingParams.from_json(settings | reporting | {"convention": "sglang"})


MaskLogprobs = Literal["selected", "support"]


@dataclass(frozen=True)
class NativePrompt:
    """One prompt of a call: its request, and what its replies are to show."""

    request: Request
    sampling: NativeSampling
    logprobs: bool
    mask: MaskLogprobs | None
    slime_masks: bool  # The fields that slime's patch of SGLang adds.


class ImageData(Wire):
    url: str

    refused: ClassVar = dict.fromkeys(
        ("max_dynamic_patch", "max_long_side_pixel", "preprocess_kwargs"), USE_THE_MODELS_SETTINGS
    )


ImageSource = str | ImageData


class NativeRequest(Wire):
    """In a batch, a field that may be a list takes one value for all prompts or one for each."""

    input_ids: list[int] | list[list[int]] | None = None
    text: str | list[str] | None = None
    image_data: ImageSource | list[ImageSource | list[ImageSource | None] | None] = []
    sampling_params: NativeSampling | list[NativeSampling] = NativeSampling()
    rid: Name | list[Name] | None = None
    stream: bool = False
    return_logprob: bool | list[bool] = False
    logprob_start_len: int | list[int] = -1
    top_logprobs_num: int | list[int] = 0
    token_ids_logprob: list[int] | list[list[int] | None] = []
    return_text_in_logprobs: bool = False
    return_sampling_mask: bool | list[bool] = False
    sampling_logprobs_mode: MaskLogprobs | list[MaskLogprobs | None] | None = None
    return_flat_raw_sampling_mask: bool = False
    return_flat_raw_sampling_mask_b64: bool = False
    return_prompt_token_ids: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: int = 0
    cache_salt: Name | list[Name | None] | None = None
    extra_key: Name | list[Name | None] | None = None
    lora_path: Name | list[Name | None] | None = None
    priority: int = 0
    routing_key: Name | None = None
    session_id: Name | None = None
    max_thinking_tokens: RefusedBudget = None
    # Ours: they resume an aborted sample as if it had never stopped.
    sample_index: int = 0
    output_start: int | None = None
    incremental_streaming_output: bool = False  # Ours too: the server's flag, for this request.

    refused: ClassVar = {
        "custom_logit_processor": "a request cannot carry code: start the server with --logits-processors",
        "watermark": USE_A_PROCESSOR,
        "lora_id": "use lora_path",
        "session_params": "send the whole prompt; its prefix is cached",
        **MEDIA_FIELDS,
        **dict.fromkeys(("images", "multi_modal_data", "mm_payload"), "send the images in image_data"),
        "image_data": "",
        **dict.fromkeys(
            (
                "images_config",
                "mm_processor_kwargs",
                "min_dynamic_patch",
                "max_dynamic_patch",
                "image_max_dynamic_patch",
            ),
            USE_THE_MODELS_SETTINGS,
        ),
        "positional_embed_overrides": "send input_ids",
        **dict.fromkeys(
            ("return_flat_raw_top_logprobs", "return_flat_raw_output_top_logprobs"),
            "read the nested top logprobs",
        ),
        **dict.fromkeys(
            (
                "return_hidden_states",
                "return_entropy",
                "return_indexer_topk",
                "token_ids_logprob_rows",
                "require_reasoning",
                "bidir_prefix_len",
                "multi_item_delimiter_indices",
                "token_indices_to_pool",
                "decision_layout",
                "bootstrap_host",
            ),
            "leave it out",
        ),
    }

    @property
    def batched(self) -> bool:
        return isinstance(self.text, list) or bool(self.input_ids and isinstance(self.input_ids[0], list))

    @property
    def n(self) -> int:
        """Samples for each prompt."""
        if not isinstance(self.sampling_params, list):
            return self.sampling_params.n
        if len(counts := {sampling.n for sampling in self.sampling_params}) > 1:
            raise RequestError("n differs within the batch; give every prompt the same.", "n")
        return max(counts, default=1)

    def inputs(self) -> list[Any]:
        """Each prompt, as text or ids."""
        if (self.input_ids is None) == (self.text is None):
            raise RequestError("Give either input_ids or text.", "input_ids")
        given: Any = self.input_ids if self.text is None else self.text
        if not given:
            raise RequestError("The prompt is empty; give it at least one token.", "input_ids")
        return given if self.batched else [given]

    def image_sources(self, count: int) -> list[list[tuple[str, str]]]:
        """For each of the `count` prompts, its images with their places in the request.

        In a batch, a list has an entry for each prompt, and a lone image goes to all of them.
        """
        given = self.image_data
        if not (self.batched and given and isinstance(given, list)):
            return [_listed_sources(given, "image_data")] * count
        if len(given) != count:
            raise RequestError(
                f"image_data has {len(given)} entries for {count} prompts; match them.", "image_data"
            )
        return [_listed_sources(entry, f"image_data[{index}]") for index, entry in enumerate(given)]

    def prompts(
        self,
        token_ids: Sequence[Sequence[int]],
        expanded: Sequence[Prompt],
        info: BackendInfo,
        key: str | None,
    ) -> list[NativePrompt]:
        """`token_ids` are the `inputs`, tokenized, and `expanded` the same with their images.

        `key` is the affinity key from the headers.
        """
        if self.return_flat_raw_sampling_mask_b64 and not self.return_flat_raw_sampling_mask:
            raise refusal("return_flat_raw_sampling_mask", False, "true, to have its base64 form")
        if self.return_flat_raw_sampling_mask and self.stream:
            raise refusal("return_flat_raw_sampling_mask", True, "false when streaming")
        made: dict[Hashable, SamplingParams] = {}  # Large settings are not copied for each prompt.
        try:
            alone = zip(token_ids, expanded, self._split(len(token_ids)), strict=True)
            return [self._prompt(prompt, len(ids), own, info, key, made) for ids, prompt, own in alone]
        except RequestError as error:
            if (name := NATIVE_NAMES.get(error.param or "")) is None:
                raise
            raise RequestError(str(error).replace(error.param or "", name, 1), name) from None

    def _split(self, count: int) -> Iterator["NativeRequest"]:
        """This request as each of its `count` prompts would have sent it alone."""
        columns = {name: value for name, value in self if isinstance(value, list) and name not in _PROMPTS}
        if not self.token_ids_logprob or isinstance(self.token_ids_logprob[0], int):
            del columns["token_ids_logprob"]  # It is one list of ids for all prompts.
        if self.rid is None:
            columns["rid"] = [uuid.uuid4().hex for _ in range(count)]
        elif self.batched and isinstance(self.rid, str):
            columns["rid"] = [f"{self.rid}_{position}" for position in range(count)]
        for name, column in columns.items():
            if len(column) != count:
                raise RequestError(f"{name} has {len(column)} entries for {count} prompts; match them.", name)
        for position in range(count):
            yield self.model_copy(update={name: column[position] for name, column in columns.items()})

    def _prompt(
        self,
        prompt: Prompt,
        num_sent_ids: int,
        own: Any,
        info: BackendInfo,
        key: str | None,
        made: dict[Hashable, SamplingParams],
    ) -> NativePrompt:
        ids = prompt.token_ids
        sampling, start, top = own.sampling_params, own.logprob_start_len, own.top_logprobs_num
        if own.sampling_logprobs_mode and not own.return_sampling_mask:
            raise refusal("return_sampling_mask", False, "true, or leave out sampling_logprobs_mode")
        mask: Any = (own.sampling_logprobs_mode or "selected") if own.return_sampling_mask else None
        slime_masks = bool(sampling.custom_params.get(_SLIME_MASKS))
        reporting: dict[str, Any] = {
            "return_sampling_mask": bool(mask or slime_masks),
            # Rows are sorted by these. SGLang behind us sorts its own, and vLLM's stay in order of id.
            "return_mask_logprobs": mask == "support" or bool(mask and info.returns_mask_logprobs),
        }
        named = (own.token_ids_logprob or ()) if own.return_logprob else ()
        if own.return_logprob:
            if not -1 <= start <= len(ids):
                raise refusal("logprob_start_len", start, f"-1 or a position from 0 to {len(ids)}")
            if not 0 <= top <= info.vocab_size:
                raise refusal("top_logprobs_num", top, f"a number from 0 to {info.vocab_size}")
            reporting |= {"logprobs_mode": "unfiltered_logprobs", "logprobs": top if top or named else None}
            if 0 <= start < len(ids):
                reporting |= {"prompt_logprobs": top, "prompt_logprobs_start": start}
        if (same := (id(sampling), id(named), *reporting.items())) not in made:
            made[same] = sampling.to_params(logprob_token_ids=named, **reporting)
        params = made[same]
        if params.return_sampling_mask and not params.has_filter(info.vocab_size):
            raise RequestError(
                "return_sampling_mask requires top_k, top_p, min_p or greedy sampling: without a filter, "
                "every row would be the whole vocabulary.",
                "return_sampling_mask",
            )
        if len(ids) + (params.max_tokens or 0) > info.max_model_len:  # SGLang refuses where vLLM clamps.
            raise ContextLengthError(len(ids), info.max_model_len)
        request = Request(
            ids,
            params,
            images=prompt.images,
            request_id=own.rid,
            sample_index=self.sample_index,
            output_start=expanded_output_start(self.output_start, num_sent_ids, prompt),
            cache_salt=joined_salt(own.cache_salt, own.extra_key),
            priority=-self.priority,  # In SGLang, higher goes first.
            affinity_key=key or self.routing_key or self.session_id,
            lora_name=own.lora_path,
            return_routed_experts=self.return_routed_experts,
            keep_mask_order=mask == "selected",
        )
        return NativePrompt(request, sampling, own.return_logprob, mask, slime_masks)


def _listed_sources(given: Any, where: str) -> list[tuple[str, str]]:
    if isinstance(given, list):
        return [
            source
            for index, entry in enumerate(given)
            for source in _listed_sources(entry, f"{where}[{index}]")
        ]
    return [] if given is None else [(given if isinstance(given, str) else given.url, where)]
