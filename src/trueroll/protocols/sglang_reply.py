"""SGLang's /generate reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np

from trueroll.core import Alternatives, BackendError, BackendInfo, Candidate, Mask, RequestError, Sample
from trueroll.core.routing import to_base64
from trueroll.protocols.routing import sglang_experts
from trueroll.protocols.sglang import NativePrompt, NativeRequest
from trueroll.protocols.vllm import weight_spans
from trueroll.protocols.wire import Json, id_rows, split_rows, wire_logprob, wire_logprobs

_NO_ROWS = Mask.from_rows([], [])


@dataclass(frozen=True)
class Replies:
    """Writes the replies to one call. `token_text` is None where there is no tokenizer."""

    body: NativeRequest
    info: BackendInfo
    token_text: Callable[[int], str] | None

    def write(
        self, prompt: NativePrompt, sample: Sample, seconds: float, shown: Sample | None = None
    ) -> Json:
        """`sample` is the output so far. `shown` is its newest piece, for a stream of deltas."""
        shown = shown or sample
        request, length = prompt.request, len(sample.token_ids)
        spans = sample.weight_versions
        meta: Json = {
            "id": request.request_id if request.params.n == 1 else f"{request.request_id}_{sample.index}",
            "finish_reason": self._finish_reason(prompt, sample),
            "prompt_tokens": len(request.prompt_ids),
            "completion_tokens": length,
            "cached_tokens": sample.cached_tokens,
            "cached_tokens_details": None,
            "reasoning_tokens": 0,
            "num_retractions": 0,
            "weight_version": spans[-1].version if spans else self.info.weight_version,
            "weight_versions": weight_spans(spans),
            "sampling_convention": request.params.convention,
            "sampling_seed": sample.seed,
        }
        if sample.finish_reason:
            meta["e2e_latency"] = seconds
        if sample.routed_experts is not None:
            meta["routed_experts"] = sglang_experts(sample, self.body.routed_experts_start_len)
        if prompt.logprobs:
            meta |= self._logprobs(prompt, shown) | {"output_token_logprobs_length": length}
        if prompt.mask:
            meta |= self._mask(prompt, shown) | {"output_token_sampling_mask_length": length}
        if prompt.slime_masks:
            mask = _mask_of(shown)
            meta["top_p_token_ids"] = to_base64(mask.ids)
            meta["top_p_token_offsets"] = to_base64(mask.offsets.astype(np.int32))
        reply: Json = {} if self.token_text is None else {"text": shown.text or ""}
        if self.body.return_prompt_token_ids:
            reply["prompt_token_ids"] = request.prompt_ids
        return reply | {"output_ids": shown.token_ids, "meta_info": meta}

    def _finish_reason(self, prompt: NativePrompt, sample: Sample) -> Json | None:
        if sample.finish_reason == "stop":
            matched = sample.stop_reason
            return {"type": "stop", "matched": sample.token_ids[-1] if matched is None else matched}
        if sample.finish_reason == "length":
            stops = {*self.info.eos_token_ids, *prompt.sampling.stop_token_ids}
            passed = ({"position": end} for end, token in enumerate(sample.token_ids, 1) if token in stops)
            ignored = next(passed, None) if prompt.sampling.ignore_eos else None
            return {"type": "length", "length": len(sample.token_ids), "ignored_stop": ignored}
        if sample.finish_reason == "abort":
            return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
        return None

    def _triple(self, token: int, logprob: float | None) -> tuple[float | None, int, str | None]:
        text = self.token_text(token) if self.token_text and self.body.return_text_in_logprobs else None
        return None if logprob is None else wire_logprob(logprob), token, text

    def _triples(self, candidates: Sequence[Candidate]) -> list[Any]:
        return [self._triple(candidate.token_id, candidate.logprob) for candidate in candidates]

    def _output_triples(self, sample: Sample) -> list[Any]:
        ids, text_of = sample.token_ids, self.token_text if self.body.return_text_in_logprobs else None
        texts = map(text_of, ids) if text_of else repeat(None)
        return list(zip(wire_logprobs(sample.logprobs), ids, texts, strict=False))

    def _logprobs(self, prompt: NativePrompt, sample: Sample) -> Json:
        params = prompt.request.params
        start = params.prompt_logprobs_start
        scored = (sample.prompt_logprobs or [])[start:]
        fields: Json = {
            "input_token_logprobs": [
                self._triple(token, scores and scores.chosen.logprob)
                for token, scores in zip(prompt.request.prompt_ids[start:], scored, strict=False)
            ],
            "output_token_logprobs": self._output_triples(sample),
        }
        sides: dict[str, Sequence[Alternatives | None]] = {
            "input": scored,
            "output": sample.alternatives or (),
        }
        for side, rows in sides.items():
            if params.logprobs:
                fields[f"{side}_top_logprobs"] = [row and self._triples(row.top) for row in rows]
            if params.logprob_token_ids:
                fields[f"{side}_token_ids_logprobs"] = [row and self._triples(row.named) for row in rows]
        return fields

    def _mask(self, prompt: NativePrompt, sample: Sample) -> Json:
        mask, support = _mask_of(sample), prompt.mask == "support"
        widths = np.diff(mask.offsets).astype(np.int32)
        ids, scores = mask.ids, mask.logprobs
        if scores is not None:  # Most likely first; the sort is stable, so ties stay in order of id.
            order = np.lexsort((-scores, np.repeat(np.arange(len(mask)), widths)))
            ids, scores = ids[order], scores[order]
        elif mask.likeliest_first is not None:
            ids = mask.likeliest_first
        values = scores if support else sample.drawn_logprobs if sample.token_ids else []
        if values is None:
            raise BackendError("The backend returned a mask without the logprobs of its distribution.")
        logprobs = np.asarray(values, np.float32)
        if self.body.return_flat_raw_sampling_mask:
            fields: Json = {}
            for name, array in (
                ("mask_flat", ids),
                ("mask_row_lengths", widths),
                ("logprobs_flat", logprobs),
            ):
                key = f"output_token_sampling_{name}"
                if self.body.return_flat_raw_sampling_mask_b64:
                    fields |= {f"{key}_b64": to_base64(array), f"{key}_b64_dtype": array.dtype.name}
                else:
                    fields[key] = array.tolist() if array is logprobs else array
            return fields
        return {
            "output_token_sampling_mask": id_rows(ids, mask.offsets),
            "output_token_sampling_logprobs": split_rows(logprobs.tolist(), mask.offsets)
            if support
            else logprobs.tolist(),
        }


def _mask_of(sample: Sample) -> Mask:
    if not sample.token_ids:
        return _NO_ROWS
    if sample.mask is None:
        raise RequestError(
            "The upstreams return no sampling mask for this request. vLLM needs --return-sampling-mask, and "
            "SGLang a top_k within its --sampling-mask-max-tokens.",
            "return_sampling_mask",
        )
    return sample.mask
