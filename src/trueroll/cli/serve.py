"""`trueroll serve`."""

import asyncio
import gc
import json
import logging
import resource
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from trueroll.cli.options import EngineFlags, ImageFlags, UpstreamFlags, open_backend, with_flag_groups
from trueroll.control.base import Control
from trueroll.control.operations import Collective
from trueroll.core import Backend, BackendError, RequestError
from trueroll.core.params import refusal

logger = logging.getLogger("trueroll.server")


@dataclass(frozen=True)
class ServerFlags:
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on; 0 takes a free one.")] = 8000
    served_model_name: Annotated[
        list[str] | None, Option(help="What requests call the model; repeatable. Default: MODEL.")
    ] = None
    api_key: Annotated[
        str | None,
        Option(envvar="TRUEROLL_API_KEY", help="A key that all routes but the health checks require."),
    ] = None
    trust_network: Annotated[
        bool,
        Option(
            "--trust-network", help="Let all who reach the server change weights and rewards, with no key."
        ),
    ] = False
    return_sampling_mask: Annotated[
        bool,
        Option(
            "--return-sampling-mask",
            "--enable-return-sampling-mask",
            help="Fill sampling_mask on /inference/v1/generate. Implies processed_logprobs.",
        ),
    ] = False
    incremental_streaming_output: Annotated[
        bool, Option("--incremental-streaming-output", help="Stream deltas on SGLang's /generate.")
    ] = False
    weight_transfer_config: Annotated[
        str | None,
        Option(help="""Turn on vLLM's weight-transfer routes: '{"backend": "nccl"}', or gloo."""),
    ] = None
    enable_memory_saver: Annotated[
        bool, Option("--enable-memory-saver", help="Only reported, for slime's and miles's check.")
    ] = False
    base_gpu_id: Annotated[int, Option(min=0, help="Only reported, for miles's check; see --device.")] = 0
    allow_upstream_code: Annotated[
        bool,
        Option(
            "--allow-upstream-code", help="Pass on /collective_rpc, and calls that make upstreams unpickle."
        ),
    ] = False
    peer: Annotated[
        list[str] | None, Option(help="URL of another gateway over the same upstreams; repeatable.")
    ] = None
    max_body_mb: Annotated[
        int, Option(min=1, max=1024, help="Size of a request, in MiB. A chat's holds all its images so far.")
    ] = 64
    drain_timeout: Annotated[
        float, Option(min=0, help="Seconds that running requests get after SIGTERM, before an abort.")
    ] = 30.0
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        Option(
            help="info logs updates and pauses, warning refusals, and error failures.", case_sensitive=False
        ),
    ] = "info"


@dataclass(frozen=True)
class EpisodeFlags:
    record: Annotated[
        Path | None,
        Option(help="Record chat episodes: FILE.db is a store, and FILE.jsonl gets NeMo Gym's rows."),
    ] = None
    reasoning_history: Annotated[
        Literal["keep", "fork"], Option(help="Where the template drops old reasoning: keep it, or fork.")
    ] = "keep"
    recognise_turns: Annotated[
        bool, Option(help="Know earlier turns by their content when a request names no episode.")
    ] = True
    episode_memory_mb: Annotated[
        int, Option(min=1, help="Memory for episodes: a cache under --record, and otherwise all there is.")
    ] = 512


@with_flag_groups
def serve(
    model: Annotated[str, Argument(help="A Hugging Face name or a folder; may be a PEFT adapter.")],
    server: ServerFlags,
    episodes: EpisodeFlags,
    images: ImageFlags,
    engine: EngineFlags,
    upstreams: UpstreamFlags,
) -> None:
    """Serve MODEL over the vLLM, SGLang, OpenAI, Anthropic and Dynamo protocols."""
    import uvloop

    default_mode = None if upstreams.upstream else "raw_logprobs"  # A gateway takes the best that it gets.
    mode = engine.logprobs_mode or ("processed_logprobs" if server.return_sampling_mask else default_mode)
    if server.return_sampling_mask and mode != "processed_logprobs":
        raise RequestError(
            f"--return-sampling-mask needs processed_logprobs, and --logprobs-mode is {mode}. Leave out one."
        )
    if server.api_key is not None and (not server.api_key or server.api_key != server.api_key.strip()):
        raise RequestError("--api-key is empty, or starts or ends with a space. Give a key, or leave it out.")
    if server.trust_network and server.api_key is not None:
        raise RequestError("--trust-network is for clients that send no key. Leave out it or --api-key.")
    if server.peer and not upstreams.upstream:
        raise RequestError("--peer is for gateways that share their upstreams. Add --upstream, or remove it.")
    if episodes.record and engine.skip_tokenizer_init:
        raise RequestError(
            "--record writes chat episodes, which need a tokenizer. Drop --skip-tokenizer-init."
        )
    with suppress(ValueError, OSError):  # NeMo Gym alone opens 1,024 connections, the usual soft limit.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(_serve(model, server, episodes, images, replace(engine, logprobs_mode=mode), upstreams))


