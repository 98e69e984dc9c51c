"""`trueroll collect`"""

import asyncio
import logging
import signal
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Exit, Option

from trueroll.cli.options import EngineFlags, ImageFlags, UpstreamFlags, open_backend, with_flag_groups
from trueroll.core import Backend, DataError, RequestError

if TYPE_CHECKING:
    from trueroll.collect.collector import Collector
    from trueroll.collect.world import World


@dataclass(frozen=True)
class RunFlags:
    n: Annotated[int, Option("-n", help="Rollouts per task.")] = 1
    seed: Annotated[
        int | None, Option(help="The seed of the run. Default: a random one, which the rows record.")
    ] = None
    max_turns: Annotated[int | None, Option(min=1, help="Most model calls in a rollout.")] = None
    reasoning: Annotated[
        Literal["keep", "fork"],
        Option("--reasoning-history", help="Where the template drops earlier reasoning: keep it, or fork."),
    ] = "keep"
    concurrency: Annotated[int | None, Option(min=1, help="Rollouts in flight. Default: 4 batches.")] = None
    retries: Annotated[int, Option(min=0, help="Further attempts at a rollout that fails.")] = 2
    timeout: Annotated[float, Option(help="Seconds for each call of an environment or a reward.")] = 600


@dataclass(frozen=True)
class SamplingFlags:
    max_tokens: Annotated[
        int | None, Option(min=1, help="Most tokens in one reply. Default: all that fit.")
    ] = None
    temperature: Annotated[float | None, Option(help="Divides the logits; 0 is greedy. Default: 1.")] = None
    top_k: Annotated[int | None, Option(help="Keep this many of the likeliest ids. Default: off.")] = None
    top_p: Annotated[float | None, Option(help="Keep the likeliest ids up to this mass. Default: off.")] = (
        None
    )
    min_p: Annotated[
        float | None, Option(help="Drop ids below this share of the top probability. Default: off.")
    ] = None


@with_flag_groups
def collect(
    tasks: Annotated[Path, Argument(help="JSONL, JSON, CSV or Parquet: plain rows, or NeMo Gym's.")],
    model: Annotated[str, Option(help="A Hugging Face name or a folder; may be a PEFT adapter.")],
    out: Annotated[Path, Option(help="The JSONL file to write.")],
    run: RunFlags,
    sampling: SamplingFlags,
    images: ImageFlags,
    engine: EngineFlags,
    upstreams: UpstreamFlags,
    limit: Annotated[int | None, Option(min=1, help="Take only this many tasks, from the start.")] = None,
    reward: Annotated[
        str | None,
        Option(help="auto (the default), exact, contains, last-number, math-verify or module:function."),
    ] = None,
    env: Annotated[
        str | None, Option(help="An environment: module:Class, or the URL of a NeMo Gym or OpenEnv server.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Finish the run that --out holds.")] = False,
    allow_code_change: Annotated[
        bool, Option("--allow-code-change", help="Resume although the file of --reward or --env was edited.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out if it exists.")] = False,
    prompt_column: Annotated[
        str | None,
        Option(help="The column of prompts, or none. Default: prompt, messages, question or problem."),
    ] = None,
    answer_column: Annotated[
        str | None,
        Option(help="The column of answers, or none. Default: answer, ground_truth, solution and the like."),
    ] = None,
    encoding: Annotated[str | None, Option(help="The encoding of the task file, if it is not UTF-8.")] = None,
) -> None:
    """Sample and score rollouts for a file of tasks."""
    from trueroll.collect.collector import Collector
    from trueroll.collect.options import RunOptions
    from trueroll.collect.output import Output, check_out
    from trueroll.collect.world import World

    options = RunOptions(
        **asdict(run),
        sampling={name: value for name, value in asdict(sampling).items() if value is not None},
        routed_experts=engine.enable_return_routed_experts,
        image_limits=images.limits(),
    )
    if engine.skip_tokenizer_init:
        raise RequestError(
            "collect reads tasks as text, so it needs a tokenizer. Drop --skip-tokenizer-init."
        )
    if engine.lora_modules:
        raise RequestError("collect samples from one model. Drop --lora-modules; --model takes an adapter.")
    check_out(out, tasks)
    logging.getLogger("trueroll").setLevel(logging.INFO)
    if logging.lastResort:  # It follows sys.stderr, which the progress bar redirects.
        logging.lastResort.setLevel(logging.INFO)
    if not upstreams.upstream and engine.logprobs_mode not in (None, "processed_logprobs"):
        print("--logprobs-mode changes nothing here: rows hold the distribution drawn from.", file=sys.stderr)
    if upstreams.upstream:  # Each request asks them for the routing.
        engine = replace(engine, enable_return_routed_experts=False)
    world = World(env, reward)
    columns: dict[str, Any] = {"prompt_column": prompt_column, "answer_column": answer_column}
    task_file = world.read_tasks(
        tasks, **columns, encoding=encoding, limit=limit, image_limits=options.image_limits
    )
    with Output(out, resume=resume, overwrite=overwrite) as output:
        print(task_file.describe(), file=sys.stderr)
        collector = Collector(task_file, output, world, options, allow_code_change)
        earlier_run = output.earlier_run or {}
        if engine.dtype is None and not upstreams.upstream and earlier_run.get("backend") == "trueroll":
            engine = replace(engine, dtype=earlier_run.get("dtype"))
            _check_device_has_dtype(engine, out)
        try:
            asyncio.run(_run(collector, world, model, engine, upstreams))
        except (KeyboardInterrupt, asyncio.CancelledError):
            print("Stopped. Run the same command with --resume to go on.", file=sys.stderr)
            raise Exit(130) from None
    summary = collector.summary
    written = [("file", out)] if summary.rollouts else []
    scored_by = [("scored by", world.scored_by)] if summary.scored else []
    for name, value in [*summary.lines(), *scored_by, ("seed", collector.options.seed), *written]:
        print(f"{name:<12} {value}")
    if summary.failed:
        print(
            f"error: {summary.failed:,} of {collector.total:,} rollouts failed; {output.failures_path} "
            "has each attempt. --resume tries them again.",
            file=sys.stderr,
        )
        raise Exit(1)


