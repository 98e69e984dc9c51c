"""Upstreams whose one token tells which weights made it, and a trainer's calls on a gateway before them."""

from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web

from tests.support.fake_upstream import GENERATE, Fake, pool_of, until
from tests.support.operating import client_for
from trueroll.gateway import ServedModel

BUCKET = "/update_weights_from_distributed"
MODEL = ServedModel(name="m", vocab_size=49152, eos_token_ids=(2,), num_layers=2, num_outer_tensors=2)
HALVES = (["embed", "layers.0.w"], ["layers.1.w", "norm"])
QUICK = {"model": MODEL, "health_interval": 0.02}


class InPlace(Fake):
    """Writes into its live weights, as vLLM and SGLang do. Its one token tells what it was sampled from."""

    def __init__(self, kind="vllm", adapters=()):
        super().__init__()
        self.kind, self.launch_adapters, self.starts = kind, dict(adapters), 0
        self.launch()
        paths = ("/start_weight_update", "/finish_weight_update", "/reset_prefix_cache", "/flush_cache")
        self.routes |= {path: {} for path in paths} | {
            BUCKET: self._write,
            "/update_weights_from_disk": self._load,
            "/update_weight_version": lambda body: self._set(version=body["new_version"]),
            "/v1/models": self._models,
        }
        if kind == "vllm":
            self.routes |= {
                GENERATE: self._vllm,
                "/weight_info": lambda _: {"weight_version": self.version},
                "/metrics": lambda _: web.Response(text=f"process_start_time_seconds {self.starts}\n"),
                "/pause": lambda _: self._set(paused=True),
                "/resume": lambda _: self._set(paused=False),
                "/is_paused": lambda _: {"is_paused": self.paused},
                "/v1/load_lora_adapter": self._load_adapter,
                "/v1/unload_lora_adapter": lambda body: {"was": self.adapters.pop(body["lora_name"], None)},
            }
        else:
            self.routes |= {
                GENERATE: None,
                "/generate": self._sglang,
                "/health": self._once_running,
                "/model_info": lambda _: {"weight_version": self.version},
                "/pause_generation": lambda _: self._set(paused=True),
                "/continue_generation": lambda _: self._set(paused=False),
            }

    def launch(self):
        self.tensors = dict.fromkeys(HALVES[0] + HALVES[1], 0)
        self.adapters, self.version, self.paused = dict(self.launch_adapters), "default", False
        self.starts += 1

    async def restart(self):
        await self.__aexit__()
        self.launch()
        await self.__aenter__()

    def _set(self, **state):
        vars(self).update(state)
        return {}

    def _models(self, _):
        return {
            "data": [
                {"id": "m", "max_model_len": 512},
                *({"id": name, "parent": "m"} for name in self.adapters),
            ]
        }

    def _write(self, body):
        self.tensors |= dict.fromkeys(body["names"], body["step"])
        return self._set(version=body.get("weight_version") or self.version)

    def _load(self, body):
        self.tensors = dict.fromkeys(self.tensors, int(body["model_path"].strip("/")))
        return self._set(version=body["weight_version"])

    def _load_adapter(self, body):
        self.adapters[body["lora_name"]] = int(body["lora_path"].strip("/"))
        return {}

    def _token(self, name="m"):
        """1000 + the step of the base, or 2000 + that of an adapter. Mixed weights give 999."""
        steps = set(self.tensors.values())
        return 999 if len(steps) > 1 else 1000 + steps.pop() if name == "m" else 2000 + self.adapters[name]

    def _vllm(self, body):
        if self.paused or body["model"] not in ("m", *self.adapters):
            status, message = (503, "Paused.") if self.paused else (400, "The LoRA adapter is not loaded.")
            return web.json_response({"error": {"message": message}}, status=status)
        token = self._token(body["model"])
        choice = {
            "index": 0,
            "token_ids": [token],
            "logprobs": {"content": [{"token_id": token, "logprob": -1.5}]},
        }
        spans = [{"version": self.version, "start": 0, "end": 1}]
        return {"choices": [choice | {"finish_reason": "length", "weight_versions": spans}]}

    async def _once_running(self, _):
        await until(lambda: not self.paused)
        return {}

    async def _sglang(self, _):
        await self._once_running(None)
        meta = {"weight_version": self.version, "finish_reason": {"type": "length"}, "completion_tokens": 1}
        return {
            "output_ids": [self._token()],
            "meta_info": meta | {"output_token_logprobs": [[-1.5, self._token()]]},
        }


@asynccontextmanager
async def gateway(*upstreams, **limits):
    async with pool_of(*upstreams, **QUICK | limits) as pool, client_for(pool) as send:
        send.pool = pool
        yield send


async def sample(send, first=5, **fields):
    """The token and its label, or else the status."""
    body = {"token_ids": [first], "sampling_params": {"max_tokens": 1}} | fields
    status, reply = await send(GENERATE, json=body)
    if status != 200:
        return status
    (choice,) = reply["choices"]
    return choice["token_ids"][0], choice["weight_versions"][0]["version"]


async def samples(send, **fields):
    return {await sample(send, first, **fields) for first in range(10, 16)}


async def ok(send, path, **body):
    status, reply = await send(path, json=body)
    assert status == 200, reply
    return reply


def bucket(send, half, step, **fields):
    tensors = {"names": HALVES[half], "dtypes": ["float32"] * 2, "shapes": [[1]] * 2}
    return ok(send, BUCKET, **tensors, step=step, **fields)


async def whole_update(send, step):
    await ok(send, "/pause")
    for half in (0, 1):
        await bucket(send, half, step, weight_version=str(step))
    await ok(send, "/resume")


async def load_adapter(send, path):
    async with aiohttp.ClientSession(send.url) as session:
        body = {"lora_name": "policy", "lora_path": path, "load_inplace": True}
        assert (await session.post("/v1/load_lora_adapter", json=body)).status == 200
