"""Nodes, and the names that keep them alive, in a SQLite file or in Redis."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

from sseproxy.core.jsontext import as_text, dumps, loads
from sseproxy.storage.location import RedisAddress, check_version
from sseproxy.storage.redis import RedisConnection
from sseproxy.storage.responses.nodes import DIGEST_LENGTH, Node
from sseproxy.storage.sqlite import GIVEN_VALUES, Schema, SqliteFile

VERSION = 2  # of the stored format
PRUNE_NAMES = 200  # at a time, so that no answer waits long
OVERHEAD = 200  # bytes that a name or a node takes beyond its content, roughly
_TAG = DIGEST_LENGTH + 1  # where the owner's tag starts in a digest; SQL and Lua count from 1


class Backend(Protocol):
    """A node lasts as long as a name or another node refers to it. Any thread may call, and gets only `StoreError`."""

    def put(self, names: Mapping[str, str], nodes: Mapping[str, Node], now: float) -> None:
        """Point each name at a node, all or none. `nodes` has every node below them, each after its children."""

    def named(self, names: Sequence[str], since: float) -> dict[str, str]:
        """The digest of each name that was put at `since` or later."""

    def size_of(self, digests: Sequence[str]) -> int: ...

    def nodes(self, digests: Sequence[str]) -> dict[str, Node]: ...

    def remove(self, names: Sequence[str]) -> None: ...

    def room(self, max_bytes: int) -> int:
        """How much it may hold at the moment."""

    def prune(self, since: float, max_bytes: int) -> bool:
        """Remove older names, and then the oldest of whoever holds most until the rest fits.

        False if older ones are left.
        """

    def close(self) -> None: ...


def open_backend(location: Path | RedisAddress) -> Backend:
    return RedisBackend(location) if isinstance(location, RedisAddress) else SqliteBackend(location)


def _node_bytes(row: str) -> str:
    return f"(ifnull(length({row}.data), 0) + length({row}.children) + {OVERHEAD})"


# The triggers count each node's uses, and delete it with the last. They also count what each owner holds.
_TABLES = f"""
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
    BEGIN DELETE FROM nodes WHERE digest = new.digest; END;

CREATE INDEX IF NOT EXISTS names_by_owner ON names (substr(digest, {_TAG}), stored_at);
CREATE TABLE IF NOT EXISTS owners (tag TEXT PRIMARY KEY, bytes INTEGER) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS owners_by_bytes ON owners (bytes);
INSERT OR IGNORE INTO owners SELECT substr(digest, {_TAG}), sum({_node_bytes("nodes")}) FROM nodes GROUP BY 1;
CREATE TRIGGER IF NOT EXISTS node_counted AFTER INSERT ON nodes BEGIN
    INSERT INTO owners VALUES (substr(new.digest, {_TAG}), {_node_bytes("new")})
        ON CONFLICT (tag) DO UPDATE SET bytes = bytes + excluded.bytes; END;
CREATE TRIGGER IF NOT EXISTS node_uncounted AFTER DELETE ON nodes BEGIN
    UPDATE owners SET bytes = bytes - {_node_bytes("old")} WHERE tag = substr(old.digest, {_TAG}); END;
CREATE TRIGGER IF NOT EXISTS name_counted AFTER INSERT ON names BEGIN
    UPDATE owners SET bytes = bytes + {OVERHEAD} WHERE tag = substr(new.digest, {_TAG}); END;
CREATE TRIGGER IF NOT EXISTS name_uncounted BEFORE DELETE ON names WHEN length(old.digest) >= {_TAG} BEGIN
    UPDATE owners SET bytes = bytes - {OVERHEAD} WHERE tag = substr(old.digest, {_TAG}); END;
CREATE TRIGGER IF NOT EXISTS owner_emptied AFTER UPDATE ON owners WHEN new.bytes <= 0
    BEGIN DELETE FROM owners WHERE tag = new.tag; END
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
_ADD_NODES = """INSERT INTO nodes SELECT key, 0, json_extract(value, '$[0]'),
        substr(:data, json_extract(value, '$[1]'), json_extract(value, '$[2]'))
    FROM json_each(:places) WHERE NOT EXISTS (SELECT 1 FROM nodes WHERE digest = key) ORDER BY id"""
