"""TRL's trainers on datasets with images."""

import json
import os

import pytest
import torch
import trl
from accelerate.utils import gather_object
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoConfig, AutoProcessor, AutoTokenizer

from tests.support.chat_models import write_tokenizer
from tests.support.images import picture, png
from tests.support.served import serving
from tests.support.towers import tower_config
from tests.support.trl_runs import building, by_place, logged, train_exactly
from tests.support.versions import skip_if_smolvlm_needs_torchvision
from tests.support.vision_models import save_random, write_tiny_smolvlm
from trueroll import Engine, Prompt
from trueroll.collect import Environment
from trueroll.core import DataError, RequestError
from trueroll.train import GRPOTrainer, RLOOTrainer

QUESTION = [{"role": "user", "content": "What is this?"}]
# The first two have the same ids.
IMAGES = [[picture(0)], [picture(1)], [picture(2, 20, 40), picture(0)], []]
DATA = Dataset.from_dict({"prompt": [QUESTION] * 4, "images": IMAGES})
TWO_STEPS = {"max_steps": 2, "max_completion_length": 3}


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    skip_if_smolvlm_needs_torchvision()
    return write_tiny_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("qwen"), "qwen3_vl", vision=True, pad_token="</s>")
    settings = tower_config("qwen3_vl") | {
        key: value for key, value in json.loads((folder / "config.json").read_text()).items() if "_id" in key
    }
    settings["text_config"]["vocab_size"] = len(AutoTokenizer.from_pretrained(folder))
    settings["vision_config"]["patch_size"] = 16
    return save_random(folder, AutoConfig.for_model(**settings))


@pytest.fixture
def build(smolvlm, tmp_path, monkeypatch):
    with building(smolvlm, tmp_path, monkeypatch) as build:

        def with_images(config=(), data=DATA, **options):
            return build(TWO_STEPS | dict(config), data=data, reward=by_place, **options)[0]

        yield with_images


@pytest.mark.parametrize(("kind", "lora"), [(GRPOTrainer, False), (RLOOTrainer, True)], ids=["grpo", "rloo"])
def test_every_step_is_exact_and_trains_the_tower(build, kind, lora):
    adapter = LoraConfig(target_modules="all-linear") if lora else None
    trainer = build({"beta": 0.1}, kind=kind, peft_config=adapter)
    before = trainer.engine.model.tower.fingerprint
    train_exactly(trainer, checks=2)
    assert trainer.engine.model.tower.fingerprint != before
    assert len(trainer._logs["images"]) == 4


def train_on_rank(rank, folder, output):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    torch.distributed.init_process_group("gloo", f"file://{output}/store", rank=rank, world_size=2)
    config = TWO_STEPS | {"per_device_train_batch_size": 2, "shuffle_dataset": False, "ddp_backend": "gloo"}
    with pytest.MonkeyPatch.context() as patch, building(folder, output, patch) as build:
        trainer, _ = build(config, data=DATA, reward=by_place)
        train_exactly(trainer, checks=2)
        first, second = gather_object([trainer.engine.info.image_fingerprint])
        assert first == second
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_under_ddp_one_rank_may_have_no_image(smolvlm, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    torch.multiprocessing.spawn(train_on_rank, (smolvlm, tmp_path), 2)


def test_a_tokenizers_short_ids_are_expanded_and_a_server_samples_them(build, qwen):
    """Qwen's processor needs torchvision, and its tokenizer does not."""
    with Engine(qwen, threads=1) as engine, serving(engine) as server:
        config = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}
        trainer = build(config, model=qwen, processing_class=AutoTokenizer.from_pretrained(qwen))
        before = engine.model.tower.fingerprint
        trainer.train()
        assert logged(trainer, "trueroll/exact_fraction") == [1, 1]
        assert engine.model.tower.fingerprint != before


def test_a_pass_holds_one_images_group_and_not_another_image_with_the_same_ids(build):
    config = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 6, "num_generations": 4}
    data = Dataset.from_dict({"prompt": [QUESTION] * 3, "image": [picture(seed) for seed in range(3)]})
    trainer, passes = build(config | {"max_steps": 1}, data=data), []
    trainer.policy.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].images))
    trainer.train()
    assert [(len(images), len(set(images))) for images in passes] == [(4, 1)] * 3


def test_a_rollout_func_may_show_an_image_in_a_later_turn_but_not_swap_one(build):
    def rollout(prompts, trainer):
        firsts = trainer.sample(prompts)
        return trainer.rollout_output(list(zip(firsts, trainer.sample([*map(follow, firsts)]), strict=True)))

    def follow(first):
        ids = (*first.prompt_token_ids, *first.token_ids)
        added = trainer.engine.tokenizer.expand([placeholder, 7], [png(5)], len(ids))
        return Prompt((*ids, *added.token_ids), (*first.prompt_images, *added.images))

    trainer = build(rollout_func=rollout)
    placeholder = trainer.engine.info.placeholder_ids[0]
    train_exactly(trainer, checks=2)

    (first,) = trainer.sample([trainer.engine.tokenizer.expand([5, placeholder], [png(0)])])
    ids, (span, added) = follow(first)
    (second,) = trainer.sample([Prompt(ids, (span._replace(image=png(1), pixels_digest=None), added))])
    with pytest.raises(DataError, match="ids and images of the turn before"):
        trainer.rollout_output([[first, second]])


def test_a_tool_may_return_an_image(build, smolvlm, monkeypatch):
    def look() -> list:
        """Takes a screenshot."""
        return [{"type": "image", "image": picture(7)}, {"type": "text", "text": "Here."}]

    def parse(tokenizer, ids, **_):  # Random weights write no calls, so an even first id stands for one.
        calls = [{"type": "function", "function": {"name": "look", "arguments": {}}}]
        return {"role": "assistant", "content": "", **({} if ids[0] % 2 else {"tool_calls": calls})}

    monkeypatch.setattr("trl.trainer.grpo_trainer.parse_response", parse)
    processor = AutoProcessor.from_pretrained(smolvlm)
    template = trl.chat_template_utils.qwen3_vl_chat_template
    processor.chat_template = template.replace("<|vision_start|><|image_pad|><|vision_end|>", "<image>")
    processor.tokenizer.response_template = trl.chat_template_utils.qwen3_template
    config = {"max_completion_length": 160, "generation_kwargs": {"max_tokens": 2}}
    trainer, shown = build(config, tools=[look], processing_class=processor), []
    trainer.policy.register_forward_pre_hook(lambda _, inputs: shown.extend(map(len, inputs[0].images)))
    train_exactly(trainer, checks=2)
    assert sum(shown) > 2 * sum(map(len, IMAGES))


def test_an_environment_may_show_images_from_its_reset_on(build):
    class Screens(Environment):
        takes_cut_replies = True

        def reset(self):
            return ["The screen:", picture(3)]

        def step(self, messages):
            return picture(7)

    trainer, shown = build(env=Screens, max_turns=2), []
    trainer.policy.register_forward_pre_hook(lambda _, inputs: shown.extend(map(len, inputs[0].images)))
    train_exactly(trainer, checks=2)
    assert sorted(set(shown)) == sorted({2 + len(images) for images in IMAGES})


def test_a_processor_with_other_settings_is_refused(build, smolvlm):
    processor = AutoProcessor.from_pretrained(smolvlm, do_image_splitting=False)
    with pytest.raises(RequestError, match="processing_class gives a prompt's images other ids"):
        build(processing_class=processor).train()
