"""What the overview says of real incidents while they last."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from selenium.common import StaleElementReferenceException
from werkzeug.test import Client

from tests.ops.pages import text_of
from tests.ops.test_browser import DESKTOP, PHONE, browser  # noqa: F401
from tests.ops.test_page import get, snippets
from tests.support import answers
from tests.support.client import ask, send
from tests.support.environment import wait_for
from tests.support.provider import HANG, JSON, Reply, answering, refusal
from tests.support.questions import question, route

CUT = answers.stream("openai").cut


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr("sseproxy.accounting.open_requests.SHORT", 0.05)
    monkeypatch.setattr("sseproxy.accounting.open_requests.BEAT", 0.05)
    monkeypatch.setattr("sseproxy.routing.cooldowns.FIRST_DELAY", 0.001)
    monkeypatch.setattr("sseproxy.routing.cooldowns.LONGEST_DELAY", 0.001)


def impatient(monkeypatch, seconds):
    for module in "health", "health_tracker":
        monkeypatch.setattr(f"sseproxy.monitoring.{module}.LEAST_PATIENCE", seconds)


def shown(gateway):
    return text_of(get(gateway.url))


def state(gateway, name="a"):
    return re.search(rf" {name} (\w+)", text_of(get(gateway.url), "providers"))[1]


def answered(gateway, times=1, model="m"):
    count = len(gateway.records) + times
    assert all(ask(gateway.url, "openai", model).read().text for _ in range(times))
    gateway.record(count)


@pytest.mark.parametrize("width", [PHONE, DESKTOP])
def test_a_hang_shows_in_an_open_page_while_it_lasts(browser, chain, provider, monkeypatch, tmp_path, width):  # noqa: F811
    def sees(pattern):
        try:
            return re.search(pattern, browser.text())
        except StaleElementReferenceException:
            return None

    impatient(monkeypatch, 2.5)
    gateway, go_on = chain(), threading.Event()
    answered(gateway, 5)
    browser.use(width)
    assert "a healthy" in browser.open(gateway.url).text("#providers")
    browser.find("[name=model]").send_keys("-typed")
    provider.script("first", answering(answers.TEXT, before=go_on))
    with ThreadPoolExecutor(6) as pool:
        try:
            asked = [pool.submit(ask, gateway.url, "openai") for _ in range(6)]
            wait_for(lambda: sees("a is hanging since .* 6 requests wait for it, the longest since"))
            browser.run("scrollTo(0, 0)")
            browser.driver.save_screenshot(tmp_path / "hang.png")
            assert browser.fits() and "typed" in browser.find("[name=model]").get_property("value")
        finally:
            go_on.set()
        assert all(each.result().read().text for each in asked)
    wait_for(lambda: sees("Was hanging for"))
    assert not sees("is hanging|wait for it|out of date")
    browser.run("window.fetch = () => Promise.reject()")
    wait_for(lambda: sees("This page is out of date"))


def test_requests_that_wait_are_counted_before_it_is_a_hang(chain, provider):
    gateway = chain()
    provider.script("first", Reply(*CUT, HANG))
    with ExitStack() as streams:
        for _ in range(2):
            streams.enter_context(closing(ask(gateway.url, "openai", stream=True)))
        wait_for(lambda: "2 requests wait for it, the longest since" in shown(gateway))
        assert state(gateway) == "idle"


def test_stalled_answers_whose_clients_give_up_are_not_answered(chain, provider):
    gateway = chain()
    provider.script("first", Reply(*CUT, HANG))
    streams = [ask(gateway.url, "openai", stream=True) for _ in range(8)]
    wait_for(lambda: "8 requests wait" in shown(gateway))
    for each in streams:
        each.close()
    gateway.record(8)
    assert re.search("a is hanging .* The answer stalled for .* 0 of 8 answered", shown(gateway))


def test_a_silence_counts_once_although_it_is_seen_twice(chain, provider, monkeypatch):
    impatient(monkeypatch, 0.6)
    gateway = chain(idle_timeout=3, on_cut="error")
    provider.script("first", Reply(*CUT, HANG))
    stream = ask(gateway.url, "openai", stream=True)
    wait_for(lambda: "0 of 1 answered" in shown(gateway))
    assert stream.body and gateway.record().ending == "failed"
    assert "0 of 1 answered" in shown(gateway)


def test_a_slow_client_is_no_silence_of_its_provider(chain, provider, monkeypatch):
    impatient(monkeypatch, 0.6)
    gateway = chain()
    provider.script("first", Reply(*CUT, HANG))
    with closing(Client(gateway.app).post(route("openai"), json=question("openai", "m", stream=True))):
        time.sleep(1.5)
        assert "Open streams 1" in shown(gateway)
        assert "answered" not in text_of(get(gateway.url), "providers")


def test_a_404_for_a_configured_name_is_an_outage_although_the_fallback_answers(chain, provider):
    gateway = chain()
    provider.script("first", refusal("openai", 404, "Not found"))
    answered(gateway, 4)
    assert re.search("a is down since .* b took 4 requests", shown(gateway))


def test_token_counts_close_no_outage(chain, provider):
    gateway = chain("anthropic")
    provider.script("first", refusal("anthropic", 500))
    answered(gateway, 3)
    provider.script("first", Reply(b'{"input_tokens": 7}', content_type=JSON))
    for number in range(4, 7):
        assert send(f"{gateway.url}/v1/messages/count_tokens", question("anthropic", "m")).status == 200
        assert gateway.record(number).target == "a/first"
    assert state(gateway) == "down"


def test_quick_cancels_make_no_hang(chain, provider):
    gateway = chain(keepalive=0.5)
    answered(gateway, 3)
    provider.script("first", Reply(before=HANG))
    for _ in range(3):
        ask(gateway.url, "openai", stream=True).close()
    assert gateway.record(6).attempts[0].seconds > 0.4 and state(gateway) == "healthy"


def test_a_failure_and_its_stand_in_show_while_the_fallback_still_answers(chain, provider):
    gateway, go_on = chain(), threading.Event()
    provider.script("first", refusal("openai", 500))
    provider.script("second", Reply(*CUT, go_on, *answers.stream("openai").whole[len(CUT) :]))
    streams = [ask(gateway.url, "openai", stream=True) for _ in range(3)]
    wait_for(lambda: re.search("a is down since .* b took 3 requests", shown(gateway)))
    before = re.search(r"\d+ attempts? went wrong", shown(gateway))[0]
    go_on.set()
    assert all(each.read().text for each in streams) and gateway.record(3)
    assert "b took 3 requests" in shown(gateway) and before in shown(gateway)


def test_one_bad_model_is_named(embed, provider):
    gateway = embed({"a": provider.table("openai")}, {"m": ["a/retired", "a/good"]})
    provider.script("retired", refusal("openai", 404, "No such model"))
    answered(gateway, 5)
    assert state(gateway) == "degraded" and "The model retired is failing" in shown(gateway)


def test_one_dead_key_of_a_pool_is_named(embed, provider):
    def by_key(call):
        is_dead = "key_b" in call.headers["authorization"].lower()
        return refusal("openai", 401, "Bad key") if is_dead else answering(answers.TEXT)(call)

    gateway = embed({"a": provider.table("openai", api_key_env=["KEY_B", "KEY_A"])})
    provider.script("m", by_key)
    for number in range(20):
        assert ask(gateway.url, "openai", messages=[{"role": "user", "content": str(number)}]).read().text
    gateway.record(20)
    assert state(gateway) == "degraded" and "The key KEY_B is failing" in shown(gateway)


def test_snippets_name_no_embedding_model(embed, provider):
    models = {"search": "a/text-embedding-3-small", "vectors": "a/bge-m3", "*": "a/talks"}
    assert "--model a/talks" in snippets(get(embed({"a": provider.table("openai")}, models).url))[1]


def test_a_gateway_with_no_key_store_does_not_advise_to_add_a_key(chain):
    assert "keys add" not in shown(chain())


def test_the_tiles_open_lists_of_their_own_hours(chain):
    gateway = chain()
    answered(gateway)
    tiles = re.search('<div class="tiles">(.*?)</div>', get(gateway.url), re.DOTALL)[1]
    *for_a_day, now = re.findall('href="(.*?)"', tiles)
    assert len(for_a_day) == 5 and all("since=" in each for each in for_a_day) and "open=true" in now
    assert gateway.record().id in get(gateway.url + for_a_day[0])
    assert all(get(gateway.url + each.replace("&amp;", "&")) for each in for_a_day)
