"""What the status pages say. How they look and behave is in test_browser.py."""

import html
import json
import re
import shlex
import signal
import subprocess
import tomllib
from datetime import UTC, datetime
from urllib.parse import parse_qsl, urlencode

import pytest

from sseproxy.config.keys import Key
from sseproxy.config.schema import ClientKey
from sseproxy.core.record import Attempt
from sseproxy.web.queries import PAGE
from sseproxy.web.status_pages.keys import keys_page
from sseproxy.web.status_pages.overview import overview
from sseproxy.web.status_pages.requests import request_page, requests_page
from tests.ops.pages import site_of, status_page, text_of
from tests.ops.programs import program
from tests.ops.samples import HOSTILE, TOKENS, metric, record
from tests.support import answers
from tests.support.client import ask, send
from tests.support.environment import made_up_key, wait_for
from tests.support.provider import DROP, JSON, Reply, refusal

ADMIN = {"x-api-key": made_up_key("ADMIN_KEY")}
KEYS = {"team": {"key_env": "TEAM_KEY"}, "admin": {"key_env": "ADMIN_KEY", "admin": True}}


def snippets(page):
    return [html.unescape(each) for each in re.findall("<pre>(.*?)</pre>", page, re.DOTALL)]


def listed(page):
    return re.findall(r'class="when"><a href="/requests/(\w+)"', page)


def get(url, **options):
    return send(url, **options).body.decode()


def test_the_overview_shows_providers_budgets_and_models(operations, location):
    ops = operations(location, usd_per_month=5)
    cut = Attempt(provider="openai", model="x", status=502, ending="failed", error="Reset", resumed=True)
    ops.record(record(attempts=[cut, Attempt(provider="paid", model="m", ending="clean")]))
    ops.record(record(ending="repaired", repairs=["mended"]))
    ops.record(record(provider="unpriced"))
    page = status_page(ops)
    providers = text_of(page, "providers")
    assert re.search(r"openai degraded 0 of 1 answered, .* ago x: Reset \(502\) 1 0 1 1 ", providers)
    assert re.search("paid healthy 2 of 2 answered, .* ago 2 1 0 0 ", providers)
    assert "deepseek idle" in providers
    assert "team active $0.20 of $5.00 this month 3 360 >$0.20" in text_of(page, "keys")
    assert "unpriced/m 1 120 unknown" in text_of(page, "models")
    assert made_up_key("TEAM_KEY") not in page


def test_keys_and_providers_are_shown_before_the_first_request(operations, location):
    page = status_page(operations(location, tokens_per_day=1000))
    assert "No requests yet" in page and "paid idle" in text_of(page, "providers")
    assert "team active 0 of 1k tokens today" in text_of(page, "keys")


def test_an_unknown_cost_is_not_zero_in_a_budget(operations):
    ops = operations(False, usd_per_month=5, usd_per_day=1)
    ops.record(record(provider="unpriced"))
    assert "$0.003 of $5.00 this month $0.003 of $1.00 today" in text_of(status_page(ops), "keys")


def test_nor_for_a_json_answer_that_was_cut(provider, embed):
    provider.script("m", Reply(answers.body("openai", answers.TEXT)[:40], DROP, content_type=JSON))
    gateway = embed({"p": provider.table("openai")})
    assert b"cut short" in ask(gateway.url, "openai").body
    request_id = gateway.record().id
    for path in ("/requests", f"/requests/{request_id}"):
        text = text_of(get(gateway.url + path))
        assert "unknown" in text and not re.search(r"(?<!charged )\$0\.00", text)


