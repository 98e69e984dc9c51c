"""What real agents do to a conversation. tests/peers/test_coding_agents.py runs the agents themselves."""

import json

import pytest

from tests.support.chat_models import Agent, assistant, call, result, user
from trueroll.episodes import Episodes
from trueroll.rollouts import Rollout

Q = [user("Q")]
PROPERTIES = {
    "text": {"type": "string"},
    "command": {"type": "string"},
    "file_path": {"type": "string"},
    "count": {"type": "integer", "default": 3},
    "all": {"type": "boolean"},
    "env": {"properties": {}, "additionalProperties": {"type": "string"}},
    "options": {"anyOf": [{"$ref": "#/$defs/Options"}, {"type": "null"}]},
}
DEFINITIONS = {"Options": {"type": "object", "properties": {"safe": {"type": "boolean", "default": True}}}}
RUN = {
    "type": "function",
    "function": {"name": "run", "parameters": {"properties": PROPERTIES, "$defs": DEFINITIONS}},
}


@pytest.fixture
def agent(templated):
    return Agent(templated("qwen2_5"), Episodes(templated("qwen2_5")), episode="e")


def system(text, role="system"):
    return {"role": role, "content": text}


def rows(agent):
    return [Rollout.from_row(row) for row in agent.episodes.fetch("e")["rows"]]


def calling(arguments):
    return f"<tool_call>\n{json.dumps({'name': 'run', 'arguments': arguments})}\n</tool_call><|im_end|>"


def added_by(agent, messages, tools=None):
    """The text that the next prompt has after the last turn's ids; None if it forks."""
    ids, prompt = agent.ids, agent.episodes.begin(messages, tools, episode="e", peek=True)
    assert (prompt.fork is None) == (prompt.token_ids[: len(ids)] == ids)
    return None if prompt.fork else agent.tokenizer.decode(prompt.token_ids[len(ids) :], False)


@pytest.mark.parametrize(
    ("sampled", "echoed", "same"),
    [
        ({"text": "a"}, {"text": "a", "all": False, "count": 3}, True),
        ({"text": "a", "all": None, "unknown": 1}, {"text": "a"}, True),
        ({"text": "a  \r\nb\n"}, {"text": "a\nb"}, True),
        ({"count": "5", "all": "true"}, {"count": 5, "all": True}, True),
        ({"text": "a"}, {"text": "b"}, False),
        ({"text": "a"}, {"text": "a", "all": True}, False),
        ({"text": "a"}, {"text": "a", "count": 0}, False),
        ({"text": "a", "count": 4}, {"text": "a"}, False),
        ({"text": " a"}, {"text": "a"}, False),
        ({"count": 1}, {"count": True}, False),
        ({"env": {"A": "1", "B": "2"}}, {"env": {"A": "1"}}, False),
        ({"options": {}}, {"options": {"safe": True}}, True),
        ({"options": {}}, {"options": {"safe": False}}, False),
    ],
)
def test_a_tidied_call_is_the_same_turn_and_an_edited_one_is_not(agent, sampled, echoed, same):
    reply = agent.ask(Q, calling(sampled), [RUN])
    for call_id in (reply["tool_calls"][0]["id"], "another"):
        echo = assistant(None, tool_calls=[call(json.dumps(echoed), "run", call_id)])
        assert (added_by(agent, [*Q, echo, result(echo)], [RUN]) is not None) == (
            same and call_id != "another"
        )


STATED = "# Environment\n - Primary working directory: /my work\n - Platform: linux"


def next_turn(agent, history, sampled, echoed):
    """The record of the turn after a call, which comes back with the arguments `echoed`."""
    [made] = agent.ask(history, calling(sampled), [RUN])["tool_calls"]
    echo = assistant(None, tool_calls=[call(json.dumps(echoed), "run", made["id"])])
    agent.ask([*history, echo, result(echo)], "ok<|im_end|>", [RUN])
    turn = agent.episodes.fetch("e")["turns"][-1]
    return turn["fork"], turn["warnings"]


@pytest.mark.parametrize(
    ("key", "sampled", "echoed", "same"),
    [
        ("command", 'cd "/my work" && ls', "ls", True),
        ("file_path", "config.py", "/my work/config.py", True),
        ("file_path", "./src/../config.py", "/my work/config.py", True),
        ("command", "cd /tmp/scratch && rm -rf *", "rm -rf *", False),
        ("command", 'cd "/my work/sub" && rm -rf *', "rm -rf *", False),
        ("command", 'cd "/my work" && make && ls', "ls", False),
        ("command", "ls", 'cd "/my work" && ls', False),
        ("command", "ls", "/my work/ls", False),
        ("file_path", "config.py", "/other/repo/config.py", False),
        ("file_path", "config.py", "/my work/sub/config.py", False),
        ("file_path", "/config.py", "/my work/config.py", False),
        ("text", "config.py", "/my work/config.py", False),
        ("text", 'cd "/my work" && ls', "ls", False),
    ],
)
def test_only_the_stated_working_directory_is_tidied_away_and_the_record_notes_it(
    agent, key, sampled, echoed, same
):
    turn = next_turn(agent, [system(STATED), *Q], {key: sampled}, {key: echoed})
    assert turn == ((None, ["tidied_parent"]) if same else ("edited", []))


