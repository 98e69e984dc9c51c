"""What a reader is shown first: an episode's main line, twins, edits, hits and cuts."""

from dataclasses import replace

import pytest

from tests.support.chat_clients import scripted_server
from tests.support.collecting import write_jsonl
from tests.support.rows import gym_row
from tests.support.turns import turn_after
from trueroll.chat import Tokenizer
from trueroll.core import WeightSpan
from trueroll.rollouts import episode_rows
from trueroll.viewer.tree import Place, Tree

LONG = "A line of text.\n" * 80
MODES = ("logprob", "messages")


@pytest.fixture(scope="module")
def server(tiny_chat_model):
    with scripted_server(Tokenizer.load(tiny_chat_model), info={"model": str(tiny_chat_model)}) as server:
        yield server


class Agent:
    def __init__(self, server, name):
        self.server, self.path = server, f"/episodes/{name}"

    def ask(self, history, text, reply, end="<|im_end|>"):
        """Returns the history with the question and its reply."""
        self.server.backend.play(reply + end, chunk=1000)
        history = [*history, {"role": "user", "content": text}]
        answer = self.server.post(f"{self.path}/v1/chat/completions", {"messages": history})
        return [*history, answer["choices"][0]["message"]]

    def rows(self):
        return self.server.post(f"{self.path}/close", {"reward": 1})["rows"]


@pytest.fixture
def agent(server, request):
    return Agent(server, request.node.name)


def system(text):
    return [{"role": "system", "content": text}]


def seeded(seed, reward, group="g"):
    turn = turn_after(None, 0)
    turn = replace(turn, params=replace(turn.params, seed=seed))
    return episode_rows([turn], episode=f"seed {seed}", reward=reward, group=group)[0]


def test_the_reply_that_replaced_the_last_one_ends_the_episode(view, agent):
    first = agent.ask([], "One", "Yes")
    for reply in ("Replaced", "Kept"):
        agent.ask(first, "Two", reply)
    page = view(agent.rows())
    assert page.all(".episode > .sampled")[-1] == "Kept<|im_end|>"
    assert page.all(".branch .sampled") == ["Replaced<|im_end|>"]


def test_a_sub_agent_is_boxed_whole_after_the_turn_that_called_it(view, agent):
    main = agent.ask(system("You are the planner."), "Plan", "Calling")
    for question in ("Search", "Search again"):
        inner = system("You are the searcher.")
        for step in range(3):
            inner = agent.ask(inner, f"{question} {step}", "Found")
        main = agent.ask(main, "Result", "Noted")
    page = view(agent.rows())
    for mode in MODES:
        page.click(f"#modes [value={mode}]")
        assert page.all(".episode > .turn, .branch > summary") == [
            "turn 0",
            "Sub-agent with turns 1, 2, 3",
            "turn 4",
            "Sub-agent with turns 5, 6, 7",
            "turn 8",
        ]
        assert "You are the planner." in page.all(".prompt")[0]
        assert ["You are the searcher." in text for text in page.all(".branch")] == [True, True]


def test_boxes_nest_only_so_deep_if_each_edit_goes_further_back():
    tree = Tree()
    for turn in range(300):
        tree.add(Place(turn, fork="edited"), [*range(300 - turn), -turn - 1], [1])

    def depth(outline):
        return 1 + max((depth(part["branch"]) for part in outline if "branch" in part), default=0)

    assert depth(tree.outline()) < 16


def test_the_words_that_an_edit_changed_are_in_sight(view, agent):
    first = agent.ask([], "One", "Yes")
    for word in ("cats", "dogs"):
        agent.ask(first, f"{LONG}I like {word}.\n{LONG}", "Fine")
    page = view(agent.rows())
    with page.sized(1400, 1600):
        assert (page.all(".changed"), page.in_sight(".changed")) == ([" cats", " dogs"], [True, True])
        page.click("#modes [value=messages]")
        assert page.all(".changed", "e.nextSibling.textContent.slice(0, 4)") == ["cats", "dogs"]
        assert page.in_sight(".changed") == [True, True]


def test_a_turn_that_was_cut_is_marked(view, agent):
    agent.ask(agent.ask([], "One", "It was a dark and", end=""), "Two", "Done")
    page = view(agent.rows())
    for mode in MODES:
        page.click(f"#modes [value={mode}]")
        assert page.all(".cut") == ["cut at the token limit"]
        assert page.all(".cut", "e.previousElementSibling.textContent")[0].endswith("dark and")


def test_a_tools_result_names_its_call(view):
    row = gym_row()
    call = {"type": "function_call", "name": "weather"}
    row["response"]["output"] = [
        *(call | {"call_id": city, "arguments": city} for city in ("Oslo", "Lima")),
        *(
            {"type": "function_call_output", "call_id": key, "output": "Rain"}
            for key in ("Lima", "Oslo", "?")
        ),
    ]
    labels = view([row]).all(".episode .message > .note")[2:]
    assert labels == ["tool result of weather(Lima)", "tool result of weather(Oslo)", "tool result"]


