"""verifiers' and prime-rl's client. TRUEROLL_RENDERERS_PYTHON has renderers, httpx and transformers."""

import json
import os
import subprocess

import pytest

from tests.support.served import serving
from tests.support.tiny import SMOL
from trueroll import Engine, SamplingParams
from trueroll.host.model_files import ModelFiles

PYTHON = os.environ.get("TRUEROLL_RENDERERS_PYTHON")
SETTINGS = {"max_tokens": 40, "seed": 4, "temperature": 0.8, "top_k": 50, "top_p": 0.9}
CLIENT = """
import asyncio, json, sys
from openai import AsyncOpenAI
from renderers import DefaultRendererConfig, create_renderer
from renderers.client import OverlongPromptError, generate
from transformers import AutoTokenizer

async def main(url, model, folder, settings):
    shared = {
        "client": AsyncOpenAI(base_url=url + "/v1", api_key="sesame"),
        "renderer": create_renderer(AutoTokenizer.from_pretrained(folder), DefaultRendererConfig()),
        "model": model,
        "sampling_params": json.loads(settings),
    }
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    result = await generate(messages=messages, cache_salt="v1", priority=1, **shared)
    try:
        await generate(messages=[{"role": "user", "content": "a " * 600}], **shared)
    except OverlongPromptError as error:
        result["limit"] = error.max_prompt_len
    print(json.dumps(result, default=str))

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.skipif(not PYTHON, reason="set TRUEROLL_RENDERERS_PYTHON")
def test_renderers_reads_the_engines_ids_logprobs_and_masks():
    folder = ModelFiles(SMOL).require("tokenizer.json").parent
    with (
        Engine(SMOL, max_model_len=512) as engine,
        serving(engine, engine.tokenizer, return_sampling_mask=True, api_key="sesame") as server,
    ):
        command = [PYTHON, "-c", CLIENT, server.url, SMOL, str(folder), json.dumps(SETTINGS)]
        result = json.loads(subprocess.check_output(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}))
        [sample] = engine.generate(result["prompt_ids"], SamplingParams(**SETTINGS))
    assert (result["completion_ids"], result["completion_logprobs"]) == (sample.token_ids, sample.logprobs)
    assert (result["sampling_mask"], result["finish_reason"]) == (sample.sampling_mask, sample.finish_reason)
    assert "Paris" in result["content"]
    assert result["limit"] == 512
