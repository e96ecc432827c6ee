"""The pages of requests and keys say what happened."""

import html
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

import pytest
from werkzeug.test import Client

from sseproxy.config.keys import Key
from sseproxy.config.schema import ClientKey, Team
from sseproxy.core.record import Attempt, Tokens
from sseproxy.storage.ledger.totals import dollars
from sseproxy.web.queries import catch_up
from sseproxy.web.status_pages.keys import keys_page
from sseproxy.web.status_pages.requests import request_page, requests_page
from tests.ops.pages import site_of, text_of
from tests.ops.samples import record
from tests.support import answers
from tests.support.client import ask, send
from tests.support.environment import made_up_key, wait_for
from tests.support.provider import HANG, RESET, Reply, answering, refusal
from tests.support.questions import question, route

ADMIN = {"x-api-key": made_up_key("ADMIN_KEY")}
TEAM = made_up_key("TEAM_KEY")


def get(url, section=None):
    return text_of(send(url, headers=ADMIN).body.decode(), section)


def page_of(gateway, section):
    return get(f"{gateway.url}/requests/{gateway.record().id}", section)


def keys(**limits):
    return {"team": {"key_env": "TEAM_KEY", **limits}, "admin": {"key_env": "ADMIN_KEY", "admin": True}}


def cut(provider="paid"):
    return Attempt(provider=provider, model="a", ending="failed", resumed=True, estimate=Tokens(input=64, output=6))


@pytest.mark.parametrize(
    ("before", "costs", "total"),
    [
        ([cut()], ["~$0.047"], "~$0.15"),
        ([cut(), cut()], ["part of ~$0.094"] * 2, "~$0.19"),
        ([cut("unpriced")], ["unknown"], ">$0.10"),
    ],
)
def test_a_cut_attempts_cost_is_marked_as_an_estimate(operations, before, costs, total):
    ops = operations(False)
    made = ops.record(record(attempts=[*before, Attempt(provider="paid", model="b", ending="clean")]))
    page, _ = request_page(site_of(ops), made.id)
    assert re.findall(r"Cost (.*?)(?: \d\. |$)", text_of(page, "attempts")) == [*costs, "$0.10"]
    assert f"Cost {total}" in text_of(page, "request") and total in text_of(requests_page(site_of(ops), {})[0])
    assert "<code>~</code> marks an estimate" in page and "<code>&gt;</code> marks a cost" in page


def test_a_continued_answer_says_by_whom(embed, provider):
    provider.script("brittle", Reply(*answers.stream("openai").cut, RESET))
    provider.script("second", answering(answers.Answer((" And so it ends.",))))
    gateway = embed(
        {name: provider.table("openai") for name in "ab"}, {"m": ["a/brittle", "b/second"]}, on_cut="continue"
    )
    ask(gateway.url, "openai", stream=True).read()
    assert "b/second continued the answer. Provider's status 200" in page_of(gateway, "attempts")
    assert "2 attempts, continued" in get(gateway.url + "/requests")


@pytest.mark.parametrize(("reply", "status"), [(Reply(before=RESET), "none"), (refusal("openai", 502), "502")])
def test_an_attempt_shows_only_a_status_that_the_provider_sent(chain, provider, reply, status):
    provider.script("first", reply)
    ask((gateway := chain()).url, "openai").read()
    assert re.findall(r"status (\w+)", page_of(gateway, "attempts")) == [status, "200"]


def test_an_abandoned_attempt_says_that_the_client_left(provider, embed):
    provider.script("m", Reply(*answers.stream("openai").cut, HANG))
    gateway = embed({"p": provider.table("openai")})
    response = Client(gateway.app).post(route("openai"), json=question("openai", "m", stream=True))
    response.close()
    assert "abandoned The client left before it ended." in page_of(gateway, "attempts")


@pytest.mark.parametrize(("key", "kind"), [("wrong", "Kind generate Format"), (TEAM, "Kind generate, not streamed")])
def test_a_body_that_was_never_read_is_not_called_unstreamed(provider, embed, key, kind):
    gateway = embed({"p": provider.table("openai")}, keys=keys())
    send(gateway.url + route("openai"), question("openai", "m", stream=False), headers={"x-api-key": key}).body  # noqa: B018
    assert kind in page_of(gateway, "request")


def test_an_open_request_is_listed_has_a_page_and_holds_its_keys_budget(provider, embed):
    provider.script("m", Reply(before=HANG))
    gateway = embed({"p": provider.table("openai")}, keys=keys(tokens_per_day=2))
    with ThreadPoolExecutor() as pool, closing(gateway.app):
        pool.submit(lambda: ask(gateway.url, "openai", key=TEAM).body)
        wait_for(lambda: "m → p/m waiting team" in get(gateway.url + "/requests?open=true"))
        assert "No open request matches" in get(gateway.url + "/requests?open=true&key_name=admin")
        [running] = json.loads(send(gateway.url + "/admin/requests?open=true", headers=ADMIN).body)
        assert re.search("waiting .* Target p/m Silent for", get(f"{gateway.url}/requests/{running['id']}"))
        assert json.loads(send(f"{gateway.url}/admin/requests/{running['id']}", headers=ADMIN).body)["open"]
        assert ask(gateway.url, "openai", key=TEAM).status == 429
        wait_for(lambda: "team reserved Requests under way hold" in get(gateway.url + "/keys"))  # the refusal's row


