"""Many conversations at one URL, rewarded by their messages."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.collecting import speaking, tokenizer
from tests.support.served import serving


@pytest.fixture
def server():
    with serving(speaking(lambda *_: "Yes."), tokenizer()) as server:
        yield server


def converse(server, *questions, base=""):
    messages = []
    for question in questions:
        messages.append({"role": "user", "content": question})
        reply = server.post(f"{base}/v1/chat/completions", {"messages": messages})
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
    return messages


def close(server, messages, **score):
    return server.http.post("/episodes/close", json={"messages": messages, **score})


def test_each_conversation_gets_its_own_reward_even_if_it_begins_as_another_does(server):
    conversations = [converse(server, "A"), converse(server, "A", "B"), converse(server, "C")]
    closed = [
        close(server, messages, reward=reward, group=messages[0]["content"]).json()
        for reward, messages in enumerate(conversations)
    ]
    found = [(each["turn_count"], each["group"], each["rows"][0]["reward"]) for each in closed]
    assert found == [(1, "A", 0), (2, "A", 1), (1, "C", 2)]


def test_lookalikes_are_each_closed_once(server):
    [messages, *_] = [converse(server, "A") for _ in range(8)]
    with ThreadPoolExecutor(9) as pool:
        replies = list(pool.map(lambda _: close(server, messages, reward=1), range(9)))
    assert sorted(reply.status_code for reply in replies) == [200] * 8 + [404]
    assert [each["reward"] for each in server.get("/episodes")["data"]] == [1] * 8


def test_other_messages_reward_nothing(server):
    messages = converse(server, "A", "B")
    edited = [*messages[:3], {"role": "assistant", "content": "No."}]
    named = converse(server, "N", base="/episodes/mine")
    wrong = (edited, messages[:2], named, messages[:1], [], [{"role": "bot"}])
    assert [close(server, each, reward=1).status_code for each in wrong] == [404, 404, 404, 400, 400, 400]
    assert [each["reward"] for each in server.get("/episodes")["data"]] == [None, None]


def test_lookalikes_that_had_other_tools_are_told_apart_or_refused():
    question = [{"role": "user", "content": "A"}]
    messages = [*question, {"role": "assistant", "content": "Yes."}]
    tools = [[{"type": "function", "function": {"name": name, "parameters": {}}}] for name in ("add", "sub")]
    with serving(speaking(lambda *_: "Yes."), tokenizer("qwen2_5")) as server:
        for each in (*tools, None):
            server.post("/v1/chat/completions", {"messages": question, "tools": each})

        def tools_of_closed(**sent):
            [row] = close(server, messages, **sent).json()["rows"]
            return [tool["name"] for tool in row["responses_create_params"].get("tools") or ()]

        refused = close(server, messages, reward=1)
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "tools")
        assert tools_of_closed(tools=tools[0]) == ["add"]
        assert tools_of_closed(tools=[]) == []
        assert tools_of_closed() == ["sub"]


def test_the_log_says_once_that_conversations_share_a_named_episode(server, caplog):
    converse(server, "A", "B", "C", "D", base="/episodes/agent")
    for question in "AAAA":
        converse(server, question, base="/episodes/retries")
    assert "separate conversations" not in caplog.text
    for question in "ABCDE":
        converse(server, question, "Sure?", base="/episodes/run")
    assert caplog.text.count("'run' holds several separate conversations") == 1