def test_a_key_that_is_refused_says_why_and_comes_first(operations):
    ops, past = operations(False), datetime(2020, 1, 2, tzinfo=UTC)
    keys = [
        Key("rich", ClientKey(key_env="K", usd_per_day=9, requests_per_minute=5)),
        Key("spent", ClientKey(key_env="K", tokens_per_day=TOKENS.input)),
        Key("nothing", ClientKey(key_env="K", usd_per_month=0)),
        Key("hasty", ClientKey(key_env="K", requests_per_minute=1)),
        Key("old", ClientKey(key_env="K", expires=past)),
        Key("gone", ClientKey(key_env="K"), past, past),
    ]
    for name in "rich", "rich", "spent", "former":
        ops.record(record(key=name))
    refused = "The key 'hasty' has reached its limit, requests_per_minute = 1. Try again in 0:00:59."
    ops.record(record(key="hasty", ending="failed", status=429, attempts=[], tokens=None, error=refused))
    text = text_of(status_page(ops, keys=keys), "keys")
    assert re.search("spent blocked 120 of 100 tokens.* hasty rate limited.* nothing blocked.* rich active", text)
    for line in "old expired expired 2020-01-02", "gone revoked revoked 2020-01-02", "former removed":
        assert line in text


def test_many_keys_come_in_pages_and_are_found_by_name(operations):
    site = site_of(operations(False), keys=[Key(f"k{number:03}", ClientKey(key_env="K")) for number in range(150)])

    def names(**query):
        return re.findall(r"k\d+", text_of(keys_page(site, query)[0], "keys"))

    assert 'href="/keys?first=100"' in keys_page(site, {})[0]
    assert names() + names(first="100") == [key.name for key in site.keys]
    assert names(name="K149") == ["k149"] and names(first="9" * 19) == []


def test_filters_combine_and_pages_leave_nothing_out(operations, location):
    ops = operations(location)
    records = [
        record(
            provider=("paid", "unpriced")[number % 2],
            ending="failed" if number % 3 else "clean",
            key="other" if number % 5 == 0 else "team",
            tags={"project": "a&b c"} if number % 7 else {},
        )
        for number in range(8 * PAGE)
    ]
    for each in records:
        ops.record(each)
    query, found = {"provider": "paid", "ending": "failed", "key_name": "team", "tag": "project=a&b c"}, []
    while query:
        page, _ = requests_page(site_of(ops), query)
        found += listed(page)
        older = re.search(r'rel="next" href="/requests\?(.*?)"', page)
        query = older and dict(parse_qsl(html.unescape(older[1])))
    wanted = [each.id for n, each in enumerate(records) if n % 2 == 0 and n % 3 and n % 5 and n % 7]
    assert found == wanted[::-1] and len(found) > PAGE


def test_a_request_is_found_by_each_of_its_ids(operations, location):
    ops = operations(location)
    attempts = [Attempt(provider="paid", model="m", ending="clean", request_id="req_1")]
    first, second = record(attempts=attempts, caller_request_id="job/1"), record(caller_request_id="job/1")
    for each in first, second:
        ops.record(each)
    for name in first.id, "req_1":
        page, status = request_page(site_of(ops), name)
        assert status == 200 and first.id in page and "1. paid/m clean" in text_of(page, "attempts")
    assert listed(request_page(site_of(ops), "job/1")[0]) == [second.id, first.id]
    assert request_page(site_of(ops), "job")[1] == 404


@pytest.mark.parametrize("text", [*HOSTILE, "9" * 30, "²", "-1"])
def test_any_text_in_a_query_stays_text(single, text):
    url = single().url
    for name in "id", "before", "ending", "provider", "key_name", "tag", "user", "model":
        response = send(f"{url}/{'' if name == 'model' else 'requests'}?{urlencode({name: text})}")
        assert response.status == (404 if name == "id" else 200)
        assert b"<script>document" not in response.body


def test_every_page_needs_an_admin_and_says_so_in_html(provider, embed):
    url, team = embed({"hidden": provider.table("openai")}, keys=KEYS).url, {"x-api-key": made_up_key("TEAM_KEY")}
    for path in "/", "/keys", "/requests", "/requests/abc":
        for headers, status in ({}, 401), (team, 403):
            response = send(url + path, headers=headers)
            assert (response.status, response.headers.get_content_type()) == (status, "text/html")
            assert ("www-authenticate" in response.headers) == (status == 401)
            assert "for administrators" in text_of(response.body.decode()) and b"idle" not in response.body
        assert send(url + path, headers=ADMIN).status == (404 if "abc" in path else 200)
    assert send(url + "/?sign-in", headers=team).status == 401


