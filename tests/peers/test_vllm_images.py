"""Images through a gateway to real vLLM on CPU, with SmolVLM. TRUEROLL_VLLM_PYTHON names a Python with it."""

import asyncio
from contextlib import aclosing, asynccontextmanager

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.fake_upstream import request, run
from tests.support.images import picture, png, saved, smolvlm_folder
from tests.support.isolated import loopback_only, running, wait_for_model
from tests.support.operating import pause, resume, set_weight_version
from tests.support.vllm_server import PYTHON, URL
from trueroll.core import BackendError
from trueroll.gateway import ServedModel, UpstreamPool
from trueroll.gateway.clients.connection import Connection
from trueroll.vision import data_url, decode

pytestmark = [pytest.mark.skipif(not PYTHON, reason="set TRUEROLL_VLLM_PYTHON"), pytest.mark.timeout(1500)]

FLAGS = (
    "--host 127.0.0.1 --enforce-eager --dtype float32 --max-model-len 1024 --max-num-seqs 4 "
    "--served-model-name smol --skip-mm-profiling --logprobs-mode processed_logprobs "
    "--enable-scale-out --enable-prompt-tokens-details"
)
TWO_TILES = {"size": {"longest_edge": 1024}}  # A wide image is two tiles, and a third for the whole.
WIDE, OTHER = png(0, 96, 32), png(1, 96, 32)
GAP = 5e-3  # Both compute in float32, in different orders.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = smolvlm_folder(tmp_path_factory.mktemp("smolvlm"), weights=True, **TWO_TILES)
    log = tmp_path_factory.mktemp("vllm") / "log"
    command = [PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", folder, *FLAGS.split()]
    env = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    with loopback_only(), running(command, log, VLLM_SERVER_DEV_MODE="1", **env) as process:
        wait_for_model(URL, "smol", process, log)
        yield folder


@asynccontextmanager
async def pool_for(folder, **options):
    model = ServedModel.load(str(folder))
    async with aclosing(await UpstreamPool.open([URL], model, served_name="smol", **options)) as pool:
        yield pool


def asking(folder, *images, **settings):
    parts = [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in images]
    text = f"<|im_start|>User:{'<image>' * len(images)}What is it?<end_of_utterance>\nAssistant:"
    short = AutoProcessor.from_pretrained(folder).tokenizer.encode(text)
    ids, spans = ServedModel.load(str(folder)).image_processor.expand(short, images)
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]
    return request(
        ids, images=spans, conversation={"messages": messages}, ignore_eos=True, seed=1, **settings
    )


def gap(folder, sample, images):
    """The largest difference from the logprobs that transformers gives these ids with these images."""
    pixels = AutoProcessor.from_pretrained(folder).image_processor(
        [list(map(decode, images))], return_tensors="pt"
    )
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([[*sample.prompt_token_ids, *sample.token_ids]]), **pixels).logits[0]
    logits[:, list(sample.banned_placeholder_ids)] = -torch.inf
    rows = logits[len(sample.prompt_token_ids) - 1 : -1].log_softmax(-1)
    return np.abs(rows[range(len(rows)), sample.token_ids].numpy() - sample.logprobs).max()


@pytest.mark.parametrize("kind", ["vllm", "chat"])
@run(seconds=900)
async def test_vllm_makes_our_ids_and_sees_our_pixels(folder, kind):
    see_through = picture(2, 96, 32)
    see_through.putalpha(picture(3, 96, 32).convert("L"))
    images = [WIDE, saved(see_through)]
    asked = asking(folder, *images)
    async with pool_for(folder, kind=kind) as pool:
        (sample,) = await pool.complete(asked)
    assert (tuple(sample.prompt_token_ids), sample.prompt_images) == (asked.prompt_ids, asked.images)
    assert gap(folder, sample, images) < GAP
    if kind == "vllm":
        assert gap(folder, sample, images[::-1]) > 10 * GAP


@pytest.mark.parametrize("kind", ["vllm", "chat"])
@run(seconds=900)
async def test_vllm_honours_the_ban(folder, kind):
    async with pool_for(folder, kind=kind) as pool:
        (placeholder,) = pool.info.placeholder_ids
        (best,) = await pool.complete(asking(folder, WIDE, temperature=0, max_tokens=1))
        settings = {"temperature": 0, "banned_token_ids": best.token_ids, "logit_bias": {placeholder: 100}}
        (sample,) = await pool.complete(asking(folder, WIDE, **settings))
    assert len(sample.token_ids) == 8 and not {placeholder, *best.token_ids} & set(sample.token_ids)


@run(seconds=900)
async def test_a_new_version_reuses_nothing_of_an_image_and_a_sample_outlives_the_pause(folder):
    async with pool_for(folder) as pool:
        asked = asking(folder, OTHER, max_tokens=1)
        cached = [(await pool.complete(asked))[0].cached_tokens for _ in range(2)]
        await set_weight_version(pool, "2")
        cached.append((await pool.complete(asked))[0].cached_tokens)
        assert cached[0] == cached[2] == 0 and cached[1] >= 128

        running_sample = asyncio.create_task(pool.complete(asking(folder, OTHER, max_tokens=48)))
        async with aclosing(Connection(URL)) as vllm:
            while 'num_requests_running{engine="0",model_name="smol"} 1' not in await vllm.call("/metrics"):
                await asyncio.sleep(0.02)
        await pause(pool, "keep")
        assert not running_sample.done()
        await resume(pool)
        sample = (await running_sample)[0]
    assert len(sample.token_ids) == 48 and gap(folder, sample, [OTHER]) < GAP


@run(seconds=900)
async def test_a_gateway_with_other_image_settings_gets_no_sample(folder, tmp_path):
    unsplit = smolvlm_folder(tmp_path, do_image_splitting=False)
    async with pool_for(unsplit) as pool:
        with pytest.raises(BackendError, match="reads images otherwise"):
            await pool.complete(asking(unsplit, WIDE))
