"""Trains on the TextArena games that `trueroll collect` plays."""

from datasets import Dataset
from trl import GRPOConfig

from trueroll.collect.text_arena import Game
from trueroll.train import GRPOTrainer

tasks = Dataset.from_json("examples/games.jsonl")
config = GRPOConfig("trained", max_steps=2, max_completion_length=24, logging_steps=1, use_cpu=True)
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRPOTrainer(model, args=config, train_dataset=tasks, env=Game, max_turns=4).train()
