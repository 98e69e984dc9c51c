"""Reward, close, fetch and list episodes. Their model calls are the chat routes, below /episodes/{id}."""

from typing import Annotated

from fastapi import Query
from pydantic import ConfigDict
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from trueroll.protocols import vllm
from trueroll.protocols.wire import Json, Wire
from trueroll.server.episode_ids import EPISODE
from trueroll.server.frame import Served, protocol_router, reply

# A long episode takes seconds, so these routes use Starlette's threads and leave asyncio's to the chats.
router = protocol_router(vllm.error_body, "operator")


class Closing(Wire):
    model_config = ConfigDict(extra="forbid")  # A misspelt reward must not leave an episode unscored.

    reward: float | None = None
    extra: Json | None = None  # Further keys for the episode's rows.
    group: str | int | None = None  # Episodes of one group are attempts at one task.


class Reward(Closing):
    reward: float
    turn: int | None = None  # The reward is that turn's, not the episode's.


@router.post(EPISODE + "/reward")
async def reward_episode(episode: str, body: Reward, service: Served) -> Response:
    """The last reward counts, also after the close."""
    await run_in_threadpool(service.require_episodes().reward, episode, **dict(body))
    return reply({"id": episode, "reward": body.reward} | ({} if body.turn is None else {"turn": body.turn}))


@router.post(EPISODE + "/close")
async def close_episode(episode: str, body: Closing, service: Served) -> Response:
    """Writes the episode's rows under --record, and returns what a fetch would."""
    return reply(await run_in_threadpool(service.require_episodes().close, episode, **dict(body)))


@router.get("/episodes")
async def list_episodes(
    service: Served,
    group: str | None = None,
    closed: bool | None = None,
    after: str = "",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> Response:
    """The episodes in memory, in the order of their ids. For the next page, pass the last id as `after`."""
    found = await run_in_threadpool(service.require_episodes().overview, group=group, closed=closed)
    rest = [episode for episode in found if episode["id"] > after]
    return reply({"object": "list", "data": rest[:limit], "has_more": len(rest) > limit})


@router.get(EPISODE)
async def fetch_episode(episode: str, service: Served) -> Response:
    """The episode's tree of turns, and its rollout rows."""
    return reply(await run_in_threadpool(service.require_episodes().fetch, episode))