@pytest.mark.parametrize("origin", ["https://gateway.example/llm", "http://a\"'<b>$(c)"])
@pytest.mark.parametrize("model", ["fast", 'it\'s "$(x)" <b>$('])
def test_each_snippet_is_valid_in_its_language_whatever_the_host_and_model(operations, origin, model):
    page = overview(site_of(operations(False), origin), {"model": model})
    assert "<b>$(" not in page
    curl, claude, codex, gemini, opencode, *programs = snippets(page)
    assert f"{origin}/v1/chat/completions" in shlex.split(curl) and json.loads(shlex.split(curl)[-1])["model"] == model
    for script, variable in (claude, "ANTHROPIC_BASE_URL"), (gemini, "GOOGLE_GEMINI_BASE_URL"):
        assert (shlex.split(script)[1], shlex.split(script)[-1]) == (f"{variable}={origin}", model)
    provider = tomllib.loads(codex)["model_providers"]["sseproxy"]
    assert (provider["base_url"], provider["wire_api"]) == (f"{origin}/v1", "responses")
    assert json.loads(opencode)["provider"]["sseproxy"]["options"]["baseURL"] == f"{origin}/v1"
    for code, url in zip(programs, [f"{origin}/v1", origin, origin], strict=True):
        assert {url, model} <= set(compile(code, "snippet", "exec").co_consts)


def test_snippets_wait_for_the_name_of_a_model(operations):
    ops = operations(False)
    assert "Name a model that paid offers, with paid/ before it" in text_of(page := status_page(ops), "clients")
    assert snippets(page) == []
    ops.record(record("paid/real"))
    assert "--model paid/real" in text_of(status_page(ops), "clients")


def test_the_calls_work_as_they_stand(provider, embed, monkeypatch, capsys):
    url = embed({"p": provider.table("openai")}, {"fast": "p/m"}, KEYS).url
    monkeypatch.setenv("SSEPROXY_KEY", made_up_key("TEAM_KEY"))
    curl, *_, openai, anthropic, google = snippets(get(url, headers=ADMIN))
    for code in openai, anthropic, google:
        exec(code, {})
        assert capsys.readouterr().out == answers.TEXT.text + "\n"
    program("curl")
    assert subprocess.run([program("sh"), "-c", curl], capture_output=True).stdout.endswith(b"data: [DONE]\n\n")


def test_two_instances_and_their_workers_agree(provider, serve, redis_server):
    tables = {
        "server": {"ledger": redis_server.address.url, "workers": 2},
        "providers": {"a": provider.table("openai"), "b": provider.table("openai")},
        "models": {"m": ["a/first", "b/second"]},
    }
    busy, quiet = serve(tables), serve(tables)
    provider.script("first", refusal("openai", 503, "Out of order"))
    tagged = ask(busy.url, "openai", headers={"x-sseproxy-tags": "project=atlas"})
    assert tagged.read().text
    assert all(ask(busy.url, "openai").read().text for _ in range(19))
    wait_for(lambda: "b took 20 requests" in text_of(get(quiet.url)))
    told = {re.search("a is down since .*? UTC", text_of(get(each.url)))[0] for each in [busy, quiet] * 6}
    assert len(told) == 1 and "Out of order" in get(quiet.url)
    assert listed(get(quiet.url + "/requests?tag=project=atlas")) == [tagged.headers["x-sseproxy-request-id"]]


def test_a_failed_reload_shows_until_one_succeeds(provider, serve):
    tables = {"server": {"workers": 2}, "providers": {"p": provider.table("openai")}}
    gateway = serve(tables)

    def shown():
        return {("misspelt" in get(gateway.url), metric(send(gateway.url + "/metrics").body, "reload_failed"))}

    for change, expected in ({"misspelt": {}}, (True, 1)), ({}, (False, 0)):
        gateway.configure(tables | change)
        gateway.signal(signal.SIGHUP)
        wait_for(lambda expected=expected: set().union(*(shown() for _ in range(6))) == {expected})
