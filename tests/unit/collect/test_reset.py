"""Environments that write the first messages, and that take a reply that was cut."""

import pytest

from tests.support.collecting import call, speaking, tokenizer
from trueroll.collect import Environment
from trueroll.rollouts import read_rollouts


class Dealer(Environment):
    def start(self):
        self.card = f"{self.task['suit']} {self.task['_ng_rollout_index']}"

    def reset(self):
        return f"You hold {self.card}."

    def reward(self, messages):
        return len(messages)


def prompts(path):
    return [tokenizer().decode(rollout.turns[0].prompt_token_ids) for rollout in read_rollouts(path)]


def test_reset_writes_each_rollouts_first_message_after_any_of_the_tasks_own(collect, env):
    tasks = [{"suit": "hearts"}, {"suit": "clubs", "prompt": [{"role": "system", "content": "Bid."}]}]
    ran = collect(tasks, speaking(lambda *_: "Pass."), *env(Dealer), "-n", 2)
    assert "prompts from 'prompt' (1), no prompt in 1" in ran.err
    inputs = [[item["content"] for item in row["responses_create_params"]["input"]] for row in ran.rows]
    assert inputs == [
        ["You hold hearts 0."],
        ["You hold hearts 1."],
        ["Bid.", "You hold clubs 0."],
        ["Bid.", "You hold clubs 1."],
    ]
    assert all(said[-1] in prompt for said, prompt in zip(inputs, prompts(ran.path), strict=True))
    assert [row["reward"] for row in ran.rows] == [2, 2, 3, 3]
    # As tasks, these rows do not hold the environment's messages, which it would otherwise repeat.
    again = collect(ran.path, speaking(lambda *_: "Pass."), *env(Dealer), "-n", 2, out="again.jsonl")
    assert prompts(again.path) == prompts(ran.path)


def test_a_csv_file_needs_no_prompt_and_a_question_can_be_left_to_the_environment(collect, env, tmp_path):
    (tasks := tmp_path / "tasks.csv").write_text("suit,question\nproblem,Secret?\n")
    ran = collect(tasks, speaking(lambda *_: "Pass."), *env(Dealer), "--prompt-column", "none")
    [prompt] = prompts(ran.path)
    assert "You hold problem 0." in prompt
    assert "Secret?" not in prompt


def test_a_task_that_nothing_gives_a_prompt_is_refused(collect, env):
    class Silent(Environment):
        def reset(self):
            pass

    assert "it has no value for" in collect([{"suit": "hearts"}], None, *env(Environment)).err
    ran = collect([{"suit": "hearts"}], speaking(lambda *_: "Pass."), *env(Silent))
    assert (ran.code, len(ran.failures)) == (1, 1)
    assert "reset wrote none" in ran.failures[0]["_ng_failure_message"]


class Counter(Environment):
    resets = 0

    def reset(self):
        self.resets += 1
        return "Cleared."

    def reward(self, messages):
        return self.resets


class DeclaresReset(Counter):
    tools = ({"name": "reset"},)


class CallsAnyTool(Counter):
    def call(self, name, arguments):
        return getattr(self, name)()


@pytest.mark.parametrize(("kind", "tools"), [(DeclaresReset, []), (CallsAnyTool, [{"name": "reset"}])])
def test_a_declared_tool_named_reset_stays_a_tool(collect, env, kind, tools):
    backend = speaking(lambda prompt, _: "Done." if "Cleared." in prompt else call("reset", "{}"))
    ran = collect([{"prompt": "Clear it.", "tools": tools}], backend, *env(kind), template="qwen2_5")
    [rollout] = read_rollouts(ran.path)
    assert (len(rollout.input), len(rollout.turns), rollout.reward) == (1, 2, 1)


class StartsByResetting(Counter):
    def start(self):
        self.reset()


class Board:
    def reset(self):
        pass

    def start_over(self):
        self.reset()


class HidesReset(Environment, Board):
    pass


@pytest.mark.parametrize(
    ("kind", "tools", "words"),
    [
        (StartsByResetting, [], "calls self.reset() itself"),
        (HidesReset, [], "hides that of Board"),
        (CallsAnyTool, [{"name": "reset"}], "only some tasks declare"),
    ],
)
def test_a_helper_named_reset_is_refused_before_any_rollout(collect, env, kind, tools, words):
    ran = collect([{"prompt": "Hi", "tools": tools}, {"prompt": "Ho"}], None, *env(kind))
    assert ran.code == 2
    assert words in ran.err
    assert "remove that row" not in ran.err


def test_a_reset_that_writes_the_whole_prompt_may_be_called_by_its_class_too(collect, env):
    ran = collect([{"level": 1}], speaking(lambda *_: "Hi."), *env(StartsByResetting))
    assert [row["reward"] for row in ran.rows] == [2]


def test_a_reset_that_needs_arguments_is_the_classs_own(collect, env):
    class Own(Environment):
        def reset(self, level):
            raise AssertionError

    assert collect([{"prompt": "Hi"}], speaking(lambda *_: "Hi."), *env(Own)).code == 0


@pytest.mark.parametrize(("takes", "turns", "steps"), [(False, 1, 0), (True, 3, 3)])
def test_an_environment_may_take_a_reply_that_was_cut(collect, env, takes, turns, steps):
    class Patient(Environment):
        takes_cut_replies, steps = takes, 0

        def step(self, messages):
            self.steps += 1
            return "Go on." if self.steps < 3 else None

        def reward(self, messages):
            return self.steps

    ran = collect([{"prompt": "Hi"}], speaking(lambda *_: "word " * 9), *env(Patient), "--max-tokens", 3)
    [rollout] = read_rollouts(ran.path)
    assert (len(rollout.turns), rollout.reward, rollout.breaks) == (turns, steps, [])
    assert rollout.row["trueroll"]["end"] == "length"
