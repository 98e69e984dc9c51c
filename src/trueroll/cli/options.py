"""Flags that several commands share, and the backend that they describe."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Option

from trueroll.core import RequestError
from trueroll.core.params import refusal

if TYPE_CHECKING:
    from trueroll.chat import Tokenizer
    from trueroll.core import Backend, LogprobsMode
    from trueroll.engine import Engine
    from trueroll.vision import ImageLimits

FILES_HELP = "Rollouts of trueroll or NeMo Gym: JSONL files, stores, or folders of them."
RUN_HELP = (
    "A JSONL file or a store of rollouts; for several, a folder or a quoted pattern such as 'run-*.db'."
)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show each dataclass parameter of `command` to typer as one flag per field."""
    declared = inspect.signature(command).parameters
    groups = {
        name: (spec.annotation, inspect.signature(spec.annotation).parameters)
        for name, spec in declared.items()
        if isinstance(spec.annotation, type) and is_dataclass(spec.annotation)
    }
    flat = [spec for name, spec in declared.items() if name not in groups]
    flat += [spec for _, members in groups.values() for spec in members.values()]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        built = {
            name: group(**{member: values.pop(member) for member in members})
            for name, (group, members) in groups.items()
        }
        command(**values, **built)

    run.__signature__ = inspect.Signature([spec.replace(kind=spec.KEYWORD_ONLY) for spec in flat])  # type: ignore[attr-defined]
    run.__annotations__ = {spec.name: spec.annotation for spec in flat}
    return run


@dataclass(frozen=True)
class EngineFlags:
    """The keyword arguments of `Engine`. None leaves the engine's default."""

    device: Annotated[str | None, Option(help="cpu (the default), cuda, cuda:N or auto.")] = None
    dtype: Annotated[
        str | None,
        Option(
            help="int16 (the default), float32, or bfloat16 (Llama, Mistral, Qwen2, Qwen3, SmolVLM). "
            "A GPU runs only int16."
        ),
    ] = None
    threads: Annotated[
        int | None, Option(help="CPU threads. Default: the cores that this process may use.")
    ] = None
    max_model_len: Annotated[int | None, Option(min=1, help="Most tokens of prompt plus output.")] = None
    max_num_seqs: Annotated[int | None, Option(min=1, help="Most samples that run at once.")] = None
    max_num_batched_tokens: Annotated[int | None, Option(help="Most tokens in one step.")] = None
    kv_cache_tokens: Annotated[int | None, Option(help="Size of the KV pool, in tokens.")] = None
    gpu_memory_utilization: Annotated[
        float | None, Option(help="The share of the GPU's memory for weights, KV and work. Default: 0.9.")
    ] = None
    mask_memory_mb: Annotated[
        int | None,
        Option(
            min=1, help="Memory for the masks of all requests in flight. Default: a quarter of what is free."
        ),
    ] = None
    speculative_tokens: Annotated[
        int | None, Option(help="Most tokens guessed per sample and step; 0 is off. Never changes a bit.")
    ] = None
    enable_prefix_caching: Annotated[bool, Option(help="Reuse the KV of prefixes seen before.")] = True
    enable_return_routed_experts: Annotated[
        bool,
        Option("--enable-return-routed-experts", help="Report the experts that each token used."),
    ] = False
    logprobs_mode: Annotated[str | None, Option(help="The distribution that logprobs belong to.")] = None
    skip_tokenizer_init: Annotated[
        bool, Option("--skip-tokenizer-init", help="Ids in, ids out: load no tokenizer.")
    ] = False
    logits_processors: Annotated[
        list[str] | None, Option(help="A logits processor, as module:Class; repeatable.")
    ] = None
    chat_template: Annotated[str | None, Option(help="A Jinja file, in place of the model's.")] = None
    parse_control_tokens: Annotated[
        bool, Option("--parse-control-tokens", help="Read control tokens spelt in user or tool text as ids.")
    ] = False
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the model's own Python for its tokenizer and config.")
    ] = False
    lora_modules: Annotated[
        list[str] | None, Option(help="NAME=PATH: a LoRA adapter for requests to name; repeatable.")
    ] = None

    def open_engine(self, model: str) -> "Engine":
        from trueroll.engine import Engine

        given = {name: value for name, value in asdict(self).items() if value is not None}
        adapters = named_adapters(self.lora_modules)
        if len(dict(adapters)) < len(adapters):
            raise RequestError("--lora-modules gives one name twice. Give each adapter its own.")
        given["lora_modules"] = dict(adapters)
        return Engine(model, **given)


def named_adapters(modules: list[str] | None) -> list[tuple[str, str]]:
    pairs = []
    for given in modules or ():
        name, _, path = given.partition("=")
        if not name or not path:
            raise refusal("--lora-modules", given, "NAME=PATH")
        pairs.append((name, path))
    return pairs


