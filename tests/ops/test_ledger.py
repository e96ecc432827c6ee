"""What both kinds of ledger promise, and what each does with a store that is not its own."""

import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from sseproxy.core.errors import ConfigError
from sseproxy.core.record import Attempt, Tokens
from sseproxy.storage.ledger.store import open_ledger
from sseproxy.storage.ledger.totals import DAY, Totals, day_of, expired, month_of
from sseproxy.storage.location import UnusableStore
from tests.ops.samples import HOSTILE, record, row, stored
from tests.support.environment import wait_for

ALWAYS = ("0", "9")
VERSION_1 = Path(__file__).with_name("ledger-version-1.db")


def spent(ledger, meter):
    return ledger.balances([meter])[meter]


def test_rows_come_back_as_they_went_in(ledger):
    attempts = [Attempt(provider="a", model="x", status=503, error="busy"), Attempt(provider="b", model="北")]
    rows = [row(attempts=attempts, repairs=["r"], dropped=["top_k"]), row(tokens=None, key=None, usd=None)]
    rows += [row(name) for name in HOSTILE]
    ledger.append(rows)
    assert ledger.recent(10) == rows[::-1]


def test_totals_add_up_over_batches_and_days(ledger):
    tokens = Tokens(input=50, output=9, cached=7, cache_write=5, reasoning=3)
    ledger.append([row(started_at=DAY - 0.001, usd=0.5), row(started_at=DAY, tokens=tokens, usd=0.25)])
    ledger.append([row("other", ending="abandoned", started_at=DAY, tokens=None, usd=None)])
    assert ledger.totals("days", ["period"], *ALWAYS) == {
        ("1970-01-01",): Totals(1, clean=1, input_tokens=100, output_tokens=20, usd=0.5),
        ("1970-01-02",): Totals(2, 1, 0, 0, 1, 50, 9, 7, 5, 3, usd=0.25, unpriced=1),
    }
    second_day = ledger.totals("days", ["model", "key"], "1970-01-02", "1970-01-02")
    assert {labels: sums.requests for labels, sums in second_day.items()} == {
        ("m", "team"): 1,
        ("other", "team"): 1,
    }
    assert spent(ledger, ("1970-01-02", "team")) == 59
    assert spent(ledger, ("1970-01", "team")) == 0.75
    assert spent(ledger, ("1970-01", "nobody")) == 0


def test_a_provider_is_blamed_for_a_failure_that_a_fallback_hid(ledger):
    attempts = [
        Attempt(provider="a", model="m", ending="failed"),
        Attempt(provider="b", model="m", ending="clean"),
    ]
    ledger.append([row(attempts=attempts)])
    assert ledger.totals("attempts", ["provider"], *ALWAYS) == {
        ("a",): Totals(1, failed=1),
        ("b",): Totals(1, clean=1),
    }


def test_absurd_token_counts_and_names_are_bounded(ledger):
    ledger.append([row("m" * 10**6, tokens=Tokens(input=10**40, output=-5))])
    [kept] = ledger.recent(1)
    assert (kept.input_tokens, kept.output_tokens, len(kept.model)) == (10**10, 0, 200)
    assert ledger.totals("days", ["key"], *ALWAYS)["team",].input_tokens == 10**10


def test_pruning_keeps_the_meters_of_this_month(ledger):
    now = time.time()
    ledger.append([row(started_at=now - 40 * DAY), row(started_at=now)])
    assert ledger.prune(expired(now, 30))
    assert list(ledger.totals("days", ["period"], *ALWAYS)) == [(day_of(now),)]
    assert ledger.recent(5)[0].started_at == now

    assert ledger.prune(expired(now + 3 * DAY, 1)._replace(meters=month_of(now)))
    assert (ledger.recent(5), ledger.totals("days", ["period"], *ALWAYS)) == ([], {})
    assert spent(ledger, (month_of(now), "team")) == 0.1
    assert spent(ledger, (month_of(now - 40 * DAY), "team")) == 0


def test_retention_is_a_setting(operations, file, monkeypatch):
    monkeypatch.setattr("sseproxy.storage.ledger.sqlite.PRUNE_ROWS", 2)
    with closing(open_ledger(file)) as ledger:
        ledger.append([row(started_at=time.time() - days * DAY) for days in (400, 50, 40, 30, 9, 7, 0)])
    forever = operations(file)
    forever.start()
    forever.close()
    assert len(stored(file)) == 7
    operations(file, server={"retention_days": 7}).start()
    wait_for(lambda: len(stored(file)) == 2)


def test_writers_that_start_together_share_one_ledger(location, monkeypatch):
    monkeypatch.setattr("sseproxy.storage.sqlite.TIMEOUT", 30)

    def work(_):
        with closing(open_ledger(location)) as ledger:
            ledger.append([row() for _ in range(10)])
            return sum(ledger.admit([("team", 25)]).waits[0] == 0 for _ in range(10))

    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(work, range(8))) == 25
    assert len(stored(location)) == 80