_OLDEST = "DELETE FROM names WHERE name IN (SELECT name FROM names WHERE stored_at < ? ORDER BY stored_at LIMIT ?)"
_OLDEST_OF_LARGEST = f"""DELETE FROM names WHERE name IN (SELECT name FROM names
    WHERE substr(digest, {_TAG}) = (SELECT tag FROM owners ORDER BY bytes DESC LIMIT 1) ORDER BY stored_at LIMIT ?)"""
_USED_BYTES = """SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""


class SqliteBackend:
    def __init__(self, path: Path) -> None:
        self._file = SqliteFile(path, SCHEMA)
        self._reader = SqliteFile(path, SCHEMA)  # with a connection of their own, reads hold up no write

    def put(self, names: Mapping[str, str], nodes: Mapping[str, Node], now: float) -> None:
        data = [node.data for node in nodes.values()]  # bound as one value, in which each node has its place
        starts = accumulate(map(len, data), initial=1)
        places = {name: (node.children, next(starts), len(node.data)) for name, node in nodes.items()}
        values = {"places": as_text(places), "data": b"".join(data)}
        with self._file.transaction() as db:
            db.execute(f"DELETE FROM names WHERE name IN {GIVEN_VALUES}", [as_text(list(names))])
            db.execute(_ADD_NODES, values)
            db.execute("INSERT INTO names SELECT key, value, ? FROM json_each(?)", [now, as_text(names)])

    def named(self, names: Sequence[str], since: float) -> dict[str, str]:
        # The plus keeps SQLite from searching by time.
        query = f"SELECT name, digest FROM names WHERE name IN {GIVEN_VALUES} AND +stored_at >= ?"
        return dict(self._read(query, as_text(names), since))

    def size_of(self, digests: Sequence[str]) -> int:
        query = f"SELECT total(length(data)) FROM nodes WHERE digest IN {GIVEN_VALUES}"
        [(size,)] = self._read(query, as_text(digests))
        return int(size)

    def nodes(self, digests: Sequence[str]) -> dict[str, Node]:
        rows = self._read(f"SELECT digest, data, children FROM nodes WHERE digest IN {GIVEN_VALUES}", as_text(digests))
        return {name: Node(data or b"", tuple(loads(children))) for name, data, children in rows}

    def remove(self, names: Sequence[str]) -> None:
        with self._file.opened() as db:
            db.execute(f"DELETE FROM names WHERE name IN {GIVEN_VALUES}", [as_text(names)])
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()  # the log still has the deleted text

    def room(self, max_bytes: int) -> int:
        return max_bytes

    def prune(self, since: float, max_bytes: int) -> bool:
        with self._file.opened() as db:
            expired = db.execute(_OLDEST, [since, PRUNE_NAMES]).rowcount
            count = 1  # it grows, so that a store which is far too full needs few rounds
            while db.execute(_USED_BYTES).fetchall()[0][0] > max_bytes:
                if not db.execute(_OLDEST_OF_LARGEST, [count]).rowcount:
                    break
                count += 1
        return expired < PRUNE_NAMES

    def close(self) -> None:
        self._reader.close()
        self._file.close()

    def _read(self, query: str, *values: object) -> list[Any]:
        with self._reader.opened() as db:
            return db.execute(query, values).fetchall()


# One hash has `version`, `bytes`, `name:NAME` (a digest), and `node:DIGEST` with its `uses:DIGEST`. A node is a JSON
# list of its children, a line break and its data. Three sorted sets have the time at which each name was put, the bytes
# of each owner's tag, and `TAG:TIME:NAME` in the order of its text. Version 1 had only the first of the three.
_KEYS = ("sseproxy:responses", "sseproxy:responses:times", "sseproxy:responses:owners", "sseproxy:responses:queue")

_SHARED = f"""
local hash, times, owners, queue = unpack(KEYS)
if redis.call('HGET', hash, 'version') == '1' then
    redis.call('UNLINK', owners, queue)  -- first, since a full Redis runs only a script that begins by deleting
    redis.call('ZADD', owners, redis.call('HGET', hash, 'bytes') or 0, '')
    redis.call('HSET', hash, 'version', {VERSION})
end
local function children(node) return cjson.decode(string.match(node, '^[^\\n]*')) end
local function place(digest, at, name) return string.format('%s:%020.6f:%s', digest:sub({_TAG}), at, name) end
local function count(digest, bytes)
    local tag = digest:sub({_TAG})
    redis.call('HINCRBY', hash, 'bytes', bytes)
    if tonumber(redis.call('ZINCRBY', owners, bytes, tag)) <= 0 then redis.call('ZREM', owners, tag) end
