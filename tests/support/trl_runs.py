"""Short runs of TRL's trainers."""

from contextlib import contextmanager

import torch
import trl
from datasets import Dataset
from torch.nn.utils import parameters_to_vector
from transformers import TrainerCallback

from trueroll import Engine
from trueroll.train import GRPOTrainer, RLOOTrainer

PROMPTS = ["Hi", "Name a colour that you like.", "Count to 3.", "Why?"]
DATA = Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in PROMPTS])


@contextmanager
def building(tiny_chat_model, tmp_path, monkeypatch):
    """Yields a function that gives a trainer, and the completions that it will reward."""
    monkeypatch.setenv("CI", "1")  # TRL then sends no usage report.
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    trainers = []

    def build(config=(), model=tiny_chat_model, kind=GRPOTrainer, data=DATA, reward=None, **options):
        seen = []

        def even(completion_ids, **_):
            seen.append(completion_ids)
            return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]

        settings = {
            "use_cpu": True,
            "max_steps": 3,
            "per_device_train_batch_size": 4,
            "num_generations": 2,
            "max_completion_length": 6,
            "learning_rate": 1e-2,
            "temperature": 0.8,
            "top_k": 50,
            "top_p": 0.9,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        args = (trl.RLOOConfig if issubclass(kind, RLOOTrainer) else trl.GRPOConfig)(
            tmp_path, **settings | dict(config)
        )
        trainers.append(kind(model, reward or even, args, data, **options))
        return trainers[-1], seen

    yield build
    for trainer in trainers:
        if isinstance(trainer.engine, Engine):
            trainer.engine.close()


def by_place(completions, **_):
    """A reward under which no group's samples are all alike."""
    return [place % 3 for place in range(len(completions))]


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def train_exactly(trainer, checks=3):
    before = trainer.engine.info.fingerprint
    trainer.train()
    assert logged(trainer, "trueroll/exact_fraction") == [1] * checks
    assert all(norm > 0 for norm in logged(trainer, "grad_norm"))
    assert trainer.engine.info.fingerprint != before


class GradientCheck(TrainerCallback):
    """Also takes TRL's loss on each of TRL's own micro-batches, in a pass of its own.

    `gaps` has each step's distance between that gradient and the trainer's, as a share of its norm.
    """

    def __init__(self, trainer):
        self.gaps, self._expected = [], 0
        self._parameters = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
        compute_loss = trainer.compute_loss

        def both(model, inputs, **options):
            loss = trainer._micro_batch_loss(model, inputs)
            if not trainer.loss_is_scaled_for_ga:
                loss = loss / trainer.current_gradient_accumulation_steps
            self._expected += parameters_to_vector(torch.autograd.grad(loss, self._parameters))
            return compute_loss(model, inputs, **options)

        trainer.compute_loss = both
        trainer._has_own_loss = lambda: False  # Replacing `compute_loss` would turn the regrouping off.
        trainer.add_callback(self)

    def on_pre_optimizer_step(self, *_, **__):
        found = parameters_to_vector(parameter.grad for parameter in self._parameters)
        self.gaps.append(float((found - self._expected).norm() / self._expected.norm().clamp(min=1e-30)))
        self._expected = 0
