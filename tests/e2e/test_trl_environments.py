"""One environment, in `collect_rollouts` and in GRPOTrainer."""

import asyncio
from dataclasses import replace

import pytest
from datasets import Dataset
from transformers import AutoTokenizer

from tests.support.collecting import read_jsonl, write_jsonl
from tests.support.commands import run_main
from tests.support.served import serving
from tests.support.trl_runs import building, logged, train_exactly
from trueroll import Engine
from trueroll.collect import Environment, FailedRolloutsError, collect_rollouts
from trueroll.core import RequestError
from trueroll.train import GRPOTrainer

TASKS = [{"word": word, "turns": 1 + place % 3} for place, word in enumerate(["red", "tan", "sky", "sea"])]
SETTINGS = {"n": 2, "seed": 3, "max_tokens": 4, "top_k": 20}


class Echo(Environment):
    takes_cut_replies = True

    def reset(self):
        assert TASKS[self.task["_ng_task_index"]]["word"] == self.task["word"]
        return f"Say {self.task['word']}."

    def step(self, messages):
        return "Again." if len(messages) < 2 * self.task["turns"] else None

    def reward(self, messages):
        return sum(messages[-1]["content"].encode()) / 1000


class Broken(Echo):
    def step(self, messages):
        if self.task["word"] == "tan":
            raise RequestError("It broke.")


@pytest.fixture
def build(tiny_chat_model, tmp_path, monkeypatch):
    with building(tiny_chat_model, tmp_path, monkeypatch) as build:
        yield lambda *config, **options: build(*config, data=Dataset.from_list(TASKS), **options)[0]


@pytest.fixture(scope="module")
def engine(tiny_chat_model):
    with Engine(tiny_chat_model, threads=1) as engine:
        yield engine


def tokens(rollouts):
    return [[(t.prompt_token_ids, t.token_ids, t.logprobs) for t in each.turns] for each in rollouts]


def test_the_call_gives_the_commands_rows_on_an_engine_or_a_url(engine, tiny_chat_model, tmp_path, capsys):
    flags = ("-n", 2, "--seed", 3, "--max-tokens", 4, "--top-k", 20, "--env", f"{__name__}:Echo")
    tasks, out = write_jsonl(tmp_path / "tasks.jsonl", TASKS), tmp_path / "out.jsonl"
    assert run_main(capsys, "collect", tasks, "--model", tiny_chat_model, "--out", out, *flags)[0] == 0
    rollouts = collect_rollouts(TASKS, engine, env=Echo, **SETTINGS)
    assert [rollout.row for rollout in rollouts] == read_jsonl(out)
    assert [len(rollout.turns) for rollout in rollouts] == [1, 1, 2, 2, 3, 3, 1, 1]
    with serving(engine, engine.tokenizer) as server:
        assert tokens(collect_rollouts(tasks, server.url, env=Echo, **SETTINGS)) == tokens(rollouts)


def test_the_call_takes_a_function_and_runs_in_a_notebooks_event_loop(engine):
    async def cell():
        tasks = Dataset.from_list([{"prompt": "Hi", "bonus": 2}, {"prompt": "Ho", "bonus": 5}])
        return collect_rollouts(tasks, engine, reward=lambda reply, task: task["bonus"], **SETTINGS)

    assert [rollout.reward for rollout in asyncio.run(cell())] == [2, 2, 5, 5]


def test_a_failure_is_raised_with_the_other_rollouts_and_the_file_resumes(engine, tmp_path, monkeypatch):
    options = SETTINGS | {"env": Broken, "out": tmp_path / "out.jsonl"}
    with pytest.raises(FailedRolloutsError, match=r"2 of 8 .* It broke") as raised:
        collect_rollouts(TASKS, engine, **options)
    assert len(raised.value.rollouts) == 6
    monkeypatch.setattr(Broken, "step", Echo.step)
    resumed = collect_rollouts(TASKS, engine, resume=True, **options)
    assert [rollout.task_index for rollout in resumed] == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_token": 3}, TypeError, "unexpected keyword argument 'max_token'"),
        ({"max_turns": 0}, RequestError, "max_turns"),
        ({"env": Echo({})}, RequestError, "must be a subclass"),
        ({"engine": "gpt2"}, RequestError, "an Engine, or a server's"),
        ({"resume": True}, RequestError, "`out`"),
    ],
)
def test_the_call_refuses_bad_arguments(engine, options, error, message):
    with pytest.raises(error, match=message):
        collect_rollouts(**{"tasks": [{"prompt": "Hi"}], "engine": engine} | options)


