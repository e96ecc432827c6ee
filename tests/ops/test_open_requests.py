"""Open requests are seen by every worker, and one whose worker is lost gets one row and one charge."""

import os
import signal
import threading
import time
from contextlib import closing, contextmanager

import pytest
from msgspec.structs import replace

from sseproxy.accounting import open_requests
from sseproxy.core.record import Attempt, Tokens
from sseproxy.storage.ledger.store import open_ledger
from tests.ops.samples import TOKENS, record, row, stored
from tests.support import answers
from tests.support.client import ask, send
from tests.support.environment import made_up_key, wait_for
from tests.support.process import workers
from tests.support.provider import HANG, Reply


@pytest.fixture
def quick(monkeypatch):
    for name, seconds in {"SHORT": 0.05, "BEAT": 0.02, "LOOK_SECONDS": 0.02, "LOST_AFTER": 1.0}.items():
        monkeypatch.setattr(open_requests, name, seconds)


def opened(ops, **fields):
    running = Attempt(provider="paid", model="m", estimate=TOKENS, silent_seconds=7)
    so_far = record(ending="abandoned", tokens=None, attempts=[running], team="search", **fields)
    ops.watch(so_far.id, lambda: so_far)
    return so_far


@contextmanager
def paused(ops):
    with ops.ledger.use():
        yield


def test_another_worker_sees_a_request_until_it_ends(quick, operations, location):
    ops, other = operations(location), operations(location)
    request = opened(ops, user="ann\x1b")
    [seen] = wait_for(other.open_requests)
    assert (seen.id, seen.key, seen.team, seen.user) == (request.id, "team", "search", "ann\\x1b")
    assert (seen.target, seen.has_output, seen.silent_seconds) == ("paid/m", False, 7)
    time.sleep(1.5 * open_requests.LOST_AFTER)
    ops.record(record(id=request.id))
    ops.flush()
    assert other.open_requests() == [] and [each.ending for each in stored(location)] == ["clean"]


def test_a_short_request_is_not_announced(operations, file, monkeypatch):
    announced = []
    monkeypatch.setattr(open_requests, "BEAT", 0)
    monkeypatch.setattr(open_requests, "SHORT", 60)
    monkeypatch.setattr("sseproxy.storage.ledger.sqlite.SqliteLedger.announce", lambda *given: announced.append(given))
    ops = operations(file)
    request = opened(ops)
    time.sleep(0.2)
    assert [each.id for each in ops.open_requests()] == [request.id] and not announced
    monkeypatch.setattr(open_requests, "SHORT", 0)
    wait_for(lambda: announced)


@pytest.mark.parametrize(("used", "charged"), [(Tokens(input=300, output=60), 0.3), (Tokens(input=1), 0.1)])
def test_a_paused_worker_adds_no_second_row_and_only_what_the_estimate_lacked(
    quick, operations, location, used, charged
):
    ops, *others = [operations(location) for _ in range(4)]
    request = opened(ops)
    for each in others:
        wait_for(each.open_requests)
    with paused(ops):
        [lost] = wait_for(lambda: stored(location))
    assert (lost.id, lost.ending, lost.error, lost.usd) == (request.id, "failed", open_requests.LOST, None)
    assert others[0].use_of(["team"])["team"].usd_today == 0.1
    time.sleep(0.3)  # it announces the request again
    assert others[0].open_requests() == []
    ops.record(record(id=request.id, tokens=used, team="search"))
    ops.record(later := record(key="other"))
    ops.close()
    assert [each.id for each in stored(location)] == [request.id, later.id]
    assert others[0].use_of(["team"])["team"].usd_today == charged
    assert others[0].use_of_teams(["search"])["search"].usd_today == charged


def test_a_row_that_its_worker_writes_at_the_last_moment_is_not_lost_too(location):
    with closing(open_ledger(location)) as worker, closing(open_ledger(location)) as other:
        first, second = row(), row()
        worker.announce("list", [replace(each, ending="failed") for each in (first, second)])
        [writer] = other.open_lists()
        read = other.announced_by(writer)
        worker.append([first], announced=[first.id])
        assert not other.append_lost(writer, read)
        read = other.announced_by(writer)
        assert other.append_lost(writer, read)
        assert other.open_lists() == {}
    assert [(each.id, each.ending) for each in stored(location)] == [(first.id, "clean"), (second.id, "failed")]


def test_an_outage_of_the_ledger_loses_no_worker(quick, operations, redis_server):
    ops, other = operations(redis_server.address), operations(redis_server.address)
    request = opened(ops)
    wait_for(other.open_requests)
    redis_server.stop()
    time.sleep(1.5 * open_requests.LOST_AFTER)
    redis_server.start()
    wait_for(lambda: not (ops.ledger.problem or other.ledger.problem))
    time.sleep(0.2)
    ops.record(record(id=request.id))
    ops.flush()
    assert [each.ending for each in stored(redis_server.address)] == ["clean"]


def test_on_two_instances_killed_and_paused_requests_get_one_row_each(serve, provider, redis_server):
    tables = {
        "server": {"ledger": redis_server.address.url, "workers": 1},
        "providers": {"p": provider.table("openai")},
        "keys": {"ann": {"key_env": "ANN", "admin": True, "team": "search"}},
        "teams": {"search": {"requests_per_minute": 3}},
    }
    killed, stopped = serve(tables), serve(tables)
    key, frames, go_on = made_up_key("ANN"), answers.stream("openai"), threading.Event()
    provider.script("hangs", Reply(*frames.cut, HANG))
    provider.script("slow", Reply(*frames.cut, go_on, *frames.whole[len(frames.cut) :]))
    plain = ask(killed.url, "openai", "hangs", key=key, stream=True)
    kept = ask(killed.url, "openai", "hangs", key=key, stream=True, headers={"idempotency-key": "job"})
    slow = ask(stopped.url, "openai", "slow", key=key, stream=True)
    assert b"team 'search'" in ask(stopped.url, "openai", key=key).body
    ids = {each.headers["x-sseproxy-request-id"] for each in (plain, kept, slow)}

    def listed(gateway):
        text = send(f"{gateway.url}/admin/requests?open=true", headers={"authorization": f"Bearer {key}"}).body.decode()
        return {each for each in ids if each in text}

    def rows():
        return [each for each in stored(redis_server.address) if each.id in ids]

    wait_for(lambda: listed(killed) == listed(stopped) == ids)
    [sleeper] = workers(stopped)
    os.kill(workers(killed)[0], signal.SIGKILL)
    os.kill(sleeper, signal.SIGSTOP)
    try:
        time.sleep(open_requests.LOST_AFTER)
        wait_for(lambda: len(rows()) == 3)
    finally:
        os.kill(sleeper, signal.SIGCONT)
    go_on.set()
    assert slow.read().text == answers.TEXT.text
    assert listed(killed) == set() and stopped.stop() == 0
    assert [(each.ending, each.charged.tokens > 0) for each in rows()] == [("failed", True)] * 3
