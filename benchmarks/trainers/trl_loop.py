"""TRL's GRPOTrainer, ours or the stock one, under the same settings."""

import json
import random
import sys
import tempfile
from types import SimpleNamespace

import trl
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from turns import LEARNING_RATE, TOP_K, TOP_P, Turns

import trueroll.train

_MOST_STEPS = 50


class TakingTurns(TrainerCallback):
    def __init__(self, turns):
        self.turns = turns

    def on_step_begin(self, *_, **__):
        self.turns.begin()

    def on_step_end(self, *_, **__):
        self.turns.end()


def prompts(load):
    """Words that are one token each, so that a prompt has the workload's length."""
    tokenizer, rng = AutoTokenizer.from_pretrained(load.model), random.Random(0)
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    words = [text for text in texts if text[0] == " " and text[1:].isascii() and text[1:].isalpha()]
    return ["".join(rng.choices(words, k=load.length)) for _ in range(_MOST_STEPS * load.prompts)]


def main(folder):
    load, turns = SimpleNamespace(**json.loads(sys.argv[1])), Turns()

    def reward(completion_ids, **_):
        assert all(len(ids) == load.new for ids in completion_ids), "a sample is short"
        return [sum(token % 2 for token in ids) for ids in completion_ids]

    config = trl.GRPOConfig(
        folder,
        use_cpu=True,
        max_steps=_MOST_STEPS,
        per_device_train_batch_size=load.n,
        gradient_accumulation_steps=load.prompts,
        num_generations=load.n,
        max_completion_length=load.new,
        generation_kwargs={"min_new_tokens": load.new},
        top_k=TOP_K,
        top_p=TOP_P,
        learning_rate=LEARNING_RATE,
        bf16=load.precision == "bfloat16",
        gradient_checkpointing=load.checkpointing,
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        report_to="none",
    )
    trainer = trueroll.train.GRPOTrainer if load.exact else trl.GRPOTrainer
    data = Dataset.from_dict({"prompt": prompts(load)})
    trainer(load.model, reward, config, data, callbacks=[TakingTurns(turns)]).train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
