"""Ways in which a store could lose rows in silence."""

import math
import shutil
import sqlite3
from contextlib import closing

import pytest

from sseproxy.core.errors import ConfigError
from sseproxy.core.record import Attempt, Billing
from sseproxy.storage.ledger.store import open_ledger
from sseproxy.storage.location import RedisAddress, StoreError
from tests.ops.conftest import RedisServer
from tests.ops.programs import program
from tests.ops.samples import admitted, indexed, record, row, stored
from tests.support.environment import wait_for


def ids(*locations):
    return sorted(each.id for location in locations for each in stored(location))


@pytest.mark.parametrize("suffixes", [[""], ["", "-wal", "-shm"]], ids=["alone", "with its companions"])
def test_a_file_that_is_moved_under_several_workers_keeps_its_rows(operations, file, caplog, suffixes):
    workers, records = [operations(file) for _ in range(3)], [record() for _ in range(90)]
    places = [file.with_name(f"moved-{number}.db") for number in range(2)]
    for number, each in enumerate(records):
        workers[number % 3].record(each)
        if number % 30 == 29 and number // 30 < len(places):
            for worker in workers:
                worker.flush()
            for suffix in suffixes:
                file.with_name(file.name + suffix).rename(f"{places[number // 30]}{suffix}")
    for worker in workers:
        worker.close()
    assert ids(*places, file) == sorted(each.id for each in records)
    assert len(stored(file)) == 30
    for path in *places, file:
        with closing(sqlite3.connect(path)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert "was moved" in caplog.text


def test_a_worker_that_starts_before_the_others_notice_a_move_gets_a_file_of_its_own(file):
    with closing(open_ledger(file)) as running, closing(open_ledger(file)) as starting:
        running.append([before := row()])
        moved = file.rename(file.with_suffix(".old"))
        starting.append([first := row()])
        running.append([second := row()])
    assert (stored(moved), stored(file)) == ([before], [first, second])


def test_a_move_just_before_the_end_loses_nothing(file):
    with closing(open_ledger(file)) as ledger:
        ledger.append([kept := row()])
        moved = file.rename(file.with_suffix(".old"))
    assert stored(moved) == [kept]


def test_a_file_that_takes_its_place_is_not_mixed_with_it(file):
    with closing(open_ledger(backup := file.with_name("backup.db"))) as ledger:
        ledger.append([restored := row()])
    with closing(open_ledger(file)) as ledger:
        ledger.append([row(), row()])
        backup.replace(file)
        ledger.append([later := row()])
    assert stored(file) == [restored, later]


def test_budgets_carry_on_when_the_file_is_removed(operations, file):
    ops = operations(file, tokens_per_day=1200)
    assert admitted(ops, 6) == 6
    ops.flush()
    file.unlink()
    assert admitted(ops, 1) == 1
    ops.close()
    assert admitted(operations(file, tokens_per_day=1200), 20) == 3


def test_a_copy_of_the_one_file_holds_what_has_been_indexed(operations, file, monkeypatch):
    monkeypatch.setattr("sseproxy.accounting.writer.INDEX_SECONDS", 0)
    ops = operations(file)
    ops.record(record())
    ops.flush()
    wait_for(lambda: indexed(file))
    with ops.ledger.use():  # the checkpoint is over
        assert len(stored(shutil.copyfile(file, file.with_name("copy.db")))) == 1


@pytest.mark.parametrize("command", ["xadd", "hset", "sadd", "set", "get"])
def test_a_batch_that_redis_refuses_in_part_fails_and_is_later_stored_once(redis_server, command):
    rows = [row(user="ann"), row("other")]
    with closing(open_ledger(redis_server.address)) as ledger, redis_server.client() as server:
        server.execute_command("ACL", "SETUSER", "default", f"-{command}")
        for _ in range(2):
            with pytest.raises(StoreError):
                ledger.append(rows)
        server.execute_command("ACL", "SETUSER", "default", f"+{command}")
        ledger.append(rows)
        assert ledger.recent(9) == rows[::-1]
        assert ledger.totals("days", ["key"], "0", "9")["team",].requests == 2


def test_a_batch_that_stops_at_a_key_of_another_type_goes_on_from_there(operations, redis_server):
    with redis_server.client() as server:
        server.set("sseproxy:meters", "not a set")
        ops = operations(redis_server.address)
        ops.record(record())
        wait_for(lambda: ops.ledger.problem)
        server.delete("sseproxy:meters")
    ops.close()
    with closing(open_ledger(redis_server.address)) as ledger:
        assert len(ledger.recent(9)) == ledger.totals("days", ["key"], "0", "9")["team",].requests == 1
    assert ops.use_of(["team"]) == {"team": (0.1, 0.1, 120)}


def test_rows_wait_while_redis_is_full(redis_server):
    rows = [row()]
    with closing(open_ledger(redis_server.address)) as ledger, redis_server.client() as server:
        server.config_set("maxmemory", 1)
        with pytest.raises(StoreError, match="maxmemory"):
            ledger.append(rows)
        server.config_set("maxmemory", 0)
        ledger.append(rows)
        assert ledger.recent(9) == rows


def test_a_server_that_may_evict_gets_a_warning(operations, redis_server, caplog):
    with redis_server.client() as server:
        server.config_set("maxmemory", "1gb")
        operations(redis_server.address).check()
        assert not caplog.text
        server.config_set("maxmemory-policy", "allkeys-lru")
    operations(redis_server.address).check()
    assert "set it to noeviction" in caplog.text


def test_a_cluster_is_refused_at_the_start(operations, tmp_path):
    server = RedisServer(program("redis-server", "valkey-server"), tmp_path, cluster=True)
    server.start()
    try:
        for database in 0, 1:
            with pytest.raises(ConfigError, match="is a cluster"):
                operations(RedisAddress(f"redis://127.0.0.1:{server.port}/{database}", None)).check()
    finally:
        server.stop()


def test_a_fault_in_pricing_leaves_a_row_of_unknown_cost(operations, file, monkeypatch, caplog):
    monkeypatch.setattr("sseproxy.accounting.prices.Prices._total", lambda *_: 1 / 0)
    ops = operations(file)
    ops.record(record())
    ops.close()
    assert [(each.input_tokens, each.usd) for each in stored(file)] == [(100, None)]
    assert "could not be priced" in caplog.text


@pytest.mark.parametrize(
    "billing",
    [Billing(usd=math.inf), Billing(usd=-5), Billing(units={"input_tokens": math.nan}), Billing(model="\ud800")],
    ids=["infinite", "negative", "not a number", "not text"],
)
def test_an_absurd_bill_spoils_neither_its_batch_nor_the_budget(operations, location, billing):
    ops = operations(location)
    ops.record(record(attempts=[Attempt(provider="unpriced", model="m", billing=billing)]))
    ops.record(record())
    ops.close()
    assert [each.usd for each in stored(location)] == [None, 0.1]
    assert operations(location).use_of(["team"]) == {"team": (0.103, 0.103, 240)}  # its tokens, as unpriced
