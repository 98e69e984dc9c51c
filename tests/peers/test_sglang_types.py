"""Our SGLang requests against SGLang's own schema, which its server applies before anything else.

TRUEROLL_SGLANG_WHEEL names its wheel (1.0), which need not be installed; msgspec must be. No server runs.
"""

import ast
import json
import os
import sys
import types
import zipfile

import pytest

from tests.support.fake_upstream import body_of, client_of, request, run, sglang_event
from tests.support.images import png, qwen_folder
from trueroll.core import Grammar
from trueroll.gateway.clients.sglang import SglangClient
from trueroll.host.model_files import ModelFiles
from trueroll.vision import ImageProcessor

WHEEL = os.environ.get("TRUEROLL_SGLANG_WHEEL")
pytestmark = pytest.mark.skipif(not WHEEL, reason="set TRUEROLL_SGLANG_WHEEL")


def source(path):
    with zipfile.ZipFile(WHEEL) as wheel:
        return wheel.read(f"sglang/{path}").decode()


def fields(path, name):
    (found,) = (node for node in ast.parse(source(path)).body if getattr(node, "name", None) == name)
    return {node.target.id for node in found.body if isinstance(node, ast.AnnAssign)}


@pytest.fixture(scope="module")
def api():
    module = sys.modules["sglang_api_types"] = types.ModuleType("sglang_api_types")
    exec(source("api/v1/api_types.py"), vars(module))
    return module


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0, "seed": 2**63 - 1, "min_tokens": 2, "stop": ["a"], "stop_token_ids": [5]},
        {"top_k": 5, "top_p": 0.5, "min_p": 0.1, "repetition_penalty": 1.2, "logit_bias": {5: -1}},
        {"top_k": 5, "return_mask_logprobs": True, "ignore_eos": True},
        {"logprobs": 3, "prompt_logprobs": 0, "prompt_logprobs_start": 1, "logprob_token_ids": [7]},
        {"lora_name": "adapter", "cache_salt": "v3", "return_routed_experts": True},
        {"grammar": Grammar("lark", 'root ::= "a"')},
        *({"grammar": Grammar(*one)} for one in [("regex", "a"), ("json_schema", "{}"), ("choice", '["a"]')]),
    ],
    ids=str,
)
def test_generate_requests_pass_the_schema_and_no_field_is_dropped(api, settings):
    profile = {"convention": "sglang", "returns_masks": True, "has_tokenizer": True}
    body = json.loads(json.dumps(body_of(SglangClient, request(convention="sglang", **settings), **profile)))
    api.GenerateRequest.from_json_value(body)
    assert body.keys() <= fields("srt/managers/io_struct.py", "GenerateReqInput")
    assert body["sampling_params"].keys() <= fields("srt/sampling/sampling_params.py", "SamplingParams")
    with pytest.raises(api.JsonContractError):
        api.GenerateRequest.from_json_value(body | {"sampling_params": {"max_tokens": 1}})


def test_the_replies_that_our_tests_assume_pass_the_schema(api):
    for finish in (None, {"type": "stop", "matched": 2}):
        event = sglang_event([9, 2], 2, finish) | {"text": ""}
        assert len(api.GenerateResponse.from_json_value(event).meta_info.output_token_logprobs) == 2


@run
async def test_control_requests_use_its_routes_and_fields():
    inputs = {
        "/pause_generation": "PauseGenerationReqInput",
        "/continue_generation": "ContinueGenerationReqInput",
        "/update_weights_from_disk": "UpdateWeightFromDiskReqInput",
        "/update_weight_version": "UpdateWeightVersionReqInput",
        "/flush_cache": "FlushCacheReqInput",
    }
    async with client_of(SglangClient, {}, {route: {} for route in inputs}) as (client, fake):
        await client.pause("recompute")
        await client.load_weights("/checkpoint", "7")
        await client.set_weight_version("7")
        await client.reset_prefix_cache(running=False, external=False)
        await client.resume()
    assert {route for route, _ in fake.calls} == inputs.keys()
    for route, body in fake.calls:
        assert f'"{route}"' in source("srt/entrypoints/http_server.py")
        assert body.keys() <= fields("srt/managers/io_struct.py", inputs[route])


def test_a_request_with_images_passes_the_schema_and_no_field_is_dropped(api, tmp_path):
    processor = ImageProcessor.load(ModelFiles(qwen_folder(tmp_path)))
    ids, spans = processor.expand([5, 7, 6, 7], [png(0), png(1)])
    asked = request(ids, images=spans, banned_token_ids=processor.placeholder_ids)
    body = json.loads(json.dumps(body_of(SglangClient, asked, image_processor=processor)))
    parsed = api.GenerateRequest.from_json_value(body).to_json_value()
    assert (parsed["image_data"], parsed["return_prompt_token_ids"]) == (body["image_data"], True)
    assert parsed["sampling_params"]["logit_bias"] == {"7": -1e30, "8": -1e30}
    assert body.keys() <= fields("srt/managers/io_struct.py", "GenerateReqInput")
    assert "LOGIT_BIAS_ABS_MAX = 1e30" in source("srt/sampling/sampling_params.py")
