"""Episodes over HTTP: naming, rewarding, closing, fetching and recording them."""

import re
from dataclasses import replace
from pathlib import Path

import openai
import pytest

from tests.support.chat_clients import PROTOCOLS, Chat, Messages, scripted_server
from tests.support.chat_models import DIM
from trueroll.core import DataError
from trueroll.episodes import Episodes
from trueroll.rollouts import Recorder, read_rollouts

HI = [{"role": "user", "content": "hi"}]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rollouts.jsonl"


@pytest.fixture
def server(smol_tokenizer, path):
    with (
        Recorder(path) as recorder,
        scripted_server(smol_tokenizer, Episodes(smol_tokenizer, recorder), recording=True) as server,
    ):
        server.recorder = recorder
        yield server


def sampled(path):
    return [[turn.token_ids for turn in rollout.turns] for rollout in read_rollouts(path)]


def test_an_episode_is_rewarded_fetched_and_closed(server, path):
    server.backend.play([419, 1223, 2], [369, 2])
    by_url, by_header = Chat(server, base="/episodes/e1"), Messages(server, headers={"X-Session-ID": "e1"})
    by_url.ask("Say it.", top_k=5)
    by_header.history = [{"role": one["role"], "content": one["content"]} for one in by_url.history]
    assert by_header.ask("Again.").episode == {"id": "e1", "turn": 1, "fork": None, "warnings": []}

    assert server.post("/episodes/e1/reward", {"reward": 0}) == {"id": "e1", "reward": 0}
    fetched = server.get("/episodes/e1")
    assert (fetched["closed"], fetched["reward"], len(fetched["turns"])) == (False, 0, 2)
    closed = server.post("/episodes/e1/close", {"reward": 0.5, "extra": {"task": "t"}})
    [rollout] = read_rollouts(path)
    assert [rollout.row] == closed["rows"] == server.post("/episodes/e1/close")["rows"]
    assert (rollout.reward, rollout.row["task"], sampled(path)) == (0.5, "t", [[[419, 1223, 2], [369, 2]]])
    assert rollout.turns[0].mask.tolist() == [[419, 420], [1223, 1224], [2, 3]]
    with pytest.raises(openai.ConflictError, match="is closed"):
        by_url.ask("More.")


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("none/reward", {"reward": 1}, 404),
        ("none/close", {}, 404),
        ("e/reward", {}, 400),
        ("e/reward", {"reward": "1"}, 400),
        ("e/close", {"score": 1}, 400),
    ],
)
def test_a_bad_reward_is_refused_and_leaves_the_episode_open(server, route, body, status):
    server.backend.play([2])
    Chat(server, base="/episodes/e").ask("hi")
    assert server.http.post(f"/episodes/{route}", json=body).status_code == status
    assert server.get("/episodes/e").items() >= {"closed": False, "reward": None}.items()


def test_samples_of_no_named_episode_are_rollouts_of_their_own(server, path):
    server.backend.play([419, 2], [419, 2])
    choices = server.post("/v1/chat/completions", {"messages": HI, "n": 2})["choices"]
    for reward, choice in enumerate(choices):
        server.post(f"/episodes/{choice['episode']['id']}/close", {"reward": reward})
    assert [rollout.reward for rollout in read_rollouts(path)] == [0, 1]


def test_gyms_conversation_id_names_the_episode(server):
    server.backend.play([2])
    server.post("/v1/chat/completions", {"messages": HI, "conversation_params": {"conversation_id": "c"}})
    assert len(server.get("/episodes/c")["turns"]) == 1


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_sub_agents_and_retries_branch_and_each_token_is_trained_once(server, path, protocol):
    a1, b1, a2, b2, older, newer, a4 = server.backend.play(*([400 + turn, 2] for turn in range(7)))
    main, helper, retry = (protocol(server, base="/episodes/tree", tools=tools) for tools in ([], [DIM], []))
    main.ask("A")
    assert helper.ask("B, with dim").episode["fork"] == "sub_agent"
    main.ask("A again")
    helper.ask("B again")
    retry.history = list(main.history)
    main.ask("A once more")
    assert retry.ask("A once more").episode["fork"] == "retry"
    main.ask("A at last")
    server.post("/episodes/tree/close")
    assert sorted(sampled(path)) == [[a1, a2, older, a4], [b1, b2], [newer]]
    assert [rollout.turns[0].token_ids for rollout in read_rollouts(path) if rollout.unused] == [newer]


def test_a_required_prefix_is_kept_by_chat_and_by_tokenize(server, smol_tokenizer):
    prefix = [*smol_tokenizer.render(HI), 419, 1223, 2]
    messages = [*HI, {"role": "assistant", "content": "under"}, *HI]
    body = {"messages": messages, "required_prefix_token_ids": prefix, "return_token_ids": True}
    server.backend.play([2])
    tokens = server.post("/tokenize", body)["tokens"]
    assert tokens[: len(prefix)] == prefix
    assert server.post("/v1/chat/completions", body)["prompt_token_ids"] == tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_turn_is_answered_only_once_it_is_on_disk(server, path, protocol, stream):
    server.backend.play([419, 2], [369, 2])
    client = protocol(server, stream)
    client.ask("hi")
    assert sampled(path) == [[[419, 2]]]

    def full_disk(*_, **__):
        raise DataError("No space left on device.")

    server.recorder.add_turn = full_disk
    with pytest.raises(Exception, match="No space left"):
        client.ask("more")
    assert sampled(path) == [[[419, 2]]]


def test_the_key_guards_episodes_and_anthropics_header_carries_it(smol_tokenizer):
    with scripted_server(smol_tokenizer, api_key="unused") as server:
        server.backend.play([419, 2])
        assert Messages(server, base="/episodes/e").ask("hi").text == "un"
        assert server.http.get("/episodes/e").status_code == 401
        refusal = server.http.post("/episodes/e/v1/messages", json={"messages": HI})
        assert (refusal.status_code, refusal.json()["error"]["type"]) == (401, "authentication_error")


def test_the_examples_in_the_docs_run(server, capsys, monkeypatch):
    docs = Path(__file__).parents[2] / "docs"
    page = (docs / "guides/agents.md").read_text() + (docs / "reference/multi-turn.md").read_text()
    monkeypatch.setenv("no_proxy", "*")
    server.backend.play([419, 1223, 2], [419, 2])
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example.replace("http://127.0.0.1:8000", server.url), {})
    assert f"# {capsys.readouterr().out}" in page and len(server.backend.prompts) == 2


def test_the_ids_after_a_remembered_turn_are_checked(server, monkeypatch):
    server.backend.play([419, 2], [419, 2])
    client = Chat(server, base="/episodes/e")
    client.ask("hi")
    client.ask("again")
    # As if the model had fewer ids than its tokenizer.
    monkeypatch.setattr(server.backend, "info", replace(server.backend.info, vocab_size=500))
    with pytest.raises(openai.BadRequestError, match="out of vocabulary") as refusal:
        client.ask("xylophone")
    assert int(re.search(r"Token id (\d+)", str(refusal.value))[1]) not in server.backend.prompts[-1]
