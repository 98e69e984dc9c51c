"""Each family with a vision tower against transformers, through the engine, however it is stored."""

import asyncio
import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.engines import bits, seeded, small_engine
from tests.support.images import picture, png, smolvlm_folder
from tests.support.towers import (
    TOWERS,
    image_prompt,
    tower_config,
    tower_folder,
    tower_processor,
    write_tower,
)
from tests.support.versions import skip_if_smolvlm_needs_torchvision
from trueroll import Engine, Prompt, Sample
from trueroll.core import ModelError, RequestError
from trueroll.core.arithmetic import INT16
from trueroll.devices import Model
from trueroll.devices.cpu import CpuDevice, Kernels
from trueroll.models import ModelConfig
from trueroll.vision import ImageLimits

OUTPUT = list(range(10, 30))


def two_images(name):
    """One is wide and one tall. Each stretches the table of positions one way, and shrinks it the other."""
    return image_prompt(name, [5, 6, 7], png(0, 80, 16), [8, 9], png(1, 16, 72), [3])


def load(folder):
    return Model.load(folder, INT16, CpuDevice(Kernels(1)))


def stock(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def our_logprobs(engine, prompt, output=OUTPUT):
    return torch.from_numpy(np.vstack([chunk.copy() for chunk in engine.logits(prompt, output)])).log_softmax(
        -1
    )


@torch.inference_mode()
def their_logprobs(model, name):
    prompt = two_images(name)
    whole = Prompt([*prompt.token_ids, *OUTPUT[:-1]], prompt.images)
    inputs = {key: torch.tensor(value) for key, value in tower_processor(name).model_inputs([whole]).items()}
    logits = model(input_ids=torch.tensor([whole.token_ids]), use_cache=False, **inputs).logits
    return logits[0, -len(OUTPUT) :].float().log_softmax(-1)


@pytest.mark.parametrize("name", TOWERS)
def test_each_family_agrees_with_transformers(name, tmp_path):
    theirs = stock(tower_folder(name))
    truth = their_logprobs(theirs, name)
    with small_engine(tower_folder(name), dtype="float32") as engine:
        assert abs(our_logprobs(engine, two_images(name)) - truth).max() < 1e-3  # Summed in other orders.
        other = image_prompt(name, [5, 6, 7], png(2, 80, 16), [8, 9], png(1, 16, 72), [3])
        assert abs(our_logprobs(engine, other) - truth).max() > 1e-2

    theirs.save_pretrained(tmp_path)
    model, other_weights = load(tower_folder(name)), load(tower_folder(name, 1, 1))
    assert model.image_fingerprint == load(tmp_path).image_fingerprint
    assert model.image_fingerprint == other_weights.with_weights(theirs.named_parameters()).image_fingerprint

    with small_engine(tower_folder(name), dtype="int16") as engine:
        error = abs(our_logprobs(engine, two_images(name)) - truth).mean()
    assert 0 < error < abs(their_logprobs(theirs.bfloat16(), name) - truth).mean()


@pytest.mark.parametrize(
    ("name", "targets"),
    [("idefics3", ["q_proj", "proj", "patch_embedding"]), ("qwen3_vl", ["qkv", "proj", "pos_embed"])],
)
def test_pefts_adapter_of_a_tower_agrees_with_peft(name, targets, tmp_path):
    torch.manual_seed(0)
    base = stock(tower_folder(name))
    unadapted = their_logprobs(base, name)
    theirs = get_peft_model(base, LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    theirs.save_pretrained(tmp_path, save_embedding_layers=False)
    with small_engine(tmp_path, dtype="float32") as engine:
        ours = our_logprobs(engine, two_images(name))
    assert abs(ours - their_logprobs(theirs, name)).max() < 1e-3 < abs(ours - unadapted).max()


def test_the_first_checkpoints_of_qwen3_vl_moe_hold_their_experts_transposed(tmp_path):
    write_tower(tmp_path, "qwen3_vl_moe")
    tensors = load_file(tmp_path / "model.safetensors")
    experts = {name: tensor.swapaxes(1, 2).copy() for name, tensor in tensors.items() if ".experts." in name}
    save_file(tensors | experts, tmp_path / "model.safetensors")
    assert experts
    assert load(tmp_path).fingerprint == load(tower_folder("qwen3_vl_moe")).fingerprint


@pytest.mark.parametrize(
    ("change", "named"),
    [({"hidden_act": "relu"}, "hidden_act"), ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type")],
)
def test_a_tower_that_is_not_implemented_is_refused_only_for_images(tmp_path, change, named):
    config = tower_config("qwen3_5")
    config["vision_config"] |= change
    write_tower(tmp_path, "qwen3_5")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with small_engine(tmp_path) as engine:
        assert (
            engine.generate([5, 6], seeded(max_tokens=2))[0].weight_versions[0].fingerprint
            == load(tower_folder("qwen3_5")).fingerprint
        )
        with pytest.raises(RequestError, match=f"{named}.*--upstream"):
            engine.generate(two_images("qwen3_5"))


def test_an_update_cannot_change_the_towers_settings():
    config, changed = ModelConfig.from_dict(tower_config("qwen3_vl")), tower_config("qwen3_vl")
    config.check_same(ModelConfig.from_dict(changed["text_config"]), "the text model")
    changed["text_config"]["rope_parameters"]["mrope_section"] = [6, 1, 1]
    with pytest.raises(ModelError, match="decoder_rope_axes"):
        config.check_same(ModelConfig.from_dict(changed), "the update")


def test_the_real_smolvlm_agrees_with_transformers_from_messages_on(tmp_path):
    skip_if_smolvlm_needs_torchvision()
    folder = smolvlm_folder(tmp_path, weights=True, do_image_splitting=False)
    content = [{"type": "image", "image": picture()}, {"type": "text", "text": "What is this?"}]
    messages = [{"role": "user", "content": content}]
    params = seeded(max_tokens=4)

    async def streamed():
        return Sample.gather([piece async for piece in engine.astream(messages, params)])

    with Engine(folder, dtype="float32", threads=2, image_limits=ImageLimits(max_images=1)) as engine:
        with pytest.raises(RequestError, match="limit is 1"):
            engine.generate([{"role": "user", "content": 2 * content}], params)
        (sample,) = engine.generate(messages, params)
        for (again,) in (asyncio.run(engine.agenerate(messages, params)), asyncio.run(streamed())):
            assert (bits(again), again.prompt_images) == (bits(sample), sample.prompt_images)
        ours = our_logprobs(engine, Prompt(sample.prompt_token_ids, sample.prompt_images), sample.token_ids)

    inputs = AutoProcessor.from_pretrained(folder, backend="pil").apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    assert inputs["input_ids"].tolist() == [list(sample.prompt_token_ids)]
    ids = torch.tensor([[*sample.prompt_token_ids, *sample.token_ids[:-1]]])
    with torch.inference_mode():
        truth = (
            stock(folder)(input_ids=ids, pixel_values=inputs["pixel_values"]).logits[0, -4:].log_softmax(-1)
        )
    print(f"The largest difference in a logprob is {abs(ours - truth).max():.1e}.")
    assert abs(ours - truth).max() < 1e-3
