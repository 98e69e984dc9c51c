"""A fake vLLM whose weights are updated in place. A token's logprob tells which weights made it."""

import asyncio
from contextlib import suppress

import orjson
from aiohttp import web
from gateways.upstream import LAYERS, SECONDS_PER_TOKEN, TURN_TOKENS, FakeUpstream, event
from gateways.workloads import RESULT_TOKENS, post

BUCKET = "/update_weights_from_distributed"
NAMES = ["embed", *(f"layers.{layer}.w" for layer in range(LAYERS)), "norm", "head"]
HALVES = (NAMES[: len(NAMES) // 2], NAMES[len(NAMES) // 2 :])
MIXED_WEIGHTS_LOGPROB = -0.5


def logprob_under(version):
    return -1.0 - (0 if version == "default" else int(version))


async def update(http, url, version):
    """One whole update. Its pause aborts the running samples under odd versions, and else freezes them."""
    await post(http, f"{url}/pause?mode={'abort' if version % 2 else 'keep'}", {})
    for names in HALVES:
        tensors = {"names": names, "dtypes": ["float32"] * len(names), "shapes": [[1]] * len(names)}
        await post(http, url + BUCKET, tensors | {"weight_version": str(version)})
    await post(http, f"{url}/resume", {})


class TrainedUpstream(FakeUpstream):
    def __init__(self, script):
        super().__init__(script, "vllm")
        self.version, self._aborts = "default", 0
        self._versions = dict.fromkeys(NAMES, self.version)  # Of each tensor.
        self._running = asyncio.Event()
        self._running.set()

    def more_routes(self):
        def answer(**fields):
            async def handler(_):
                return web.json_response({key: read() for key, read in fields.items()})

            return handler

        return [
            web.get("/weight_info", answer(weight_version=lambda: self.version)),
            web.get("/is_paused", answer(is_paused=lambda: not self._running.is_set())),
            web.post("/reset_prefix_cache", answer()),
            web.post("/pause", self._pause),
            web.post("/resume", self._resume),
            web.post(BUCKET, self._write),
        ]

    async def _pause(self, request):
        self._aborts += request.query.get("mode", "abort") == "abort"
        self._running.clear()
        return web.json_response({})

    async def _resume(self, _):
        self._running.set()
        return web.json_response({})

    async def _write(self, request):
        body = await request.json()
        self.version = body["weight_version"]
        self._versions |= dict.fromkeys(body["names"], self.version)
        await asyncio.sleep(0.05)
        return web.json_response({})

    async def _vllm(self, request):
        body = orjson.loads(await request.read())
        if len(body["token_ids"]) < RESULT_TOKENS:  # It is one of the gateway's own checks.
            return await super()._vllm(request)
        settings = body["sampling_params"]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionResetError):
            await response.prepare(request)
            async for choice in self._choices(self._spans(body, settings, settings["max_tokens"])):
                await response.write(event({"choices": [choice]}))
            await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def _choices(self, spans):
        """A sample that goes on after an abort asks for fewer tokens, and gets the rest of the turn."""
        count, aborts, versions = spans[-1][1], self._aborts, []
        ids = self.script.turn[TURN_TOKENS - count :]
        for start, end in spans:
            await asyncio.sleep((end - start) * SECONDS_PER_TOKEN)
            if self._aborts > aborts:
                yield {"index": 0, "token_ids": [], "finish_reason": "abort", "weight_versions": versions}
                return
            await self._running.wait()
            is_whole = set(self._versions.values()) == {self.version}
            logprob = logprob_under(self.version) if is_whole else MIXED_WEIGHTS_LOGPROB
            if not versions or versions[-1]["version"] != self.version:
                versions.append({"version": self.version, "start": start})
            versions[-1]["end"] = end
            entries = [{"token_id": token, "logprob": logprob, "rank": 1} for token in ids[start:end]]
            content = [entry | {"top_logprobs": [entry]} for entry in entries]
            choice = {"index": 0, "token_ids": ids[start:end], "logprobs": {"content": content}}
            yield choice | ({"finish_reason": "stop", "weight_versions": versions} if end == count else {})