@dataclass(frozen=True)
class ImageFlags:
    """The fields of `ImageLimits`. None leaves the default."""

    max_images: Annotated[int | None, Option(min=0, help="Most images in one prompt. Default: 256.")] = None
    max_image_bytes: Annotated[int | None, Option(min=1, help="Bytes of one image. Default: 20 MiB.")] = None
    max_image_pixels: Annotated[
        int | None, Option(min=1, help="Most pixels in one image. Default: 2^25; at most 2^27.")
    ] = None
    allowed_media_domains: Annotated[
        list[str] | None, Option(help="A host from which image URLs are fetched; repeatable. Default: none.")
    ] = None
    allowed_local_media_path: Annotated[
        str | None, Option(help="A folder whose files may be named as images.")
    ] = None

    def limits(self) -> "ImageLimits":
        from trueroll.vision import ImageLimits

        folder, hosts = self.allowed_local_media_path, tuple(self.allowed_media_domains or ())
        if folder is not None and not os.path.isdir(os.path.expanduser(folder)):
            raise refusal("--allowed-local-media-path", folder, "a folder")
        for host in hosts:
            if not host or "/" in host or "*" in host or host.count(":") == 1:
                raise refusal("--allowed-media-domains", host, "one host's whole name, such as example.com")
        given = {name: value for name, value in asdict(self).items() if value is not None}
        given["allowed_media_domains"] = hosts
        return ImageLimits(**given)


@dataclass(frozen=True)
class UpstreamFlags:
    upstream: Annotated[list[str] | None, Option(help="URL of a server to sample from; repeatable.")] = None
    upstream_kind: Annotated[
        str | None, Option(help="trueroll, vllm, sglang, sglang-router, dynamo or chat; else detected.")
    ] = None
    upstream_model: Annotated[
        str | None, Option(help="The upstreams' name for the model, if they serve several.")
    ] = None
    upstream_api_key: Annotated[
        str | None, Option(envvar="TRUEROLL_UPSTREAM_API_KEY", help="The API key to send to every upstream.")
    ] = field(default=None, repr=False)
    upstream_timeout: Annotated[
        float, Option(min=0.001, max=1e9, help="Seconds for which an upstream may be silent on a request.")
    ] = 300.0
    upstream_retries: Annotated[int, Option(min=0, max=100, help="Retries for each sample.")] = 4
    upstream_seeds: Annotated[
        bool, Option(help="Pass seeds on. Without them vLLM and SGLang sample faster, but cannot repeat.")
    ] = True


# What the gateway can act on. The other engine flags are the upstreams' business.
_GATEWAY_FLAGS = {
    "threads",  # It uses one.
    "max_model_len",
    "max_num_seqs",
    "mask_memory_mb",
    "logprobs_mode",
    "skip_tokenizer_init",
    "chat_template",
    "parse_control_tokens",
    "trust_remote_code",
}


async def open_backend(
    model: str, flags: EngineFlags, upstreams: UpstreamFlags, *, serving: bool = False
) -> tuple["Backend", "Tokenizer | None"]:
    """Call it on the event loop that will use the backend, and `aclose` the backend there."""
    if not upstreams.upstream:
        if upstreams.upstream_kind or upstreams.upstream_model:
            raise RequestError("--upstream-kind and --upstream-model need an upstream; add --upstream URL.")
        engine = flags.open_engine(model)
        return engine, engine.tokenizer

    from trueroll.chat import Tokenizer
    from trueroll.gateway import PoolLimits, ServedModel, UpstreamPool
    from trueroll.host.resources import mask_budget

    for spec in fields(flags):
        if spec.name not in _GATEWAY_FLAGS and getattr(flags, spec.name) not in (spec.default, []):
            flag = "--" + "no-" * (spec.default is True) + spec.name.replace("_", "-")
            raise RequestError(
                f"{flag} sets up trueroll's own engine, which does not run with --upstream. Remove it, and "
                "give the upstream its own flag for this."
            )
    tokenizer = None
    if not flags.skip_tokenizer_init:
        tokenizer = Tokenizer.load(
            model, flags.chat_template, flags.parse_control_tokens, flags.trust_remote_code
        )
    pool = await UpstreamPool.open(
        upstreams.upstream,
        ServedModel.load(model, tokenizer, flags.trust_remote_code),
        kind=upstreams.upstream_kind,
        served_name=upstreams.upstream_model,
        api_key=upstreams.upstream_api_key,
        logprobs_mode=cast("LogprobsMode | None", flags.logprobs_mode),
        max_model_len=flags.max_model_len,
        limits=PoolLimits(
            max_running=flags.max_num_seqs or PoolLimits.max_running,
            timeout=upstreams.upstream_timeout,
            retries=upstreams.upstream_retries,
            sends_seeds=upstreams.upstream_seeds,
        ),
        announced=serving,
    )
    pool.mask_budget = mask_budget(flags.mask_memory_mb)
    return pool, tokenizer