def test_the_minute_slides(ledger, monkeypatch, location):
    if not isinstance(location, Path):
        import redis

        with redis.Redis.from_url(location.url) as server:
            server.lpush("sseproxy:admissions:team", time.time() - 70, time.time() - 40)
    else:
        for moment in time.time() - 70, time.time() - 40:
            with monkeypatch.context() as patch:
                patch.setattr(time, "time", lambda moment=moment: moment)
                assert ledger.admit([("team", 2)]).waits[0] == 0
    assert ledger.admit([("team", 2)]).waits[0] == 0
    assert 0 < ledger.admit([("team", 2)]).waits[0] <= 20
    assert ledger.admit([("other", 2)]).waits[0] == 0


def test_a_version_1_file_opens_and_grows(operations, file):
    shutil.copy(VERSION_1, file)
    first, fallen_back, left = stored(file)
    assert (first.id, first.key, first.model, first.tokens) == (
        "req-1",
        "team",
        "fast",
        (1200, 80, 1000, 100, 30),
    )
    assert (first.usd, first.first_output_seconds, first.repairs) == (0.0125, 0.2, ["terminator_added"])
    assert [(each.target, each.status) for each in fallen_back.attempts] == [("a/x", 429), ("b/y", 200)]
    assert (left.ending, left.input_tokens, left.usd) == ("abandoned", None, None)

    ops = operations(file)
    ops.record(record())
    ops.close()
    with closing(open_ledger(file)) as ledger:
        assert ledger.totals("days", ["key"], *ALWAYS)["team",][:7] == (4, 2, 1, 0, 1, 1400, 120)


def test_sql_can_read_the_rows_by_column(operations, file):
    ops = operations(file)
    ops.record(record())
    ops.close()
    with closing(sqlite3.connect(file)) as db:
        query = "SELECT key, provider, input_tokens, usd, json_extract(attempts, '$[0].status') FROM requests"
        assert db.execute(query).fetchall() == [("team", "paid", 100, 0.1, 200)]
        assert db.execute("PRAGMA journal_mode").fetchone() == ("wal",)
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("start", "change", "problem"),
    [
        (VERSION_1.read_bytes(), "PRAGMA user_version = 4", "has format 4.*upgrade sseproxy"),
        (b"", "CREATE TABLE customers (name)", "not an sseproxy ledger"),
        (b"some notes of mine\n" * 50, None, "not an sseproxy ledger"),
    ],
    ids=["newer", "another database", "text"],
)
def test_a_file_that_is_not_ours_is_refused_and_left_alone(operations, file, start, change, problem):
    file.write_bytes(start)
    if change:
        with closing(sqlite3.connect(file)) as db:
            db.execute(change)
    before = file.read_bytes()
    ops = operations(file)
    with pytest.raises(ConfigError, match=problem):
        ops.check()
    ops.record(record())
    ops.close()
    assert file.read_bytes() == before


def test_a_missing_folder_is_refused(operations, tmp_path):
    with pytest.raises(ConfigError, match=r"nowhere.*cannot be created"):
        operations(tmp_path / "nowhere" / "ledger.db").check()


def test_redis_of_a_newer_format_is_refused(redis_server):
    with closing(open_ledger(redis_server.address)) as ledger, redis_server.client() as server:
        ledger.append([row()])
        assert server.set("sseproxy:version", 4, get=True) == "3"
    with pytest.raises(UnusableStore, match="has format 4"):
        stored(redis_server.address)


def test_redis_stores_a_batch_once_if_its_reply_was_lost(redis_server):
    rows = [row(), row()]
    with closing(open_ledger(redis_server.address)) as ledger:
        ledger.append(rows)
        ledger.close()
        ledger.append(rows)
        assert len(ledger.recent(10)) == ledger.totals("days", ["key"], *ALWAYS)["team",].requests == 2


def test_the_redis_password_comes_from_the_environment(operations, redis_server, monkeypatch):
    with redis_server.client() as server:
        server.config_set("requirepass", "made-up-password")
    settings = {"ledger_password_env": "REDIS_PASSWORD"}
    monkeypatch.setenv("REDIS_PASSWORD", "made-up-password")
    operations(redis_server.address, server=settings).check()
    monkeypatch.setenv("REDIS_PASSWORD", "made-up-mistake")
    with pytest.raises(ConfigError, match="ledger_password_env") as refusal:
        operations(redis_server.address, server=settings).check()
    assert "made-up" not in str(refusal.value)


@pytest.mark.parametrize(
    "setting", ["redis://:made-up@127.0.0.1", "redis://127.0.0.1?password=made-up", "mysql://127.0.0.1", ""]
)
def test_a_bad_address_is_refused_without_repeating_it(operations, setting):
    with pytest.raises(ConfigError, match=r"server\.ledger: write") as refusal:
        operations(setting)
    assert "made-up" not in str(refusal.value)
