"""The page, in Chromium."""

import json
import re
from dataclasses import replace

import pytest

from tests.support.collecting import write_jsonl
from tests.support.image_turns import turn_seeing
from tests.support.images import png
from tests.support.page import Page
from tests.support.rows import gym_row, run, sampled_rows, tokens_of
from tests.support.served import serving
from trueroll import Engine, SamplingParams
from trueroll.chat import Tokenizer
from trueroll.core import Image
from trueroll.core.parts import data_url
from trueroll.episodes import Episodes
from trueroll.rollouts import Recorder, Turn, episode_rows
from trueroll.rollouts.images import encoded

MARKUP = '</script><img src="x" onerror="document.title=1"><b id="injected">&amp;</b><!-- \u2028 ${1}'


@pytest.fixture(scope="module")
def engine_rows(tiny_chat_model):
    params = SamplingParams(n=3, max_tokens=6, top_p=0.5, top_k=40, seed=0, ignore_eos=True)
    with Engine(tiny_chat_model, threads=1) as engine:
        return sampled_rows(engine, params, [engine.tokenizer.encode("Once upon")])


def graded(rewards_by_task):
    rows = [
        gym_row(reward=reward, prompt=f"Question {task}")
        | {"_ng_task_index": task, "_ng_rollout_index": repeat}
        for task, rewards in enumerate(rewards_by_task)
        for repeat, reward in enumerate(rewards)
    ]
    return rows[::-2] + rows[-2::-2]  # Gym writes them as they finish.


def test_the_summary_groups_and_filters(view):
    rows = graded([[1, 1], [0, 1], [0, 0.5], [None, None]])
    rows[0]["response"]["incomplete_details"] = {"reason": "max_output_tokens"}
    page = view(rows)
    expected = {"Rollouts": "8", "Tasks": "4", "Mean reward": "0.5833", "No variance": "33%", "Unscored": "2"}
    assert expected.items() <= page.stats.items()
    assert [title.split(" with")[0] for title in page.all("#histogram :enabled", "e.title")] == [
        "2 rollouts",
        "1 rollout",
        "3 rollouts",
    ]
    assert len(set(page.all(".episode", "e.offsetTop"))) == 1 and page.all(".episode b") == ["#0", "#1"]

    def tasks():
        return [int(title[-1]) for title in page.all(".task > :first-child")]

    for kind, shown in {
        "mixed": [1, 2],
        "flat": [0],
        "truncated": [3],
        "forked": [],
        "all": [0, 1, 2, 3],
    }.items():
        page.choose("show", kind)
        assert tasks() == shown
    page.choose("sort", "low")
    assert tasks() == [2, 1, 0, 3]
    page.click("#histogram :enabled")
    assert (tasks(), page.all(".episode .badge")) == ([2, 1], ["reward 0"])


def test_the_tasks_data_is_shown_once_and_the_verifiers_with_each_rollout(view):
    page = view([row | {"answer": MARKUP[:9], "got": row["reward"]} for row in graded([[0, 1]])])
    assert page.all(".prompt .fields span") == ['answer: "</script>"']
    assert page.all(".episode .fields span") == ["got: 0", "got: 1"]


def test_a_long_file_is_paged_and_searched_to_its_end(view):
    rows = graded([[0, 1]] * 130 + [[1] * 40])
    rows[200]["response"]["output"][0] = {"role": "assistant", "content": "A Needle."}
    page = view(rows)
    assert len(page.all(".task")) == 100
    page.find("#tasks .more").click()
    page.wait_for("document.querySelectorAll('.task').length == 131")
    page.click(".task:last-child")
    page.find("#group .more").click()
    page.wait_for("document.querySelectorAll('.episode').length == 40")
    page.find("#search").send_keys("needle")
    page.wait_for("document.getElementById('count').textContent == '1 task, 1 rollout'")
    page.wait_for("document.querySelector('.episode p').textContent == 'A Needle.'")


