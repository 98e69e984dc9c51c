"""The viewer's page in a browser, as its tests read and drive it."""

from contextlib import contextmanager

_IN_SIGHT = """{
    const { left, top, width, height } = e.getClientRects()[0];
    const found = document.elementFromPoint(left + width / 2, top + height / 2);
    return found === e || found === e.parentElement;
}"""


class Page:
    def __init__(self, browser, address):
        from tests.support.browser import open_page, wait_for

        self.browser = browser
        self.wait_for = lambda script: wait_for(browser, script)
        open_page(browser, address)

    def all(self, selector, value="e.textContent"):
        script = f"return [...document.querySelectorAll(arguments[0])].map((e) => {value})"
        return self.browser.execute_script(script, selector)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def redraw(self, action):
        """Do something that draws the group again, and wait for that."""
        self.browser.execute_script("document.getElementById('group').append(document.createElement('hr'))")
        action()
        self.wait_for("!document.querySelector('#group hr')")

    def click(self, selector):
        self.redraw(self.find(selector).click)

    def choose(self, select, value):
        self.click(f"#{select} [value={value}]")

    def press(self, *keys):
        self.browser.switch_to.active_element.send_keys(*keys)

    @property
    def stats(self):
        return dict(zip(self.all("dt"), self.all("dd"), strict=True))

    def tints(self):
        alphas = self.all(".sampled span", "getComputedStyle(e).backgroundColor")
        return [float(colour[:-1].split(",")[3]) for colour in alphas]

    def in_sight(self, selector):
        """Whether a reader can see each of these elements: no box and no edge of the window hides it."""
        return self.all(selector, _IN_SIGHT)

    @contextmanager
    def sized(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        try:
            yield
        finally:
            self.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