end
local function release(digest)
    if redis.call('HINCRBY', hash, 'uses:' .. digest, -1) > 0 then return end
    local node = redis.call('HGET', hash, 'node:' .. digest)
    redis.call('HDEL', hash, 'node:' .. digest, 'uses:' .. digest)
    count(digest, -#node - {OVERHEAD})
    for _, child in ipairs(children(node)) do release(child) end
end
local function remove(name)
    local digest = redis.call('HGET', hash, 'name:' .. name)
    if digest then
        redis.call('HDEL', hash, 'name:' .. name)
        redis.call('ZREM', queue, place(digest, redis.call('ZSCORE', times, name) or 0, name))
        count(digest, -{OVERHEAD})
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
    count(digest, #given[digest] + {OVERHEAD})
    for _, child in ipairs(children(given[digest])) do keep(child) end
end
if redis.call('HSETNX', hash, 'version', {VERSION}) == 1 then redis.call('UNLINK', times, owners, queue) end
for name, digest in pairs(names) do
    keep(digest)
    remove(name)
    redis.call('HSET', hash, 'name:' .. name, digest)
    count(digest, {OVERHEAD})
    redis.call('ZADD', times, now, name)
    redis.call('ZADD', queue, 0, place(digest, now, name))
end
"""
_NAMED = """
local found = {}
for i = 2, #ARGV do
    local at = redis.call('ZSCORE', KEYS[2], ARGV[i])
    found[i - 1] = at and tonumber(at) >= tonumber(ARGV[1]) and redis.call('HGET', KEYS[1], 'name:' .. ARGV[i])
end
return found
"""
_SIZE = """
local size = 0
for _, digest in ipairs(ARGV) do size = size + redis.call('HSTRLEN', KEYS[1], 'node:' .. digest) end
return size
"""
_REMOVE = f"{_SHARED} for _, name in ipairs(ARGV) do remove(name) end"

# The keys expire with their newest name, so that nothing stays behind a gateway that was taken down.
_PRUNE = f"""{_SHARED}
local expired = redis.call('ZRANGEBYSCORE', times, '-inf', '(' .. ARGV[1], 'LIMIT', 0, {PRUNE_NAMES})
for _, name in ipairs(expired) do remove(name) end
local function oldest_of_largest()
    local tag = redis.call('ZRANGE', owners, -1, -1)[1] or ''
    local first = redis.call('ZRANGEBYLEX', queue, '[' .. tag .. ':', '(' .. tag .. ';', 'LIMIT', 0, 1)[1]
    if not first then return redis.call('ZRANGE', times, 0, 0)[1] end  -- the names of version 1 are the oldest of all
    redis.call('ZREM', queue, first)
    return first:match('[^:]*$')
end
while tonumber(redis.call('HGET', hash, 'bytes') or 0) > tonumber(ARGV[2]) do
    local oldest = oldest_of_largest()
    if oldest then remove(oldest) else redis.call('UNLINK', unpack(KEYS)) end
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

    def named(self, names: Sequence[str], since: float) -> dict[str, str]:
        digests = self._run(_NAMED, since, *names)
        return {name: digest.decode() for name, digest in zip(names, digests, strict=True) if digest}

    def size_of(self, digests: Sequence[str]) -> int:
        return int(self._run(_SIZE, *digests))

    def nodes(self, digests: Sequence[str]) -> dict[str, Node]:
        with self._connection.opened() as server:
            stored = server.hmget(_KEYS[0], [f"node:{each}" for each in digests])
        parts = {name: node.partition(b"\n") for name, node in zip(digests, stored, strict=True) if node}
        return {name: Node(data, tuple(loads(children))) for name, (children, _, data) in parts.items()}

    def remove(self, names: Sequence[str]) -> None:
        self._run(_REMOVE, *names)

    def room(self, max_bytes: int) -> int:
        with self._connection.opened() as server:
            held = int(server.hget(_KEYS[0], "bytes") or 0)
        room = self._connection.room_for_store(held, max_bytes)
        if held > room:  # a full Redis would refuse the next write, and so never get to the pruning after it
            self.prune(0, room)
        return room

    def prune(self, since: float, max_bytes: int) -> bool:
        return int(self._run(_PRUNE, since, max_bytes)) < PRUNE_NAMES

    def close(self) -> None:
        self._connection.close()

    def _run(self, script: str, *arguments: object) -> Any:
        return self._connection.run(script, *arguments, keys=_KEYS)