def test_tokens_are_coloured_by_logprob_mask_size_and_gap(view, engine_rows, tiny_chat_model):
    from selenium.webdriver import ActionChains

    rows = json.loads(json.dumps(engine_rows))
    tokens_of(rows[1])["generation_log_probs"][2] -= 0.25
    items = [tokens_of(row) for row in rows]
    page = view(rows, "--model", tiny_chat_model, "--threads", 1)
    assert page.all(".prompt .context") == ["Once upon"] and page.all(".episode .context") == []

    def follows(values):
        tints = [tint for _, tint in sorted(zip(values, page.tints(), strict=True))]
        return tints == sorted(tints) and tints[0] < tints[-1]

    assert follows([-value for item in items for value in item["generation_log_probs"]])
    page.click("#modes [value=mask]")
    assert follows([len(row) for item in items for row in item["sampling_mask"]])
    page.click("#modes [value=gap]")
    assert [place for place, tint in enumerate(page.tints()) if tint] == [8]

    ActionChains(page.browser).move_to_element(
        page.find(".episode:nth-child(2) .sampled :nth-child(3)")
    ).perform()
    tip = page.wait_for("document.getElementById('tip').textContent")
    width = len(items[1]["sampling_mask"][2])
    assert f"id {items[1]['generation_token_ids'][2]}\nposition 4, sampled" in tip
    assert f"mask of {width} ids\ngap 0.25" in tip


def test_the_recorded_models_tokenizer_is_used_if_it_is_at_hand(view, engine_rows):
    assert view(engine_rows).all(".prompt .context") == ["Once upon"]
    rows = [row | {"trueroll": row["trueroll"] | {"model": "nobody/nothing"}} for row in engine_rows]
    page = view(rows)
    assert "--tokenizer" in page.all("#subtitle")[0] and page.all("#modes :disabled") == ["Gap"]


def test_context_and_forks_are_marked(view, tiny_chat_model):
    first = Turn(
        prompt_token_ids=[1, 2], token_ids=[419, 1223], logprobs=[-1.0, -2.0], items=[{"role": "assistant"}]
    )
    second = replace(first, prompt_token_ids=[1, 2, 419, 1223, 369], id=1, parent=0)
    edited = replace(first, prompt_token_ids=[1, 2, 5941], id=2, parent=0, fork="edited")
    broken = gym_row(([1, 2], [419, 1223], [-1.0, -2.0]), ([1, 2, 5941], [369], [-1.0]))
    rows = [*episode_rows([first, second, edited], episode="e", reward=0.0), broken]
    page = view([row | {"_ng_task_index": 0} for row in rows], "--tokenizer", tiny_chat_model)
    assert page.all(".episode:first-child > .tokens", "e.classList[1] + ' ' + e.textContent") == [
        "context under",
        "sampled under",
    ]
    assert page.all(".episode:first-child .branch .tokens") == ["under", "ab", "under"]
    assert page.all(".fork") == ["Fork: edited", "Fork: its history leaves the earlier one at position 2"]
    assert (page.stats["Forks"], page.stats["Mean reward"]) == ("2", "0.5")  # An episode counts once.


@pytest.fixture(scope="module")
def recorded(tiny_chat_model, tmp_path_factory):
    """Two episodes of one group, from a real server. The first has a dropped retry and an edit."""
    path = tmp_path_factory.mktemp("recorded") / "episodes.jsonl"
    with (
        Engine(tiny_chat_model, threads=1) as engine,
        Recorder(path) as recorder,
        serving(engine, engine.tokenizer, Episodes(engine.tokenizer, recorder), recording=True) as server,
    ):

        def ask(episode, messages, text, seed=0):
            messages = [*messages, {"role": "user", "content": text}]
            body = {"messages": messages, "max_tokens": 5, "seed": seed, "temperature": 1 + seed / 4}
            reply = server.post(f"/episodes/{episode}/v1/chat/completions", body)
            return [*messages, reply["choices"][0]["message"]]

        first = ask("try/1", [], "One")
        ask("try/1", first, "Two", seed=1)
        second = ask("try/1", first, "Two", seed=2)
        ask("try/1", ask("try/1", second, "Three and more"), "Four")
        ask("try/1", second, "Three or less")
        ask("try/2", [], "One, said otherwise")
        server.post("/episodes/try/1/reward", {"reward": -1, "turn": 1})
        for reward, episode in enumerate(["try/1", "try/2"]):
            server.post(f"/episodes/{episode}/close", {"reward": reward, "group": "counting"})
    return path