def test_a_key_at_its_rate_says_so_among_many_other_failures(provider, embed):
    gateway = embed({"p": provider.table("openai")}, keys=keys(requests_per_minute=1))
    client, body = Client(gateway.app), question("openai", "m")
    for key in TEAM, TEAM, *["wrong"] * 300:
        client.post(route("openai"), json=body, headers={"x-api-key": key}, buffered=True)
    assert "team rate limited" in get(gateway.url + "/keys")


@pytest.mark.parametrize(
    ("limit", "settings", "state"),
    [
        ("usd_per_day = 1", {"usd_per_day": 5, "requests_per_minute": 9}, "active"),
        ("requests_per_minute = 1", {"requests_per_minute": 9}, "active"),
        ("requests_per_minute = 3", {"team": "search"}, "rate limited"),
        ("requests_per_minute = 3", {"team": "poor"}, "blocked Its team's budget is spent."),
        ("requests_per_minute = 3", {"team": "gone"}, "no such team"),
    ],
)
def test_a_keys_state_follows_its_present_limits_and_its_teams(operations, limit, settings, state):
    ops, error = operations(False), f"The key 'k' has reached its limit, {limit}. Try again in 0:00:30."
    ops.record(record(key="k", ending="failed", status=429, attempts=[], tokens=None, error=error))
    teams = {"search": Team(requests_per_minute=3), "poor": Team(usd_per_day=0)}
    page, _ = keys_page(site_of(ops, keys=[Key("k", ClientKey(key_env="", **settings))], teams=teams), {})
    assert re.search(rf"k (team \w+ )?{state}", text_of(page, "keys")) and "poor blocked" in text_of(page, "teams")


def test_revoked_keys_are_not_buried(operations):
    settings, past, ops = ClientKey(key_env=""), datetime(2020, 1, 2, tzinfo=UTC), operations(False)
    ops.record(record(key="k1"))
    many = [Key(f"k{number}", settings) for number in range(150)]
    site = site_of(ops, keys=[*many, Key("old", settings, past, past), Key("new", settings, past, datetime.now(UTC))])
    page, _ = keys_page(site, {})
    assert "Spend new revoked" in text_of(page, "keys") and 'href="/keys?state=revoked">revoked 2<' in page
    assert re.findall(r"(\w+) revoked revoked", text_of(keys_page(site, {"state": "revoked"})[0])) == ["new", "old"]


def test_after_the_ledger_is_renamed_a_row_gives_one_amount(operations, file):
    ops = operations(file, usd_per_month=5)
    ops.record(record())
    site = site_of(ops)
    file.rename(file.with_name("archive.db"))
    catch_up(site.recorder)
    text = text_of(keys_page(site, {})[0], "keys")
    assert re.findall(r"\$[\d.]+", text) == ["$0.10", "$5.00", "$0.10", "$0.10"] and "no longer holds" in text


def test_a_gateway_with_no_key_store_does_not_advise_keys_add(provider, embed):
    keyless, keyed = (embed({"p": provider.table("openai")}, keys=each).url for each in ({}, keys()))
    for url in keyless + "/", keyless + "/keys", keyless + "/v1/key", keyed + "/":
        assert b"keys add" not in send(url).body


def test_signing_in_again_keeps_the_page(provider, embed):
    url = embed({"p": provider.table("openai")}, keys=keys()).url + "/requests"
    page = send(f"{url}?ending=failed&key={TEAM}").body.decode()
    address = html.unescape(re.search('href="(.*?)">Sign in', page)[1])
    assert address == "?ending=failed&sign-in=" and send(url + address, headers={"x-api-key": TEAM}).status == 401


@pytest.mark.parametrize(
    ("usd", "text"),
    [(0, "$0.00"), (0.2, "$0.20"), (1, "$1.00"), (1234.567, "$1,234.57"), (0.05, "$0.05"), (0.0472, "$0.047"),
     (0.0999, "$0.10"), (0.0000123, "$0.000012")],
)  # fmt: skip
def test_amounts_are_written_one_way(usd, text):
    assert dollars(usd) == text


def test_every_time_has_its_year(provider, embed):
    gateway = embed({"p": provider.table("openai")}, keys=keys(expires="2999-01-31"))
    ask(gateway.url, "openai", key=TEAM).read()
    for path in "/", "/keys", "/requests", f"/requests/{gateway.record().id}":
        dates = re.findall(r"(\S+) \d\d:\d\d:\d\d", get(gateway.url + path))
        assert dates and all(re.fullmatch(r"\d{4}-\d\d-\d\d", each) for each in dates)
