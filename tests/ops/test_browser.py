"""The status pages of a gateway that is mounted under a prefix, in headless Chromium."""

import os
import re
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import pytest
import requests
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select
from werkzeug import Response
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client

from sseproxy import Config, Gateway
from sseproxy.storage.ledger.store import open_ledger
from sseproxy.web.threaded import serving
from tests.ops.programs import program
from tests.ops.samples import HOSTILE, row
from tests.support import answers
from tests.support.environment import made_up_key, wait_for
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
        self.run("window.isOld = true")
        act()
        wait_for(lambda: self.run("return !window.isOld && document.readyState == 'complete'"))

    def click(self, text):
        self.follow(self.driver.find_element(By.LINK_TEXT, text).click)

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
def _no_refresh(browser):
    """On a slow machine, the overview would replace its elements between two steps of a test."""
    hide = {"source": "Object.defineProperty(document, 'hidden', {value: true})"}
    added = browser.driver.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", hide)
    yield
    browser.driver.execute_cdp_cmd("Page.removeScriptToEvaluateOnNewDocument", added)


@pytest.fixture
def site(provider, tmp_path, monkeypatch, _no_refresh):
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
        browser.follow(browser.open(site.url).find(".tiles [href*='ending=failed']").click)
        browser.follow(browser.find(".when a").click)
        assert cut in browser.text()
        browser.open(site.url + "/requests")
        assert re.search(r"clean . \d+, \d+ [\d.]+ m?s [\d.]+ m?s", browser.text("#requests tbody tr"))
        browser.follow(browser.find("[rel=next]").click)
        assert "Newest" in browser.text(".paging")


@pytest.mark.parametrize("width", [PHONE, DESKTOP])
def test_last_months_spend_is_read_by_tag(browser, site, tmp_path, width):
    last_month = datetime.now(UTC).replace(day=1) - timedelta(days=10)
    projects = {"atlas": 12.5, "beacon": 3, HOSTILE[0]: 0.5}
    with closing(open_ledger(tmp_path / "ledger.db")) as ledger:
        ledger.append([row(started_at=last_month.timestamp(), usd=n, tags={"project": p}) for p, n in projects.items()])
    site.ask(headers={"x-sseproxy-tags": "project=atlas"})
    browser.use(width)
    browser.open(site.url)
    browser.click("Spend")
    browser.click("Last month")
    Select(browser.find("[name=by]")).select_by_visible_text("tag project")
    browser.follow(browser.find(".filters button").click)
    assert re.search(r"atlas \$12.50 78% .* beacon \$3.00 19% .*<script>", browser.text("#groups")) and browser.fits()
    assert browser.text("#chart").startswith("$16.00") and f"{last_month:%Y-%m-%d} 3 $16.00" in browser.text(".numbers")
    assert '"beacon",1,1,' in requests.get(browser.find("[href*=csv]").get_attribute("href"), timeout=30).text
    browser.click("atlas")
    assert browser.text("#requests").count("clean") == 1


@pytest.mark.parametrize("width", [PHONE, DESKTOP])
def test_a_key_is_made_changed_rotated_and_revoked(browser, provider, tmp_path, monkeypatch, width):
    monkeypatch.setenv("ADMIN_KEY", admin := made_up_key("ADMIN_KEY"))
    tables = {
        "server": {"ledger": str(tmp_path / "ledger.db")},
        "providers": {"main": provider.table("openai")},
        "keys": {"root": {"key_env": "ADMIN_KEY", "admin": True}},
        "teams": {"search": {}},
    }
    gateway = Gateway(Config.from_dict(tables))

    def status(key):
        asked = {"json": question("openai", "m"), "headers": {"x-api-key": key}, "buffered": True}
        return Client(gateway).post(route("openai"), **asked).status_code

    def submit(form):
        assert browser.fits() and min(contrast(*pair) for pair in browser.run(COLOURS)) >= 4.5
        browser.follow(browser.find(f"{form} button").click)

    with closing(gateway), serving(DispatcherMiddleware(Response(status=404), {"/llm": gateway})) as port:
        browser.use(width)
        browser.open(f"http://any:{admin}@127.0.0.1:{port}/llm/")  # the browser keeps the login
        browser.open(f"http://127.0.0.1:{port}/llm/keys").find("#add summary").click()
        browser.find("#add [name=name]").send_keys("ada@example.com")
        browser.find("[name=tokens_per_day]").send_keys("many")
        Select(browser.find("#add [name=team]")).select_by_visible_text("search")
        submit("#add")
        assert "tokens_per_day: expected a whole number" in browser.text()
        browser.find("[name=tokens_per_day]").clear()
        browser.find("[name=tokens_per_day]").send_keys("1")
        submit("#add")
        first = browser.text("#secret pre")
        assert [status(first), status(first)] == [200, 429]
        browser.driver.refresh()
        assert first not in browser.driver.page_source and "team search blocked" in browser.text("#keys")

        browser.find("[name=tokens_per_day]").clear()
        submit("#change")
        assert "active" in browser.text("#keys") and "by root" in browser.text("#history")
        Select(browser.find("[name=overlap]")).select_by_visible_text("in an hour")
        submit("#rotate")
        second = browser.text("#secret pre")
        browser.driver.refresh()
        assert [status(first), status(second)] == [200, 200] and "old secret works until" in browser.text("#history")

        browser.find("#revoke [type=checkbox]").click()
        submit("#revoke")
        assert [status(first), status(second)] == [401, 401]
        browser.click("Keys")
        browser.click("revoked 1")
        assert "ada@example.com team search revoked" in browser.text("#keys") and browser.fits()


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
    for path in "/", "/keys", "/spend?by=user", "/requests", f"/requests/{last}":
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
