"""A provider's state, from sequences of attempts."""

import random
import time
from pathlib import Path

import msgspec
import pytest

from sseproxy.core.record import Attempt
from sseproxy.monitoring.health import LATELY, WINDOW, History, Sighting
from sseproxy.monitoring.health_tracker import NOTE, answered_by, updated
from tests.ops.samples import record

GOOD = {"ending": "clean", "status": 200, "first_output_seconds": 0.2}
REFUSED = {"ending": "failed", "status": 502, "error": "Connection refused."}
GAVE_UP = {"ending": "abandoned", "seconds": 30}
TIMED_OUT = {"ending": "failed", "status": 504, "error": "No output in time.", "seconds": 300}


class Timeline:
    """Requests that end a second apart. Each passes through the stored form, as it would between workers."""

    def __init__(self):
        self.now, self.note, self.alerts = time.time() - 5000, None, []

    def add(self, attempt, times=1, *, then=None, provider="a"):
        for _ in range(times):
            self.now += 1
            attempts = [Attempt(**{"provider": provider, "model": "m", "seconds": 0.5} | attempt)]
            attempts += [Attempt(provider=then, model="m", **GOOD)] if then else []
            done = record(attempts=attempts, started_at=self.now - attempts[0].seconds, first_choice="a")
            histories, alerts = updated(self.note, [Sighting(done, done.attempts, answered_by(done), {"a/named"})])
            self.note = msgspec.json.encode(histories).decode()
            self.alerts += [each.event for each in alerts]
        return self

    def wait(self, seconds):
        self.now += seconds
        return self

    @property
    def history(self):
        return updated(self.note, [])[0].get("a") or History()

    @property
    def state(self):
        return self.history.state(self.now)


@pytest.fixture
def working():
    return Timeline().add(GOOD, 50)


def test_a_long_good_record_does_not_hide_an_outage_nor_an_outage_the_recovery(working):
    killed_at = working.now + 0.5
    assert working.add(REFUSED, then="b").state == "degraded"
    assert working.add(GOOD, 40, provider="b").state == "down"  # it is cooling, and gets no attempt
    trouble = working.add(REFUSED, 20, then="b").history.trouble
    assert (trouble.since, trouble.setbacks, trouble.taken_by) == (killed_at, 21, {"b": 61})
    assert working.history.setback.reason == "Connection refused."
    assert [working.add(GOOD).state for _ in range(WINDOW + 1)] == ["recovering"] * 2 + ["healthy"] * (WINDOW - 1)
    assert (working.history.outage.state, working.history.outage.taken_by) == ("down", {"b": 61})


@pytest.mark.parametrize(
    ("attempt", "state"),
    [
        (REFUSED, "down"),
        (REFUSED | {"status": 401}, "down"),
        (REFUSED | {"status": 200, "first_output_seconds": 0.1}, "down"),
        (REFUSED | {"status": 429}, "rate limited"),
        (GAVE_UP, "hanging"),
        (GAVE_UP | {"status": 200}, "hanging"),
        (TIMED_OUT, "hanging"),
        (REFUSED | {"status": 400, "error": "The prompt is too long."}, "healthy"),
        (REFUSED | {"status": 413}, "healthy"),
        (REFUSED | {"status": 404, "error": "Not found."}, "healthy"),
        (REFUSED | {"status": 403, "error": "The project has no access to model `gtp`."}, "healthy"),
        (GAVE_UP | {"seconds": 0.1}, "healthy"),
        (GAVE_UP | {"seconds": 1.5}, "healthy"),
        (GAVE_UP | {"first_output_seconds": 0.2}, "healthy"),
        (GAVE_UP | {"first_output_seconds": 0.2, "silent_seconds": 1}, "healthy"),
        (GAVE_UP | {"first_output_seconds": 0.2, "silent_seconds": 3}, "hanging"),
        (REFUSED | {"model": "named", "status": 404, "error": "No such model."}, "down"),
        (REFUSED | {"model": "named", "status": 404, "error": "No such file."}, "healthy"),
    ],
)
def test_what_three_in_a_row_mean(working, attempt, state):
    assert working.wait(400).add(attempt, 3).state == state


def test_a_client_that_gives_up_sooner_than_a_slow_provider_usually_answers_proves_nothing():
    slow = Timeline().add(GOOD | {"first_output_seconds": 8, "seconds": 9}, 5).wait(60)
    assert slow.add(GAVE_UP | {"seconds": 5}, 5).state == "healthy"
    assert slow.add(GAVE_UP, 3).state == "hanging"


