"""Ledgers of every format open whole. The files of format 1 were written by the release that had it."""

import json
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from sseproxy.accounting import writer
from sseproxy.accounting.reports import grouped
from sseproxy.storage.ledger import sqlite
from sseproxy.storage.ledger.interface import index_update
from sseproxy.storage.ledger.rows import Charge
from sseproxy.storage.ledger.store import Filter, find, open_ledger, search, story_of
from sseproxy.storage.ledger.totals import DAY, day_of, expired, month_of
from sseproxy.storage.location import StoreError
from tests.ops.samples import admitted, indexed, row, stored
from tests.support.environment import wait_for


def restore(location, version):
    if isinstance(location, Path):
        shutil.copy(Path(__file__).with_name(f"ledger-version-{version}.db"), location)
        return
    import redis

    with redis.Redis.from_url(location.url) as server:
        for command in json.loads(Path(__file__).with_name(f"ledger-redis-version-{version}.json").read_text()):
            server.execute_command(*command)


@pytest.fixture
def old(location, monkeypatch):
    """A ledger of format 1, on the day of its first row."""
    restore(location, 1)
    now = stored(location)[0].started_at
    monkeypatch.setattr(time, "time", lambda: now)
    monkeypatch.setattr(writer, "INDEX_SECONDS", 0)
    return location


def contents(location):
    with closing(open_ledger(location, create=False)) as ledger:
        found = [find(ledger, each.id) for each in stored(location)]
        abandoned = search(ledger, Filter(ending="abandoned"), 5).rows
        return found, abandoned, [grouped(ledger, [by], "0", "9") for by in ("model", "user")]


def test_format_1_reads_the_same_before_and_after_the_upgrade(operations, old):
    rows, before = stored(old), contents(old)
    assert before[:2] == ([[each] for each in rows], [rows[2]])
    assert before[2][1]["",].requests == 3
    operations(old).start()
    wait_for(lambda: indexed(old))
    assert contents(old) == before


def test_reading_a_file_of_format_1_leaves_it_to_its_release(file):
    restore(file, 1)
    before = file.read_bytes()
    contents(file)
    assert file.read_bytes() == before


@pytest.mark.parametrize("limit", ["tokens_per_day", "usd_per_day", "usd_per_month"])
def test_spent_budgets_stay_spent_and_count_once(operations, old, limit):
    period = month_of if limit == "usd_per_month" else day_of
    rows = [each for each in stored(old) if period(each.started_at) == period(time.time())]
    spent = sum(sum(each.tokens[:2]) if limit == "tokens_per_day" else each.usd or 0 for each in rows)
    for _ in range(3):
        operations(old).start()
    wait_for(lambda: indexed(old))
    assert admitted(operations(old, **{limit: spent}), 1) == 0
    assert admitted(operations(old, **{limit: spent + (1 if limit == "tokens_per_day" else 1e-6)}), 2) == 1


def test_an_index_that_was_interrupted_goes_on_where_it_stopped(operations, old):
    before = contents(old)
    with closing(open_ledger(old)) as ledger:
        update = index_update(0, ledger.entries(1, oldest_first=True))
        assert [ledger.index(update), ledger.index(update)] == [True, False]
    assert contents(old) == before
    ops = operations(old)
    ops.start()
    wait_for(lambda: indexed(old))
    assert contents(old) == before
    use = ops.use_of(["team"])["team"]
    assert use.usd_today == use.usd_this_month > 0


@pytest.mark.parametrize(
    ("series", "by"), [("models", ["period", "provider", "model"]), ("keys", ["period", "key"]), ("months", ["key"])]
)
def test_the_coarser_sums_agree_with_the_days_for_rows_of_both_formats(operations, old, series, by):
    ops = operations(old)
    assert admitted(ops, 2) == admitted(ops, 2, key="other", model="other") == 2
    wait_for(lambda: len(stored(old)) == 7 and indexed(old))
    with closing(open_ledger(old)) as ledger:
        days = ledger.totals("days", by, "0", "9")
        assert ledger.totals(series, by, "0", "9") == {labels: pytest.approx(sums) for labels, sums in days.items()}


