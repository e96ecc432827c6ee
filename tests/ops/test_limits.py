import time
from contextlib import closing
from datetime import UTC, datetime

import pytest

from sseproxy.accounting.balances import Balances
from sseproxy.core.errors import ApiError
from sseproxy.core.record import Attempt
from sseproxy.storage.ledger.store import LedgerConnection, open_ledger
from sseproxy.storage.ledger.totals import DAY
from tests.ops.samples import TOKENS, admit, admitted, config, record, row

LIMITS = [
    {"requests_per_minute": 10},
    {"tokens_per_day": 1200},
    {"usd_per_day": 1},
    {"usd_per_month": 1},
]  # ten requests each


@pytest.mark.parametrize("limits", LIMITS, ids=str)
def test_a_limit_is_exact_for_requests_in_turn_and_outlives_a_restart(operations, location, limits):
    first = operations(location, **limits)
    assert admitted(first, 6) == 6
    first.close()
    assert admitted(operations(location, **limits), 20) == 4


@pytest.mark.parametrize("limits", LIMITS, ids=str)
def test_a_limit_holds_without_a_ledger(operations, limits):
    assert admitted(operations(False, **limits), 20) == 10


@pytest.mark.parametrize(
    ("limits", "words", "wait"),
    [
        ({"requests_per_minute": 1}, "requests_per_minute = 1", 60),
        ({"tokens_per_day": 120}, "tokens_per_day = 120", 6 * 3600),
        ({"usd_per_day": 0.1}, "usd_per_day = 0.1", 6 * 3600),
        ({"usd_per_month": 0.1, "tokens_per_day": 1}, "usd_per_month = 0.1", 2 * DAY + 6 * 3600),
    ],
)
def test_the_refusal_names_the_limit_and_when_it_lifts(operations, monkeypatch, limits, words, wait):
    now = datetime(2028, 2, 27, 18, tzinfo=UTC).timestamp()
    monkeypatch.setattr(time, "time", lambda: now)
    ops = operations(False, **limits)
    assert admitted(ops, 1) == 1
    with pytest.raises(ApiError) as refusal:
        admit(ops)
    assert (refusal.value.status, refusal.value.retry_after) == (429, wait)
    assert words in refusal.value.message
    now += wait
    assert admitted(ops, 1) == 1


def test_other_keys_and_earlier_periods_do_not_count(operations, file):
    with closing(open_ledger(file)) as ledger:
        ledger.append([row(key="other", usd=5), row(started_at=time.time() - 32 * DAY, usd=5)])
    assert admitted(operations(file, tokens_per_day=1, usd_per_month=0.01), 2) == 1


def test_a_key_that_has_gone_quiet_takes_no_memory(monkeypatch):
    balances, now = Balances(LedgerConnection(None)), time.monotonic()
    balances.admit({"quiet": 5}, {})
    monkeypatch.setattr(time, "monotonic", lambda: now + 61)
    balances.admit({"busy": 5}, {})
    balances.forget("")
    assert list(balances._admitted) == ["busy"]


def test_a_budget_of_nothing_admits_nothing(operations):
    assert admitted(operations(False, usd_per_month=0), 1) == 0


def test_an_unpriced_model_spends_dollars_and_is_reported_once(operations, caplog):
    ops = operations(False, usd_per_month=0.01, tokens_per_day=600)
    assert admitted(ops, 9, provider="unpriced") == 4  # at $0.003 each
    assert caplog.text.count("'unpriced/m' has no price") == 1


@pytest.mark.parametrize(("provider", "warnings"), [("unpriced", 1), ("paid", 0)])
def test_an_estimate_that_has_no_price_is_reported_too(operations, caplog, provider, warnings):
    ops = operations(False, usd_per_day=1)
    assert admitted(ops, 1, tokens=None, attempts=[Attempt(provider=provider, model="m", estimate=TOKENS)]) == 1
    ops.close()
    assert caplog.text.count("has no price") == warnings


def test_a_new_limit_counts_what_was_spent_before_it(operations, file):
    ops = operations(file)
    ops.record(record())
    ops.reload(config(file, tokens_per_day=240))
    assert admitted(ops, 5) == 1
