"""The installed Chromium and Firefox behind one interface, and the checks that both pages get."""

import time
from contextlib import contextmanager

BROWSERS = {"chromium": ["chromium", "chromium-browser"], "firefox": ["firefox-esr", "firefox"]}
DESKTOP, PHONE = {"width": 1280, "height": 760}, {"width": 360, "height": 700}
_NEXT_FRAME = "new Promise(requestAnimationFrame)"  # The page of questions starts with its first frame.

# The ratio of WCAG 2 for each visible text, on the first ground behind it. Disabled controls are exempt.
_CONTRASTS = """() => {
  const numbers = (color) => color.match(/[\\d.]+/g).map(Number);
  const linear = (value) => (value <= 10 ? value / 255 / 12.92 : ((value / 255 + 0.055) / 1.055) ** 2.4);
  const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const ground = (each) => {
    const color = numbers(getComputedStyle(each).backgroundColor);
    return color[3] === 0 ? ground(each.parentElement) : light(color);
  };
  const hasText = (each) => [...each.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
  const shown = [...document.querySelectorAll("body *")].filter((x) => x.getClientRects().length);
  const texts = shown.filter((each) => hasText(each) && !each.closest(":disabled")).map((each) => [each]);
  texts.push(...shown.filter((each) => each.placeholder).map((each) => [each, "::placeholder"]));
  return [ground(document.body), texts.map(([each, part]) => {
    const ratio = light(numbers(getComputedStyle(each, part).color)) / ground(each);
    return [each.textContent, Math.max(ratio, 1 / ratio)];
  })];
}"""


class Browser:
    """One profile. A new tab is slow in Firefox, so the first stays open from test to test."""

    def __init__(self, name, browser, downloads):
        self.name, self.downloads, self._faults, self._used = name, downloads, [], []
        self._profile = browser.new_context(has_touch=True)
        self._first = self._new_tab()
        # Firefox cannot be told a page's theme, so it is launched in the dark one.
        self.themes = ["light", "dark"] if name == "chromium" else ["dark"]

    def _new_tab(self):
        page = self._profile.new_page()
        page.set_default_timeout(15_000)
        page.on("pageerror", lambda error: self._faults.append(error))
        page.on("console", lambda message: message.type != "error" or self._faults.append(message.text))
        page.on("request", lambda sent: not sent.url.startswith("http") or self._faults.append(sent.url))
        return page

    def visit(self, path, *, on_phone=False, before=""):
        """Return another tab, which shows a file and has run a script `before` it."""
        self._used.append(page := self._new_tab() if before or self._first in self._used else self._first)
        page.set_viewport_size(PHONE if on_phone else DESKTOP)
        if before:
            page.add_init_script(before)
        page.goto(path.as_uri())
        page.evaluate(_NEXT_FRAME)
        return page

    def reload(self, page):
        """Reload a tab in front, and wait until it is drawn."""
        page.bring_to_front()
        page.reload()
        page.evaluate(_NEXT_FRAME)

    def reset(self):
        """Clear what the pages stored, and return their errors and what they asked of the network."""
        while self._used:
            (page := self._used.pop()).evaluate("try { localStorage.clear() } catch {}")
            if page is not self._first:
                page.close()
        faults, self._faults = self._faults, []
        return faults

    def download(self, page, start):
        """Return the file that `start` downloads. As in any browser, it replaces none."""
        earlier = {*self.downloads.iterdir()}
        if self.name == "chromium":
            with page.expect_download() as download:
                start()
            if (path := self.downloads / download.value.suggested_filename) in earlier:
                path = path.with_stem(f"{path.stem} ({len(earlier)})")
            download.value.save_as(path)
            return path
        start()
        for _ in range(300):  # Firefox writes the file itself, and does not tell Playwright.
            if new := [x for x in {*self.downloads.glob("*.csv")} - earlier if x.stat().st_size]:
                return new[0]
            time.sleep(0.05)
        raise TimeoutError("nothing was downloaded")

    def check_contrast(self, page):
        """Assert that the page follows each theme, and that all its text meets WCAG AA in it."""
        for theme in self.themes:
            page.emulate_media(color_scheme=theme)
            ground, ratios = page.evaluate(_CONTRASTS)
            assert ground < 0.1 if theme == "dark" else ground > 0.9
            assert ratios and [(text, ratio) for text, ratio in ratios if ratio < 4.5] == []


@contextmanager
def launched(name, program, downloads):
    from playwright.sync_api import sync_playwright

    if name == "chromium":
        options = {"args": ["--disable-background-networking"]}
    else:  # This channel drives an ordinary Firefox, by WebDriver BiDi.
        dark = {"layout.css.prefers-color-scheme.content-override": 0}
        options = {"channel": "moz-firefox", "firefox_user_prefs": dark, "downloads_path": downloads}
    with sync_playwright() as playwright:
        yield Browser(name, playwright[name].launch(executable_path=program, **options), downloads)
