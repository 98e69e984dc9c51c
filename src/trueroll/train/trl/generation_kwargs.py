"""TRL's `generation_kwargs`, in transformers' or vLLM's spelling, as fields of SamplingParams."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from trueroll.core import RequestError
from trueroll.core.params import refusal
from trueroll.protocols.sampling import StructuredOutputs

_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
# These change no sampled token.
_IGNORED = {
    *("pad_token_id", "bos_token_id", "use_cache"),
    *("cache_implementation", "disable_compile", "detokenize"),
}
# name: (the value that leaves it off, what to do instead)
_UNSUPPORTED: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("num_beams", "best_of", "num_return_sequences"), (1, "set num_generations")),
    **dict.fromkeys(
        ("bad_words", "bad_words_ids", "suppress_tokens", "sequence_bias"),
        ([], "use logit_bias={token_id: -1e9}, or allowed_token_ids"),
    ),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), (0, "use min_p")),
    **dict.fromkeys(
        ("guided_decoding", "guided_json", "guided_regex", "guided_choice"), (None, "use structured_outputs")
    ),
    "max_length": (None, "use max_new_tokens"),
    "min_length": (0, "use min_new_tokens"),
    "typical_p": (1, "use top_p"),
    "length_penalty": (1, "put it in the reward"),
    "no_repeat_ngram_size": (0, "use repetition_penalty"),
}
_THE_TRAINERS = ("n", "seed", "logprobs_mode", "return_sampling_mask")


def sampling_settings(generation_kwargs: Mapping[str, Any], eos_token_ids: Sequence[int]) -> dict[str, Any]:
    """Names that are not known here pass, for SamplingParams to take or refuse."""
    settings: dict[str, Any] = {}
    for name, value in generation_kwargs.items():
        for field, setting in _translated(name, value).items():
            if settings.setdefault(field, setting) != setting:
                raise RequestError(f"generation_kwargs sets {field} twice, once as {name}. Keep one.", name)
    # transformers' eos_token_id replaces TRL's ids. vLLM's stop_token_ids add to them.
    if (eos := settings.pop("eos_token_id", None)) is None:
        eos = eos_token_ids
    if settings.get("ignore_eos"):
        eos = []
    stops = [*([eos] if isinstance(eos, int) else eos), *(settings.get("stop_token_ids") or ())]
    return settings | {"stop_token_ids": stops, "ignore_eos": True}  # The engine is to add none of its own.


def _translated(name: str, value: Any) -> dict[str, Any]:
    if name in _THE_TRAINERS:
        raise RequestError(f"generation_kwargs sets {name}, which the trainer decides. Remove it.", name)
    if name in _IGNORED:
        return {}
    if name in _UNSUPPORTED:
        off, instead = _UNSUPPORTED[name]
        if value not in (None, off):
            raise RequestError(f"generation_kwargs sets {name}, which the engine lacks; {instead}.", name)
        return {}
    if name == "do_sample":
        return {} if value else {"temperature": 0}
    if name == "structured_outputs" and value is not None:
        try:
            return {"grammar": StructuredOutputs.model_validate(value).to_grammar()}
        except ValidationError:
            raise refusal(name, value, "a dict with one of json, regex, choice and grammar") from None
    return {_RENAMED.get(name, name): value} if name != "structured_outputs" else {}
