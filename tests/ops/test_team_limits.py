"""A request counts toward its key's limits and its team's, or toward neither."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sseproxy.accounting.limits import Payer
from sseproxy.accounting.prices import Prices
from sseproxy.config.schema import ClientKey, Team
from sseproxy.core.errors import ApiError
from sseproxy.core.record import Attempt, Tokens
from tests.ops.samples import TOKENS, config, enter, record
from tests.support.client import ask
from tests.support.environment import made_up_key
from tests.support.provider import HANG, Reply


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr("sseproxy.accounting.limits.PAUSES", (0,))
    monkeypatch.setattr("sseproxy.storage.sqlite.TIMEOUT", 30)


def refusal(ops, key, team, request_id="r", **own):
    """The message, or None if the request gets in."""
    payers = [Payer("key", key, ClientKey(key_env="", **own)), *([Payer("team", "search", team)] if team else [])]
    try:
        enter(ops, request_id, payers)
    except ApiError as error:
        assert error.status == 429
        return error.message
    return None


@pytest.mark.parametrize("ledger_works", [True, False])
def test_a_rate_that_refuses_takes_nothing_from_the_other(operations, location, monkeypatch, ledger_works):
    first = operations(location)
    second, team = operations(location) if ledger_works else first, Team(requests_per_minute=3)
    if not ledger_works:
        monkeypatch.setattr(first.ledger, "ask", lambda question: None)
    assert refusal(first, "ann", team, requests_per_minute=1) is None
    for _ in range(5):
        assert "key 'ann' has reached" in refusal(second, "ann", team, requests_per_minute=1)
    assert [refusal(ops, "bob", team, requests_per_minute=3) for ops in (first, second)] == [None, None]
    for _ in range(5):
        assert "team 'search' has reached its limit, requests_per_minute = 3" in refusal(
            first, "bob", team, requests_per_minute=3
        )
    assert [bool(refusal(second, "bob", None, requests_per_minute=3)) for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    "limits", [{"tokens_per_day": 240}, {"usd_per_month": 0.2}, {"requests_per_minute": 2}], ids=str
)
def test_of_many_keys_on_several_workers_two_get_in(operations, location, limits):
    workers, team = [operations(location) for _ in range(3)], Team(**limits)
    with ThreadPoolExecutor(12) as pool:
        told = list(pool.map(lambda n: refusal(workers[n % 3], f"k{n}", team, f"r{n}", usd_per_day=0.1), range(24)))
    assert told.count(None) == 2 and all("team 'search'" in each for each in told if each)
    refused = next(number for number, message in enumerate(told) if message)
    assert refusal(workers[0], f"k{refused}", None, "alone", usd_per_day=0.1) is None


def test_a_key_whose_budget_is_reserved_holds_nothing_of_its_team(operations, location):
    ops, other, team = operations(location), operations(location), Team(usd_per_day=0.2)
    assert refusal(ops, "ann", team, "first", usd_per_day=0.05) is None
    assert "what the key 'ann' has left of usd_per_day = 0.05" in refusal(other, "ann", team, usd_per_day=0.05)
    assert refusal(other, "bob", team) is None


def test_spend_counts_for_both_and_a_team_is_no_key(operations, location):
    ops, other = operations(location), operations(location)
    for key in "ann", "bob":
        ops.record(record(key=key, team="search"))
    ops.flush()
    assert other.use_of_teams(["search", "ann"]) == {"search": (0.2, 0.2, 240), "ann": (0, 0, 0)}
    assert other.use_of(["ann", "search"]) == {"ann": (0.1, 0.1, 120), "search": (0, 0, 0)}
    assert "team 'search' has reached its limit, usd_per_day = 0.2" in refusal(other, "eve", Team(usd_per_day=0.2))


def test_a_reservation_covers_a_dearer_fallback(embed, provider):
    """`local` is free, and `paid` costs what `unpriced` says."""
    providers = {"local": provider.table("openai", pricing="free"), "paid": provider.table("openai")}
    keys = {"team": {"key_env": "TEAM_KEY", "usd_per_day": 0.01}}
    url = embed(providers, {"m": ["local/first", "paid/second"]}, keys).url
    provider.script("first", Reply(b": open\n\n", HANG))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ask, url, "openai", key=made_up_key("TEAM_KEY"))
        provider.wait_for_call()
        second = ask(url, "openai", "local/other", key=made_up_key("TEAM_KEY"))
        provider.close_connections()
    assert second.status == 429


def test_the_dearest_of_many_targets_is_sought_once_for_each_shape_of_request(monkeypatch):
    table = {"paid/reads": {"input": 9000, "output": 1}, "paid/writes": {"input": 1, "output": 9000}}
    prices, bills = Prices(config(None, prices=table)), []
    targets = frozenset(("paid", model) for model in ["reads", "writes", *map(str, range(78))])
    bill_for = prices.bill_for
    monkeypatch.setattr(prices, "bill_for", lambda *arguments: bills.append(1) or bill_for(*arguments))
    for tokens, usd in [(TOKENS, 0.90002), (Tokens(input=20, output=1000), 9.00002)] * 5:
        assert prices.dearest(targets, Attempt(provider="", model="", estimate=tokens), 0).usd == pytest.approx(usd)
    assert len(bills) == 2 * 80 + 8
