"""The clients. Each checks what it gets, and returns the number of tokens that were sampled for it."""

import asyncio
import itertools
import random
import re
from dataclasses import dataclass

import orjson
from gateways.upstream import ARGUMENTS, MASK_WIDTH, TURN_TOKENS

RESULT_TOKENS = 680  # With the turn and the template's own tokens, the context grows by 1,000.
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}}}
FUNCTIONS = [
    {"name": name, "description": f"{name.title()} a file of the repository.", "parameters": SCHEMA}
    for name in ("read", "write", "search", "run")
]
_episode_numbers = itertools.count(1)


async def post(http, url, body, seen=None):
    """The reply's bytes. `seen` is set whenever a part of it arrives."""
    async with http.post(
        url, data=orjson.dumps(body), headers={"Content-Type": "application/json"}
    ) as response:
        parts = []
        async for part in response.content.iter_any():
            parts.append(part)
            if seen:
                seen.set()
    assert response.status == 200, parts
    return b"".join(parts)


@dataclass(frozen=True)
class Rlvr:
    """Ids in and out, with logprobs."""

    tokens: int = 2000
    top_logprobs: int = 0
    clients: int = 32
    requests: int = 4  # By each client.

    async def run(self, http, gateway, fake):
        await asyncio.gather(*(self._client(http, gateway.url, fake) for _ in range(self.clients)))
        return self.clients * self.requests * self.tokens

    async def _client(self, http, url, fake):
        script, ask = fake.script, self._sglang if fake.kind == "sglang" else self._vllm
        settings = {"top_k": MASK_WIDTH} if fake.masks else {}
        for _ in range(self.requests):
            prompt = random.choices(script.words, k=1000)
            ids, logprobs, masks = await ask(http, url, prompt, settings)
            assert (ids, logprobs) == (script.ids(self.tokens), script.logprobs[: self.tokens])
            assert not fake.masks or list(map(len, masks)) == [MASK_WIDTH] * self.tokens

    async def _vllm(self, http, url, prompt, settings):
        settings = settings | {"max_tokens": self.tokens, "logprobs": self.top_logprobs}
        reply = await post(
            http, f"{url}/inference/v1/generate", {"token_ids": prompt, "sampling_params": settings}
        )
        choice = orjson.loads(reply)["choices"][0]
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        return choice["token_ids"], logprobs, choice["sampling_mask"]

    async def _sglang(self, http, url, prompt, settings):
        body = {"input_ids": prompt, "return_logprob": True, "return_sampling_mask": bool(settings)}
        body["sampling_params"] = settings | {"max_new_tokens": self.tokens}
        reply = orjson.loads(await post(http, f"{url}/generate", body))
        logprobs = [triple[0] for triple in reply["meta_info"]["output_token_logprobs"]]
        return reply["output_ids"], logprobs, reply["meta_info"].get("output_token_sampling_mask")


class Chat:
    path = "/v1/chat/completions"
    history_field = "messages"
    settings = {"max_tokens": TURN_TOKENS, "tools": [{"type": "function", "function": f} for f in FUNCTIONS]}

    @staticmethod
    def next_items(reply, is_stream, result):
        if is_stream:
            deltas = [
                orjson.loads(data)["choices"][0]["delta"] for data in re.findall(rb"data: (\{.*)", reply)
            ]
        else:
            deltas = [orjson.loads(reply)["choices"][0]["message"]]
        (call,) = (call for delta in deltas for call in delta.get("tool_calls", ()))
        assert call["function"]["arguments"] == ARGUMENTS
        content = "".join(delta.get("content") or "" for delta in deltas)
        return [
            {"role": "assistant", "content": content, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
        ]


class Responses:
    path = "/v1/responses"
    history_field = "input"
    settings = {"max_output_tokens": TURN_TOKENS, "tools": [{"type": "function"} | f for f in FUNCTIONS]}

    @staticmethod
    def next_items(reply, is_stream, result):
        output = orjson.loads(reply)["output"]
        return [*output, {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": result}]


class Messages:
    path = "/v1/messages"
    history_field = "messages"
    settings = {
        "max_tokens": TURN_TOKENS,
        "tools": [
            {"name": f["name"], "description": f["description"], "input_schema": SCHEMA} for f in FUNCTIONS
        ],
    }

    @staticmethod
    def next_items(reply, is_stream, result):
        blocks = orjson.loads(reply)["content"]
        answer = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": result}
        return [{"role": "assistant", "content": blocks}, {"role": "user", "content": [answer]}]


@dataclass(frozen=True)
class Agent:
    """A recorded chat with tools, whose context grows by 1,000 tokens a turn."""

    stream: bool = False
    protocol: type = Chat
    clients: int = 32
    turns: int = 30

    async def run(self, http, gateway, fake):
        fake.longest_wait = 0
        await asyncio.gather(*(self._episode(http, gateway, fake) for _ in range(self.clients)))
        assert fake.longest_wait <= 16, f"a client waited {fake.longest_wait} tokens for a piece"
        return self.clients * self.turns * TURN_TOKENS

    async def _episode(self, http, gateway, fake):
        number, protocol, seen = next(_episode_numbers), self.protocol, None
        if self.stream:
            seen = fake.pieces_seen[number] = asyncio.Event()
        base = gateway.episode_url(number)
        history = [{"role": "user", "content": fake.script.text(RESULT_TOKENS)}]
        for _ in range(self.turns):
            body = {protocol.history_field: history, "stream": self.stream, "seed": number}
            reply = await post(http, base + protocol.path, body | protocol.settings, seen)
            history += protocol.next_items(reply, self.stream, fake.script.text(RESULT_TOKENS))
        if gateway.name == "trueroll":
            closed = orjson.loads(await post(http, f"{base}/close", {"reward": 1.0}))
            assert len(closed["rows"]) == 1, "the episode has forked"
        elif gateway.name == "rllm":  # It stores turns in the background. Its traces are not fetched.
            await post(http, f"{gateway.url}/admin/flush", {})
