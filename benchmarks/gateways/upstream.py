"""A fake vLLM or SGLang. It streams the first token at once, and then `stream_interval` at a time."""

import asyncio
import base64
import io
import random
from contextlib import suppress
from functools import cache
from itertools import accumulate, pairwise

import numpy as np
import orjson
from aiohttp import web

MAX_MODEL_LEN = 65536
VOCAB_SIZE = 49280
MASK_WIDTH = 20
LAYERS, EXPERTS_PER_TOKEN = 48, 8
TURN_TOKENS = 300
ARGUMENTS = '{"path": "src/river/stone.py", "lines": 120}'
SECONDS_PER_TOKEN = 0.00025


class Script:
    """What the fake samples. A chat turn is words and then a tool call; anything else is only words."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        texts = {token: tokenizer.token_text(token) for token in range(500, 12000)}
        self.words = [token for token, text in texts.items() if text[0] == " " and text[1:].isalpha()]
        self._zipf = list(accumulate(1 / rank for rank in range(1, len(self.words) + 1)))  # As in real text.
        self.prose = random.Random(0).choices(self.words, cum_weights=self._zipf, k=4096)
        call = f'\n<tool_call>\n{{"name": "read", "arguments": {ARGUMENTS}}}\n</tool_call><|im_end|>'
        ending = tokenizer.encode(call, add_special_tokens=False)
        self.turn = self.prose[: TURN_TOKENS - len(ending)] + ending
        self.turn_text = tokenizer.decode(self.turn[: -len(ending)])
        self.logprobs = (-np.random.default_rng(0).exponential(size=len(self.prose))).astype("f4").tolist()

    def ids(self, count):
        return self.turn if count == TURN_TOKENS else self.prose[:count]

    def text(self, count):
        return self.tokenizer.decode(random.choices(self.words, cum_weights=self._zipf, k=count))


def likeliest(token, count):
    """`token` and other ids, in order of probability."""
    return [(token + 2459 * rank) % VOCAB_SIZE for rank in range(count)]


def edges(count, interval):
    return list(pairwise([0, *range(1, count, interval), count]))


def event(fields):
    return b"data: %s\n\n" % orjson.dumps(fields)


@cache
def routed_experts(positions):
    file = io.BytesIO()
    np.save(
        file, np.random.default_rng(0).integers(128, size=(positions, LAYERS, EXPERTS_PER_TOKEN), dtype="u1")
    )
    return base64.b64encode(file.getvalue()).decode()


class FakeUpstream:
    def __init__(self, script, kind, *, masks=False, experts=False, takes_interval=True):
        self.script, self.kind = script, kind
        self.masks, self.experts, self.takes_interval = masks, experts, takes_interval
        # By seed, for clients that stream. The next event waits until the client has had a piece.
        self.pieces_seen = {}
        self.longest_wait = 0  # The most tokens that such a client has waited for.
        self._vllm_choices, self._sglang_replies = cache(self._vllm_choices), cache(self._sglang_replies)
        self._chat_choices = cache(self._chat_choices)

    async def __aenter__(self):
        async def models(_):
            return web.json_response(
                {"data": [{"id": "m", "owned_by": self.kind, "max_model_len": MAX_MODEL_LEN}]}
            )

        async def health(_):
            return web.json_response({})

        app = web.Application(client_max_size=2**26)
        app.add_routes([web.get("/v1/models", models), web.get("/health", health), *self.more_routes()])
        app.router.add_post("/inference/v1/generate", self._vllm)
        app.router.add_post("/generate", self._sglang)
        app.router.add_post("/v1/chat/completions", self._chat)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def more_routes(self):
        return []

    def _spans(self, body, settings, count):
        if not body.get("stream"):
            return ((0, count),)
        return tuple(edges(count, settings.get("stream_interval", 1) if self.takes_interval else 1))

    async def _send(self, request, body, seed, spans, events):
        """`events` are those of `spans`, and then any that hold no token."""
        if not body.get("stream"):
            await asyncio.sleep(spans[-1][1] * SECONDS_PER_TOKEN)
            return web.Response(body=events[0][6:], content_type="application/json")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionResetError):  # A gateway may exit during one of its own checks.
            await response.prepare(request)
            await self._stream(response, self.pieces_seen.get(seed), spans, events)
        return response

    async def _stream(self, response, seen, spans, events):
        for (start, end), data in zip(spans, events, strict=False):
            if seen is None:
                await asyncio.sleep(max((end - start) * SECONDS_PER_TOKEN, 0.001))
            else:
                self.longest_wait = max(self.longest_wait, end - start)
                if start:
                    await asyncio.wait_for(seen.wait(), 30)
                seen.clear()
            await response.write(data)
        for data in events[len(spans) :]:
            await response.write(data)
        await response.write_eof(b"data: [DONE]\n\n")

    async def _vllm(self, request):
        body = orjson.loads(await request.read())
        settings, length = body["sampling_params"], len(body["token_ids"])
        count = settings["max_tokens"]
        spans = self._spans(body, settings, count)
        fed = length + count - 1 if self.experts else 0
        is_certain = settings.get("top_p", 1) < 1e-3  # By this the gateway tells processed logprobs.
        choices = self._vllm_choices(spans, settings.get("logprobs") or 0, fed, is_certain)
        head = {"request_id": "generate-tokens-0123456789abcdef", "output_mode": "tokens"}
        usage = {"prompt_tokens": length, "completion_tokens": count, "total_tokens": length + count}
        if body.get("stream"):
            events = [event(head | {"choices": [choice], "usage": None}) for choice in choices]
            events.append(event(head | {"choices": [], "usage": usage}))
        else:
            events = [event(head | {"choices": choices, "usage": usage})]
        return await self._send(request, body, settings.get("seed"), spans, events)

    def _vllm_choices(self, spans, top, fed, is_certain):
        count = spans[-1][1]
        ids, choices = self.script.ids(count), []
        logprobs = [0.0] * count if is_certain else self.script.logprobs
        for start, end in spans:
            entries = []
            for token, logprob in zip(ids[start:end], logprobs[start:end], strict=True):
                best = [
                    {"token_id": other, "logprob": logprob - place, "rank": place + 1}
                    for place, other in enumerate(likeliest(token, top or 1))
                ]
                entries.append(best[0] | {"top_logprobs": best})
            masks = [sorted(likeliest(token, MASK_WIDTH)) for token in ids[start:end]]
            is_last = end == count
            choice = {
                "index": 0,
                "logprobs": {"content": entries},
                "finish_reason": ("stop" if count == TURN_TOKENS else "length") if is_last else None,
                "stop_reason": None,
                "token_ids": ids[start:end],
                "routed_experts": routed_experts(fed) if is_last and fed else None,
                "sampling_mask": masks if self.masks else None,
                "weight_versions": [{"version": "default", "start": 0, "end": count}] if is_last else None,
            }
            choices.append(orjson.Fragment(orjson.dumps(choice)))
        return choices

    async def _sglang(self, request):
        body = orjson.loads(await request.read())
        settings = body["sampling_params"]
        spans = self._spans(body, settings, settings["max_new_tokens"])
        mask = body.get("return_sampling_mask") and body.get("sampling_logprobs_mode", "selected")
        top, temperature = body.get("top_logprobs_num", 0), settings.get("temperature", 1)
        events = self._sglang_replies(spans, len(body["input_ids"]), mask, top, temperature)
        return await self._send(request, body, None, spans, events)

    def _sglang_replies(self, spans, prompt_length, mask, top, temperature):
        """Each holds all tokens so far, as is SGLang's default."""
        count = spans[-1][1]
        ids = self.script.ids(count)
        logprobs = [logprob * temperature for logprob in self.script.logprobs[:count]]
        pairs = list(zip(ids, logprobs, strict=True))
        lists = {"output_token_logprobs": [[logprob, token, None] for token, logprob in pairs]}
        if top:
            lists["output_top_logprobs"] = [
                [[logprob - place, other, None] for place, other in enumerate(likeliest(token, top))]
                for token, logprob in pairs
            ]
        if mask:
            support = [[logprob - place for place in range(MASK_WIDTH)] for logprob in logprobs]
            lists["output_token_sampling_mask"] = [likeliest(token, MASK_WIDTH) for token in ids]
            lists["output_token_sampling_logprobs"] = support if mask == "support" else logprobs
        events = []
        for _, end in spans:
            meta = {"id": "0123456789abcdef", "prompt_tokens": prompt_length, "completion_tokens": end}
            meta |= {"cached_tokens": 0, "weight_version": "default", "finish_reason": None}
            if end == count:
                meta["finish_reason"] = {"type": "length", "length": count}
                meta["weight_versions"] = [{"version": "default", "start": 0, "end": count}]
            meta |= {name: values[:end] for name, values in lists.items()}
            text = self.script.tokenizer.decode(ids[:end])
            events.append(event({"text": text, "output_ids": ids[:end], "meta_info": meta}))
        return events

    async def _chat(self, request):
        """For the gateways that leave the chat template to the upstream."""
        body = orjson.loads(await request.read())
        spans = self._spans(body, body, TURN_TOKENS)
        length = 500 * len(body["messages"])
        head = {"id": "chatcmpl-0123456789abcdef", "object": "chat.completion", "created": 0, "model": "m"}
        first = {"prompt_token_ids": (self.script.prose * 8)[:length]}
        choices = self._chat_choices(spans, "delta" if body.get("stream") else "message")
        events = [
            event(head | {"choices": [choice]} | ({} if n else first)) for n, choice in enumerate(choices)
        ]
        return await self._send(request, body, body.get("seed"), spans, events)

    def _chat_choices(self, spans, key):
        script, choices = self.script, []
        num_words = len(script.tokenizer.encode(script.turn_text, add_special_tokens=False))
        call = {"index": 0, "id": "call_0", "type": "function"}
        call["function"] = {"name": "read", "arguments": ARGUMENTS}
        for start, end in spans:
            entries = [
                {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
                for text, logprob in zip(
                    map(script.tokenizer.token_text, script.turn[start:end]),
                    script.logprobs[start:],
                    strict=False,
                )
            ]
            is_last = end == TURN_TOKENS
            message = {
                "role": "assistant",
                "content": script.tokenizer.decode(script.turn[:num_words][start:end]),
            }
            choice = {
                "index": 0,
                key: message | ({"tool_calls": [call]} if is_last else {}),
                "logprobs": {"content": entries},
                "finish_reason": "tool_calls" if is_last else None,
                "token_ids": script.turn[start:end],
            }
            choices.append(orjson.Fragment(orjson.dumps(choice)))
        return choices
