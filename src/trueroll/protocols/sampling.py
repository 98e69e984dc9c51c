"""Sampling fields. vLLM has them in `sampling_params` on its token route, and elsewhere at the top level."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NoReturn

from pydantic import AfterValidator, ValidationInfo

from trueroll.core import Grammar, Prompt, RequestError, SamplingParams
from trueroll.core.messages import MEDIA_FIELDS
from trueroll.protocols.wire import Json, Wire

USE_A_PROCESSOR = "start the server with a logits processor that does this (--logits-processors)"
USE_THE_MODELS_SETTINGS = (
    "images are resized as the model's preprocessor_config.json says, so change that file"
)


def _refuse_budget(tokens: int, info: ValidationInfo) -> NoReturn:
    raise RequestError(f"{info.field_name} is not supported; {USE_A_PROCESSOR}.", info.field_name)


# A budget of 0 is a value too, and `Wire.refused` would let it pass.
RefusedBudget = Annotated[int, AfterValidator(_refuse_budget)] | None


def json_grammar(schema: Json | str | bool) -> Grammar:
    return Grammar("json_schema", schema if isinstance(schema, str) else json.dumps(schema))


def one_grammar(grammars: Mapping[str, Grammar | None]) -> Grammar | None:
    """The only grammar among these, which are keyed by the field that asked for each."""
    given = {name: grammar for name, grammar in grammars.items() if grammar is not None}
    if len(given) > 1:
        raise RequestError(f"{' and '.join(given)} each constrain the output; keep one.", next(iter(given)))
    return next(iter(given.values()), None)


def expanded_output_start(output_start: int | None, num_sent_ids: int, prompt: Prompt) -> int | None:
    """A client counts `output_start` in the ids that it sent. Every image lies before that position."""
    return None if output_start is None else output_start + len(prompt.token_ids) - num_sent_ids


def joined_salt(cache_salt: str | None, extra_key: str | None) -> str | None:
    """SGLang keeps requests apart in its cache by two fields."""
    return json.dumps([cache_salt, extra_key]) if cache_salt and extra_key else cache_salt or extra_key


class StructuredOutputs(Wire, alias_generator=lambda name: name.removesuffix("_")):
    json_: Json | str | None = None
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None

    refused: ClassVar = dict.fromkeys(
        ("structural_tag", "whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"),
        "say it in the schema, or use regex or grammar",
    )

    def to_grammar(self) -> Grammar | None:
        return one_grammar(
            {
                "json": None if self.json_ is None else json_grammar(self.json_),
                "json_object": json_grammar({"type": "object"}) if self.json_object else None,
                "regex": None if self.regex is None else Grammar("regex", self.regex),
                "choice": None if self.choice is None else Grammar("choice", json.dumps(self.choice)),
                "grammar": None if self.grammar is None else Grammar("lark", self.grammar),
            }
        )


class StreamOptions(Wire):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class CommonSampling(Wire):
    """The settings that vLLM and SGLang spell alike."""

    n: int = 1
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[str, float] = {}
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    def settings(self) -> Json:
        """Those of the fields that SamplingParams has under the same name, for its `from_json`."""
        return {name: value for name, value in vars(self).items() if name in _SETTINGS}


class SamplingFields(CommonSampling):
    """The fields that mean the same on every vLLM route. `logprobs` does not, so each route adds its own."""

    max_tokens: int | None = None
    min_tokens: int = 0
    seed: int | None = None
    allowed_token_ids: list[int] | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    extra_args: Json | None = None
    vllm_xargs: Json | None = None
    include_stop_str_in_output: bool = False
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] = []
    best_of: int | None = None
    thinking_token_budget: RefusedBudget = None
    routed_experts_prompt_start: int = 0

    refused: ClassVar = {
        **MEDIA_FIELDS,
        **dict.fromkeys(("bad_words", "repetition_detection", "watermarking"), USE_A_PROCESSOR),
        **dict.fromkeys(
            ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"),
            "use structured_outputs",
        ),
        "logits_processors": "a request cannot name code: start the server with --logits-processors",
        "use_beam_search": "sample with n instead",
        "truncate_prompt_tokens": "shorten the prompt before sending it",
        "trace_decode_token_ids": "send the ids in the prompt and ask for prompt_logprobs",
        "prompt_logprob_token_ids": "use logprob_token_ids with prompt_logprobs",
        "kv_transfer_params": "send the whole request to one server",
        "ec_transfer_params": "send the whole request to one server",
    }

    def to_params(self, *, grammar: Grammar | None = None, **overrides: Any) -> SamplingParams:
        """`overrides` are SamplingParams fields; `grammar` is what a field of the route asks for."""
        if self.best_of not in (None, self.n):
            raise RequestError("best_of is not supported; sample with n and choose yourself.", "best_of")
        structured = self.structured_outputs.to_grammar()
        settings: Json = self.settings() | {
            "seed": None if self.seed == -1 else self.seed,
            "grammar": one_grammar({"structured_outputs": structured, "the response format": grammar}),
            "extra_args": (self.extra_args or {}) | (self.vllm_xargs or {}) or None,
            "return_sampling_mask": False,
        }
        return SamplingParams.from_json(settings | overrides)


# A route's own fields are left out: chat's `logprobs`, for one, means something else.
_SETTINGS = SamplingFields.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
