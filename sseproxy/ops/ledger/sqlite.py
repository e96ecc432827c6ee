"""The ledger as a SQLite file that the workers of one machine share."""

import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from sseproxy.ops.ledger.interface import MINUTE, TIMEOUT, VERSION, LedgerError, WrongLedger, check_version
from sseproxy.ops.ledger.rows import Row
from sseproxy.ops.ledger.totals import LABELS, Cutoffs, Meter, Series, Totals, metered, tally

APPLICATION_ID = int.from_bytes(b"ssep")
PRUNE_ROWS = 5000  # at a time, so that the write lock is never held for long
ROWS_IN_MEMORY = 1000


def _elements(array: str, count: int) -> str:
    return ", ".join(f"json_extract({array}, '$[{index}]')" for index in range(count))


def _insert(table: str, columns: int) -> str:
    """Takes all rows as one JSON text. `executemany` would queue for the GIL after each, holding the lock."""
    return f"INSERT INTO {table} SELECT {_elements('value', columns)} FROM json_each(CAST(? AS TEXT)) WHERE true"


# A row is written as one value, at a third of the cost of a value per column. The view names its parts.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (started_at, json);
CREATE INDEX IF NOT EXISTS entries_by_time ON entries (started_at);
CREATE VIEW IF NOT EXISTS requests ({", ".join(Row.__struct_fields__)})
    AS SELECT {_elements("json", len(Row.__struct_fields__))} FROM entries;
