"""Writing and opening the page of a large rollout file, and checking that file without a model.

    python benchmarks/viewer.py [--quick]

The files come from collector.py's instant backend. Needs selenium, chromium and chromedriver.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

from tests.support.browser import open_page, start_chromium, wait_for  # noqa: E402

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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a smoke test")
    sizes = (100,) if parser.parse_args().quick else (1000, 10_000)
    if (browser := start_chromium()) is None:
        sys.exit("chromium and chromedriver are not on PATH.")
    with browser, tempfile.TemporaryDirectory() as folder:
        table = [measure(browser, Path(folder), count) for count in sizes]
    print("".join(f"{name:>11}" for name in table[0]))
    for row in table:
        print("".join(f"{value:>11{'d' if name == 'tasks' else '.2f'}}" for name, value in row.items()))
    print("8 samples a task. Opens: the whole page is read, and the summary and a group are drawn.")


if __name__ == "__main__":
    main()