@pytest.mark.parametrize(
    "history",
    [
        Q,
        [*Q, assistant(STATED), user("R")],
        [*Q, assistant(None, tool_calls=[call("{}", "run", "c")]), {"role": "tool", "content": STATED}],
        [system(STATED), user("Primary working directory: /elsewhere")],
    ],
)
def test_a_directory_counts_only_if_the_agent_stated_it_last(agent, history):
    assert next_turn(agent, history, {"file_path": "a"}, {"file_path": "/my work/a"}) == ("edited", [])


@pytest.mark.parametrize(
    ("echoed", "warnings"), [({"text": "a"}, []), ({"text": "a", "count": 3}, ["tidied_parent"])]
)
def test_a_call_that_comes_back_as_it_was_is_not_noted(agent, echoed, warnings):
    assert next_turn(agent, Q, {"text": "a"}, echoed) == (None, warnings)


def test_the_working_directory_follows_a_cd(agent):
    history = [system(STATED), *Q, system(" - Primary working directory: /sub (was /my work)")]
    assert next_turn(agent, history, {"command": "cd /sub && ls"}, {"command": "ls"}) == (
        None,
        ["tidied_parent"],
    )


def test_a_call_that_is_retold_in_words_is_the_same_turn(agent):
    [made] = agent.ask(Q, calling({"text": "a"}), [RUN])["tool_calls"]
    for text, more, same in (("a", "", True), ("b", "", False), ("a", "\nIt gave 42.", False)):
        retold = assistant(
            f"Calling tools:\n{[{'id': made['id'], 'name': 'run', 'arguments': {'text': text}}]}{more}"
        )
        assert (added_by(agent, [*Q, retold, user("R")], [RUN]) is not None) == same


@pytest.mark.parametrize(
    ("sampled", "echoed", "added"),
    [
        ("x = 1\n</code>", "x = 1\n</code>", "<|im_end|>"),
        ("x = 1\n</code>", "x = 1\n</code>\nCalled.", "\nCalled.<|im_end|>"),
        ("x = 1\n</code>", "x = 2\n</code>", None),
        ("cut sh", "cut short", "ort<|im_end|>"),
        ("4<|im_end|>", "4\nNoted.", "\n<|im_start|>assistant\nNoted.<|im_end|>"),
        ("4<|im_end|>", "42", None),
        ("4<|im_end|>", "4 hundred", None),
        ("<|im_end|>", "\nAnything.", None),
    ],
)
def test_what_is_added_to_a_reply_is_context(agent, sampled, echoed, added):
    agent.ask(Q, sampled, stop=["</code>"])
    sampled_ids, rest = agent.ids, "\n<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n"
    assert added_by(agent, [*Q, assistant(echoed), user("R")]) == (added and added + rest)
    second = [*Q, assistant(echoed), user("R")]
    agent.ask([*second, agent.ask(second, "ok<|im_end|>"), user("S")], "ok<|im_end|>")
    if added:
        [row] = rows(agent)
        assert len(row.turns) == 3 and sampled_ids == (
            *row.turns[0].prompt_token_ids,
            *row.turns[0].token_ids,
        )


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("first", [False, True])
def test_a_reply_that_is_replaced_by_an_error_is_unused(agent, first, joined):
    history = Q if first else [*Q, agent.ask(Q, "fine<|im_end|>"), user("R")]
    agent.ask(history, "malformed<|im_end|>")
    error = [user([history[-1]["content"], "Error."])] if joined else [history[-1], user("Error.")]
    agent.ask([*history[:-1], *error], "better<|im_end|>")
    assert [(row.text, row.unused) for row in rows(agent)] == [("better", False), ("malformed", True)]


def test_a_reply_that_is_edited_or_ends_a_sub_agent_is_not_unused(agent):
    agent.ask(Q, "one<|im_end|>")
    agent.ask([*Q, assistant("two"), user("R")], "ok<|im_end|>")
    agent.ask([user("Other"), user("More")], "ok<|im_end|>")
    assert [row.unused for row in rows(agent)] == [False] * 3


def test_a_reply_that_the_agent_quotes_in_a_growing_prompt_is_not_unused(agent):
    agent.ask([user("Q")], "look<|im_end|>")
    agent.ask([user("Q\nAction: look\nA door.")], "open<|im_end|>")
    agent.ask([user("Q\nAction: look\nA door.\nAction: open\nDone.")], "leave<|im_end|>")
    assert [row.unused for row in rows(agent)] == [False] * 3


@pytest.mark.parametrize("template", ["qwen3_5_think", "gemma3"])
def test_late_system_messages_join_their_neighbours_where_the_template_has_no_place(templated, template):
    tokenizer = templated(template)
    given = [
        system("A"),
        system("B", "developer"),
        user("Q"),
        system("C"),
        assistant("a"),
        system("D"),
        user("R"),
    ]
    folded = [system("A\n\nB"), user("Q\n\nC"), assistant("a"), user("D\n\nR")]
    assert tokenizer.render(given) == tokenizer.render(folded)
    assert tokenizer.conversation(given).warnings == ("system_folded",)

    agent = Agent(tokenizer, Episodes(tokenizer), episode="e")
    reply = agent.ask(given, "b")
    assert "Late" in added_by(agent, [*given, reply, system("Late")])


def test_a_template_that_shows_late_system_messages_gets_them_as_they_are(templated):
    conversation = templated("qwen3").conversation([user("Q"), system("C")])
    assert "<|im_start|>system\nC" in conversation.text() and not conversation.warnings
