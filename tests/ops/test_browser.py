"""The status pages of a gateway that is mounted under a prefix, in headless Chromium."""

import os
import re
from contextlib import closing, suppress

import pytest
import requests
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from werkzeug import Response
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client

from sseproxy import Config, Gateway
from sseproxy.web.threaded import serving
from tests.ops.programs import program
from tests.ops.samples import HOSTILE
from tests.support import answers
from tests.support.environment import wait_for
from tests.support.provider import HANG, RESET, Reply, answering, refusal
from tests.support.questions import question, route

PHONE, DESKTOP = 390, 1280
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Each text's colour, and that of the nearest background behind it.
COLOURS = """
const behind = each => {
  const colour = getComputedStyle(each).backgroundColor;
  return colour.startsWith("rgba") ? behind(each.parentElement) : colour;
};
return [...document.body.querySelectorAll("*")]
  .filter(each => each.checkVisibility() && [...each.childNodes].some(n => n.nodeType == 3 && n.data.trim()))
  .map(each => [getComputedStyle(each).color, behind(each)]);
"""


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def use(self, width, scheme="light"):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def open(self, url):
        self.driver.get(url)
        return self

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def text(self, selector="main"):
        """Only what can be seen."""
        return " ".join(self.find(selector).text.split())

    def follow(self, act):
        before = self.driver.current_url
        act()
        wait_for(lambda: self.driver.current_url != before and self.run("return document.readyState") == "complete")

    def run(self, script):
        return self.driver.execute_script(script)

    def fits(self):
        self.run("document.querySelectorAll('details').forEach(each => each.open = true)")
        return self.run("const root = document.documentElement; return root.scrollWidth <= root.clientWidth")


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium", "chromium-browser", "google-chrome")
    for flag in FLAGS + ["--no-sandbox"] * (os.name == "posix" and os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        yield Browser(driver)


class Site:
    def __init__(self, gateway, url):
        self.url, self._client = url, Client(gateway)

    def ask(self, model="m", times=1, headers=None, **fields):
        """Returns the last request's id."""
        for _ in range(times):
            body = question("openai", model, **fields)
            response = self._client.post(route("openai"), json=body, headers=headers, buffered=True)
        return response.headers["x-sseproxy-request-id"]

    def give_up(self):
        with suppress(requests.Timeout):
            requests.post(self.url + route("openai"), json=question("openai", "m"), timeout=0.4)


@pytest.fixture
def site(provider, tmp_path, monkeypatch):
    monkeypatch.setattr("sseproxy.routing.cooldowns.FIRST_DELAY", 0.001)
    monkeypatch.setattr("sseproxy.routing.cooldowns.LONGEST_DELAY", 0.001)
    monkeypatch.setattr("sseproxy.monitoring.health.SHORTEST_SILENCE", 0.25)
    tables = {
        "server": {"ledger": str(tmp_path / "ledger.db")},
        "providers": {"main": provider.table("openai"), "spare": provider.table("openai")},
        "models": {"m": ["main/first", "spare/second"]},
    }
    gateway = Gateway(Config.from_dict(tables))
    with closing(gateway), serving(DispatcherMiddleware(Response(status=404), {"/llm": gateway})) as port:
        yield Site(gateway, f"http://127.0.0.1:{port}/llm")


@pytest.mark.parametrize("width", [PHONE, DESKTOP])
def test_a_provider_goes_down_comes_back_hangs_and_comes_back(browser, site, provider, width):
    def state():
        return re.search(r"main (\w+)", browser.open(site.url).text("#providers"))[1]

    browser.use(width)
    assert state() == "idle"
    site.ask(times=40)
    provider.script("first", refusal("openai", 400, "This model's maximum context length is 8192 tokens"))
    provider.script("frist", refusal("openai", 404, "No such model"))
    site.ask(times=3)
    site.ask("main/frist", times=3)
    assert state() == "healthy"

    provider.script("first", Reply(before=RESET))
    site.ask(times=12)
    assert state() == "down" and browser.fits()
    assert re.search(
        r"main is down since .* UTC, for .* spare took 12 requests\. first: The ", browser.text(".incident")
    )
    browser.follow(browser.find(".incident a").click)
    assert re.search("1. main/first failed .* 2. spare/second clean", browser.text("#attempts"))

    provider.script("first", answering(answers.TEXT))
    site.ask(times=10)
    assert state() == "healthy" and "Was down for" in browser.text("#providers")

    provider.script("first", Reply(before=HANG))
    wait_for(lambda: site.give_up() or state() == "hanging")
    assert "and then the client gave up" in browser.text(".incident")

    provider.script("first", answering(answers.TEXT))
    site.ask(times=10)
    assert state() == "healthy" and "is hanging" not in browser.text()


def test_an_old_request_is_found_by_its_id_and_through_the_tiles(browser, site, provider):
    provider.script("cut", Reply(*answers.stream("openai").cut, RESET))
    cut = site.ask("main/cut", stream=True, headers={"x-request-id": "ticket-5", "x-sseproxy-tags": "project=atlas"})
    site.ask(times=300)
    for width in PHONE, DESKTOP:
        browser.use(width)
        for name in f" {cut} ", "ticket-5":
            field = browser.open(site.url).find("[name=id]")
            browser.follow(lambda field=field, name=name: field.send_keys(name + Keys.ENTER))
            assert f"Request failed {cut}" in browser.text() and browser.fits()
        browser.follow(browser.find("[href*=tag]").click)
        assert "main/cut" in browser.text("#requests") and "clean" not in browser.text("#requests")
        browser.follow(browser.open(site.url).find(".tiles [href$=failed]").click)
        browser.follow(browser.find(".when a").click)
        assert cut in browser.text()
        browser.open(site.url + "/requests")
        assert re.search(r"clean . \d+, \d+ [\d.]+ m?s [\d.]+ m?s", browser.text("#requests tbody tr"))
        browser.follow(browser.find("[rel=next]").click)
        assert "Newest" in browser.text(".paging")


def contrast(*colours):
    def luminance(colour):
        parts = [int(each) / 255 for each in re.findall(r"\d+", colour)]
        linear = [each / 12.92 if each <= 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in parts]
        return sum(weight * each for weight, each in zip((0.2126, 0.7152, 0.0722), linear, strict=True))

    dark, light = sorted(map(luminance, colours))
    return (light + 0.05) / (dark + 0.05)


@pytest.mark.parametrize(("width", "scheme"), [(320, "dark"), (PHONE, "light"), (1000, "dark"), (DESKTOP, "light")])
def test_every_page_fits_can_be_read_and_runs_nothing_foreign(browser, site, provider, width, scheme):
    browser.use(width, scheme)
    provider.script("first", refusal("openai", 503, HOSTILE[0] + "long" * 100))
    for name in (*HOSTILE, "long" * 50):
        site.ask(f"spare/{name}", user=name)
    last = site.ask(times=3, user=HOSTILE[0])
    for path in "/", "/keys", "/requests", f"/requests/{last}":
        assert browser.open(site.url + path).fits(), path
        assert "sseproxy" in browser.driver.title and browser.run("return document.scripts.length") == (path == "/")
        assert path == "/keys" or "document.title=" in browser.text()
        assert min(contrast(*pair) for pair in browser.run(COLOURS)) >= 4.5
        assert browser.run("return performance.getEntriesByType('resource')") == []


def test_a_chart_gives_its_values_without_a_mouse_and_a_snippet_is_copied(browser, site):
    browser.use(PHONE)
    site.ask(times=7)
    browser.open(site.url).find(".numbers summary").send_keys(Keys.ENTER)
    assert re.search(r"\d\d:00 \d 0 0 unknown", browser.text(".numbers"))
    tapped = "const bar = document.querySelector('.bar').parentElement; bar.focus();"
    assert "request" in browser.run(tapped + "return getComputedStyle(bar, '::after').content")
    browser.find("button.copy").click()
    assert browser.run("return getSelection().toString()").startswith(f"curl -N {site.url}/v1/chat/completions")
