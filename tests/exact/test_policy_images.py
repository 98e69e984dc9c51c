"""With images, the exact policy has the engine's bits and transformers' gradients."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support.images import png, smolvlm_folder
from tests.support.served import serving
from tests.support.towers import (
    DISTINCT_TOWERS,
    PLACEHOLDER,
    TOWERS,
    image_prompt,
    tower_folder,
    tower_processor,
    write_text_model,
    write_tower,
)
from tests.support.training import (
    LAYOUTS,
    NUCLEUS,
    gradients,
    load,
    load_with_tower,
    placed_policy,
    same_bits,
    start,
    stock_scores,
    with_lora,
)
from trueroll import Engine, Prompt
from trueroll.core import DataError, ModelError, RequestError
from trueroll.core.images import is_tower_tensor
from trueroll.devices.cpu.tensor_kernels import CpuKernels
from trueroll.models import tower
from trueroll.train import ExactPolicy, RolloutBatch

CAT, DOG, BIRD = png(0, 96, 48), png(1, 96, 48), png(2, 24, 40)  # The first two expand to the same ids.
MASKED = replace(NUCLEUS, max_tokens=3, n=2, banned_token_ids=[PLACEHOLDER])
WHOLE = replace(NUCLEUS, max_tokens=3, top_k=0, top_p=1)
# The patches' convolution, the table of positions, and matrices of the tower and of the decoder.
TARGETS = r".*(patch_embedding|\.proj|position_embedding|pos_embed|qkv|[qv]_proj|fc2|o_proj)"


def prompts(name):
    """Two differ only in their pixels, one has two images side by side, and one has none."""
    parts = [([3, 4], CAT, [5]), ([3, 4], DOG, [5]), (BIRD, CAT, [6, 7, 8], BIRD, [9]), ([3, 4, 5],)]
    return [image_prompt(name, *own) for own in parts]


def sampled(engine, name, params=MASKED, **options):
    return RolloutBatch.from_samples(engine.generate(prompts(name), params), params, **options)


def freeze_tower(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not is_tower_tensor(name))
    return model


def counting_views():
    return mock.patch.object(tower, "forward", wraps=tower.forward)


@pytest.mark.parametrize(
    ("name", "dtype", "lora"),
    [
        *((name, "int16", name not in DISTINCT_TOWERS) for name in TOWERS),
        ("idefics3", "bfloat16", True),
        ("qwen3_vl", "float32", True),
    ],
)
def test_bits_are_the_engines_before_and_after_a_step(name, dtype, lora):
    model = load_with_tower(tower_folder(name), torch.bfloat16)
    policy = placed_policy(with_lora(model, target_modules=TARGETS) if lora else model, dtype)
    # Only the tower is trained, so only a sync that carries it can keep the bits.
    trained = [p for key, p in policy.named_parameters() if p.requires_grad and is_tower_tensor(key)]
    with start(tower_folder(name), dtype) as engine:
        if lora:
            policy.sync(engine)
        before, batch = engine.info, sampled(engine, name)
        logprobs = policy(batch).logprobs
        assert same_bits(logprobs, batch.logprobs)
        logprobs.sum().backward()
        torch.optim.AdamW(trained, 1e-2).step()
        assert not same_bits(policy(batch).logprobs, batch.logprobs)
        policy.sync(engine)
        assert engine.info.fingerprint == before.fingerprint
        assert engine.info.image_fingerprint != before.image_fingerprint
        later = sampled(engine, name, WHOLE, packed=True)
    assert same_bits(policy(later).logprobs, later.logprobs)


@pytest.mark.parametrize("tuning", ["full", "lora"])
@pytest.mark.parametrize("name", DISTINCT_TOWERS)
def test_gradients_are_transformers(name, tuning):
    model = load_with_tower(tower_folder(name))
    if tuning == "lora":
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
        model = with_lora(model, target_modules=TARGETS)
    with start(tower_folder(name), "float32") as engine:
        batch = sampled(engine, name)
    scores = ExactPolicy(model, "float32", threads=1)(batch)
    with mock.patch.object(CpuKernels, "gelu", autospec=True, side_effect=CpuKernels.gelu) as recomputed:
        ours = gradients(model, scores)
    assert recomputed.called == (tuning == "lora")
    theirs = gradients(model, stock_scores(model, batch))
    # A bias on the keys shifts all of a query's scores alike, so its true gradient is 0.
    keys = [key for key in theirs if not key.endswith("k_proj.bias")]
    errors = {key: float((ours[key] - theirs[key]).norm() / theirs[key].norm()) for key in keys}
    # float32's rounding, amplified by two stacks of layers. A missing term gives errors near 1.
    assert any(map(is_tower_tensor, errors)) and max(errors.values()) < 1e-3, errors


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl"])
def test_a_group_shares_its_images_rows_and_tower_pass_and_two_images_share_neither(name):
    policy = ExactPolicy(load_with_tower(tower_folder(name)), threads=1)
    params, (cat, dog, *_) = replace(MASKED, n=4, max_tokens=1), prompts(name)
    with start(tower_folder(name)) as engine:
        batch = RolloutBatch.from_samples(engine.generate([cat, dog], params), params)
    with (
        counting_views() as passes,
        mock.patch.object(CpuKernels, "attention", autospec=True, side_effect=CpuKernels.attention) as trees,
    ):
        assert same_bits(policy(batch).logprobs, batch.logprobs)
    assert passes.call_count == 2 * (3 if name == "idefics3" else 1)
    shared = cat.token_ids.index(PLACEHOLDER)
    assert len(trees.call_args.args[2]) == 2 * len(cat.token_ids) - shared


def test_a_frozen_tower_runs_once_and_without_a_graph_until_its_weights_change():
    name = "qwen3_vl"
    policy = ExactPolicy(freeze_tower(load_with_tower(tower_folder(name))), threads=1)
    with start(tower_folder(name)) as engine, counting_views() as passes:
        batch = sampled(engine, name)
        passes.reset_mock()
        with torch.inference_mode():
            policy(batch)
        logprobs = policy(batch).logprobs
        logprobs.sum().backward()
        assert same_bits(logprobs, batch.logprobs) and passes.call_count == 3
        assert all((p.grad is None) == is_tower_tensor(key) for key, p in policy.named_parameters())

        policy.model.model.visual.blocks[1].norm1.bias.data[0] += 1
        policy.sync(engine)
        later = sampled(engine, name)
    assert same_bits(policy(later).logprobs, later.logprobs)


@pytest.mark.parametrize("name", DISTINCT_TOWERS)
def test_a_trainers_own_tensors_give_the_same_bits_in_every_layout(name):
    policy = ExactPolicy(load_with_tower(tower_folder(name)), threads=1)
    with start(tower_folder(name)) as engine:
        samples = engine.generate(prompts(name), WHOLE)
    pixels = RolloutBatch.from_samples(samples, WHOLE).model_inputs(policy.model)
    pixels = {key: value for key, value in pixels.items() if key.startswith(("pixel", "image"))}
    for layout in LAYOUTS.values():
        batch = RolloutBatch.from_samples(samples, WHOLE, **layout)
        tensors = {"position_ids": batch.position_ids, "temperature": WHOLE.temperature, **pixels}
        scores = policy.score(batch.input_ids, batch.attention_mask, loss_mask=batch.loss_mask, **tensors)
        assert same_bits(scores.logprobs, batch.logprobs)
    everywhere = policy.score(batch.input_ids, **tensors).logprobs
    assert same_bits(everywhere[batch.loss_mask], batch.logprobs[batch.loss_mask])
    assert everywhere.isfinite().all() and not everywhere[batch.input_ids == PLACEHOLDER].any()


def test_a_loss_mask_may_end_before_an_image():
    name = "qwen3_vl"
    policy = ExactPolicy(load_with_tower(tower_folder(name)), threads=1)
    prompt = image_prompt(name, [3], BIRD, [4, 5], CAT, [6])
    arrays = policy_inputs(name, prompt)
    everywhere = policy.score(**arrays).logprobs
    early = arrays["input_ids"] == 5
    with counting_views() as passes:
        assert same_bits(policy.score(**arrays, loss_mask=early).logprobs[early], everywhere[early])
    assert passes.call_count == 1


def policy_inputs(name, prompt):
    arrays = tower_processor(name).model_inputs([prompt])
    pixels = {key: torch.from_numpy(array) for key, array in arrays.items() if key != "mm_token_type_ids"}
    return {"input_ids": torch.tensor([prompt.token_ids]), **pixels}


@pytest.mark.parametrize(
    ("name", "key", "spoil", "error"),
    [
        ("qwen3_vl", "input_ids", lambda ids: ids[:, 3:], "72 features, and input_ids hold 71"),
        ("qwen3_vl", "input_ids", lambda ids: ids.roll(5, 1), "72 placeholders in a row"),
        ("qwen3_vl", "pixel_values", torch.Tensor.bfloat16, "in float32"),
        ("qwen3_vl", "pixel_values", lambda _: None, "pixel_values is a NoneType"),
        ("qwen3_vl", "image_grid_thw", lambda _: None, r"shape \[images, 3\]"),
        ("qwen3_vl", "image_grid_thw", lambda _: torch.tensor([[2, 12, 12]]), "as still images"),
        ("idefics3", "pixel_attention_mask", torch.Tensor.tril, "hides a part of a tile"),
        (
            "idefics3",
            "loss_mask",
            lambda _: torch.arange(len(prompts("idefics3")[0][0]))[None] > 0,
            "placeholder",
        ),
    ],
)
def test_tensors_that_do_not_fit_are_refused(name, key, spoil, error):
    policy = ExactPolicy(load_with_tower(tower_folder(name)), threads=1)
    inputs = policy_inputs(name, prompts(name)[0])
    with pytest.raises(RequestError, match=error):
        policy.score(**inputs | {key: spoil(inputs.get(key))})


def test_other_pixels_than_the_samplers_are_refused(tmp_path):
    name = "qwen3_vl"
    edit_json(Path(write_tower(tmp_path, name), "preprocessor_config.json"), image_mean=[0.4] * 3)
    with start(tower_folder(name)) as engine:
        batch = sampled(engine, name)
    with pytest.raises(DataError, match="resized to other pixels"):
        ExactPolicy(load_with_tower(tmp_path), threads=1)(batch)


def edit_json(path, section=None, **values):
    settings = json.loads(path.read_text())
    (settings[section] if section else settings).update(values)
    path.write_text(json.dumps(settings))


def test_a_text_model_and_a_whole_one_update_each_others_engines(tmp_path):
    name = "qwen3_5"
    text_folder = write_text_model(tmp_path, name)
    text_policy = ExactPolicy(load(text_folder), threads=1)
    whole_policy = ExactPolicy(with_lora(load_with_tower(tower_folder(name))), threads=1)
    with start(tower_folder(name, seed=1)) as engine:
        text_policy.sync(engine)
        batch = sampled(engine, name)
    with pytest.raises(RequestError, match="Qwen3_5ForCausalLM has no vision tower"):
        text_policy(batch)
    kept_tower = ExactPolicy(load_with_tower(tower_folder(name)), threads=1)
    assert same_bits(kept_tower(batch).logprobs, batch.logprobs)
    with start(text_folder) as engine:
        whole_policy.sync(engine)
        batch = RolloutBatch.from_samples(engine.generate([3, 4, 5], MASKED), MASKED)
    assert same_bits(whole_policy(batch).logprobs, batch.logprobs)


def test_a_server_gets_the_tower_and_must_give_it_the_same_fingerprint(tmp_path):
    name = "idefics3"
    model = load_with_tower(tower_folder(name))
    policy = ExactPolicy(with_lora(model, target_modules=TARGETS, modules_to_save=["connector"]), threads=1)
    for key, parameter in policy.named_parameters():
        if "modules_to_save" in key:
            parameter.data *= 2
    shapes = {key: tuple(tensor.shape) for key, tensor in policy.merged_weights().items()}
    assert shapes["model.vision_model.embeddings.patch_embedding.weight"] == (40, 3, 4, 4)
    with start(tower_folder(name)) as engine, serving(engine) as server:
        policy.sync(server.url)
        batch = sampled(engine, name)
    assert same_bits(policy(batch).logprobs, batch.logprobs)
    torch.testing.assert_close(stock_scores(policy.model, batch).logprobs, batch.logprobs, atol=0.1, rtol=0)

    edit_json(Path(write_tower(tmp_path, name), "config.json"), "vision_config", num_attention_heads=4)
    with (
        start(tmp_path) as engine,
        serving(engine) as server,
        pytest.raises(ModelError, match="other settings"),
    ):
        policy.sync(server.url)


@pytest.mark.slow
def test_a_lora_step_on_smolvlm_has_a_ratio_of_exactly_one(tmp_path):
    folder = smolvlm_folder(tmp_path, weights=True, do_image_splitting=False)
    torch.manual_seed(0)
    adapter = LoraConfig(target_modules=["q_proj", "v_proj"])  # These match in the tower too.
    policy = ExactPolicy(get_peft_model(load_with_tower(folder, torch.bfloat16), adapter))
    question = [{"type": "image", "image": CAT.data}, {"type": "text", "text": "What is this?"}]
    params = replace(NUCLEUS, n=2, max_tokens=4)
    with Engine(folder) as engine:
        tower_before = engine.model.tower.fingerprint
        samples = engine.generate([{"role": "user", "content": question}], params)
        batch = RolloutBatch.from_samples(samples, params)
        logprobs = policy(batch).logprobs
        assert same_bits(logprobs, batch.logprobs)
        (logprobs - batch.logprobs).exp().sum().backward()
        torch.optim.AdamW([p for p in policy.parameters() if p.requires_grad], 1e-3).step()
        policy.sync(engine)
        assert engine.model.tower.fingerprint != tower_before
        samples = engine.generate(Prompt(samples[0].prompt_token_ids, samples[0].prompt_images), params)
    later = RolloutBatch.from_samples(samples, params)
    with torch.no_grad():
        assert same_bits(policy(later).logprobs, later.logprobs)
