"""How long a target cools, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from sseproxy.engine import headers
from sseproxy.routing import cooldowns
from sseproxy.routing.cooldowns import Cooldowns

START = 1_700_000_000  # Tue, 14 Nov 2023 22:13:20 GMT


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=START, time=lambda: clock.now)
    monkeypatch.setattr(cooldowns, "time", clock)
    monkeypatch.setattr(headers, "time", clock)
    return clock


def delay_after_failure(table, clock, retry_after=None):
    table.failed("target", retry_after)
    return table.due("target") - clock.now


def test_the_delay_doubles_up_to_a_minute_and_a_success_resets_it(clock):
    table = Cooldowns()
    for expected in (1, 2, 4, 8, 16, 32, 60, 60):
        assert delay_after_failure(table, clock) == expected
        clock.now += expected
    table.succeeded("target", 0)
    assert delay_after_failure(table, clock) == 1


def test_requests_that_fail_together_count_as_one_failure(clock):
    table = Cooldowns()
    assert [delay_after_failure(table, clock) for _ in range(10)] == [1] * 10


@pytest.mark.parametrize(("retry_after", "delay"), [(0, 0), (30, 30), (10**9, 3600)])
def test_retry_after_sets_the_delay_up_to_an_hour(clock, retry_after, delay):
    assert delay_after_failure(Cooldowns(), clock, retry_after) == delay


def test_a_later_failure_does_not_shorten_a_retry_after(clock):
    table = Cooldowns()
    table.failed("target", 30)
    assert delay_after_failure(table, clock) == 30


@pytest.mark.parametrize(
    ("value", "seconds"),
    [("30", 30), ("0.5", 0.5), ("Tue, 14 Nov 2023 22:14:00 GMT", 40), ("Mon, 01 Jan 2001 00:00:00 GMT", 0)]
    + [(nonsense, None) for nonsense in ("", "-1", "nan", "soon", "1 Jan 99999999999 00:00:00 GMT")],
)
def test_retry_after_is_seconds_or_a_date(clock, value, seconds):
    assert headers.retry_after({"retry-after": value}) == seconds


def test_made_up_model_names_cannot_fill_the_memory(clock):
    table = Cooldowns()
    for number in range(cooldowns.MAX_ENTRIES + 5):
        table.failed(str(number), 30)
    forgotten = [number for number in range(cooldowns.MAX_ENTRIES + 5) if not table.due(str(number))]
    assert forgotten == [0, 1, 2, 3, 4]
