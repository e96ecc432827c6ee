"""The ledger as a SQLite file that the workers of one machine share."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.json import encode

from sseproxy.storage.ledger.interface import (
    HOLD_SECONDS,
    LOST_SECONDS,
    MAX_PROBES,
    MAX_RATE,
    MINUTE,
    NEWEST,
    PRUNE_ROWS,
    VERSION,
    Admission,
    Claim,
    IndexUpdate,
    marks_of,
)
from sseproxy.storage.ledger.rows import TOKEN_KINDS, Entry, Row
from sseproxy.storage.ledger.totals import (
    ALL_LABELS,
    ATTRIBUTED_LABELS,
    BREAKDOWNS,
    LABELS,
    Cutoffs,
    Meter,
    Series,
    Totals,
    metered,
    tally,
    without_lost,
)
from sseproxy.storage.sqlite import Schema, SqliteFile

if TYPE_CHECKING:
    from sqlite3 import Connection

ROWS_IN_MEMORY = 1000
_FIRST_VERSION = {"totals": 1, "attributed": 2, "breakdowns": 3}  # a reader does not upgrade a file

log = logging.getLogger("sseproxy")


def _view(name: str, fields: tuple[str, ...], **more: str) -> str:
    """`more` has further columns, with their SQL."""
    columns = ", ".join([*map(_field, fields), *more.values()])
    return f"CREATE VIEW IF NOT EXISTS {name} ({', '.join([*fields, *more])}) AS SELECT {columns} FROM entries"


def _field(name: str, part: str = "") -> str:
    return f"json_extract(json, '$[{Row.__struct_fields__.index(name)}]{part}')"


def _sums_table(name: str, labels: tuple[str, ...]) -> str:
    key = ", ".join(("series", *labels))
    return f"CREATE TABLE IF NOT EXISTS {name} ({key}, {', '.join(Totals._fields)}, PRIMARY KEY ({key})) WITHOUT ROWID"


_ATTEMPT_COLUMNS = {
    **{name: name for name in ("provider", "model", "status", "ending", "error", "seconds", "request_id", "usd")},
    **{f"{kind}_tokens": f"tokens.{kind}" for kind in TOKEN_KINDS},
}
_CHARGED_USD = f"coalesce({_field('charged', '[1]')}, {_field('usd')}, 0)"

# A row is written as one value, at a third of the cost of a value per column. The views name its parts.
# Each format only adds tables and views, so this also upgrades an older file, in one short transaction.
_TABLES = f"""
CREATE TABLE IF NOT EXISTS entries (started_at, json);
CREATE INDEX IF NOT EXISTS entries_by_time ON entries (started_at);
{_view("requests", Row.__struct_fields__[: Row.__struct_fields__.index("tags")])};
{_view("attribution", ("id", "started_at", "key", "tags", "user", "caller_request_id", "usd"))};
CREATE VIEW IF NOT EXISTS attempts (id, number, {", ".join(_ATTEMPT_COLUMNS)}) AS SELECT requests.id, each.key + 1,
    {", ".join(f"json_extract(each.value, '$.{path}')" for path in _ATTEMPT_COLUMNS.values())}
    FROM requests, json_each(requests.attempts) AS each;
{_view("outcomes", ("id", "started_at", "key", "team", "flaw", "answer_of"), charged_usd=_CHARGED_USD)};
CREATE VIEW IF NOT EXISTS flaws (id, number, flaw)
    AS SELECT requests.id, each.key + 1, json_extract(each.value, '$.flaw')
    FROM requests, json_each(requests.attempts) AS each WHERE json_extract(each.value, '$.flaw') IS NOT NULL;
{_sums_table("totals", LABELS)};
{_sums_table("breakdowns", ALL_LABELS)};
{_sums_table("attributed", ATTRIBUTED_LABELS)};
CREATE TABLE IF NOT EXISTS meters (period, key, amount, PRIMARY KEY (period, key)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS holds (period, key, writer, amount, until, PRIMARY KEY (key, period, writer)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS admissions (key, number, at, PRIMARY KEY (key, number)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS marks (mark INTEGER, position INTEGER, PRIMARY KEY (mark, position)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS open_lists (writer PRIMARY KEY, text);
CREATE TABLE IF NOT EXISTS announced (id PRIMARY KEY, writer, json, lost_at);
CREATE TABLE IF NOT EXISTS notes (name PRIMARY KEY, text);
CREATE TABLE IF NOT EXISTS indexed AS SELECT 0 AS position
"""
SCHEMA = Schema(
    name="ledger",
    foreign="is not an sseproxy ledger; name another file",
    application_id=b"ssep",
    version=VERSION,
    script=_TABLES,
    pragmas="PRAGMA temp_store = MEMORY",
)
_CARRY = """INSERT INTO meters VALUES (?, ?, ?)
    ON CONFLICT (period, key) DO UPDATE SET amount = max(amount, excluded.amount)"""


def _given(columns: int) -> str:
    """Selects the rows in `:given`, a JSON list of lists, as columns c0, c1 and so on.

    `executemany` would queue for the GIL after each row, while it holds the file's lock.
    """
    elements = ", ".join(f"json_extract(value, '$[{index}]') AS c{index}" for index in range(columns))
    return f"SELECT {elements} FROM json_each(CAST(:given AS TEXT)) WHERE true"


def _add_sums(table: str, labels: tuple[str, ...]) -> str:
    return f"""INSERT INTO {table} {_given(1 + len(labels + Totals._fields))}
    ON CONFLICT (series, {", ".join(labels)})
    DO UPDATE SET {", ".join(f"{name} = {name} + excluded.{name}" for name in Totals._fields)}"""


# Left to itself, SQLite would use positions again after the last row was removed, and the index would pass them over.
_LAST_POSITION = "SELECT max(position, coalesce((SELECT max(rowid) FROM entries), 0)) FROM indexed"
_ADD_ROWS = f"INSERT INTO entries (rowid, started_at, json) SELECT ({_LAST_POSITION}) + c0, c1, c2 FROM ({_given(3)})"
_ADD_TOTALS = _add_sums("totals", LABELS)
_ADD_BREAKDOWNS = _add_sums("breakdowns", ALL_LABELS)
_ADD_METERS = (
    f"INSERT INTO meters {_given(3)} ON CONFLICT (period, key) DO UPDATE SET amount = amount + excluded.amount"
)

_SPENT = "coalesce((SELECT amount FROM meters WHERE period = c0 AND key = c1), 0)"
_HELD_BY_OTHERS = """(SELECT total(amount) FROM holds
    WHERE period = c0 AND key = c1 AND writer != :writer AND until > :now)"""
_HOLD = f"REPLACE INTO holds SELECT c0, c1, :writer, c2, :now + {HOLD_SECONDS} FROM ({_given(3)})"
_RESERVE = f"{_HOLD} WHERE NOT EXISTS (SELECT 1 FROM ({_given(4)}) WHERE {_SPENT} + {_HELD_BY_OTHERS} >= c3)"
_STANDING = f"SELECT {_SPENT}, {_HELD_BY_OTHERS} FROM ({_given(2)})"
_BALANCES = f"SELECT {_SPENT} FROM ({_given(2)})"

# A key's admissions are numbered. With a limit of N, there is room if the Nth latest is over a minute old.
_NEXT = "coalesce((SELECT max(number) FROM admissions WHERE key = c0), 0) + 1"
_BLOCKED_SINCE = f"(SELECT at FROM admissions WHERE key = c0 AND number = {_NEXT} - c1 AND abs(:now - at) < {MINUTE})"
_ADMIT = f"""INSERT INTO admissions SELECT c0, {_NEXT}, :now FROM ({_given(2)})
    WHERE NOT EXISTS (SELECT 1 FROM ({_given(2)}) WHERE {_BLOCKED_SINCE} IS NOT NULL)"""
_WAITS = f"SELECT coalesce({_BLOCKED_SINCE} + {MINUTE} - :now, 0) FROM ({_given(2)})"

_OF_IDS = "id IN (SELECT value FROM json_each(CAST(:ids AS TEXT)))"
_OPEN = "writer = :writer AND lost_at IS NULL"
_ANNOUNCE = f"""INSERT INTO announced SELECT c0, :writer, c1, NULL FROM ({_given(2)}) WHERE true
    ON CONFLICT (id) DO UPDATE SET json = excluded.json WHERE lost_at IS NULL"""
_END_LIST = f"DELETE FROM open_lists WHERE writer = :writer AND NOT EXISTS (SELECT 1 FROM announced WHERE {_OPEN})"

_WITH_MARK = "SELECT position FROM marks WHERE mark = ? AND position < ? ORDER BY position DESC"
_ALSO_MARKED = " AND EXISTS (SELECT 1 FROM marks WHERE mark = ? AND position = candidate.position)"
_ROW = msgspec.json.Decoder(Row)


class _LedgerFile(SqliteFile):
    """Carries the spent budgets over from a file that was moved to the one that takes its name."""

    def __init__(self, path: Path | None, *, create: bool) -> None:
        super().__init__(path, SCHEMA, create=create)
        self._meters: list[tuple[str, str, float]] = []

    def on_move(self, db: Connection) -> None:
        self._meters = db.execute("SELECT * FROM meters").fetchall()
        log.warning("%s was moved or removed. New rows go to a file of that name, and budgets carry on", self.path)

    def on_open(self, db: Connection) -> None:
        if self._meters:
            with db:
                db.execute("BEGIN IMMEDIATE")
                db.executemany(_CARRY, self._meters)
            self._meters = []


class SqliteLedger:
    def __init__(self, path: Path | None, *, create: bool) -> None:
        self._file = _LedgerFile(path, create=create)
        self._in_memory = path is None
        self._writer = os.urandom(8).hex()

    def append(
        self, rows: Sequence[Row], holds: Sequence[tuple[Meter, float]] = (), announced: Sequence[str] = ()
    ) -> None:
        writes, held = self._writes(rows, metered(rows)), _amounts(holds)
        with self._file.transaction() as db:
            if announced:
                values = {"ids": encode(announced), "writer": self._writer}
                if lost := _announced(db, f"{_OF_IDS} AND lost_at IS NOT NULL", values):
                    writes = self._writes(*without_lost(rows, lost))
                db.execute(f"DELETE FROM announced WHERE {_OF_IDS}", values)
                db.execute(_END_LIST, values)
            for statement, given in writes.items():
                db.execute(statement, {"given": given})
            db.execute(_HOLD, {"given": held, "writer": self._writer, "now": time.time()})
            if self._in_memory:
                db.execute(f"DELETE FROM entries WHERE rowid <= ({_LAST_POSITION}) - {ROWS_IN_MEMORY}")

    def announce(self, open_list: str, rows: Sequence[Row]) -> None:
        values = {"given": encode([(row.id, encode(row).decode()) for row in rows]), "writer": self._writer}
        with self._file.transaction() as db:
            db.execute(_ANNOUNCE, values)
            db.execute("REPLACE INTO open_lists VALUES (?, ?)", [self._writer, open_list])
            db.execute(_END_LIST, values)

    def open_lists(self) -> dict[str, str]:
        with self._file.opened() as db:
            return dict(db.execute("SELECT writer, text FROM open_lists WHERE writer != ?", [self._writer]).fetchall())

    def announced_by(self, writer: str) -> list[Row]:
        with self._file.opened() as db:
            return _announced(db, _OPEN, {"writer": writer})

    def append_lost(self, writer: str, rows: Sequence[Row]) -> bool:
        writes = self._writes(rows, metered(rows))
        values = {"ids": encode([row.id for row in rows]), "writer": writer, "now": time.time()}
        with self._file.transaction() as db:
            (still_open,) = db.execute(f"SELECT count(*) FROM announced WHERE {_OF_IDS} AND {_OPEN}", values).fetchone()
            if still_open < len(rows):
                return False
            db.execute(f"UPDATE announced SET lost_at = :now WHERE {_OF_IDS}", values)
            db.execute(_END_LIST, values)
            for statement, given in writes.items():
                db.execute(statement, {"given": given})
        return True

    def mark(self, meter: Meter) -> bool:
        with self._file.opened() as db:
            return db.execute("INSERT OR IGNORE INTO meters VALUES (?, ?, 1)", meter).rowcount > 0

    def reserve(self, claims: Sequence[Claim]) -> bool:
        given = encode([(*meter, hold, room) for meter, room, hold in claims])
        with self._file.opened() as db:
            return db.execute(_RESERVE, {"given": given, "writer": self._writer, "now": time.time()}).rowcount > 0

    def admit(self, rates: Sequence[tuple[str, int]], rooms: Sequence[tuple[Meter, float]] = ()) -> Admission:
        now = time.time()
        of_meters = {"given": encode([meter for meter, _ in rooms]), "writer": self._writer, "now": now}
        of_rates = {"given": encode([(key, min(limit, MAX_RATE)) for key, limit in rates]), "now": now}
        with self._file.opened() as db:
            standing = db.execute(_STANDING, of_meters).fetchall() if rooms else []
            used_up = any(spent >= room for (spent, _), (_, room) in zip(standing, rooms, strict=True))
            if used_up or not rates or db.execute(_ADMIT, of_rates).rowcount:
                return Admission([0] * len(rates), standing)
            waits = [wait for (wait,) in db.execute(_WAITS, of_rates).fetchall()]
        return Admission(waits if any(waits) else [1] * len(rates), standing)  # room may have come since

    def balances(self, meters: Sequence[Meter]) -> dict[Meter, float]:
        with self._file.opened() as db:
            found = db.execute(_BALANCES, {"given": encode(meters)}).fetchall()
        return {meter: amount for meter, (amount,) in zip(meters, found, strict=True)}

    def totals(self, series: Series, by: Sequence[str], since: str, until: str) -> dict[tuple[str, ...], Totals]:
        if not set(by) <= set(ALL_LABELS):  # they become a part of the query
            raise ValueError(f"{by} has an unknown label")
        labels = ", ".join(by)
        sums = ", ".join(f"sum({name})" for name in Totals._fields)
        query = f"""SELECT {labels}, {sums} FROM {_table(series)}
            WHERE series = ? AND period BETWEEN ? AND ? GROUP BY {labels}"""
        with self._file.opened() as db:
            if self._file.version < _FIRST_VERSION[_table(series)]:
                return {}
            found = db.execute(query, [series, since, until]).fetchall()
        return {each[: len(by)]: Totals(*each[len(by) :]) for each in found}

    def recent(self, count: int) -> list[Row]:
        return [row for _, row in self.entries(count)]

    def entries(self, count: int, after: int = 0, before: int = NEWEST, *, oldest_first: bool = False) -> list[Entry]:
        clauses = f"rowid > ? AND rowid < ? ORDER BY rowid {'ASC' if oldest_first else 'DESC'} LIMIT ?"
        with self._file.opened() as db:
            return _entries(db, clauses, after, before, count)

    def marked(self, marks: Sequence[int], count: int, before: int) -> tuple[list[Entry], int | None]:
        with self._file.opened() as db:
            # Each mark's probes reach back to some position. Those of the rarest reach furthest.
            last_probe = f"SELECT coalesce(({_WITH_MARK} LIMIT 1 OFFSET {MAX_PROBES - 1}), 0)"
            reach = {mark: db.execute(last_probe, [mark, before]).fetchone()[0] for mark in marks}
            rarest, *others = sorted(reach, key=reach.__getitem__)
            matching = f"""SELECT position FROM marks AS candidate WHERE mark = ? AND position BETWEEN ? AND ?
                {_ALSO_MARKED * len(others)} ORDER BY position DESC LIMIT ?"""
            found = [each for (each,) in db.execute(matching, [rarest, reach[rarest], before - 1, *others, count])]
            entries = _entries(db, f"rowid IN ({', '.join(map(str, found))}) ORDER BY rowid DESC")
        older = found[-1] if len(found) == count else reach[rarest]
        return entries, older or None

    def indexed_to(self) -> int:
        with self._file.opened() as db:
            return 0 if self._file.version == 1 else int(db.execute("SELECT position FROM indexed").fetchone()[0])

    def index(self, update: IndexUpdate) -> bool:
        marks, meters = encode(sorted(update.marks)), _amounts(update.meters.items())
        totals = encode([(*bucket, *amounts) for bucket, amounts in update.totals.items()])
        move = "UPDATE indexed SET position = :to WHERE position = :after AND :to IN (SELECT rowid FROM entries)"
        with self._file.opened() as db:
            with db:
                db.execute("BEGIN IMMEDIATE")
                if not db.execute(move, {"after": update.after, "to": update.to}).rowcount:
                    return False
                db.execute(f"INSERT OR IGNORE INTO marks {_given(2)}", {"given": marks})
                db.execute(_ADD_METERS, {"given": meters})
                db.execute(_ADD_TOTALS, {"given": totals})
            db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()  # so that a copy of the one file lacks little
        return True

    def note(self, name: str) -> str | None:
        with self._file.opened() as db:
            found = db.execute("SELECT text FROM notes WHERE name = ?", [name]).fetchall()
        return found[0][0] if found else None

    def amend(self, name: str, old: str | None, new: str) -> bool:
        change = "REPLACE INTO notes SELECT :name, :new WHERE (SELECT text FROM notes WHERE name = :name) IS :old"
        with self._file.opened() as db:
            return db.execute(change, {"name": name, "old": old, "new": new}).rowcount > 0

    def swap_cooldowns(self, ours: Mapping[str, float]) -> dict[str, float]:
        return {}  # no other machine reads this file, and a restart should start afresh

    def prune(self, cutoffs: Cutoffs) -> bool:
        with self._file.opened() as db, db:
            old = _entries(db, "started_at < ? LIMIT ?", cutoffs.requests, PRUNE_ROWS)
            marks, positions = encode(marks_of(old)), encode([[position] for position, _ in old])
            db.execute("BEGIN IMMEDIATE")
            for series, oldest in cutoffs.periods.items():
                db.execute(f"DELETE FROM {_table(series)} WHERE series = ? AND period < ?", [series, oldest])
            db.execute("DELETE FROM meters WHERE period < ?", [cutoffs.meters])
            db.execute("DELETE FROM announced WHERE lost_at < ?", [time.time() - LOST_SECONDS])
            db.execute("DELETE FROM holds WHERE until < ?", [time.time()])
            db.execute("DELETE FROM admissions WHERE at < ?", [time.time() - MINUTE])
            db.execute(f"DELETE FROM marks WHERE (mark, position) IN ({_given(2)})", {"given": marks})
            db.execute(f"DELETE FROM entries WHERE rowid IN ({_given(1)})", {"given": positions})
        return len(old) < PRUNE_ROWS

    def close(self) -> None:
        self._file.close()

    def _writes(self, rows: Sequence[Row], meters: Mapping[Meter, float]) -> dict[str, bytes]:
        """Each statement with what it is given, made before the file is locked."""
        sums = [(*bucket, *amounts) for bucket, amounts in tally(rows).items()]
        return {
            _ADD_ROWS: encode([(number, row.started_at, encode(row).decode()) for number, row in enumerate(rows, 1)]),
            _ADD_TOTALS: encode([each for each in sums if each[0] not in BREAKDOWNS]),
            _ADD_BREAKDOWNS: encode([each for each in sums if each[0] in BREAKDOWNS and not self._in_memory]),
            _ADD_METERS: _amounts(meters.items()),
        }


def _table(series: Series) -> str:
    if series in BREAKDOWNS:
        return "breakdowns"
    return "attributed" if series == "attributed" else "totals"


def _amounts(amounts: Iterable[tuple[Meter, float]]) -> bytes:
    return encode([(*meter, amount) for meter, amount in amounts])


def _announced(db: Connection, condition: str, values: Mapping[str, object]) -> list[Row]:
    found = db.execute(f"SELECT json FROM announced WHERE {condition}", values).fetchall()
    return [_ROW.decode(text) for (text,) in found]


def _entries(db: Connection, clauses: str, *values: float) -> list[Entry]:
    found = db.execute(f"SELECT rowid, json FROM entries WHERE {clauses}", values).fetchall()
    return [(position, _ROW.decode(text)) for position, text in found]
