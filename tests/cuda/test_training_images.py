"""With images too, a policy on a GPU has the CPU engine's logprobs and the CPU policy's gradients."""

from dataclasses import replace

import pytest

from tests.cuda.test_training import assert_near_the_cpus, gpu_policy, gradients
from tests.support.engines import small_engine
from tests.support.images import png
from tests.support.towers import image_prompt, tower_folder
from tests.support.training import SETTINGS, load_with_tower, same_bits, with_lora
from trueroll.train import ExactPolicy, RolloutBatch

PARAMS = replace(SETTINGS["whole"], max_tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "lora"), [("qwen3_vl", False), ("idefics3", True)])
def test_a_tower_keeps_the_cpu_engines_bits(device, name, lora):
    model = load_with_tower(tower_folder(name))
    if lora:
        model = with_lora(model, target_modules=["patch_embedding", "v_proj"], lora_alpha=1)
    on_cpu = ExactPolicy(model, threads=1)
    # The second sequence leaves the first after an image, which they share.
    prompts = [image_prompt(name, [3], png(0, 24, 16), [last, 4]) for last in (5, 6)]
    with small_engine(tower_folder(name), dtype="int16", device="cpu") as engine:
        on_cpu.sync(engine)
        batch = RolloutBatch.from_samples(engine.generate(prompts, PARAMS), PARAMS)
    wanted = gradients(on_cpu, on_cpu(batch))

    policy = gpu_policy(model, device)
    scores = policy(batch)
    assert same_bits(scores.logprobs, batch.logprobs)
    assert_near_the_cpus(gradients(policy, scores), wanted)
