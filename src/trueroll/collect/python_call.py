"""`trueroll collect` as a Python call."""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from trueroll.chat import Tokenizer
from trueroll.collect.blocking import run_blocking
from trueroll.collect.collector import Collector, GaveUpError
from trueroll.collect.environment import Environment
from trueroll.collect.options import RunOptions
from trueroll.collect.output import Output, check_out
from trueroll.collect.world import World
from trueroll.core import Backend, RequestError, SamplingParams, TruerollError
from trueroll.core.errors import needs_tokenizer
from trueroll.core.params import refusal
from trueroll.host.threads import describe
from trueroll.rollouts import Rollout, read_rollouts
from trueroll.vision import ImageLimits

_SETTINGS = {spec.name for spec in fields(SamplingParams)}


class FailedRolloutsError(TruerollError):
    """Some rollouts failed at every attempt. `rollouts` holds the others; the cause is the first failure."""

    def __init__(self, message: str, rollouts: list[Rollout]) -> None:
        super().__init__(message)
        self.rollouts = rollouts


def collect_rollouts(
    tasks: str | Path | Iterable[Mapping[str, Any]],
    engine: Backend | str,
    *,
    env: type[Environment] | str | None = None,
    reward: Callable[..., Any] | str | None = None,
    n: int = 1,
    seed: int | None = None,
    max_turns: int | None = None,
    model: str | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    allow_code_change: bool = False,
    limit: int | None = None,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    reasoning_history: Literal["keep", "fork"] = "keep",
    routed_experts: bool = False,
    concurrency: int | None = None,
    retries: int = 2,
    timeout: float = 600,
    image_limits: ImageLimits | None = None,
    **sampling: Any,
) -> list[Rollout]:
    """Samples and scores `n` rollouts of each task, and returns them by task and then by repeat.

    `tasks` is a task file, or its rows. `engine` is an `Engine`, or the URL of a trueroll, vLLM or SGLang
    server, whose key is read from TRUEROLL_UPSTREAM_API_KEY. With a URL, `model` is the name or folder that
    has the tokenizer; by default it is the one that the server names.

    `env` is an `Environment` class and `reward` a function, or either is what its flag takes. `sampling` are
    fields of `SamplingParams`, such as `max_tokens`. The other arguments are the flags of `trueroll collect`.
    With `out`, the rows are also written to that file. If any rollout fails, `FailedRolloutsError` is raised
    once the others have finished.
    """
    for name in sorted(sampling.keys() - _SETTINGS):
        raise TypeError(f"collect_rollouts() got an unexpected keyword argument {name!r}")
    _check_engine(engine, model)
    if resume and out is None:
        raise RequestError("resume finishes the run that a file holds; name that file with `out`.", "resume")
    options = RunOptions(
        n=n,
        seed=seed,
        sampling={name: value for name, value in sampling.items() if value is not None},
        max_turns=max_turns,
        reasoning=reasoning_history,
        routed_experts=routed_experts,
        concurrency=concurrency,
        retries=retries,
        image_limits=image_limits or ImageLimits(),
        timeout=timeout,
    )
    if out is not None:
        check_out(Path(out), Path(tasks) if isinstance(tasks, str | Path) else None)
    world = World(env, reward)
    task_file = world.read_tasks(
        tasks,
        prompt_column=prompt_column,
        answer_column=answer_column,
        limit=limit,
        image_limits=options.image_limits,
    )
    with TemporaryDirectory(prefix="trueroll-") as folder:
        path = Path(out or Path(folder, "rollouts.jsonl"))
        with Output(path, resume=resume, overwrite=overwrite) as output:
            collector = Collector(task_file, output, world, options, allow_code_change)
            run_blocking(_run(collector, world, engine, model))
            rollouts = list(read_rollouts(path)) if collector.summary.rollouts else []
    rollouts.sort(key=lambda rollout: (rollout.task_index, rollout.rollout_index))
    if error := collector.first_error:
        counts = f"{collector.summary.failed:,} of {collector.total:,}"
        raise FailedRolloutsError(
            f"{counts} rollouts failed, the first with {describe(error)}", rollouts
        ) from error
    return rollouts


def _check_engine(engine: object, model: str | None) -> None:
    if isinstance(engine, Backend):
        if model is not None:
            raise refusal("model", model, "None with an Engine, which has its own tokenizer")
        if getattr(engine, "tokenizer", None) is None:
            raise needs_tokenizer("collect_rollouts", "engine")
    elif not (isinstance(engine, str) and engine.lower().startswith(("http://", "https://"))):
        raise refusal("engine", engine, "an Engine, or a server's http://HOST:PORT")


async def _run(collector: Collector, world: World, engine: Any, model: str | None) -> None:
    async with world.opened():
        try:
            if isinstance(engine, str):
                async with _upstream(engine, model) as (pool, tokenizer):
                    await collector.run(pool, tokenizer)
            else:
                await collector.run(engine, engine.tokenizer)
        except GaveUpError:
            pass  # The caller reports the failures.


@asynccontextmanager
async def _upstream(url: str, model: str | None) -> AsyncIterator[tuple[Backend, Tokenizer]]:
    from trueroll.gateway import ServedModel, UpstreamPool, model_served_at

    key = os.environ.get("TRUEROLL_UPSTREAM_API_KEY")
    model = model or await model_served_at(url, key)
    tokenizer = Tokenizer.load(model)
    async with aclosing(
        await UpstreamPool.open([url], ServedModel.load(model, tokenizer), api_key=key)
    ) as pool:
        yield pool, tokenizer