def _check_device_has_dtype(engine: EngineFlags, out: Path) -> None:
    """The engine's own refusal would advise int16, which the run cannot change to."""
    if (engine.device or "").startswith("cuda") and engine.dtype != "int16":
        raise DataError(
            f"Cannot resume {out} on a GPU: it was sampled in {engine.dtype}, and a GPU runs only int16. "
            "Finish it with --device cpu, or give another --out."
        )


async def _run(
    collector: "Collector", world: "World", model: str, engine: EngineFlags, upstreams: UpstreamFlags
) -> None:
    async with world.opened():
        backend, tokenizer = await open_backend(model, engine, upstreams)
        async with aclosing(backend):
            assert tokenizer is not None
            if (task := asyncio.current_task()) and threading.current_thread() is threading.main_thread():
                asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
            async with _progress(collector, backend):
                await collector.run(backend, tokenizer)


@asynccontextmanager
async def _progress(collector: "Collector", backend: Backend) -> AsyncIterator[None]:
    """A bar on a terminal; in a log, a line every half minute."""
    from rich.console import Console
    from rich.progress import Progress

    summary, console = collector.summary, Console(stderr=True)
    bar = Progress(console=console, transient=True, auto_refresh=False, disable=not console.is_terminal)
    job = bar.add_task("", total=collector.total)
    before = backend.stats().generated_tokens

    async def refresh() -> None:
        while True:
            await asyncio.sleep(0.2 if console.is_terminal else 30)
            done = summary.rollouts + summary.failed
            tokens = max(backend.stats().generated_tokens - before, summary.tokens)
            text = f"{done:,}/{collector.total:,} rollouts, {tokens:,} tokens"
            text += f", reward {summary.mean_reward:.3f}" if summary.scored else ""
            text += f", {summary.failed:,} failed" if summary.failed else ""
            bar.update(job, completed=done, description=text, refresh=True)
            if not console.is_terminal:
                print(text, file=sys.stderr)

    with bar:
        refreshing = asyncio.create_task(refresh())
        try:
            yield
        finally:
            refreshing.cancel()
