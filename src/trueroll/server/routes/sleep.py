"""Sleep and wake, in vLLM's words and in SGLang's."""

from functools import partial
from typing import Annotated, Literal

from fastapi import Query
from starlette.responses import Response

from trueroll.core.transfer import SleepTag
from trueroll.protocols import sglang, vllm
from trueroll.protocols.wire import Wire
from trueroll.server.frame import Served, protocol_router, reply
from trueroll.server.operations import in_thread, succeeded, with_success

vllm_router = protocol_router(vllm.error_body, "operator")
sglang_router = protocol_router(with_success(sglang.error_body), "operator")
status_router = protocol_router(vllm.error_body)

_Tags = Annotated[list[SleepTag] | None, Query()]


@vllm_router.post("/sleep")
async def sleep(
    service: Served, level: int = 1, mode: Literal["abort", "wait", "keep"] = "abort", tags: _Tags = None
) -> Response:
    running = "recompute" if mode == "keep" else mode
    await in_thread(partial(service.backend.sleep, level, tags=tags, running=running))
    return reply({"status": "sleeping", "level": level})


@vllm_router.post("/wake_up")
async def wake_up(service: Served, tags: _Tags = None) -> Response:
    await in_thread(partial(service.backend.wake_up, tags))
    return reply({"status": "sleeping" if service.backend.is_sleeping else "awake", "tags": tags})


@status_router.get("/is_sleeping")
async def is_sleeping(service: Served) -> Response:
    return reply({"is_sleeping": service.backend.is_sleeping})


class Occupation(Wire):
    tags: list[Literal["weights", "kv_cache", "cuda_graph"]] = []

    def sleep_tags(self) -> list[str]:
        """Our CUDA graphs come and go with the KV cache."""
        return [tag for tag in self.tags or ("weights", "kv_cache") if tag != "cuda_graph"]


@sglang_router.post("/release_memory_occupation")
async def release_memory_occupation(body: Occupation, service: Served) -> Response:
    """As in SGLang, released weights are gone, and an update must follow."""
    if tags := body.sleep_tags():
        await in_thread(partial(service.backend.sleep, 2, tags=tags, running="wait"))
    return succeeded("Released.")


@sglang_router.post("/resume_memory_occupation")
async def resume_memory_occupation(body: Occupation, service: Served) -> Response:
    if tags := body.sleep_tags():
        await in_thread(partial(service.backend.wake_up, tags))
    return succeeded("Resumed.")
