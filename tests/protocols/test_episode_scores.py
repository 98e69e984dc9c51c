"""Groups, rewards for turns, late rewards, any id and the list of episodes."""

import json
import shutil
from contextlib import contextmanager
from urllib.parse import quote

import pytest

from tests.support.chat_clients import scripted_server
from trueroll.episodes import Episodes
from trueroll.rollouts import Recorder, read_rollouts

HI = [{"role": "user", "content": "hi"}]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rollouts.jsonl"


@pytest.fixture
def recording(smol_tokenizer, path):
    @contextmanager
    def start(file=path, **options):
        with Recorder(file) as recorder:
            episodes = Episodes(smol_tokenizer, recorder, **options)
            with scripted_server(smol_tokenizer, episodes, recording=True) as server:
                yield server

    return start


def talk(server, episode, turns=1):
    messages = []
    for _ in range(turns):
        server.backend.play([419, 2])
        messages += HI
        reply = server.post(f"/episodes/{episode}/v1/chat/completions", {"messages": messages})
        messages.append(reply["choices"][0]["message"])


def scores(path):
    return [
        (one.episode, one.group, one.reward, [t.reward for t in one.turns]) for one in read_rollouts(path)
    ]


def test_a_group_and_a_turns_reward_reach_the_rows_even_after_a_kill(recording, path):
    with recording() as server:
        talk(server, "e", turns=2)
        server.post("/episodes/e/reward", {"reward": -0.5, "turn": 1, "group": 7})
        assert scores(path) == [("e", "7", None, [None, -0.5])]  # From the store.
        closed = server.post("/episodes/e/close", {"reward": 1})
        assert (closed["group"], [turn["reward"] for turn in closed["turns"]]) == ("7", [None, -0.5])
    assert scores(path) == [("e", "7", 1, [None, -0.5])]


def test_a_late_reward_is_read_at_once_and_ends_up_in_the_file_itself(recording, path):
    with recording() as server:
        for episode in "ab":
            talk(server, episode)
            server.http.post(f"/episodes/{episode}/close", json={})
        server.post("/episodes/b/reward", {"reward": 0.5, "group": "g", "extra": {"big": 2**63 + 1}})
        server.post("/episodes/b/reward", {"reward": 2, "turn": 0})
        assert server.http.post("/episodes/b/reward", json={"reward": 2, "turn": 1}).status_code == 400
        assert server.http.post("/episodes/c/reward", json={"reward": 2}).status_code == 404
        assert scores(path) == [("a", None, None, [None]), ("b", "g", 0.5, [2])]
    assert list(path.parent.iterdir()) == [path]
    unscored, late = map(json.loads, path.read_text().splitlines())
    assert (late["reward"], late["big"], late["trueroll"]["scored"]) == (0.5, 2**63 + 1, True)
    assert unscored["mask_sample"] and "mask_sample" not in late


def test_a_late_reward_outlives_a_kill_and_goes_to_the_latest_use_of_an_id(recording, path, tmp_path):
    killed = tmp_path / "killed" / path.name
    for reward in (1, 2):
        with recording() as server:
            talk(server, "e")
            server.post("/episodes/e/close", {"reward": reward})
    with recording() as server:
        server.post("/episodes/e/reward", {"reward": 3, "overwrite": True})
        shutil.copytree(tmp_path, killed.parent, ignore=shutil.ignore_patterns("killed"))
    with recording(killed) as server:
        talk(server, "e")
        server.post("/episodes/e/close")
        assert [reward for _, _, reward, _ in scores(killed)] == [1, 3, None]
        server.post("/episodes/e/reward", {"reward": 4})
    assert [json.loads(line)["reward"] for line in killed.read_text().splitlines()] == [1, 3, 4]