def test_a_recorded_episode_is_one_tree_with_each_fork_where_it_happened(view, recorded):
    page = view(recorded)
    assert (page.all("#heading"), page.all(".name")) == (["Task counting"], ["try/1", "try/2"])
    assert (page.stats["Rollouts"], page.stats["Forks"], page.all("#count")) == (
        "2",
        "2",
        ["1 task, 2 rollouts"],
    )
    assert page.all(".episode:first-child > .turn") == ["turn 0", "turn 2", "turn 5"]
    assert page.all(".branch .turn") == ["turn 1 · its own reward -1 · unused", "turn 3", "turn 4"]
    before = page.all(".branch", "e.previousElementSibling.textContent")
    assert before[0].endswith("Two<|im_end|>\n<|im_start|>assistant\n") and before[1].endswith("user\nThree")
    assert page.all(".fork", "e.textContent + e.nextElementSibling.textContent.slice(0, 8)") == [
        "Fork: retryturn 2",
        "Fork: edited or less",
    ]
    assert [text.count("temperature") for text in page.all(".settings")] == [3, 1]
    page.click("#modes [value=messages]")
    assert page.all(".branch > summary + .message:not(.model) p") == ["Three and more"]
    assert page.all(".episode:first-child > .message:not(.model) p") == [
        "One",
        "Two",
        "Three or less",
    ]


def test_the_state_lives_in_the_url(view):
    page = view(graded([[1, 1], [0, 1], [0, 0.5]]))
    page.redraw(lambda: page.find("#low").send_keys("1"))
    page.click(".task:last-child")  # The first click after typing.
    assert (page.all("#heading"), page.browser.current_url.partition("#")[2]) == (["Task 1"], "task=1&low=1")
    page.browser.refresh()
    page.wait_for("document.body.dataset.readyMs")
    assert (page.all("#heading"), page.all("#low", "e.value"), len(page.all(".task"))) == (
        ["Task 1"],
        ["1"],
        2,
    )
    page.find("#search").send_keys("n 0")
    page.wait_for("document.querySelector('mark')?.textContent == 'n 0'")
    page.redraw(page.browser.back)
    assert (page.all("#search", "e.value"), page.all("mark"), len(page.all(".task"))) == ([""], [], 2)
    page.redraw(lambda: page.browser.execute_script("location.hash = 'mode=gap&sort=constructor&task=9'"))
    assert (page.all("#heading"), page.all("[aria-pressed=true]")) == (["Task 0"], ["Messages"])


def test_tasks_and_tokens_are_reached_by_keyboard(view, engine_rows):
    from selenium.webdriver import Keys

    page = view([row | {"_ng_task_index": task} for task, row in enumerate(engine_rows)])
    page.press("/")
    assert page.browser.switch_to.active_element == page.find("#search")
    while "task" not in page.browser.switch_to.active_element.get_attribute("class"):
        page.press(Keys.TAB)
    page.redraw(lambda: page.press(Keys.DOWN))
    assert page.all("#heading") == ["Task 1"]
    for _ in range(6):  # Past the three modes, the prompt and the button for the least likely token.
        page.press(Keys.TAB)
    page.press(Keys.END, Keys.LEFT)
    assert (
        f"id {tokens_of(engine_rows[1])['generation_token_ids'][-2]}\n" in page.all("#tip:not([hidden])")[0]
    )
    page.redraw(lambda: page.press("j"))
    assert page.all("#heading") == ["Task 2"]