def test_the_trainer_is_exact_on_an_environment_and_adds_its_reward(build):
    seen = []

    def own(prompts, completions, word, turns, **_):
        assert prompts == [[{"role": "user", "content": f"Say {each}."}] for each in word]
        assert [len(messages) for messages in completions] == [2 * count - 1 for count in turns]
        seen.append(sum(Echo.reward(None, messages) for messages in completions) / len(completions))
        return [1] * len(prompts)

    trainer = build({"reward_weights": [2], "repetition_penalty": 1.2}, reward=own, env=Echo)
    train_exactly(trainer)
    assert logged(trainer, "rewards/environment/mean") == pytest.approx(seen)
    assert logged(trainer, "reward") == pytest.approx([2 + mean for mean in seen])
    assert logged(trainer, "clip_ratio/region_mean") == [0, 0, 0]


def test_a_rollout_that_the_environment_could_not_score_has_no_advantage(build):
    class Flaky(Echo):
        def reward(self, messages):
            return {"reward": 5, "mask_sample": self.task["_ng_rollout_index"] == 0}

    trainer = build({"max_steps": 1}, reward=lambda prompts, **_: [1] * len(prompts), env=Flaky, max_turns=1)
    trainer.train()
    assert logged(trainer, "reward") == [6]
    assert list(trainer._logs["advantages"]) == [0] * 4


def test_a_server_trains_to_the_weights_of_the_embedded_engine(build, tiny_chat_model):
    config = {"max_steps": 2, "num_iterations": 2}
    embedded = build(config, env=Echo, max_turns=2)
    embedded.train()
    with Engine(tiny_chat_model, threads=1) as engine, serving(engine) as server:
        config |= {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}
        build(config, env=Echo, max_turns=2).train()
        assert engine.info.fingerprint == embedded.engine.info.fingerprint


def test_a_rollout_is_the_same_however_the_ranks_divide_a_group(build):
    trainer = build(env=Echo)
    rows = [trainer.train_dataset[index] for index in (1, 1, 1, 1, 1, 1)]

    def play(start, stop):
        options = {"first_place": start, "group_size": 3, "seed": 7, "template_variables": {}}
        params = replace(trainer.sampling_params, max_tokens=3)
        played = trainer._environment.play(rows[start:stop], trainer._sampler, params, **options)
        return [tuple(tuple(reply.sample.token_ids) for reply in each.replies) for each in played]

    assert play(0, 6) == play(0, 2) + play(2, 4) + play(4, 6)
    assert len(set(play(0, 6))) == 6


def test_a_failed_rollout_stops_the_training(build):
    with pytest.raises(RequestError, match="It broke"):
        build(env=Broken).train()


def test_the_trainer_refuses_what_it_would_otherwise_ignore(build, tiny_chat_model):
    class Unscored(Echo):
        reward = Environment.reward

    tokenizer = AutoTokenizer.from_pretrained(tiny_chat_model)
    trainer = build(env=Unscored, processing_class=tokenizer)
    with pytest.raises(RequestError, match="Nothing scores task"):
        GRPOTrainer(
            trainer.model, None, trainer.args, trainer.train_dataset, engine=trainer.engine, env=Unscored
        ).train()
    tokenizer.chat_template = "{{ messages }}"
    with pytest.raises(RequestError, match="another chat template"):
        build(env=Echo, processing_class=tokenizer)
    with pytest.raises(RequestError, match="as `env`"):
        build(environment_factory=Echo)