def test_time_outs_that_outlast_a_hang_do_not_start_another(working):
    assert working.wait(400).add(TIMED_OUT, 3).add(GOOD, 3).add(TIMED_OUT, 5).state == "degraded"
    assert working.history.trouble is None


def test_a_stream_from_before_a_hang_does_not_end_it(working):
    since = working.wait(60).add(GAVE_UP, 3).history.trouble.since
    assert working.add(GOOD | {"seconds": 80}).add(GAVE_UP, 3).state == "hanging"
    assert working.history.trouble.since == since


def test_a_provider_that_fails_every_other_call_is_degraded_however_long_its_answers_are(working):
    for _ in range(10):
        working.add(REFUSED).add(GOOD | {"seconds": 60})
    assert working.state == "degraded"


def test_one_fault_is_forgiven_and_only_an_outage_outlasts_a_quiet_time(working):
    assert working.add(REFUSED).add(GOOD).state == "healthy"
    assert working.add(REFUSED).wait(LATELY + 1).state == "idle"
    assert working.add(REFUSED, 3).wait(LATELY + 1).state == "down"


def test_any_sequence_has_a_state_and_a_bounded_note():
    chance, line = random.Random(1), Timeline()
    for _ in range(600):
        attempt = chance.choice([GOOD, GOOD, REFUSED, GAVE_UP, TIMED_OUT, REFUSED | {"error": "\ud800" * 900}])
        line.add(attempt, chance.randint(1, 4), then=chance.choice([None, "b"]))
        if line.state in ("down", "hanging"):
            assert line.history.trouble and line.history.setback and line.history.recent[-1][1] != "answered"
        assert len(line.note) < 4000
    assert len(line.alerts) > 20 and set(line.alerts[::2]) == {"provider_down"}
    assert set(line.alerts[1::2]) == {"provider_back"}


@pytest.mark.parametrize(
    ("bad", "part"), [({"model": "other"}, "model other"), ({"key": "KEY_B", "status": 401}, "key KEY_B")]
)
def test_one_bad_model_or_key_is_named_and_is_no_outage(working, bad, part):
    working.add(REFUSED | bad).add(GOOD)
    for _ in range(5):
        assert working.add(REFUSED | bad, 4, then="b").state == "degraded"
        assert list(working.add(GOOD).history.bad_parts(working.now)) == [part]
    assert working.alerts == []
    assert working.add(GOOD | bad | {"status": 200}).state == "healthy"
    assert working.add(REFUSED, 3).state == "down"


def test_an_open_request_is_overdue_unless_a_later_one_was_answered_or_such_waits_are_usual(working):
    assert not working.history.is_overdue(30, working.now)
    assert [working.history.is_overdue(seconds, working.now + 40) for seconds in (9, 11)] == [False, True]
    working.wait(60).add(GOOD | {"first_output_seconds": 25, "seconds": 30})
    assert [working.history.is_overdue(seconds, working.now + 100) for seconds in (45, 55)] == [False, True]


def test_workers_that_write_at_once_lose_nothing(operations, location):
    workers = [operations(location) for _ in range(3)]
    for _ in range(40):
        for ops in workers:
            attempts = [Attempt(provider="openai", model="m", **REFUSED), Attempt(provider="paid", model="m", **GOOD)]
            ops.record(record(attempts=attempts))
            time.sleep(0.001)
    for ops in workers:
        ops.close()
    trouble = operations(location).health.histories()["openai"].trouble
    assert (trouble.setbacks, trouble.taken_by) == (120, {"paid": 120})


def test_without_its_ledger_a_worker_judges_by_what_it_sees_and_shares_that_later(operations, redis_server):
    ops = operations(redis_server.address)
    ops.record(record())
    ops.flush()
    redis_server.stop()
    for _ in range(3):
        ops.record(record(attempts=[Attempt(provider="openai", model="m", **REFUSED)]))
    states = {name: each.state(time.time()) for name, each in ops.health.histories().items()}
    assert states == {"paid": "healthy", "openai": "down"}
    redis_server.start()
    ops.flush()
    assert operations(redis_server.address).health.histories()["openai"].trouble.setbacks == 3


def test_a_damaged_note_is_begun_afresh():
    done = record()
    assert list(updated('{"a": 7', [Sighting(done, done.attempts)])[0]) == ["paid"]


def test_version_1_opens(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_100)
    history = updated(Path(__file__).with_name("health-version-1.json").read_text(), [])[0]["a"]
    assert (NOTE, history.state(time.time()), history.trouble.taken_by) == ("health-1", "down", {"b": 12})
    assert (history.outage.state, history.setback.key, history.usual_wait) == ("hanging", "KEY_A", 0.4)
