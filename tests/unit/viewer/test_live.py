"""A server's page, in Chromium, while episodes arrive and the weights change."""

import logging
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest

from tests.support.chat_clients import scripted_server
from tests.support.images import png
from tests.support.page import Page
from tests.support.served import serve_process, serving
from tests.support.turns import turn_after
from trueroll import Engine
from trueroll.chat import Tokenizer
from trueroll.core.parts import data_url
from trueroll.episodes import Episodes
from trueroll.rollouts import Recorder
from trueroll.rollouts.score import Score

MARKUP = '<img src="x" id="injected">'


@pytest.fixture(scope="module")
def tokenizer(tiny_chat_model):
    return Tokenizer.load(tiny_chat_model)


@pytest.fixture
def watch(browser):
    @contextmanager
    def watch(url):
        """The page is left before its server stops."""
        try:
            yield Page(browser, f"{url}/view")
        finally:
            browser.get("about:blank")

    yield watch
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []


def ask(http, episode, history, content, **settings):
    history = [*history, {"role": "user", "content": content}]
    body = {"messages": history, "max_tokens": 4, "ignore_eos": True, "seed": 0} | settings
    reply = http.post(f"/episodes/{episode}/v1/chat/completions", json=body).raise_for_status()
    return [*history, reply.json()["choices"][0]["message"]]


def say(server, episode, history, content, reply="Yes."):
    server.backend.play(f"{reply}<|im_end|>", chunk=1000)
    return ask(server.http, episode, history, content, max_tokens=2000, ignore_eos=False)


def shows(page, selector, texts):
    script = "[...document.querySelectorAll({!r})].map((e) => e.textContent).join('|') == {!r}"
    page.wait_for(script.format(selector, "|".join(texts)))


@pytest.mark.parametrize("kind", ["an engine in memory", "a gateway with a JSONL file"])
def test_the_page_follows_episodes_rewards_and_weights(watch, tiny_chat_model, tmp_path, kind):
    with ExitStack() as stack:
        engine = stack.enter_context(Engine(tiny_chat_model, threads=1))
        server = stack.enter_context(serving(engine, engine.tokenizer))
        http, url = server.http, server.url
        if "gateway" in kind:
            flags = "--upstream", url, "--record", str(tmp_path / "run.jsonl")
            _, http, _ = stack.enter_context(serve_process(str(tiny_chat_model), *flags))
            url = str(http.base_url).rstrip("/")
        page = stack.enter_context(watch(url))
        assert page.all("#heading") == ["No episode yet"]
        assert page.all("#subtitle")[0].endswith("to run.jsonl" if "gateway" in kind else "in memory")

        first = ask(http, "a", [], "One")
        shows(page, ".name", ["a"])
        assert "open" in page.all(".badge") and "user\nOne" in page.all(".context")[0]
        assert page.all(".sampled span", "1") == [1] * 4

        http.post("/update_weight_version", json={"new_version": "step 1"}).raise_for_status()
        for seed in (1, 2):
            ask(http, "a", first, "Two", seed=seed)
        ask(http, "b", [], "Another task", max_tokens=7)
        for name, reward in (("a", 0.25), ("b", 1)):
            http.post(
                f"/episodes/{name}/close", json={"reward": reward, "group": name * 2}
            ).raise_for_status()
        shows(page, ".value, .where", ["1", "weights step 1, 1 rollout", "7", "weights step 1, 1 rollout"])
        shows(page, "#heading, .episode > .turn", ["Task aa", "turn 0", "turn 2"])  # It followed its episode.
        assert page.all("#reward-chart .y span") == ["1", "0.25"]
        assert page.all("#tokens-chart .y span") == ["12", "7"]
        assert page.all("#reward-chart .x span") == ["default", "step 1"]
        assert (page.all("#causes button"), page.all(".task .label")) == (["retry1"], ["bb", "aa"])
        assert "weights default to step 1" in page.all(".episode .head")[0]
        assert (page.stats["Open"], page.all("#status")) == ("0", ["Live · weights step 1"])

        http.post("/episodes/a/reward", json={"reward": -1}).raise_for_status()
        shows(page, ".name + .badge", ["reward -1"])
        page.click("#causes button")
        assert page.all(".task .label") == ["aa"]
        page.choose("show", "all")
        page.click("#reward-chart svg")
        assert len(page.all(".task")) == 1 and page.all("#version", "e.value") != [""]