@pytest.mark.parametrize("name", ["r.jsonl", "r.db"])
def test_an_earlier_runs_reward_is_never_replaced_in_silence(recording, tmp_path, name, caplog):
    with recording(path := tmp_path / name) as server:
        for episode, score in (("scored", {"reward": 1}), ("unscored", {})):
            talk(server, episode)
            server.post(f"/episodes/{episode}/close", score)
    with recording(path) as server:
        refusal = server.http.post("/episodes/scored/reward", json={"reward": 0})
        assert (refusal.status_code, "overwrite" in refusal.text, scores(path)[0][2]) == (409, True, 1)
        assert server.post("/episodes/unscored/reward", {"reward": 2})["earlier_run"]
        assert server.post("/episodes/scored/reward", {"reward": 0, "overwrite": True})["replaced"] == 1
        assert [reward for _, _, reward, _ in scores(path)] == [0, 2]
    assert "'unscored', which is from an earlier run" in caplog.text


def test_a_reward_that_a_store_kept_open_from_an_earlier_run_is_not_replaced_in_silence(recording, tmp_path):
    with recording(path := tmp_path / "r.db") as server:
        talk(server, "e")
        assert "replaced" not in server.post("/episodes/e/reward", {"reward": 1})
    with recording(path) as server:
        assert server.post("/episodes/e/reward", {"reward": 0})["replaced"] == 1


def test_the_rows_can_be_left_out_of_a_reply(recording, path):
    with recording() as server:
        talk(server, "e", turns=2)
        closed = server.post("/episodes/e/close", {"reward": 1, "rows": False})
        assert closed == server.get("/episodes/e?rows=false")
        assert closed | {"rows": [json.loads(path.read_text())]} == server.get("/episodes/e")


@pytest.mark.parametrize("name", ["task3/rep1", "é", "a/v1", "a/close", "50%2F", "x?y#z", "../up", "a b"])
def test_any_id_names_one_episode_in_a_header_and_in_a_url(recording, path, name):
    with recording() as server:
        server.backend.play([2], [2])
        body, encoded = {"messages": HI, "max_tokens": 4, "model": ""}, quote(name, safe="")
        server.http.post("/v1/chat/completions", json=body, headers={"X-Session-ID": name.encode()})
        assert server.post(f"/episodes/{encoded}/v1/messages", body)["episode"]["id"] == name
        assert len(server.post(f"/episodes/{encoded}/close", {"reward": 1})["turns"]) == 2
    assert {one.episode for one in read_rollouts(path)} == {name}


def test_slashes_need_no_escape(recording):
    with recording() as server:
        talk(server, "task3/rep1")
        assert server.post("/episodes/task3/rep1/close")["id"] == "task3/rep1"
        assert server.http.get("/episodes/task3/rep1/", follow_redirects=True).json()["closed"]


def test_episodes_are_listed_by_group_and_in_pages(recording):
    def listed(query):
        page = server.get(f"/episodes?{query}")
        return "".join(episode["id"] for episode in page["data"]), page["has_more"]

    with recording() as server:
        for episode, group in ("c1", "a1", "b2"):
            talk(server, episode)
            server.post(f"/episodes/{episode}/reward", {"reward": 1, "group": group})
        server.post("/episodes/c/close")
        assert listed("limit=2") == ("ab", True)
        assert listed("limit=2&after=b") == listed("closed=true") == ("c", False)
        assert listed("group=1") == ("ac", False)
        assert server.get("/episodes?group=2")["data"] == [
            {"id": "b", "group": "2", "closed": False, "reward": 1, "turn_count": 1, "fork_count": 0}
        ]
        assert server.http.get("/episodes?limit=0").status_code == 400


@pytest.mark.parametrize(
    "body", [{"group": ""}, {"group": True}, {"group": "a\n"}, {"turn": -1}, {"turn": 1}]
)
def test_a_bad_group_or_turn_changes_nothing(recording, body):
    with recording() as server:
        talk(server, "e")
        assert server.http.post("/episodes/e/reward", json=body | {"reward": 1}).status_code == 400
        assert server.get("/episodes/e")["reward"] is None
