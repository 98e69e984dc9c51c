"""Reward, close, fetch and list episodes. Their model calls are the chat routes, below /episodes/{id}."""

from typing import Annotated

from fastapi import Query
from pydantic import ConfigDict
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response, StreamingResponse

from trueroll.episodes.report import Report
from trueroll.protocols import vllm
from trueroll.protocols.wire import Json, Wire
from trueroll.server.episode_ids import EPISODE
from trueroll.server.frame import Served, protocol_router, reply

# A long episode takes seconds, so these routes use Starlette's threads and leave asyncio's to the chats.
router = protocol_router(vllm.error_body, "operator")


class Scoring(Wire):
    model_config = ConfigDict(extra="forbid")  # A misspelt reward must not leave an episode unscored.

    reward: float | None = None
    extra: Json | None = None  # Further keys for the episode's rows.
    group: str | int | None = None  # Episodes of one group are attempts at one task.


class Closing(Scoring):
    rows: bool = True  # Whether the reply holds the episode's rows.


class ClosingByMessages(Closing):
    messages: list[Json]  # The whole conversation in chat's form, with the model's last reply.
    tools: list[Json] | None = None  # Needed only to tell lookalikes apart.


class Reward(Scoring):
    reward: float
    turn: int | None = None  # The reward is that turn's, not the episode's.
    overwrite: bool = False  # Whether it may replace a reward from an earlier run.


@router.post(EPISODE + "/reward")
async def reward_episode(episode: str, body: Reward, service: Served) -> Response:
    """The last reward counts, also after the close."""
    rewarded = await run_in_threadpool(service.require_episodes().reward, episode, **dict(body))
    notes = {"turn": body.turn, "replaced": rewarded.replaced, "earlier_run": rewarded.earlier_run or None}
    said = {key: value for key, value in notes.items() if value is not None}
    return reply({"id": episode, "reward": body.reward, **said})


@router.post(EPISODE + "/close")
async def close_episode(episode: str, body: Closing, service: Served) -> Response:
    """Writes the episode's rows under --record, and returns what a fetch would."""
    report = await run_in_threadpool(service.require_episodes().close_report, episode, **dict(body))
    service.backend.close_episode(episode)
    return _streamed(report)


@router.post("/episodes/close")
async def close_conversation(body: ClosingByMessages, service: Served) -> Response:
    """Closes the unnamed episode that had these messages, for a harness that knows no episode's id."""
    close = service.require_episodes().close_by_messages
    episode, report = await run_in_threadpool(close, image_limits=service.settings.image_limits, **dict(body))
    service.backend.close_episode(episode)
    return _streamed(report)


@router.get("/episodes")
async def list_episodes(
    service: Served,
    group: str | None = None,
    closed: bool | None = None,
    after: str = "",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> Response:
    """The episodes, in the order of their ids. For the next page, pass the last id as `after`."""
    overview = service.require_episodes().overview
    found = await run_in_threadpool(overview, group=group, closed=closed, after=after, limit=limit + 1)
    return reply({"object": "list", "data": found[:limit], "has_more": len(found) > limit})


@router.get(EPISODE)
async def fetch_episode(episode: str, service: Served, rows: bool = True) -> Response:
    """The episode's tree of turns, and its rollout rows."""
    return _streamed(await run_in_threadpool(service.require_episodes().report, episode, rows=rows))


def _streamed(report: Report) -> Response:
    return StreamingResponse(report.chunks(), media_type="application/json")
