"""Stored responses in Redis or Valkey, which several machines share."""

from collections.abc import Mapping, Sequence
from typing import Any

from sseproxy.core.jsontext import dumps, loads
from sseproxy.storage.ledger.interface import RedisAddress
from sseproxy.storage.ledger.redis_connection import RedisConnection
from sseproxy.storage.responses.nodes import Node
from sseproxy.storage.responses.shelf import PRUNE_NAMES, VERSION, check_version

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


class RedisShelf:
    def __init__(self, address: RedisAddress) -> None:
        def check(server: Any) -> None:
            check_version(address, int(server.hget(_KEYS[0], "version") or VERSION))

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
        with self._connection.opened() as server:
            return server.eval(script, len(_KEYS), *_KEYS, *arguments)


def _nodes(names: Sequence[str], stored: Sequence[bytes | None]) -> dict[str, Node]:
    parts = {name: node.partition(b"\n") for name, node in zip(names, stored, strict=True) if node}
    return {name: Node(data, tuple(loads(children))) for name, (children, _, data) in parts.items()}
