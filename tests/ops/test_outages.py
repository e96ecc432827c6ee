"""A ledger that fails is reported, costs no request, and catches up."""

import sqlite3
import sys
from contextlib import closing, contextmanager

import pytest

from sseproxy.accounting import writer
from sseproxy.routing.cooldowns import Cooldowns
from tests.ops.pages import status_page
from tests.ops.samples import admitted, metric, record, stored
from tests.support.environment import made_up_key, wait_for
from tests.support.serve import run_python


@pytest.fixture
def outage(request, location, monkeypatch):
    monkeypatch.setattr("sseproxy.storage.sqlite.TIMEOUT", 0.2)

    @contextmanager
    def locked():
        with closing(sqlite3.connect(location, timeout=30)) as db:
            db.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def down():
        server = request.getfixturevalue("redis_server")
        server.stop()
        yield
        server.start()

    return down if str(location).startswith("redis") else locked


def failing(ops):
    return metric(ops.exposition()[0], "ledger_failing_workers")


def test_rows_wait_and_are_then_written_once(operations, location, outage, caplog):
    ops = operations(location)
    ops.check()
    records = [record() for _ in range(2500)]
    with outage():
        for each in records:
            ops.record(each)
        wait_for(lambda: failing(ops))
        assert metric(ops.exposition()[0], "ledger_waiting_rows") == 2500
        assert "The ledger is failing" in status_page(ops)
    wait_for(lambda: not metric(ops.exposition()[0], "ledger_waiting_rows"))
    assert [each.id for each in stored(location)] == [each.id for each in records]
    assert "The ledger is failing" not in status_page(ops)
    assert f"{location}: " in caplog.text
    assert "The ledger works again" in caplog.text


@pytest.mark.parametrize("limits", [{"requests_per_minute": 10}, {"tokens_per_day": 1200}], ids=str)
def test_limits_go_on_from_what_was_last_known(operations, location, outage, limits):
    ops = operations(location, **limits)
    assert admitted(ops, 4) == 4
    wait_for(lambda: len(stored(location)) == 4)
    with outage():
        assert admitted(ops, 20) == 6


def test_the_backlog_is_bounded_and_losses_are_counted(operations, location, outage, monkeypatch, caplog):
    monkeypatch.setattr(writer, "MAX_BACKLOG", 5)
    ops = operations(location)
    ops.check()
    with outage():
        ops.record(record())
        wait_for(lambda: failing(ops))
        assert admitted(ops, 20) == 20
        dropped = metric(ops.exposition()[0], "ledger_dropped_rows_total")
        assert dropped >= 11  # the batch that keeps failing waits beside the backlog
        ops.close()
    assert "newer ones are dropped" in caplog.text
    assert f"{21 - dropped:.0f} rows were never written" in caplog.text


def test_redis_may_be_down_at_the_start(operations, redis_server):
    redis_server.stop()
    ops = operations(redis_server.address, usd_per_month=0.2)
    ops.check()
    assert admitted(ops, 5) == 2
    redis_server.start()
    wait_for(lambda: len(stored(redis_server.address)) == 2)


FULL_DISK = """
import logging, resource
from tests.ops.samples import *
from tests.support.environment import wait_for

logging.basicConfig()
ops = operations("ledger.db")
ops.check()
_, most = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (65536, most))
admitted(ops, 1000)
wait_for(lambda: metric(ops.exposition()[0], "ledger_failing_workers"))
resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_a_file_that_cannot_grow_catches_up_by_the_exit(file):
    done = run_python("-c", FULL_DISK, folder=file.parent, env={"TEAM_KEY": made_up_key("TEAM_KEY")})
    assert done.returncode == 0, done.stderr
    assert "The ledger is failing" in done.stderr
    assert len(stored(file)) == 1000


def test_machines_share_cooldowns_and_a_success_ends_one(operations, redis_server):
    here, there = Cooldowns(), Cooldowns()
    operations(redis_server.address, cooldowns=here).start()
    operations(redis_server.address, cooldowns=there).start()
    here.failed("p/first#KEY", 300)
    assert wait_for(lambda: there.due("p/first#KEY")) == here.due("p/first#KEY")

    there.succeeded("p/first#KEY")
    here.failed("p/second#KEY", 300)
    wait_for(lambda: there.due("p/second#KEY"))
    assert not there.due("p/first#KEY")