def test_a_search_marks_the_tokens_that_it_found(view, recorded):
    page = view(recorded)
    page.find("#search").send_keys("OR LE")
    page.wait_for("[...document.querySelectorAll('.hit')].map((e) => e.textContent).join('') == ' or less'")


def test_two_runs_stand_side_by_side(view, engine_rows, tmp_path):
    rows = [row | {"_ng_task_index": 0, "_ng_rollout_index": place} for place, row in enumerate(engine_rows)]
    later = json.loads(json.dumps(rows[1:]))
    later[0]["reward"], tokens_of(later[0])["generation_token_ids"][3] = 0, 7
    page = view(rows, write_jsonl(tmp_path / "later.jsonl", later))
    assert page.all(".episode b") == ["A #0", "A #1", "B #1", "A #2", "B #2"]
    assert page.all(".episode", "e.offsetTop")[1] == page.all(".episode", "e.offsetTop")[2]
    assert page.all(".parting", "[...e.parentNode.children].indexOf(e)") == [3, 3]
    assert page.all(".episode .badge").count("same tokens") == 2
    assert page.all("#comparison tr:nth-of-type(2) > *") == ["reward", "1.000", "0.500", "-0.500"]
    assert page.all(".task b") == ["1.00", "0.50"]


def test_a_token_outside_its_mask_is_the_largest_gap(view, engine_rows, tiny_chat_model):
    rows = json.loads(json.dumps(engine_rows))
    item = tokens_of(rows[0])
    item["generation_token_ids"][-1] = next(t for t in range(99) if t not in item["sampling_mask"][-1])
    assert view(rows, "--model", tiny_chat_model, "--threads", 1).stats["Largest gap"] == "outside a mask"


def test_small_shares_failures_and_tasks_that_begin_alike(view):
    opening = "You are a careful assistant. Read the question, think, and answer it: "
    rows = [gym_row(prompt=f"{opening}{['cats', 'dogs'][place % 2]}?") for place in range(600)]
    rows[0]["response"]["incomplete_details"] = {"reason": "max_output_tokens"}
    rows[2] |= {"_ng_failure_class": "agent_run_error", "_ng_failure_response_body": "No such tool."}
    page = view(rows)
    assert page.stats["Truncated"] == "<1%" and "No such tool." in page.all(".message p")
    assert page.all(".task > :first-child") == ["#0…answer it: cats?", "#1…answer it: dogs?"]


def test_a_page_that_is_cut_short_says_so(view, tmp_path):
    browser = view(graded([[0, 1]] * 40)).browser
    whole = (tmp_path / "page.html").read_bytes()
    (tmp_path / "cut.html").write_bytes(whole[:-100])
    page = Page(browser, tmp_path / "cut.html")
    assert "cut short" in page.all("#damage:not([hidden])")[0]
    page.click(".task:nth-child(2)")
    assert page.all("#heading") == ["Task 1"] and page.all(".episode") == [] and page.all(".error")


def test_text_stays_text(view, tiny_chat_model):
    text = MARKUP + " 東京 🙂"
    ids = Tokenizer.load(tiny_chat_model).encode(text)
    row = gym_row((ids, ids, [-1.0] * len(ids)), prompt=text + "\ud800")
    row["response"] |= {"model": MARKUP}
    tokens_of(row)["content"] = text
    row["response"]["output"] += [
        {"type": MARKUP},
        {"type": "function_call", "name": MARKUP, "arguments": MARKUP},
    ]
    page = view([row], "--tokenizer", tiny_chat_model, name="<i>&lt;.jsonl")
    assert page.all(".context") == [text] and page.all(".sampled")[0].replace("·", "") == text
    page.click("#modes [value=messages]")
    assert page.all(".episode p")[::2] == [text, f"{MARKUP}({MARKUP})"]
    assert (page.browser.title, page.all("#subtitle")) == ("<i>&lt;.jsonl", [MARKUP])
    assert page.all("img, #injected, h1 i") == []
    assert page.browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_gyms_own_files_open(view, shared_data):
    paths = sorted((shared_data / "nemo-gym").glob("*rollouts*.jsonl"))
    assert len(paths) == 6
    for path in paths:
        page = view(path)
        assert page.stats["Rollouts"] == str(len(path.read_text().splitlines()))
        assert any(page.all(".episode .message p")), path.name


