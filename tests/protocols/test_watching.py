"""The viewer's routes and the episodes' metrics. tests/unit/viewer has the page itself."""

import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.chat_clients import scripted_server
from tests.support.turns import turn_after
from trueroll.core import DataError
from trueroll.episodes import Episodes
from trueroll.rollouts import Recorder, activity
from trueroll.viewer.live import LiveView

DATA = ("opening", "blocks/0", "changes?since=0", "episodes/1", f"images/{'0' * 64}")


def say(server, episode, text="One", reply="Yes.<|im_end|>"):
    server.backend.play(reply)
    server.post(f"/episodes/{episode}/v1/chat/completions", {"messages": [{"role": "user", "content": text}]})


def own_metrics(server):
    """By name, and by the value of the one label that some have beside vLLM's two."""
    found = {}
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for name, labels, value, *_ in family.samples:
            own = [value for key, value in labels.items() if key not in ("model_name", "engine")]
            if name.startswith("trueroll:"):
                found[" ".join([name.removeprefix("trueroll:"), *own])] = value
    return found


def test_metrics_count_episodes_rewards_forks_and_the_version(smol_tokenizer):
    with scripted_server(smol_tokenizer) as server:
        assert "weight_version" not in own_metrics(server)
        server.backend.info = replace(server.backend.info, weight_version="12")
        for name in "aabc":
            say(server, name)
        say(server, "c", "Other", "It was cut")
        server.post("/episodes/a/reward", {"reward": 5})
        server.post("/episodes/a/close", {"reward": 1})
        server.post("/episodes/a/close")
        server.post("/episodes/b/reward", {"reward": -3})
        server.post("/episodes/c/reward", {"reward": 9, "extra": {"mask_sample": True}})
        assert own_metrics(server) == {
            "weight_version": 12,
            "weight_version_info 12": 1,
            "episodes_started_total": 3,
            "episodes_open": 2,
            "episodes_closed_total": 1,
            "episodes_evicted_total": 0,
            "episodes_rewarded_total": 2,
            "episodes_reward_sum": -2,
            "turns_total stop": 4,
            "turns_total length": 1,
            "turns_total abort": 0,
            "forks_total retry": 1,
            "forks_total edited": 1,
        }


def test_a_turn_that_is_rolled_back_is_not_counted():
    recorder = Recorder()
    with pytest.raises(DataError), recorder.transaction():
        recorder.add_turn("lost", turn_after(None, 0))
        raise DataError("The disk is full.")
    recorder.add_turn("kept", turn_after(None, 0))
    totals = recorder.store.activity.totals()
    assert (totals.started, totals.turns) == (1, {"stop": 1})


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({}, {"Sec-Fetch-Site": "same-origin"}, 200),
        ({}, {"Sec-Fetch-Site": "same-site"}, 403),
        ({}, {"Sec-Fetch-Site": "cross-site"}, 403),
        ({}, {"Sec-Fetch-Site": "same-origin", "Host": "other.example"}, 403),
        ({"host": "0.0.0.0"}, {"Sec-Fetch-Site": "same-origin"}, 403),
        ({"host": "0.0.0.0", "trust_network": True}, {"Sec-Fetch-Site": "same-origin"}, 200),
        ({"api_key": "sesame"}, {"Sec-Fetch-Site": "same-origin"}, 401),
        ({"api_key": "sesame"}, {"Authorization": "Bearer sesame"}, 200),
    ],
)
def test_the_pages_data_is_guarded_as_episodes_are(smol_tokenizer, settings, headers, status):
    with scripted_server(smol_tokenizer, **settings) as server:
        for path in ("/view", *(f"/view/{path}" for path in DATA)):
            assert server.http.get(path, headers=headers).status_code == status, path


def test_a_block_that_was_read_before_shows_later_changes(smol_tokenizer, monkeypatch):
    monkeypatch.setattr(activity, "_CHANGES_KEPT", 3)
    with scripted_server(smol_tokenizer) as server:
        say(server, "a")
        for count in (1, 5):  # Five changes are more than the store remembers.
            assert len(server.get("/view/blocks/0")) == 1
            revision = server.get("/view/opening")["revision"]
            for _ in range(count):
                server.post("/episodes/a/reward", {"reward": count})
            assert server.get("/view/blocks/0")[0][2] == count
            assert (server.get("/view/changes", params={"since": revision}) is None) == (count == 5)


def test_reading_leaves_a_store_as_it_was(smol_tokenizer, tmp_path):
    with Recorder(tmp_path / "run.db") as recorder:
        odd = {"type": "message", "role": "user", "content": "\ud800 \0 é"}
        recorder.add_turn('"é', replace(turn_after(None, 0), context=[odd]))
        live, before = (
            LiveView(recorder.store, smol_tokenizer, "m"),
            recorder.store.value("SELECT total_changes()"),
        )
        [entry], shown = (json.loads(gzip.decompress(body)) for body in (live.block(0), live.episode(1)))
        assert (entry[-1], shown["name"]) == (odd["content"], '"é')
        assert recorder.store.value("SELECT total_changes()") == before


def test_a_slow_read_holds_up_no_other_request(smol_tokenizer, monkeypatch):
    reading, done = threading.Event(), threading.Event()

    def slowly(questions):
        reading.set()
        assert done.wait(30)
        return questions

    monkeypatch.setattr("trueroll.viewer.live.titles", slowly)
    with scripted_server(smol_tokenizer, Episodes(smol_tokenizer)) as server, ThreadPoolExecutor() as pool:
        say(server, "a")
        block = pool.submit(server.get, "/view/blocks/0")
        assert reading.wait(30)
        say(server, "b")
        assert own_metrics(server)["episodes_open"] == 2
        done.set()
        assert len(block.result()) == 1
