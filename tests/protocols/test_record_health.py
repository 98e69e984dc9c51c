"""A record that cannot be written is reported until there is room again."""

import resource

import pytest

from tests.support.served import serve_process
from trueroll.rollouts import read_rollouts

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux, to limit another process")
def test_health_and_the_log_report_a_record_without_room(tiny_chat_model, tmp_path):
    path = tmp_path / "r.jsonl"
    with serve_process(tiny_chat_model, "--record", str(path)) as (server, http, _):
        unlimited = resource.prlimit(server.pid, resource.RLIMIT_FSIZE)

        def chat():
            return http.post("/episodes/e/v1/chat/completions", json=CHAT)

        def close():
            return http.post("/episodes/e/close", json={})

        assert chat().status_code == 200
        for write in (chat, close):
            resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (50, unlimited[1]))
            assert [write().status_code for _ in range(2)] == [500, 500]
            health = http.get("/health")
            assert (health.status_code, "Cannot write" in health.text) == (503, True)
            resource.prlimit(server.pid, resource.RLIMIT_FSIZE, unlimited)
            assert http.get("/health").status_code == 200  # With no traffic in between.
            assert write().status_code == 200
        server.terminate()
        log = server.stderr.read()
    assert (log.count("are refused until"), log.count("can be written again")) == (2, 2)
    assert sorted(turn.id for rollout in read_rollouts(path) for turn in rollout.turns) == [0, 1]