def test_two_runs_are_paired_by_seed_and_a_filter_keeps_both_twins(view, tmp_path):
    later = write_jsonl(tmp_path / "later.jsonl", [seeded(3, 1.0), seeded(2, 0.0), seeded(1, 1.0)])
    page = view([seeded(1, 0.0), seeded(2, 0.0), seeded(3, 1.0)], later)
    assert page.all(".name") == [f"seed {seed}" for seed in (1, 1, 2, 2, 3, 3)]
    assert page.all(".episode b") == [f"{run} #{place}" for place in range(3) for run in "AB"]
    page.redraw(lambda: page.find("#low").send_keys("1"))
    assert page.all(".name") == [f"seed {seed}" for seed in (1, 1, 3, 3)]


def test_the_verdict_does_not_count_unscored_tasks(view, tmp_path):
    def rows(reward):
        return [seeded(task, reward if task < 2 else None, str(task)) for task in range(8)]

    [verdict] = view(rows(0.0), write_jsonl(tmp_path / "later.jsonl", rows(1.0))).all("caption")
    assert "2 with rewards in both. Too few tasks" in verdict


def test_a_sort_and_a_button_lead_to_the_least_likely_token(view, tiny_chat_model):
    logprobs = [-0.5] * 6000
    logprobs[5000] = -9.0
    rows = [gym_row(([1], [7], [-3.0])), gym_row(([1], [419] * 6000, logprobs), prompt="Other")]
    page = view(rows, "--tokenizer", tiny_chat_model)
    page.choose("sort", "least")
    assert (page.all(".jump"), page.in_sight(".least")) == (["least likely -9"], [False])
    page.click("#modes [value=messages]")
    page.click(".jump")
    assert "position 5001, sampled\nlogprob -9," in page.wait_for("!$('tip').hidden && $('tip').textContent")
    assert page.in_sight(".least") == [True]


def test_a_search_scrolls_to_its_hit_and_can_keep_to_replies(view):
    rows = [gym_row(prompt="Find the needle.") for _ in range(30)]
    for place, row in enumerate(rows):
        row["response"]["output"][0]["content"] = LONG + "A needle, a pin." * (place == 29)
    page = view(rows)
    page.find("#search").send_keys("needle")
    page.wait_for("document.querySelector('mark')?.textContent == 'needle'")
    assert page.all("#count") == ["1 task, 30 rollouts"]
    page.choose("scope", "replies")
    assert (page.all("#count"), page.in_sight("mark")) == (["1 task, 1 rollout"], [True])

    turns = [{"role": "assistant", "content": LONG}] * 9 + [{"role": "assistant", "content": "A pin."}]
    page = view([gym_row() | {"response": {"output": turns}}])
    page.find("#search").send_keys("pin")
    page.wait_for("document.querySelector('mark')?.textContent == 'pin'")
    assert page.in_sight("mark") == [True]


def test_a_new_order_begins_at_its_top(view):
    page = view([gym_row(reward=task, prompt=f"Question {task}") for task in range(90)])
    page.click(".task:nth-child(40)")
    page.choose("sort", "high")
    assert (page.all("#tasks", "e.scrollTop"), page.all("#heading")) == ([0], ["Task #89"])


@pytest.mark.parametrize("size", [(844, 390), (390, 844), (1280, 720)])
def test_a_small_window_leaves_room_to_read(view, size):
    page = view([gym_row(prompt=LONG)])
    with page.sized(*size):
        assert page.all("#group", "e.clientHeight")[0] > 280
        assert page.all("html", "e.scrollWidth - e.clientWidth") == [0]


def test_arabic_runs_from_right_to_left(view, tiny_chat_model):
    ids = Tokenizer.load(tiny_chat_model).encode("مرحبا بالعالم")
    page = view([gym_row(([1], ids, [-1.0] * len(ids)))], "--tokenizer", tiny_chat_model)
    places = page.all(".sampled span", "e.getBoundingClientRect().left")
    assert len(places) > 3 and places == sorted(set(places), reverse=True)


def test_a_written_page_charts_its_weight_versions_too(view):
    def row(version, reward):
        turn = replace(turn_after(None, 0), weight_versions=[WeightSpan(version, 0, 3)])
        return episode_rows([turn], episode="e", reward=reward)[0]

    page = view([row("9", 0.0), row("10", 1.0), row("10", 0.5), row("10", None)])
    assert page.all(".value, .where") == ["0.75", "weights 10, 2 rollouts", "3", "weights 10, 3 rollouts"]
    assert page.all("#reward-chart .x span") == ["9", "10"]
