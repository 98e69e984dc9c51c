"""A Dynamo worker that samples from a trueroll server, so that a real front end carries real tokens.

python dynamo_worker.py TOKENIZER_FOLDER NAME URL. It runs in Dynamo's environment. Under the name
"bare" it sends no engine_data, as SGLang and TensorRT-LLM workers do. A prompt that opens with one of
the FAULTS' ids ends as Dynamo's vLLM worker ends it on that fault, once.
"""

import asyncio
import sys

import aiohttp
from dynamo.common.token_budget import TokenBudget, publish_token_budget
from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime

FOLDER, NAME, URL = sys.argv[1:]
FAULTS = {
    1001: (3, "error: the engine died"),
    1002: (0, "cancelled"),
    1003: (3, "cancelled"),
}  # After n tokens.


def chunk_of(entry):
    top = [
        {name: one[name] for name in ("rank", "token_id", "logprob")} | {"token": None}
        for one in entry["top_logprobs"]
    ]
    return {
        "index": 0,
        "token_ids": [entry["token_id"]],
        "log_probs": [entry["logprob"]],
        "top_logprobs": [top],
    }


async def generate(request):
    limits = request["stop_conditions"]
    settings = {name: value for name, value in request["sampling_options"].items() if value is not None}
    settings |= {
        name: limits.get(name) for name in ("max_tokens", "min_tokens", "ignore_eos", "stop_token_ids")
    }
    if guided := settings.pop("guided_decoding", None):
        settings["structured_outputs"] = guided
    settings |= (request.get("extra_args") or {}).get("sampling_options") or {}
    settings["logprobs"] = request["output_options"].get("logprobs") or 0
    body = {"token_ids": request["token_ids"], "sampling_params": settings}
    async with aiohttp.request(
        "POST", f"{URL}/inference/v1/generate", json=body, raise_for_status=True
    ) as reply:
        (choice,) = (await reply.json())["choices"]
    entries, ending = choice["logprobs"]["content"], choice["finish_reason"]
    if fault := FAULTS.pop(request["token_ids"][0], None):
        entries, ending = entries[: fault[0]], fault[1]
    chunks = [chunk_of(entry) for entry in entries]
    if fault:
        chunks.append({"index": 0, "token_ids": []})
    chunks[-1]["finish_reason"] = ending
    if NAME != "bare":
        chunks[-1]["engine_data"] = {
            "prompt_token_ids": request["token_ids"],
            "completion_token_ids": [entry["token_id"] for entry in entries],
            "finished": not ending.startswith("error"),
        } | ({"completion_logprobs": [entry["logprob"] for entry in entries]} if entries else {})
    for chunk in chunks:
        yield chunk


async def main():
    endpoint = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp").endpoint(
        f"{NAME}.backend.generate"
    )
    config = ModelRuntimeConfig()
    publish_token_budget(config, TokenBudget(256, True, True))
    kinds = ModelType.Chat | ModelType.Completions
    await register_model(
        ModelInput.Tokens,
        kinds,
        endpoint,
        FOLDER,
        NAME,
        worker_type=WorkerType.Aggregated,
        runtime_config=config,
    )
    await endpoint.serve_endpoint(generate)


asyncio.run(main())