CREATE TABLE IF NOT EXISTS totals (
    series, {", ".join(LABELS + Totals._fields)}, PRIMARY KEY (series, {", ".join(LABELS)})) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS meters (period, key, amount, PRIMARY KEY (period, key)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS admissions (key, number, at, PRIMARY KEY (key, number)) WITHOUT ROWID;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
COMMIT;
"""


_ADD_ROWS = _insert("entries", 2)
_ADD_TOTALS = f"""{_insert("totals", 1 + len(LABELS + Totals._fields))}
    ON CONFLICT (series, {", ".join(LABELS)})
    DO UPDATE SET {", ".join(f"{name} = {name} + excluded.{name}" for name in Totals._fields)}"""
_ADD_METERS = f"{_insert('meters', 3)} ON CONFLICT (period, key) DO UPDATE SET amount = amount + excluded.amount"

# A key's admissions are numbered. There is room if the one `limit` places back is over a minute old.
_BLOCKING = f"""SELECT at FROM admissions WHERE key = :key AND abs(:now - at) < {MINUTE}
    AND number = (SELECT max(number) FROM admissions WHERE key = :key) + 1 - :limit"""
_ADMIT = f"""INSERT INTO admissions
    SELECT :key, coalesce((SELECT max(number) FROM admissions WHERE key = :key), 0) + 1, :now
    WHERE NOT EXISTS ({_BLOCKING})"""


class SqliteLedger:
    def __init__(self, path: Path | None, *, create: bool) -> None:
        self._path = path
        self._create = create
        self._connection: sqlite3.Connection | None = None

    def append(self, rows: Sequence[Row]) -> None:
        encode = msgspec.json.encode
        values = encode([(row.started_at, encode(row).decode()) for row in rows])
        totals = encode([(*bucket, *sums) for bucket, sums in tally(rows).items()])
        meters = encode([(*meter, amount) for meter, amount in metered(rows).items()])
        with self._database() as db, db:
            db.execute("BEGIN IMMEDIATE")
            db.execute(_ADD_ROWS, [values])
            db.execute(_ADD_TOTALS, [totals])
            db.execute(_ADD_METERS, [meters])
            if not self._path:
                last = "SELECT max(rowid) FROM entries"
                db.execute(f"DELETE FROM entries WHERE rowid <= ({last}) - {ROWS_IN_MEMORY}")

    def admit(self, key: str, per_minute: int) -> float:
        now = time.time()
        values = {"key": key, "limit": min(per_minute, 2**62), "now": now}
        with self._database() as db:
            if db.execute(_ADMIT, values).rowcount:
                return 0
            return max((at + MINUTE - now for (at,) in db.execute(_BLOCKING, values)), default=1.0)

    def spent(self, meter: Meter) -> float:
        with self._database() as db:
            found = db.execute("SELECT amount FROM meters WHERE period = ? AND key = ?", meter).fetchall()
        return float(found[0][0]) if found else 0

    def totals(self, series: Series, by: Sequence[str], since: str, until: str) -> dict[tuple[str, ...], Totals]:
        labels = ", ".join(LABELS[LABELS.index(label)] for label in by)
        sums = ", ".join(f"sum({name})" for name in Totals._fields)
        query = f"""SELECT {labels}, {sums} FROM totals
            WHERE series = ? AND period BETWEEN ? AND ? GROUP BY {labels}"""
        with self._database() as db:
            found = db.execute(query, [series, since, until]).fetchall()
        return {each[: len(by)]: Totals(*each[len(by) :]) for each in found}

    def recent(self, count: int) -> list[Row]:
        with self._database() as db:
            found = db.execute("SELECT json FROM entries ORDER BY rowid DESC LIMIT ?", [count]).fetchall()
        return [msgspec.json.decode(text, type=Row) for (text,) in found]

    def swap_cooldowns(self, ours: Mapping[str, float]) -> dict[str, float]:
        return {}  # no other machine reads this file, and a restart should start afresh

    def prune(self, cutoffs: Cutoffs) -> bool:
        old = f"SELECT rowid FROM entries WHERE started_at < ? LIMIT {PRUNE_ROWS}"
        with self._database() as db:
            db.executemany("DELETE FROM totals WHERE series = ? AND period < ?", cutoffs.periods.items())
            db.execute("DELETE FROM meters WHERE period < ?", [cutoffs.meters])
            db.execute("DELETE FROM admissions WHERE at < ?", [time.time() - MINUTE])
            removed = db.execute(f"DELETE FROM entries WHERE rowid IN ({old})", [cutoffs.requests]).rowcount
        return removed < PRUNE_ROWS

    def close(self) -> None:
        if self._connection and self._path:  # a database in memory would be lost
            self._connection.close()
            self._connection = None

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            if not self._connection:
                self._connection = self._connect()
                self._prepare(self._connection)
            yield self._connection
        except WrongLedger:
            self.close()
            raise
        except (sqlite3.Error, OSError) as error:
            self.close()
            if getattr(error, "sqlite_errorname", None) == "SQLITE_NOTADB":
                raise self._not_a_ledger() from None
            if isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError):
                raise WrongLedger(f"{self._path} cannot be created ({error.strerror}); name another") from None
            raise LedgerError(f"{self._path}: {error}") from None

    def _connect(self) -> sqlite3.Connection:
        if self._path and self._create:
            with suppress(FileExistsError):
                self._path.touch(mode=0o600, exist_ok=False)
        if self._path and not self._path.is_file():
            raise WrongLedger(f"there is no ledger file at {self._path}")
        address = f"{self._path.absolute().as_uri()}?mode=rw" if self._path else ":memory:"
        return sqlite3.connect(address, TIMEOUT, uri=True, isolation_level=None, check_same_thread=False)

    def _prepare(self, db: sqlite3.Connection) -> None:
        tables = "SELECT count(*) FROM sqlite_master"
        query = f"SELECT *, ({tables}) FROM pragma_application_id, pragma_user_version"
        [(application, version, used)] = db.execute(query).fetchall()
        if application != APPLICATION_ID and (used or not self._create):
            raise self._not_a_ledger()
        check_version(self._path, version)
        db.execute("PRAGMA synchronous = NORMAL")  # with WAL, a power cut can lose commits but not the file
        if not used:
            db.executescript(_SCHEMA)
        if self._create:
            _use_wal(db)

    def _not_a_ledger(self) -> WrongLedger:
        return WrongLedger(f"{self._path} is not an sseproxy ledger; name another file")


def _use_wal(db: sqlite3.Connection) -> None:
    """SQLite does not wait for the lock here, and workers that start together all ask for it."""
    for _ in range(20):
        with suppress(sqlite3.OperationalError):
            db.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        time.sleep(0.02)
    db.execute("PRAGMA journal_mode = WAL").fetchall()
