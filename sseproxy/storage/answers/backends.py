"""Entries, logs and requests in a SQLite file or in Redis."""

from __future__ import annotations

import time
from collections.abc import Sequence
from math import ceil, inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from sseproxy.core.jsontext import as_text, dumps, loads
from sseproxy.storage.answers.entries import VERSION, Change, Entry, Found
from sseproxy.storage.location import RedisAddress, check_version
from sseproxy.storage.redis import RedisConnection
from sseproxy.storage.sqlite import GIVEN_VALUES, Schema, SqliteFile

if TYPE_CHECKING:
    from sqlite3 import Connection

PRUNE_ANSWERS = 200  # expired ones that one write removes, so that no answer waits long


class Backend(Protocol):
    def apply(self, changes: Sequence[Change], max_bytes: int) -> list[float | None]:
        """See `AnswerStore.apply`.

        It then removes what has expired, and the oldest answers of the owner that holds most until the rest fits.
        """

    def read(self, name: str, after: int, count: int) -> Found | None: ...

    def request(self, name: str) -> bytes | None: ...

    def mark_read(self, name: str) -> None: ...

    def close(self) -> None: ...


def _entry(text: bytes | str) -> Entry:
    return msgspec.convert(loads(text), Entry)


def _text(entry: Entry) -> str:
    return as_text(msgspec.to_builtins(entry))


# Chunk 0 is the request. The triggers keep each owner's total, and delete a log with its entry.
_TABLES = """
CREATE TABLE IF NOT EXISTS answers (name TEXT PRIMARY KEY, owner TEXT, revision TEXT, entry TEXT, size INTEGER,
    written_at REAL, read_at REAL, expires_at REAL);
CREATE TABLE IF NOT EXISTS chunks (name TEXT, number INTEGER, data BLOB, PRIMARY KEY (name, number));
CREATE TABLE IF NOT EXISTS owners (owner TEXT PRIMARY KEY, size INTEGER) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS answers_by_expiry ON answers (expires_at);
CREATE INDEX IF NOT EXISTS answers_by_owner ON answers (owner, written_at);
CREATE TRIGGER IF NOT EXISTS answer_added AFTER INSERT ON answers BEGIN
    INSERT INTO owners VALUES (new.owner, new.size) ON CONFLICT (owner) DO UPDATE SET size = size + new.size; END;
CREATE TRIGGER IF NOT EXISTS answer_changed AFTER UPDATE OF size ON answers WHEN new.size != old.size BEGIN
    UPDATE owners SET size = size + new.size - old.size WHERE owner = new.owner; END;
CREATE TRIGGER IF NOT EXISTS answer_removed AFTER DELETE ON answers BEGIN
    DELETE FROM chunks WHERE name = old.name;
    UPDATE owners SET size = size - old.size WHERE owner = old.owner;
    DELETE FROM owners WHERE owner = old.owner AND size = 0; END
"""
SCHEMA = Schema(
    name="answers",
    foreign="holds something other than kept answers; move it away",
    application_id=b"ssea",
    version=VERSION,
    script=_TABLES,
    pragmas="PRAGMA secure_delete = ON",
    holds_prompts=True,
)

_PUT_ANSWERS = """INSERT INTO answers VALUES {} ON CONFLICT (name) DO UPDATE SET revision = excluded.revision,
    entry = excluded.entry, size = excluded.size, written_at = excluded.written_at, expires_at = excluded.expires_at"""
_READ = """SELECT entry, written_at, NULL, 0 FROM answers WHERE name = :name AND expires_at > :now UNION ALL
    SELECT NULL, NULL, data, number FROM chunks WHERE name = :name AND number > :after AND number <= :last ORDER BY 4"""
# The plus keeps SQLite from searching by time.
_REVISIONS = f"SELECT name, revision, read_at FROM answers WHERE name IN {GIVEN_VALUES} AND +expires_at > ?"
_EXPIRE = "DELETE FROM answers WHERE name IN (SELECT name FROM answers WHERE expires_at <= ? LIMIT ?)"
_EVICT = """DELETE FROM answers WHERE name = (SELECT name FROM answers
    WHERE owner = (SELECT owner FROM owners ORDER BY size DESC LIMIT 1) ORDER BY written_at LIMIT 1)"""
_ROWS_AT_ONCE = 100


