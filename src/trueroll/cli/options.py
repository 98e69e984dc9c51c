"""Flags that several commands share, and the backend that they describe."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from trueroll.chat import Tokenizer
    from trueroll.core import Backend
    from trueroll.engine import Engine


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

    dtype: Annotated[str | None, Option(help="bfloat16 (the default) or float32.")] = None
    threads: Annotated[int | None, Option(help="Default: the cores that this process may use.")] = None
    max_model_len: Annotated[int | None, Option(help="Longest prompt plus output, in tokens.")] = None
    max_num_seqs: Annotated[int | None, Option(help="Most samples that run at once.")] = None
    max_num_batched_tokens: Annotated[int | None, Option(help="Most tokens in one step.")] = None
    kv_cache_tokens: Annotated[int | None, Option(help="Size of the KV pool, in tokens.")] = None
    enable_prefix_caching: Annotated[bool, Option(help="Reuse the KV of prefixes seen before.")] = True
    logprobs_mode: Annotated[str | None, Option(help="The distribution that logprobs belong to.")] = None
    skip_tokenizer_init: Annotated[
        bool, Option("--skip-tokenizer-init", help="Ids in, ids out: load no tokenizer.")
    ] = False
    logits_processors: Annotated[list[str] | None, Option(help="module:Class; repeatable.")] = None
    chat_template: Annotated[str | None, Option(help="A Jinja file, in place of the model's.")] = None
    parse_control_tokens: Annotated[
        bool, Option("--parse-control-tokens", help="Read control tokens spelt in user or tool text as ids.")
    ] = False

    def open_engine(self, model: str) -> "Engine":
        from trueroll.engine import Engine

        return Engine(model, **{name: value for name, value in asdict(self).items() if value is not None})


@dataclass(frozen=True)
class UpstreamFlags:
    upstream: Annotated[list[str] | None, Option(help="URL of a server to sample from; repeatable.")] = None
    upstream_kind: Annotated[str | None, Option(help="vllm, sglang, dynamo or chat; else detected.")] = None


async def open_backend(
    model: str, flags: EngineFlags, upstreams: UpstreamFlags
) -> tuple["Backend", "Tokenizer | None"]:
    """Call it on the event loop that will use the backend, and `aclose` the backend there."""
    engine = flags.open_engine(model)
    return engine, engine.tokenizer
