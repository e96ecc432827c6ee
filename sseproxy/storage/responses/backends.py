"""Nodes, and the names that keep them alive, in a SQLite file or in Redis."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

from sseproxy.core.jsontext import as_text, dumps, loads
from sseproxy.storage.location import RedisAddress, check_version
from sseproxy.storage.redis import RedisConnection
from sseproxy.storage.responses.nodes import Node
from sseproxy.storage.sqlite import Schema, SqliteFile

VERSION = 1  # of the stored format
PRUNE_NAMES = 200  # at a time, so that no answer waits long


class Backend(Protocol):
    """A node lasts as long as a name or another node refers to it. Any thread may call, and gets only `StoreError`."""

    def put(self, names: Mapping[str, str], nodes: Mapping[str, Node], now: float) -> None:
        """Point each name at a node, all or none. `nodes` has every node below them, each after its children."""

    def named(self, names: Sequence[str], since: float) -> dict[str, Node]:
        """The node of each name that was put at `since` or later."""

    def nodes(self, digests: Sequence[str]) -> dict[str, Node]: ...

    def remove(self, names: Sequence[str]) -> None: ...

    def prune(self, since: float, max_bytes: int) -> bool:
        """Remove older names, and then the oldest until the rest fits. False if older ones are left."""

    def close(self) -> None: ...


def open_backend(location: Path | RedisAddress) -> Backend:
    return RedisBackend(location) if isinstance(location, RedisAddress) else SqliteBackend(location)


# The triggers count each node's uses, and delete it with the last.
_TABLES = """
CREATE TABLE IF NOT EXISTS nodes (digest TEXT PRIMARY KEY, uses INTEGER, children TEXT, data BLOB);
CREATE TABLE IF NOT EXISTS names (name TEXT PRIMARY KEY, digest TEXT, stored_at REAL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS names_by_time ON names (stored_at);
CREATE TRIGGER IF NOT EXISTS name_added AFTER INSERT ON names
    BEGIN UPDATE nodes SET uses = uses + 1 WHERE digest = new.digest; END;
CREATE TRIGGER IF NOT EXISTS name_removed AFTER DELETE ON names
    BEGIN UPDATE nodes SET uses = uses - 1 WHERE digest = old.digest; END;
CREATE TRIGGER IF NOT EXISTS node_added AFTER INSERT ON nodes WHEN new.children != '[]'
    BEGIN UPDATE nodes SET uses = uses + 1 WHERE digest IN (SELECT value FROM json_each(new.children)); END;
CREATE TRIGGER IF NOT EXISTS node_removed AFTER DELETE ON nodes WHEN old.children != '[]'
    BEGIN UPDATE nodes SET uses = uses - 1 WHERE digest IN (SELECT value FROM json_each(old.children)); END;
CREATE TRIGGER IF NOT EXISTS node_unused AFTER UPDATE ON nodes WHEN new.uses = 0
    BEGIN DELETE FROM nodes WHERE digest = new.digest; END
"""
SCHEMA = Schema(
    name="responses",
    foreign="holds something other than stored responses; name another file",
    application_id=b"sser",
    version=VERSION,
    script=_TABLES,
    pragmas="PRAGMA recursive_triggers = ON; PRAGMA secure_delete = ON",
    holds_prompts=True,
)

# Each statement takes all its rows at once. `executemany` would queue for the GIL after each, holding the file's lock.
_GIVEN = "(SELECT value FROM json_each(?))"
_ADD_NODES = """INSERT INTO nodes SELECT key, 0, json_extract(value, '$[0]'),
        substr(:data, json_extract(value, '$[1]'), json_extract(value, '$[2]'))
    FROM json_each(:places) WHERE NOT EXISTS (SELECT 1 FROM nodes WHERE digest = key) ORDER BY id"""
_OLDEST = "DELETE FROM names WHERE name IN (SELECT name FROM names WHERE stored_at < ? ORDER BY stored_at LIMIT ?)"
_USED_BYTES = """SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""


class SqliteBackend:
    def __init__(self, path: Path) -> None:
        self._file = SqliteFile(path, SCHEMA)

    def put(self, names: Mapping[str, str], nodes: Mapping[str, Node], now: float) -> None:
        data = [node.data for node in nodes.values()]
        starts = accumulate(map(len, data), initial=1)
        places = {name: (node.children, next(starts), len(node.data)) for name, node in nodes.items()}
        values = {"places": as_text(places), "data": b"".join(data)}
        with self._file.transaction() as db:
            db.execute(f"DELETE FROM names WHERE name IN {_GIVEN}", [as_text(list(names))])
            db.execute(_ADD_NODES, values)
            db.execute("INSERT INTO names SELECT key, value, ? FROM json_each(?)", [now, as_text(names)])

    def named(self, names: Sequence[str], since: float) -> dict[str, Node]:
        query = f"""SELECT name, data, children FROM names JOIN nodes USING (digest)
            WHERE name IN {_GIVEN} AND +stored_at >= ?"""  # the plus keeps SQLite from searching by time
        return self._read(query, as_text(names), since)

    def nodes(self, digests: Sequence[str]) -> dict[str, Node]:
        return self._read(f"SELECT digest, data, children FROM nodes WHERE digest IN {_GIVEN}", as_text(digests))

    def remove(self, names: Sequence[str]) -> None:
        with self._file.opened() as db:
            db.execute(f"DELETE FROM names WHERE name IN {_GIVEN}", [as_text(names)])
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()  # the log still has the deleted text

    def prune(self, since: float, max_bytes: int) -> bool:
        with self._file.opened() as db:
            expired = db.execute(_OLDEST, [since, PRUNE_NAMES]).rowcount
            count = 1
            while db.execute(_USED_BYTES).fetchall()[0][0] > max_bytes and db.execute(_OLDEST, [1e99, count]).rowcount:
                count += 1
        return expired < PRUNE_NAMES

    def close(self) -> None:
        self._file.close()

    def _read(self, query: str, *values: object) -> dict[str, Node]:
        with self._file.opened() as db:
            rows = db.execute(query, values).fetchall()
        return {name: Node(data or b"", tuple(loads(children))) for name, data, children in rows}


# One hash has `version`, `bytes`, `name:NAME` (a digest), and `node:DIGEST` with its `uses:DIGEST`. A node is a JSON
# list of its children, a line break and its data. A sorted set has the time at which each name was put.
_KEYS = ("sseproxy:responses", "sseproxy:responses:times")
_OVERHEAD = 200  # bytes that Redis spends on a name or a node, roughly

_SHARED = f"""
local hash, times = KEYS[1], KEYS[2]
local function children(node) return cjson.decode(string.match(node, '^[^\\n]*')) end
local function release(digest)
    if redis.call('HINCRBY', hash, 'uses:' .. digest, -1) > 0 then return end
    local node = redis.call('HGET', hash, 'node:' .. digest)
    redis.call('HDEL', hash, 'node:' .. digest, 'uses:' .. digest)
    redis.call('HINCRBY', hash, 'bytes', -#node - {_OVERHEAD})
    for _, child in ipairs(children(node)) do release(child) end
end
local function remove(name)
    local digest = redis.call('HGET', hash, 'name:' .. name)
    if digest then
        redis.call('HDEL', hash, 'name:' .. name)
        redis.call('HINCRBY', hash, 'bytes', -{_OVERHEAD})
        release(digest)
    end
    redis.call('ZREM', times, name)
end
"""
_PUT = f"""{_SHARED}
local now, names, given = ARGV[1], cjson.decode(ARGV[2]), {{}}
for i = 3, #ARGV, 2 do given[ARGV[i]] = ARGV[i + 1] end
local function keep(digest)
    if redis.call('HINCRBY', hash, 'uses:' .. digest, 1) > 1 then return end
    redis.call('HSET', hash, 'node:' .. digest, given[digest])
    redis.call('HINCRBY', hash, 'bytes', #given[digest] + {_OVERHEAD})
    for _, child in ipairs(children(given[digest])) do keep(child) end
end
redis.call('HSETNX', hash, 'version', {VERSION})
for name, digest in pairs(names) do
    keep(digest)
    remove(name)
    redis.call('HSET', hash, 'name:' .. name, digest)
    redis.call('HINCRBY', hash, 'bytes', {_OVERHEAD})
    redis.call('ZADD', times, now, name)
end
"""
_NAMED = """
local found = {}
for i = 2, #ARGV do
    local at = redis.call('ZSCORE', KEYS[2], ARGV[i])
    local digest = at and tonumber(at) >= tonumber(ARGV[1]) and redis.call('HGET', KEYS[1], 'name:' .. ARGV[i])
    found[i - 1] = digest and redis.call('HGET', KEYS[1], 'node:' .. digest)
end
return found
"""
_REMOVE = f"{_SHARED} for _, name in ipairs(ARGV) do remove(name) end"

# Both keys expire with their newest name, so that nothing stays behind a gateway that was taken down.
_PRUNE = f"""{_SHARED}
local expired = redis.call('ZRANGEBYSCORE', times, '-inf', '(' .. ARGV[1], 'LIMIT', 0, {PRUNE_NAMES})
for _, name in ipairs(expired) do remove(name) end
while tonumber(redis.call('HGET', hash, 'bytes') or 0) > tonumber(ARGV[2]) do
    local oldest = redis.call('ZRANGE', times, 0, 0)[1]
    if oldest then remove(oldest) else redis.call('UNLINK', hash) end
end
local newest = redis.call('ZRANGE', times, -1, -1, 'WITHSCORES')[2]
local seconds = math.min(math.ceil((newest or 0) - ARGV[1]), 1e9)
for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, seconds) end
return #expired
"""


class RedisBackend:
    def __init__(self, address: RedisAddress) -> None:
        def check(server: Any) -> None:
            check_version(address, int(server.hget(_KEYS[0], "version") or VERSION), VERSION)

        self._connection = RedisConnection(address, check, text=False)

    def put(self, names: Mapping[str, str], nodes: Mapping[str, Node], now: float) -> None:
        given = [each for name, node in nodes.items() for each in (name, dumps(node.children) + b"\n" + node.data)]
        self._run(_PUT, now, dumps(names), *given)

    def named(self, names: Sequence[str], since: float) -> dict[str, Node]:
        return _nodes(names, self._run(_NAMED, since, *names))

    def nodes(self, digests: Sequence[str]) -> dict[str, Node]:
        with self._connection.opened() as server:
            return _nodes(digests, server.hmget(_KEYS[0], [f"node:{each}" for each in digests]))

    def remove(self, names: Sequence[str]) -> None:
        self._run(_REMOVE, *names)

    def prune(self, since: float, max_bytes: int) -> bool:
        return int(self._run(_PRUNE, since, max_bytes)) < PRUNE_NAMES

    def close(self) -> None:
        self._connection.close()

    def _run(self, script: str, *arguments: object) -> Any:
        return self._connection.run(script, *arguments, keys=_KEYS)


def _nodes(names: Sequence[str], stored: Sequence[bytes | None]) -> dict[str, Node]:
    parts = {name: node.partition(b"\n") for name, node in zip(names, stored, strict=True) if node}
    return {name: Node(data, tuple(loads(children))) for name, (children, _, data) in parts.items()}