def test_a_broken_row_is_left_out_and_said(view):
    page = view([gym_row(), gym_row(([1], [2, 3], [-1.0])), 7, 7, 7, 7, gym_row()])
    assert page.stats["Rollouts"] == "2"
    assert re.search("Line 2 of rollouts.jsonl is left out: .*And 2 more", page.all("#subtitle")[0])


def test_only_a_page_is_ever_replaced(tmp_path, capsys):
    path = write_jsonl(tmp_path / "run.jsonl", [gym_row()])
    assert run(capsys, "view", path)[0] == run(capsys, "view", path)[0] == 0
    page = (tmp_path / "run.html").read_bytes()
    assert not re.search(rb"https?://|src=|href=", page.partition(b'id="index"')[0])
    before = path.read_bytes()
    status, printed = run(capsys, "view", path, "--out", path)
    assert status == 2 and "not a page" in printed and path.read_bytes() == before
    status, printed = run(capsys, "view", write_jsonl(path, []))
    assert status == 2 and "holds no rollouts" in printed
    assert (tmp_path / "run.html").read_bytes() == page and len(list(tmp_path.iterdir())) == 2


def test_each_image_is_in_the_page_once_and_shown_in_its_place(view, tmp_path):
    first, second = png(0, 48, 32), png(1, 20, 60)
    opening = turn_seeing(None, 0, first)
    turns = [opening, turn_seeing(opening, 1, second, first)]
    page = view([episode_rows(turns, episode=name, group="g")[0] for name in "ab"])
    markup = (tmp_path / "page.html").read_text()
    assert [markup.count(encoded(image)) for image in (first, second)] == [1, 1]
    for mode, box in (("messages", ".message"), ("logprob", ".context .folded")):
        page.click(f"#modes [value={mode}]")
        assert page.all(f".prompt {box} img", "e.naturalWidth") == [48]
        assert page.all(f".episode {box} img", "e.naturalWidth") == [20, 48] * 2
    assert page.all(".prompt .context > span") == ["1 ", "⟨image, 3 ids⟩", "7 "]
    page.find(".prompt .folded img").click()
    assert (page.all("#tip"), len(page.all(".large"))) == (
        ["an image of 3 ids\npositions 1 to 3, context"],
        1,
    )


def test_prompts_that_differ_only_in_their_images_are_not_shown_as_one(view):
    turns = [turn_seeing(None, 0, png(0, width)) for width in (10, 11)]
    page = view([episode_rows([turn], episode=str(id(turn)), group="g")[0] for turn in turns])
    page.click("#modes [value=logprob]")
    assert page.all(".episode img", "e.naturalWidth") == [10, 11]


def test_no_url_is_fetched_and_no_svg_is_drawn(view, tmp_path):
    svg = Image(b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>')
    (tmp_path / "a.png").write_bytes(png().data)
    urls = ["a.png", f"data:image/svg+xml;base64,{encoded(svg)}", data_url(Image(png().data[:20])), MARKUP]
    parts = [{"type": "input_image", "image_url": url} for url in urls]
    page = view([gym_row(prompt=[{"role": "user", "content": parts}])])
    page.wait_for("!document.querySelector('img')")
    assert page.all(".prompt p") == [
        "[an image that the row does not hold: a.png][an image that is not a PNG, JPEG, WebP or GIF file]"
        f"[a damaged image][an image that the row does not hold: {MARKUP}]"
    ]
    assert encoded(svg) not in (tmp_path / "page.html").read_text()