def test_the_key_is_asked_for_and_reaches_no_url_or_log(browser, watch, tokenizer, caplog):
    from tests.support.browser import wait_for

    caplog.set_level(logging.DEBUG, "trueroll")
    key = "sésame-4711"
    with scripted_server(tokenizer, api_key=key) as server:
        server.http.headers["x-api-key"] = key
        say(server, "private", [], "One")
        browser.get(f"{server.url}/view")
        for offered, was_refused in (("wrong", "false"), (key, "true")):
            wait_for(browser, f"document.body.className == 'locked' && !$('refused').hidden == {was_refused}")
            assert "private" not in browser.page_source
            browser.find_element("id", "key").send_keys(offered + "\n")
        wait_for(browser, "document.body.dataset.readyMs")
        with watch(server.url) as page:  # The tab remembers the key.
            assert page.all(".name") == ["private"]
            urls = browser.execute_script("return performance.getEntries().map((entry) => entry.name)")
    assert any("/view/episodes/1" in url for url in urls)
    assert "401" in caplog.text and "4711" not in caplog.text + str(urls)


def test_images_arrive_and_the_reader_keeps_their_place(watch, templated):
    def looking_at(image):
        return [
            {"type": "image_url", "image_url": {"url": data_url(image)}},
            {"type": "text", "text": MARKUP},
        ]

    tokenizer = templated("qwen3_vl", vision=True)
    info = {"placeholder_ids": tokenizer.image_processor.placeholder_ids}
    with scripted_server(tokenizer, info=info) as server:
        history = say(server, "e", [], looking_at(png(0, 48, 32)), "A line.\n" * 200)
        with watch(server.url) as page:
            page.find(".prompt img").click()
            page.browser.execute_script("$('group').scrollTop = 700")
            say(server, "e", history, looking_at(png(1, 20, 60)))
            shows(page, ".turn", ["turn 0", "turn 1"])
            assert page.all("img", "[e.naturalWidth, e.matches('.large')]") == [[48, True], [20, False]]
            assert page.all("#group", "e.scrollTop") == [700]
            page.click("#modes [value=messages]")
            assert page.all(".message img", "e.naturalWidth") == [48, 20] and page.all("#injected") == []


def test_an_earlier_runs_store_is_read_whole_and_searched(watch, tokenizer, tmp_path):
    with Recorder(tmp_path / "run.db") as recorder, recorder.transaction():
        for place in range(3100):
            reply = {"type": "message", "role": "assistant", "content": "A Needle." if place == 5 else "Hay."}
            question = {"type": "message", "role": "user", "content": "Find the needle."}
            recorder.add_turn(str(place), replace(turn_after(None, 0), context=[question], items=[reply]))
            recorder.store.set_score(str(place), Score(place % 2, group=str(place // 4)))
    with (
        Recorder(tmp_path / "run.db") as recorder,
        scripted_server(tokenizer, Episodes(tokenizer, recorder)) as server,
        watch(server.url) as page,
    ):
        page.wait_for("document.body.dataset.wholeMs")
        assert {"Rollouts": "3,100", "Tasks": "775", "Mean reward": "0.5"}.items() <= page.stats.items()
        assert page.all(".sampled")[0] == "100 101 2 "  # Another model sampled them, so they stay ids.
        page.choose("scope", "replies")
        page.find("#search").send_keys("needle")
        shows(page, "#count, .name", ["1 task, 1 rollout", "5"])
        say(server, "new", [], "One", "More needles.")
        shows(page, "#count", ["2 tasks, 2 rollouts"])


def test_evicted_episodes_leave_and_a_lost_server_is_told(browser, watch, tokenizer):
    episodes = Episodes(tokenizer, memory_mb=0.5)
    with ExitStack() as running:
        server = running.enter_context(scripted_server(tokenizer, episodes))
        say(server, "first", [], "One")
        with watch(server.url) as page:
            page.find("#pause").click()
            for place in range(40):
                say(server, place, [], f"{place} " + "word " * 2000)
            assert page.all(".name") == ["first"]
            page.find("#pause").click()
            kept = len(episodes.overview())
            shows(page, "#count", [f"{kept} tasks, {kept} rollouts"])
            assert kept < 40
            running.close()
            shows(page, "#damage:not([hidden])", ["The server does not answer. This page keeps trying."])
            assert page.all("#status")[0].startswith("Offline")


def test_the_page_starts_anew_when_its_server_has_restarted(watch, tokenizer):
    with scripted_server(tokenizer) as server, watch(server.url) as page:
        server.service.instance = "another"
        page.wait_for("performance.getEntriesByType('navigation')[0].type == 'reload'")
        say(server, "later", [], "One")
        shows(page, ".name", ["later"])