def test_an_upgrade_that_fails_at_any_step_leaves_the_file_as_it_was(file, monkeypatch):
    restore(file, 1)
    before, steps = dumped(file), sqlite.SCHEMA.script.split(";")
    for done in range(len(steps) + 1):
        script = ";".join([*steps[:done], "SELECT interrupted()"])
        monkeypatch.setattr(sqlite, "SCHEMA", sqlite.SCHEMA._replace(script=script))
        with pytest.raises(StoreError, match="interrupted"), closing(open_ledger(file)) as ledger:
            ledger.append([])
        assert dumped(file) == before


def dumped(file):
    with closing(sqlite3.connect(file)) as db:
        return db.execute("PRAGMA user_version").fetchone(), list(db.iterdump())


def test_the_view_requests_keeps_its_columns(file, tmp_path):
    def view(path):
        with closing(sqlite3.connect(path)) as db:
            cursor = db.execute("SELECT * FROM requests")
            return [column[0] for column in cursor.description], cursor.fetchall()

    restore(file, 1)
    before = view(file)
    for path in file, tmp_path / "new.db":
        with closing(open_ledger(path)) as ledger:
            ledger.append([])
    assert view(file) == before
    assert view(tmp_path / "new.db") == (before[0], [])
    assert dumped(file)[0] == (3,)


def test_redis_of_format_1_is_marked_as_upgraded_by_a_gateway_and_not_by_a_reader(operations, redis_server):
    restore(redis_server.address, 1)
    with redis_server.client() as server:
        contents(redis_server.address)
        assert server.get("sseproxy:version") == "1"
        operations(redis_server.address).check()
        assert server.get("sseproxy:version") == "3"


def test_format_2_opens_whole(operations, location, monkeypatch):
    restore(location, 2)
    first, second = stored(location)
    assert (first.tags, first.user, first.usd, first.tokens) == ({"project": "atlas"}, "ann", 0.75, (250, 21, 30, 0, 0))
    assert (first.attempts[0].estimate.output, first.attempts[1].billing.usd) == (50, 0.5)
    with closing(open_ledger(location, create=False)) as ledger:
        assert [find(ledger, name) for name in ("req-1", "ticket-5", "vendor-1")] == [[first]] * 3
        assert find(ledger, "vendor-2") == [second, first]
        by_tag = grouped(ledger, ["tag:project"], "0", "9")
    assert {labels: sums.usd for labels, sums in by_tag.items()} == {("atlas",): 0.75, ("",): 0.5}
    monkeypatch.setattr(time, "time", lambda: first.started_at)
    assert operations(location).use_of(["team"]) == {"team": (1.5, 1.5, 490)}


def test_format_3_opens_whole(operations, location, monkeypatch):
    restore(location, 3)
    first, reader = stored(location)
    assert (first.team, first.flaws, first.usd) == ("search", ["empty"], None)
    assert first.charged == Charge(240, 0.1 + 0.003, 0.003)
    assert (reader.operation, reader.answer_of) == ("rejoin", "req-1")
    with closing(open_ledger(location, create=False)) as ledger:
        assert story_of(ledger, first).rows == [first, reader]
        assert search(ledger, Filter(flaw="empty", team="search"), 5).rows == [first]
        assert list(ledger.totals("flawed", ["provider"], "0", "9")) == [("unpriced",)]
        for by, label in ("team", "search"), ("user", "ann"), ("tag:project", "atlas"):
            assert spend(ledger, by) == {(label,): 0.1, ("",): 0}
        assert spend(ledger, "team", "user") == {("search", "ann"): 0.1, ("", ""): 0}
    monkeypatch.setattr(time, "time", lambda: first.started_at)
    assert operations(location).use_of(["team"]) == {"team": (0.103, 0.103, 240)}