class SqliteBackend:
    def __init__(self, path: Path) -> None:
        self._file = SqliteFile(path, SCHEMA)
        self._reader = SqliteFile(path, SCHEMA)  # so that no reader queues behind a write that waits for a lock

    def apply(self, changes: Sequence[Change], max_bytes: int) -> list[float | None]:
        with self._file.transaction() as db:
            now = time.time()
            rows = db.execute(_REVISIONS, [as_text([each.entry.name for each in changes]), now]).fetchall()
            stored = {name: (revision, read_at) for name, revision, read_at in rows}
            results: list[float | None] = []
            accepted = []
            for change in changes:
                revision, read_at = stored.get(change.entry.name, ("", now))
                if revision != change.expected:
                    results.append(None)
                    continue
                results.append(now - read_at)
                stored[change.entry.name] = (change.entry.revision, read_at)
                accepted.append(change)
            self._write(db, accepted, now)
            db.execute(_EXPIRE, [now, PRUNE_ANSWERS])
            while db.execute("SELECT total(size) FROM owners").fetchall()[0][0] > max_bytes:
                db.execute(_EVICT)
        if any(change.entry.state == "deleted" for change in accepted):
            with self._file.opened() as db:
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()  # that file still has the deleted text
        return results

    def read(self, name: str, after: int, count: int) -> Found | None:
        with self._reader.opened() as db:
            now = time.time()
            rows = db.execute(_READ, {"name": name, "now": now, "after": after, "last": after + count}).fetchall()
        if not (rows and rows[0][0]):
            return None
        (entry, written_at, _, _), *chunks = rows
        return Found(_entry(entry), now - written_at, [data for _, _, data, _ in chunks])

    def request(self, name: str) -> bytes | None:
        with self._reader.opened() as db:
            rows = db.execute("SELECT data FROM chunks WHERE name = ? AND number = 0", [name]).fetchall()
        return rows[0][0] if rows else None

    def mark_read(self, name: str) -> None:
        with self._file.opened() as db:
            db.execute("UPDATE answers SET read_at = ? WHERE name = ?", [time.time(), name])

    def close(self) -> None:
        self._reader.close()
        self._file.close()

    def _write(self, db: Connection, changes: list[Change], now: float) -> None:
        answers: list[tuple[object, ...]] = []
        chunks: list[tuple[object, ...]] = []
        for change in changes:
            entry, expires_at = change.entry, now + change.lifetime
            if not change.earlier_chunks:
                db.execute("DELETE FROM chunks WHERE name = ? AND number > 0", [entry.name])
            if change.request is not None:
                db.execute("DELETE FROM chunks WHERE name = ? AND number = 0", [entry.name])
            if change.request:
                chunks.append((entry.name, 0, change.request))
            chunks += [(entry.name, *each) for each in enumerate(change.chunks, change.earlier_chunks + 1)]
            answers.append((entry.name, entry.owner, entry.revision, _text(entry), entry.size, now, now, expires_at))
        _insert(db, _PUT_ANSWERS, answers)
        _insert(db, "INSERT INTO chunks VALUES {}", chunks)


def _insert(db: Connection, statement: str, rows: list[tuple[object, ...]]) -> None:
    """`executemany` would queue for the GIL after each row, while it holds the file's lock."""
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[start : start + _ROWS_AT_ONCE]
        marks = f"({','.join('?' * len(some[0]))})"
        db.execute(statement.format(",".join([marks] * len(some))), [value for row in some for value in row])


