"""A clock that is wrong for a moment erases nothing."""

import time
from contextlib import closing

import pytest

from sseproxy.accounting.limits import _next_month
from sseproxy.storage.ledger.totals import DAY, HOUR
from tests.ops import samples
from tests.ops.samples import USD, record, stored


@pytest.fixture
def worker_at(location, monkeypatch):
    """Runs a new worker until it has looked for what to prune, and returns the month's spend as it sees it."""
    start = _next_month(time.time()) - HOUR

    def run(ahead, *records):
        monkeypatch.setattr(time, "time", lambda: start + ahead)
        with closing(samples.operations(location, server={"retention_days": 35})) as ops:
            for make in records:
                ops.record(make())
            return ops.use_of(["team"])["team"].usd_this_month

    return run


@pytest.mark.parametrize("ahead", [2 * HOUR, 31 * DAY, 4000 * DAY])
def test_spend_and_rows_outlive_a_jump(worker_at, location, ahead):
    worker_at(0, record)
    for seconds in (0, 1, 600):
        worker_at(ahead + seconds)
    assert (worker_at(1), len(stored(location))) == (USD, 1)


def test_two_jumps_do_not_confirm_each_other(worker_at, location):
    worker_at(0, record)
    for ahead in (40 * DAY, 0, 80 * DAY):
        worker_at(ahead)
    assert (worker_at(1), len(stored(location))) == (USD, 1)


def test_a_time_that_lasts_is_believed(worker_at, location):
    worker_at(0, record)
    worker_at(40 * DAY)
    worker_at(40 * DAY + HOUR)
    assert stored(location) == []
