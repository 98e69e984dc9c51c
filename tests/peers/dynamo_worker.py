"""A Dynamo worker that samples from a trueroll server, so that a real front end carries real tokens.

python dynamo_worker.py TOKENIZER_FOLDER NAME URL. It runs in Dynamo's environment. Under the name
"bare" it sends no engine_data, as SGLang and TensorRT-LLM workers do.
"""

import asyncio
import sys

import aiohttp
from dynamo.common.token_budget import TokenBudget, publish_token_budget
from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime

FOLDER, NAME, URL = sys.argv[1:]


async def generate(request):
    limits = request["stop_conditions"]
    settings = {name: value for name, value in request["sampling_options"].items() if value is not None}
    settings |= {
        name: limits.get(name) for name in ("max_tokens", "min_tokens", "ignore_eos", "stop_token_ids")
    }
    if guided := settings.pop("guided_decoding", None):
        settings["structured_outputs"] = guided
    body = {"token_ids": request["token_ids"], "sampling_params": settings | {"logprobs": 0}}
    async with aiohttp.request(
        "POST", f"{URL}/inference/v1/generate", json=body, raise_for_status=True
    ) as reply:
        (choice,) = (await reply.json())["choices"]
    ids, logprobs = choice["token_ids"], [entry["logprob"] for entry in choice["logprobs"]["content"]]
    chunks = [
        {"index": 0, "token_ids": [token], "log_probs": [logprob]}
        for token, logprob in zip(ids, logprobs, strict=True)
    ]
    chunks[-1]["finish_reason"] = choice["finish_reason"]
    if NAME != "bare":
        lists = {
            "prompt_token_ids": request["token_ids"],
            "completion_token_ids": ids,
            "completion_logprobs": logprobs,
        }
        chunks[-1]["engine_data"] = lists | {"finished": True}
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
