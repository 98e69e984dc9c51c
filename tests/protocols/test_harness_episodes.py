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