def _transfer_backend(config: str | None) -> Collective | None:
    if config is None:
        return None
    with suppress(ValueError):
        match json.loads(config):
            case {"backend": "nccl" | "gloo" as backend, **more} if not more:
                return backend
    raise refusal("--weight-transfer-config", config, """'{"backend": "nccl"}' or '{"backend": "gloo"}'""")


def _control_of(backend: Backend, transfer_backend: Collective | None, server: ServerFlags) -> Control:
    from trueroll.gateway import UpstreamPool

    if isinstance(backend, UpstreamPool):
        if server.peer:
            backend.control.join_peers(server.peer, server.api_key)
        return backend.control
    from trueroll.engine import Engine
    from trueroll.engine.control import EngineControl

    assert isinstance(backend, Engine)
    return EngineControl(backend, transfer_backend)


async def _serve(
    model: str,
    server: ServerFlags,
    flags: EpisodeFlags,
    images: ImageFlags,
    engine: EngineFlags,
    upstreams: UpstreamFlags,
) -> None:
    from trueroll.episodes import Episodes
    from trueroll.rollouts import Recorder
    from trueroll.server import Runner, Service, Settings, bind
    from trueroll.server.settings import Limits

    settings = Settings(
        **{name: value for name, value in vars(server).items() if name in Settings.__dataclass_fields__},
        served_model_names=tuple(server.served_model_name or (model,)),
        weight_transfer_backend=_transfer_backend(server.weight_transfer_config),
        recording=flags.record is not None,
        limits=Limits(body_bytes=server.max_body_mb * 2**20),
        image_limits=images.limits(),
    )
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(bind(server.host, server.port))
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
        logging.getLogger("trueroll").setLevel(server.log_level.upper())
        logging.getLogger("trueroll.server.runner").setLevel(logging.INFO)  # It tells the address.
        recorder = stack.enter_context(Recorder(flags.record)) if flags.record else None
        backend, tokenizer = await open_backend(model, engine, upstreams, serving=True)
        stack.push_async_callback(backend.aclose)
        if server.return_sampling_mask and not backend.info.returns_masks:
            raise RequestError(
                "--return-sampling-mask needs upstreams that return masks, and these do not. Start them "
                "with masks on, or leave out the flag."
            )
        episodes = None
        if tokenizer is not None:
            tokenizer = tokenizer.limited_to(backend.info.max_model_len)
            episodes = Episodes(
                tokenizer, recorder, flags.reasoning_history, flags.recognise_turns, flags.episode_memory_mb
            )
        if settings.trust_network:
            code = ", and run code on the upstreams" if settings.allow_upstream_code else ""
            logger.warning(
                "Anyone who reaches %s can sample, read episodes, and change rewards and weights%s.",
                server.host,
                code,
            )
        elif not (settings.loopback or settings.api_key):
            logger.warning(
                "Anyone who reaches %s can sample. Weight updates, and reading or rewarding episodes, "
                "are off. Set --api-key.",
                server.host,
            )
        control = _control_of(backend, settings.weight_transfer_backend, server)
        stack.push_async_callback(control.aclose)
        runner = Runner(
            Service(backend, tokenizer, episodes, settings, control), listener, server.drain_timeout
        )
        if upstreams.upstream:  # By default, collections would walk nearly every request's lists of ids.
            gc.set_threshold(20_000)
        gc.freeze()  # Without this, every full collection walks all imported objects, with the GIL held.
        serving = asyncio.create_task(runner.run_until_signal())
        while not (await asyncio.wait([serving], timeout=1))[0]:
            # Upstreams may come back, but a dead engine does not.
            if not upstreams.upstream and not runner.should_exit and (failure := backend.failure()):
                runner.stop()
                await serving
                raise BackendError(failure)
        await serving
