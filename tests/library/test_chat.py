"""The chat example in headless Chromium, under gunicorn with two workers and at a phone's width.

With SSEPROXY_TEST_SCREENSHOTS set to a folder, it leaves a picture of each state there.
"""

import json
import os
import shutil
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest
import requests
from selenium.common import WebDriverException
from selenium.webdriver.common.keys import Keys

from tests.ops.test_browser import DESKTOP, PHONE, browser  # noqa: F401
from tests.support.environment import PATIENCE, ROOT, wait_for
from tests.support.serve import Served

HOSTILE = "<img src=x onerror=\"document.title='taken'\"></p><script>document.title='taken'</script> &amp; {{ 7 * 7 }}"
PASSWORD = "made-up password"
LONG = "Server-sent events are lines of text on a response that stays open. "


class Chat:
    def __init__(self, browser, url, folder):  # noqa: F811
        self.browser, self.url, self.folder = browser, url, folder

    def submit(self, act):
        self.browser.run("window.isOld = true")
        act()
        self.until("!window.isOld && document.readyState == 'complete'")

    def until(self, condition):
        def holds():
            try:
                return self.browser.run(f"return {condition}")
            except WebDriverException:  # between two pages
                return False

        wait_for(holds, condition)

    def sign_in(self, name, password=PASSWORD, button="[name=register]"):
        self.browser.driver.delete_all_cookies()
        self.browser.open(self.url)
        self.browser.find("[name=name]").send_keys(name)
        self.browser.find("[name=password]").send_keys(password)
        self.submit(self.browser.find(button).click)

    def send(self, text):
        self.submit(lambda: self.browser.find("textarea").send_keys(text, Keys.ENTER))

    def shows(self, text):
        self.until(f"document.body.innerText.includes({json.dumps(text)})")

    def ended(self):
        self.until("document.querySelector('#stop').hidden")

    def reload(self):
        self.submit(self.browser.driver.refresh)

    def all(self, selector):
        return self.browser.run(f"return [...document.querySelectorAll('{selector}')].map(each => each.textContent)")

    def saved(self):
        def is_saved():
            self.reload()
            return not self.all("[data-url]")

        wait_for(is_saved, "the answer to be in the history")

    def look(self, name):
        assert self.browser.fits()
        if folder := os.environ.get("SSEPROXY_TEST_SCREENSHOTS"):
            self.browser.driver.save_screenshot(Path(folder, f"{name}.png"))


@pytest.fixture
def chat(browser, fake, tmp_path):  # noqa: F811
    """A user has a dollar a day, which buys 2,000 tokens of answers."""
    folder = shutil.copytree(ROOT / "examples/chat", tmp_path / "chat", ignore=shutil.ignore_patterns("instance"))
    tables = {"providers": {"fake": fake.table()}, "prices": {"fake/*": {"input": 0, "output": 500}}}
    env = {"FLASK_SSEPROXY": json.dumps(tables), "FLASK_USD_PER_DAY": "1"}
    options = ("--workers=2", "--threads=20", "--bind=127.0.0.1:0", "--no-control-socket", f"--chdir={folder}")
    with Served(arguments=("gunicorn", *options, "app:app"), env=env) as served:
        browser.use(PHONE)
        yield Chat(browser.open(served.url), served.url, folder)
        assert "Traceback" not in served.log


def test_sending_a_reload_and_history(chat, fake):
    chat.look("login")
    chat.sign_in("Ada")
    chat.look("empty")
    reloaded = threading.Event()
    fake.says(LONG, reloaded, HOSTILE).says("You are welcome.")
    chat.send("What are server-sent events?")
    chat.shows(LONG.strip())
    chat.look("streaming")
    chat.reload()
    chat.shows(LONG.strip())
    reloaded.set()
    chat.ended()
    assert (chat.all(".answer"), chat.all(".problem"), len(fake.requests)) == ([LONG + HOSTILE], [], 1)
    assert not chat.all("main img")

    chat.saved()
    chat.send(HOSTILE)
    chat.saved()
    assert chat.all("main p") == ["What are server-sent events?", LONG + HOSTILE, HOSTILE, "You are welcome."]
    assert [each["content"] for each in fake.requests[1]["messages"]] == chat.all("main p")[:3]
    assert chat.browser.driver.title == "Chat" and not chat.all("main img")
    chat.browser.use(DESKTOP, "dark")
    chat.look("history")


def test_stop_and_a_cut(chat, fake):
    chat.sign_in("ada")
    fake.says(LONG, 2 * PATIENCE, "Never.").cuts("The three causes are").says("Hello.")
    chat.send("Tell me everything.")
    chat.shows(LONG.strip())
    chat.browser.find("#stop").click()
    chat.shows("You stopped this answer.")
    chat.look("stopped")
    wait_for(lambda: fake.hang_ups)
    wait_for(lambda: chat.browser.run("return fetch('/llm/v1/key').then(each => each.json())")["used"]["usd_today"])

    chat.send("Why do streams break?")
    for _ in range(2):
        chat.shows("This answer broke off. The provider closed")
        assert chat.all(".answer") == ["The three causes are"]
        chat.look("cut")
        chat.reload()
    chat.ended()
    chat.send("Hello")
    chat.saved()
    assert len(chat.all(".problem")) == 2 and len(fake.requests[2]["messages"]) == 1


def test_a_spent_budget_and_a_second_user(chat, fake):
    chat.sign_in("ada")
    fake.says(LONG * 130).says("Hello, Bob.")
    chat.send("Write a book.")
    chat.saved()
    chat.until("fetch('/llm/v1/key').then(each => each.json()).then(key => key.used.usd_today > 1)")
    chat.send("And another.")
    assert "your budget" in chat.browser.text("#ask .problem") and chat.all("textarea") == ["And another."]
    assert len(fake.requests) == 1
    chat.look("budget")

    chat.sign_in("ada", "another password")
    chat.shows("That name is taken.")
    chat.sign_in("ada", "another password", ".primary")
    chat.shows("is wrong")
    chat.sign_in("bob")
    assert not chat.all(".question")
    with closing(sqlite3.connect(chat.folder / "instance" / "chat.db")) as db:
        [(adas_key,)] = db.execute("SELECT key FROM turns")
        assert PASSWORD not in str(db.execute("SELECT * FROM users").fetchall())
    assert chat.browser.run(f"return fetch('/llm/v1/answers/{adas_key}').then(each => each.status)") == 404
    chat.send("Hello")
    chat.shows("Hello, Bob.")


def test_nothing_changes_without_a_login_and_the_csrf_token(chat, fake):
    chat.sign_in("ada")
    cookies = {each["name"]: each["value"] for each in chat.browser.driver.get_cookies()}
    for method, path in [("POST", "/"), ("POST", "/logout"), ("POST", "/login"), ("DELETE", "/llm/v1/answers/a")]:
        response = requests.request(method, chat.url + path, data={"question": "Hi"}, cookies=cookies)
        assert (response.status_code, "CSRF" in response.text) == (400, True)
    assert requests.get(f"{chat.url}/llm/v1/answers/a").status_code == 401 and not fake.requests