def test_format_3_keeps_what_a_lost_worker_announced(operations, location, monkeypatch):
    monkeypatch.setattr("sseproxy.accounting.open_requests.LOOK_SECONDS", 0)
    restore(location, 3)
    now = stored(location)[0].started_at
    monkeypatch.setattr(time, "time", lambda: now)
    ops = operations(location)
    assert [(each.id, each.target) for each in ops.open_requests()] == [("req-open", "paid/m")]
    monkeypatch.setattr("sseproxy.accounting.open_requests.LOST_AFTER", 0.5)
    wait_for(lambda: len(stored(location)) == 3)
    lost = stored(location)[-1]
    assert (lost.id, lost.ending, lost.charged) == ("req-open", "failed", Charge(120, 0.1))
    assert ops.use_of_teams(["search"]) == {"search": (0.203, 0.203, 360)}


def spend(ledger, *by):
    return {labels: sums.usd for labels, sums in grouped(ledger, by, "0", "9").items()}


def test_reports_add_up_the_rows_of_formats_2_and_3(location):
    restore(location, 2)
    with closing(open_ledger(location, create=False)) as ledger:
        assert spend(ledger, "team", "user") == {("", "ann"): 0.75, ("", ""): 0.5}
    with closing(open_ledger(location)) as ledger:
        ledger.append([row(usd=2, team="search", user="ann", tags={"project": "atlas", "other": "x"})])
        assert spend(ledger, "user") == {("ann",): 2.75, ("",): 0.5}
        assert spend(ledger, "tag:project") == {("atlas",): 2.75, ("",): 0.5}
        assert spend(ledger, "team") == {("search",): 2, ("",): 1.25}
        assert spend(ledger, "team", "user") == {("search", "ann"): 2, ("", "ann"): 0.75, ("", ""): 0.5}


@pytest.mark.parametrize(("days_of_keys", "reads_days"), [(30, False), (1, True)], ids=["format 3", "format 2"])
@pytest.mark.parametrize(("by", "label"), [("key", "team"), ("team", "search")])
def test_recent_spend_reads_few_sums_unless_some_are_missing(
    location, monkeypatch, days_of_keys, reads_days, by, label
):
    now, read = time.time(), []
    cutoffs = expired(now, None)
    with closing(open_ledger(location)) as ledger:
        ledger.append([row(usd=1, team="search", started_at=now - days * DAY) for days in (0, 5, 20)])
        ledger.prune(cutoffs._replace(periods=cutoffs.periods | {"keys": day_of(now - days_of_keys * DAY)}))
        ledger.append([row(usd=1, team="search", started_at=now - 5 * DAY)])
        totals = ledger.totals
        monkeypatch.setattr(ledger, "totals", lambda series, *rest: read.append(series) or totals(series, *rest))
        groups = grouped(ledger, [by], day_of(now - 30 * DAY), day_of(now))
    assert {labels: sums.usd for labels, sums in groups.items()} == {(label,): 4}
    assert ("days" in read) == (reads_days and by == "key")


@pytest.mark.parametrize("version", [1, 2, 3])
def test_sql_can_read_outcomes_and_flaws(file, version):
    restore(file, version)
    with closing(open_ledger(file)) as ledger:
        ledger.append([])
    rows = stored(file)
    with closing(sqlite3.connect(file)) as db:
        outcomes = db.execute("SELECT id, team, flaw, answer_of, charged_usd FROM outcomes").fetchall()
        assert outcomes == [(each.id, each.team, each.flaw, each.answer_of, each.charged_usd) for each in rows]
        assert db.execute("SELECT * FROM flaws").fetchall() == ([("req-1", 1, "empty")] if version == 3 else [])


def test_sql_can_read_attempts_and_attribution(file):
    restore(file, 2)
    with closing(sqlite3.connect(file)) as db:
        query = """SELECT user, json_extract(tags, '$.project'), number, provider, input_tokens, attempts.usd
            FROM attribution JOIN attempts USING (id) WHERE caller_request_id = 'ticket-5' ORDER BY number"""
        assert db.execute(query).fetchall() == [("ann", "atlas", 1, "a", 100, 0.25), ("ann", "atlas", 2, "b", 150, 0.5)]
