"""Who may touch the record without a key, and what the server's log says."""

import logging

import pytest

from tests.support.engines import small_engine
from tests.support.routes import MESSAGES
from tests.support.scripted import ScriptedBackend
from tests.support.served import serve_process, serving

CHAT = "/episodes/e/v1/chat/completions"
EPISODE_CALLS = [
    ("GET", "/episodes", None),
    ("GET", "/episodes/e", None),
    ("POST", "/episodes/e/reward", {"reward": 9}),
    ("POST", "/episodes/e/close", {"reward": 9}),
]


def chatting(tokenizer, **settings):
    return serving(ScriptedBackend(lambda request, index: [7, 2]), tokenizer, **settings)


@pytest.mark.parametrize(
    "page",
    [
        {"Origin": "https://example.org"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "example.org", "User-Agent": "Mozilla/5.0"},
    ],
)
def test_a_web_page_can_neither_read_episodes_nor_post_anything(smol_tokenizer, page):
    with chatting(smol_tokenizer) as server:
        server.post(CHAT, {"messages": MESSAGES})
        before = server.get("/episodes/e")
        posts = [path for path, methods in server.get("/openapi.json")["paths"].items() if "post" in methods]
        assert "/abort_requests" in posts
        for method, path, body in (*EPISODE_CALLS, *(("POST", path, {}) for path in (*posts, CHAT))):
            assert server.http.request(method, path, json=body, headers=page).status_code == 403, path
        assert server.get("/episodes/e", headers={"User-Agent": "Mozilla/5.0"}) == before


@pytest.mark.parametrize(
    ("settings", "status"), [({}, 403), ({"trust_network": True}, 200), ({"api_key": "k"}, 200)]
)
def test_on_an_open_host_episodes_are_guarded_as_the_weights_are(smol_tokenizer, settings, status):
    with chatting(smol_tokenizer, host="0.0.0.0", **settings) as server:
        server.http.headers["x-api-key"] = "k"
        server.post(CHAT, {"messages": MESSAGES})
        for method, path, body in EPISODE_CALLS:
            assert server.http.request(method, path, json=body).status_code == status, path


def test_updates_pauses_refusals_and_failures_get_one_line_each(tiny_model, tmp_path, caplog):
    caplog.set_level(logging.INFO, "trueroll")
    calls = [
        ("/pause", None, "INFO", "POST /pause 200"),
        ("/update_weights_from_disk", {"model_path": tiny_model, "weight_version": "7"}, "INFO", "'7'"),
        ("/resume", None, "INFO", "POST /resume 200"),
        ("/update_weights_from_disk", {"model_path": str(tmp_path)}, "WARNING", tmp_path.name),
        ("/inference/v1/generate", {"token_ids": [999]}, "WARNING", "POST /inference/v1/generate 400"),
        ("/no%0Aroute?key=secret", None, "WARNING", r"POST /no\nroute 404"),
    ]
    with small_engine(tiny_model) as engine, serving(engine) as server:
        for path, body, level, words in calls:
            caplog.clear()
            server.http.post(path, json=body)
            [record] = [record for record in caplog.records if record.name.startswith("trueroll")]
            assert record.levelname == level and words in record.message
            assert "\n" not in record.message and "secret" not in record.message


@pytest.mark.slow
def test_the_log_level_leaves_out_what_is_below_it(tiny_model):
    with serve_process(tiny_model, "--skip-tokenizer-init", "--log-level", "warning") as (process, http, _):
        http.post("/pause")
        http.post("/nowhere")
        process.terminate()
        log = process.communicate()[1]
    assert "/nowhere 404" in log and "/pause" not in log
