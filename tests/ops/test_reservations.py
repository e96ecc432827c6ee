"""A budget admits a request while what is spent and reserved is under it."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from sseproxy.accounting.limits import Payer
from sseproxy.config.schema import ClientKey
from sseproxy.core.errors import ApiError
from sseproxy.core.record import Attempt, Billing, Tokens
from sseproxy.storage.ledger.interface import HOLD_SECONDS, Claim
from sseproxy.storage.ledger.store import open_ledger
from tests.ops.samples import TOKENS, enter, record, stored

FOR_TWO = [{"tokens_per_day": 240}, {"usd_per_day": 0.2}, {"usd_per_month": 0.2}]


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr("sseproxy.accounting.limits.PAUSES", (0,))
    monkeypatch.setattr("sseproxy.storage.sqlite.TIMEOUT", 30)


def refusal(ops, request_id, most=TOKENS, key="team", **limits):
    """None if the request gets in. The key is not the configuration's."""
    settings = ClientKey(key_env="UNUSED", **limits)
    try:
        enter(ops, request_id, [Payer("key", key, settings)], most)
    except ApiError as error:
        return error
    return None


@pytest.mark.parametrize("limits", FOR_TWO, ids=str)
def test_of_many_parallel_requests_on_several_workers_two_get_in(operations, location, limits):
    workers = [operations(location) for _ in range(3)]
    with ThreadPoolExecutor(30) as pool:
        refusals = list(pool.map(lambda number: refusal(workers[number % 3], f"r{number}", **limits), range(60)))
    assert refusals.count(None) == 2
    assert {(each.status, each.retry_after) for each in refusals if each} == {(429, 1)}
    assert refusal(workers[0], "other", key="other", **limits) is None


@pytest.mark.parametrize("limits", FOR_TWO, ids=str)
def test_it_holds_without_a_ledger_and_while_the_ledger_is_down(operations, redis_server, limits):
    redis_server.stop()
    for ops in operations(False), operations(redis_server.address):
        assert [refusal(ops, f"r{number}", **limits) for number in range(5)].count(None) == 2


def test_what_a_request_did_not_use_is_given_back_to_every_worker(operations, location):
    here, there = operations(location), operations(location)
    assert refusal(here, "big", Tokens(output=10**6), tokens_per_day=240) is None
    assert "Requests in progress" in refusal(there, "blocked", tokens_per_day=240).message
    here.record(record(id="big"))
    here.flush()
    assert refusal(there, "second", tokens_per_day=240) is None
    assert refusal(here, "third", tokens_per_day=240).retry_after == 1
    there.record(record(id="second"))
    there.flush()
    assert refusal(here, "third", tokens_per_day=240).code == "insufficient_quota"


def test_far_from_the_limit_a_reservation_is_shared_by_the_next_write(operations, location, monkeypatch):
    here = operations(location)
    monkeypatch.setattr(here.ledger._ledger, "reserve", None)
    assert refusal(here, "first", tokens_per_day=10**6) is None
    here.flush()
    assert refusal(operations(location), "second", tokens_per_day=120).retry_after == 1


def test_small_reservations_cannot_add_up_past_the_limit(operations, location):
    ops = operations(location)
    assert [refusal(ops, f"r{number}", tokens_per_day=120 * 150) for number in range(160)].count(None) == 150


def test_a_request_that_a_budget_refuses_does_not_count_toward_the_rate(operations, location):
    ops = operations(location)
    assert refusal(ops, "first", usd_per_day=0, requests_per_minute=1).code == "insufficient_quota"
    assert refusal(ops, "second", requests_per_minute=1) is None


def test_a_request_waits_a_moment_for_one_that_is_ending(operations, monkeypatch):
    ops = operations(False)
    assert refusal(ops, "first", Tokens(output=1000), tokens_per_day=240) is None
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", lambda _: ops.record(record(id="first")))
        assert refusal(ops, "second", tokens_per_day=240) is None


@pytest.mark.parametrize("fields", [{"attempts": [], "tokens": None}, {"tokens": object()}], ids=["refused", "broken"])
def test_a_request_that_used_nothing_leaves_nothing_reserved(operations, location, fields):
    here = operations(location)
    assert refusal(here, "first", tokens_per_day=1) is None
    here.record(record(id="first", **fields))
    here.close()
    assert refusal(operations(location), "second", tokens_per_day=1) is None


def test_the_hold_of_a_killed_worker_lapses(location, monkeypatch):
    claims = [Claim(("2026-01-01", "team"), room=10, hold=10)]
    with closing(open_ledger(location)) as killed, closing(open_ledger(location)) as other:
        assert [killed.reserve(claims), other.reserve(claims)] == [True, False]
        if isinstance(location, Path):
            later = time.time() + HOLD_SECONDS
            monkeypatch.setattr(time, "time", lambda: later)
        else:  # the server's clock counts
            import redis

            with redis.Redis.from_url(location.url) as server:
                [holds] = server.keys("sseproxy:holds:*")
                assert 0 < server.ttl(holds) <= HOLD_SECONDS
                server.hset(holds, server.hkeys(holds)[0], f"[10,{time.time() - 1}]")
        assert other.reserve(claims)


def test_a_long_request_renews_its_hold(operations, file, monkeypatch):
    monkeypatch.setattr("sseproxy.accounting.writer.HOLD_SECONDS", 0)
    here = operations(file)
    assert refusal(here, "long", tokens_per_day=1) is None
    later = time.time() + 2 * HOLD_SECONDS
    monkeypatch.setattr("sseproxy.storage.ledger.sqlite.time", type("Clock", (), {"time": lambda: later}))
    here.flush()
    assert refusal(operations(file), "second", tokens_per_day=1)


def test_every_attempt_is_charged_and_an_estimate_never_enters_the_tokens(operations, location):
    attempts = [
        Attempt(provider="paid", model="m", ending="failed", status=503),
        Attempt(provider="paid", model="m", ending="failed", tokens=Tokens(input=100), estimate=TOKENS),
        Attempt(provider="paid", model="m", ending="clean", tokens=TOKENS),
    ]
    ops = operations(location)
    priced = ops.record(record(attempts=attempts))
    assert [each.usd for each in priced.attempts] == [0, 0.05, 0.1]
    assert priced.usd == pytest.approx(0.15)
    assert ops.record(record(tokens=None, attempts=[Attempt(provider="paid", model="m", estimate=TOKENS)])).usd is None
    assert ops.use_of(["team", "idle"]) == {"team": (0.3, 0.3, 360), "idle": (0, 0, 0)}
    ops.close()
    assert [(each.input_tokens, each.output_tokens, each.unpriced) for each in stored(location)] == [
        (200, 20, True),
        (None, None, True),
    ]


def test_a_reported_cost_is_charged(operations):
    ops = operations(False)
    ops.record(record(attempts=[Attempt(provider="unpriced", model="m", billing=Billing(usd=3.25))]))
    assert ops.use_of(["team"]) == {"team": (3.25, 3.25, 120)}


def test_a_record_comes_back_with_its_list_price(operations, file):
    ops = operations(file)
    costs = [ops.record(record(model, "openai")).usd for model in ("gpt-4o", "gpt-5")]
    ops.close()
    assert min(costs) > 0 and [each.usd for each in stored(file)] == costs
