"""Writing and opening the page of a large rollout file, and checking that file without a model.

Then a server's live page, on a store of 100,000 episodes, and what watching costs that server's recording.

    python benchmarks/viewer.py [--quick] [--live]

The files come from collector.py's instant backend. Needs selenium, chromium and chromedriver.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

from tests.support.browser import open_page, start_chromium, wait_for  # noqa: E402
from tests.support.scripted import ScriptedBackend  # noqa: E402
from tests.support.served import serving  # noqa: E402
from tests.support.turns import turn_after  # noqa: E402
from trueroll.chat import Tokenizer  # noqa: E402
from trueroll.core import WeightSpan  # noqa: E402
from trueroll.episodes import Episodes  # noqa: E402
from trueroll.rollouts import Recorder  # noqa: E402
from trueroll.rollouts.score import Score  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAST_GROUP = """
const done = arguments[0], started = performance.now();
drawTask(tasks.at(-1)).then(() => done(performance.now() - started));
"""


def run(*arguments):
    """The seconds and peak megabytes of a Python process."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - started, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(browser, folder, count):
    tasks, rollouts, page = folder / "tasks.jsonl", folder / f"{count}.jsonl", folder / f"{count}.html"
    rows = ({"prompt": f"What is the last digit of {task}?", "answer": task % 10} for task in range(count))
    tasks.write_text("".join(json.dumps(row) + "\n" for row in rows))
    run(HERE / "collector.py", "--one", tasks, rollouts)
    verified, written = run("-m", "trueroll", "verify", rollouts), run("-m", "trueroll", "view", rollouts)
    drawn = open_page(browser, page)
    loaded = wait_for(browser, "performance.getEntriesByType('navigation')[0].loadEventEnd")
    return {
        "tasks": count,
        "file MB": rollouts.stat().st_size / 2**20,
        "verify s": verified[0],
        "verify MB": verified[1],
        "view s": written[0],
        "view MB": written[1],
        "page MB": page.stat().st_size / 2**20,
        "opens s": max(drawn, loaded) / 1000,
        "click s": browser.execute_async_script(LAST_GROUP) / 1000,
    }


def write_store(path, count):
    """Groups of 8 episodes, each one turn of 200 tokens, under 200 weight versions."""
    ids = list(range(100, 300))
    sampled = replace(turn_after(None, 0), token_ids=ids, logprobs=[-0.5] * len(ids), mask=None)
    with Recorder(path) as recorder, recorder.transaction():
        for place in range(count):
            name, task, version = f"episode-{place}", place // 8, place * 200 // count
            question = {"type": "message", "role": "user", "content": f"What is the last digit of {task}?"}
            reply = {"type": "message", "role": "assistant", "content": f"Let me see {place}. " * 50}
            spans = [WeightSpan(str(version), 0, len(ids))]
            turn = replace(sampled, context=[question], items=[reply], weight_versions=spans)
            number = recorder.add_turn(name, turn)
            recorder.store.set_score(name, Score(float(place * 37 % 250 < version), group=str(task)))
            recorder.store.close_episode(number)


def turns_per_second(server, goes_on):
    """Of one client that records turn after turn, and the longest that one of them took."""
    body, seconds = {"messages": [{"role": "user", "content": "Go on."}]}, []
    while not seconds or goes_on(sum(seconds)):
        started = time.perf_counter()
        server.post("/v1/chat/completions", body)
        seconds.append(time.perf_counter() - started)
    return len(seconds) / sum(seconds), max(seconds)


def measure_live(browser, path, count, seconds):
    write_store(path, count)
    tokenizer, figures = Tokenizer.load(MODEL), {}
    gc.freeze()  # As `trueroll serve` does.

    def opened(server):
        drawn = open_page(browser, f"{server.url}/view")
        whole = int(wait_for(browser, "document.body.dataset.wholeMs"))
        assert browser.execute_script("return allRows().length") >= count
        return drawn / 1000, whole / 1000

    def serve(recorder):
        backend = ScriptedBackend(lambda request, index: [*range(100, 150), 2], chunk=64, model="m")
        return serving(backend, tokenizer, Episodes(tokenizer, recorder), recording=True)

    with Recorder(path) as recorder:
        with serve(recorder) as server:
            browser.get(f"{server.url}/version")  # A browser's first page also pays for its own start.
            figures["first visit: opens s, all read s"] = opened(server)
            figures["next visit: opens s, all read s"] = opened(server)
            browser.get("about:blank")
        with serve(recorder) as server:  # A new one has read nothing of the store.
            turns_per_second(server, lambda spent: False)  # The first turn compiles the chat template.
            rate = partial(turns_per_second, server, lambda spent: spent < seconds)
            figures["unwatched: turns/s, slowest s"] = rate()
            open_page(browser, f"{server.url}/view")
            figures["while the page reads: turns/s, slowest s"] = rate()
            wait_for(browser, "document.body.dataset.wholeMs")
            figures["watched: turns/s, slowest s"] = rate()
            browser.get("about:blank")
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a smoke test")
    parser.add_argument("--live", action="store_true", help="only the live page")
    flags = parser.parse_args()
    sizes, episodes, seconds = ((100,), 3000, 0.2) if flags.quick else ((1000, 10_000), 100_000, 4)
    if (browser := start_chromium()) is None:
        sys.exit("chromium and chromedriver are not on PATH.")
    with browser, tempfile.TemporaryDirectory() as folder:
        print(f"Live, on {episodes:,} episodes. Opens: the newest are drawn. All read: the charts are whole.")
        for name, pair in measure_live(browser, Path(folder, "run.db"), episodes, seconds).items():
            print(f"{name:<42}{pair[0]:>9.2f}{pair[1]:>9.2f}")
        if flags.live:
            return
        table = [measure(browser, Path(folder), count) for count in sizes]
    print("".join(f"{name:>11}" for name in table[0]))
    for row in table:
        print("".join(f"{value:>11{'d' if name == 'tasks' else '.2f'}}" for name, value in row.items()))
    print("8 samples a task. Opens: the whole page is read, and the summary and a group are drawn.")


if __name__ == "__main__":
    main()
