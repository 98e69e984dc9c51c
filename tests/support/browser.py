"""Headless Chromium, for the page's tests and its benchmark."""

import os
import shutil

from selenium import webdriver
from selenium.webdriver.support.ui import WebDriverWait

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1440,1000"
)


def start_chromium():
    """None where Chromium or its driver is absent. Both are named, so Selenium downloads nothing."""
    binary, driver = (
        shutil.which("chromium") or shutil.which("chromium-browser"),
        shutil.which("chromedriver"),
    )
    if not (binary and driver):
        return None
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in [*FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]:
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def wait_for(browser, script):
    return WebDriverWait(browser, 60, 0.02).until(lambda _: browser.execute_script(f"return {script}"))


def open_page(browser, address):
    """Returns the milliseconds from navigation until the summary and the first group were drawn.

    `address` is a file's path, or a URL on loopback.
    """
    browser.get(address if isinstance(address, str) else address.resolve().as_uri())
    return int(wait_for(browser, "document.body.dataset.readyMs"))
