import pytest

from tests.support.collecting import write_jsonl
from tests.support.page import Page
from tests.support.rows import run


@pytest.fixture(scope="package")
def browser():
    pytest.importorskip("selenium")
    from tests.support.browser import start_chromium

    if (browser := start_chromium()) is None:
        pytest.skip("chromium and chromedriver are not installed")
    with browser:
        yield browser


@pytest.fixture
def view(browser, tmp_path, capsys):
    def view(rows, *flags, name="rollouts.jsonl"):
        path = write_jsonl(tmp_path / name, rows) if isinstance(rows, list) else rows
        status, printed = run(capsys, "view", path, "--out", tmp_path / "page.html", *flags)
        assert status == 0, printed
        return Page(browser, tmp_path / "page.html")

    yield view
    assert browser.get_log("browser") == []  # No script error, and nothing that the page's policy blocked.