# An answer's own keys expire by themselves. The index outlives them, so that their sizes can still be taken off.
_PREFIX = "sseproxy:answers"
_NOW = f"""
local index, time = '{_PREFIX}', redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
"""
_SHARED = f"""{_NOW}
local expiry, owners = index .. ':expiry', index .. ':owners'
local function outlive(key, milliseconds)
    if redis.call('PTTL', key) < milliseconds then redis.call('PEXPIRE', key, milliseconds) end
end
local function resize(name, owner, size)
    local growth = size - (redis.call('HGET', index, 'size:' .. name) or 0)
    redis.call('HSET', index, 'version', {VERSION}, 'size:' .. name, size, 'owner:' .. name, owner)
    redis.call('HINCRBY', index, 'bytes', growth)
    if tonumber(redis.call('ZINCRBY', owners, growth, owner)) <= 0 then redis.call('ZREM', owners, owner) end
end
local function remove(name)
    redis.call('UNLINK', index .. ':entry:' .. name, index .. ':log:' .. name)
    redis.call('ZREM', expiry, name)
    local owner = redis.call('HGET', index, 'owner:' .. name)
    if owner then
        resize(name, owner, 0)
        redis.call('HDEL', index, 'size:' .. name, 'owner:' .. name)
        redis.call('ZREM', index .. ':of:' .. owner, name)
    end
    return owner
end
"""
# ARGV has the limit and a JSON list of the changes, and then each change's request, if it has one, and its chunks.
_APPLY = f"""{_SHARED}
local results, at = {{}}, 3
for place, change in ipairs(cjson.decode(ARGV[2])) do
    local name, owner, expected, revision, entry, size, lifetime, has_request, earlier, count = unpack(change)
    local key, log, own = index .. ':entry:' .. name, index .. ':log:' .. name, index .. ':of:' .. owner
    local stored = redis.call('HMGET', key, 'revision', 'read_at')
    local first = has_request and at + 1 or at
    results[place] = -1
    if (stored[1] or '') == expected then
        local read_at = stored[2] or now
        redis.call('HSET', key, 'revision', revision, 'entry', entry, 'written_at', now, 'read_at', read_at)
        if has_request then redis.call('HSET', key, 'request', ARGV[at]) end
        if earlier == 0 then redis.call('UNLINK', log) end
        for i = 1, count do redis.call('XADD', log, '0-' .. (earlier + i), 'data', ARGV[first + i - 1]) end
        resize(name, owner, size)
        redis.call('ZADD', expiry, now + lifetime, name)
        redis.call('ZADD', own, now, name)
        for _, each in ipairs({{key, log}}) do redis.call('PEXPIRE', each, lifetime) end
        for _, each in ipairs({{own, index, expiry, owners}}) do outlive(each, lifetime) end
        results[place] = math.max(now - read_at, 0)
    end
    at = first + count
end
for _, name in ipairs(redis.call('ZRANGEBYSCORE', expiry, '-inf', now, 'LIMIT', 0, {PRUNE_ANSWERS})) do remove(name) end
while tonumber(redis.call('HGET', index, 'bytes') or 0) > tonumber(ARGV[1]) do
    local largest = redis.call('ZRANGE', owners, -1, -1)[1]
    local oldest = largest and redis.call('ZRANGE', index .. ':of:' .. largest, 0, 0)[1]
    if not (oldest and remove(oldest)) then break end
end
return results
"""
_READ_LOG = f"""{_NOW}
local stored = redis.call('HMGET', index .. ':entry:' .. ARGV[1], 'entry', 'written_at')
if not stored[1] then return false end
local found = {{stored[1], now - stored[2]}}
for _, chunk in ipairs(redis.call('XRANGE', index .. ':log:' .. ARGV[1], '0-' .. ARGV[2], '0-' .. ARGV[3])) do
    found[#found + 1] = chunk[2][2]
end
return found
"""
_MARK_READ = f"""{_NOW}
local key = index .. ':entry:' .. ARGV[1]
if redis.call('EXISTS', key) == 1 then redis.call('HSET', key, 'read_at', now) end
"""
_ROOM_SECONDS = 0.5  # between looks at the server's memory


class RedisBackend:
    def __init__(self, address: RedisAddress) -> None:
        def check(server: Any) -> None:
            check_version(address, int(server.hget(_PREFIX, "version") or VERSION), VERSION)

        self._connection = RedisConnection(address, check, text=False)
        self._room, self._room_seen_at = 0, -inf

    def apply(self, changes: Sequence[Change], max_bytes: int) -> list[float | None]:
        room = self._room_within(max_bytes)
        heads: list[tuple[object, ...]] = []
        data: list[bytes] = []
        for change in changes:
            entry, has_request = change.entry, change.request is not None
            swap = (entry.name, entry.owner, change.expected, entry.revision, _text(entry), entry.size)
            heads.append((*swap, ceil(change.lifetime * 1000), has_request, change.earlier_chunks, len(change.chunks)))
            if change.request is not None:
                data.append(change.request)
            data += change.chunks
        results = self._connection.run(_APPLY, room, dumps(heads), *data)
        return [None if each < 0 else each / 1000 for each in results]

    def read(self, name: str, after: int, count: int) -> Found | None:
        if not (found := self._connection.run(_READ_LOG, name, after + 1, after + count)):
            return None
        entry, idle, *chunks = found
        return Found(_entry(entry), idle / 1000, chunks)

    def request(self, name: str) -> bytes | None:
        with self._connection.opened() as server:
            return server.hget(f"{_PREFIX}:entry:{name}", "request") or None

    def mark_read(self, name: str) -> None:
        self._connection.run(_MARK_READ, name)

    def close(self) -> None:
        self._connection.close()

    def _room_within(self, max_bytes: int) -> int:
        """Under `maxmemory` it is less, so that the ledger's rows still fit."""
        if time.monotonic() > self._room_seen_at + _ROOM_SECONDS:
            with self._connection.opened() as server:
                held = int(server.hget(_PREFIX, "bytes") or 0)
            self._room, self._room_seen_at = self._connection.room_for_store(held, max_bytes), time.monotonic()
        return min(self._room, max_bytes)
