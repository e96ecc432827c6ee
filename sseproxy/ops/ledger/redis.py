"""The ledger in Redis or Valkey, which several machines share."""

import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from sseproxy.ops.ledger.interface import (
    MINUTE,
    TIMEOUT,
    VERSION,
    LedgerError,
    RedisAddress,
    WrongLedger,
    check_version,
)
from sseproxy.ops.ledger.rows import Row
from sseproxy.ops.ledger.totals import LABELS, Cutoffs, Meter, Series, Totals, added, metered, tally

# A period's totals or meters are one hash, whose fields and values are JSON arrays.
# A batch may have been stored although its reply was lost. Each writer's last digest keeps it from doubling.
_APPEND = f"""
local writer, digest, rows, sums = KEYS[1], ARGV[1], cjson.decode(ARGV[2]), cjson.decode(ARGV[3])
if redis.call('SET', writer, digest, 'EX', 604800, 'GET') == digest then return end
redis.call('SETNX', 'sseproxy:version', {VERSION})
for _, row in ipairs(rows) do redis.call('XADD', 'sseproxy:requests', '*', 'row', row) end
for _, sum in ipairs(sums) do
    local series, period, field, amounts = unpack(sum)
    local hash = 'sseproxy:' .. series .. ':' .. period
    local old = cjson.decode(redis.call('HGET', hash, field) or '[]')
    for i, amount in ipairs(amounts) do amounts[i] = string.format('%.17g', amount + (old[i] or 0)) end
    redis.call('HSET', hash, field, '[' .. table.concat(amounts, ',') .. ']')
    redis.call('SADD', 'sseproxy:' .. series, period)
end
"""

# One text is read many times faster than a reply of thousands of parts.
_READ_HASH = "return '[' .. table.concat(redis.call('HGETALL', KEYS[1]), ',') .. ']'"
_ARRAYS = msgspec.json.Decoder(list[tuple[Any, ...]])  # the garbage collector would go through lists again and again

# The list holds the times of a key's latest admissions, newest first, by the server's clock.
_ADMIT = f"""
local clock, last = redis.call('TIME'), ARGV[1]
local now = clock[1] + clock[2] / 1e6
local age = now - (redis.call('LINDEX', KEYS[1], last) or 0)
if math.abs(age) < {MINUTE} then return tostring({MINUTE} - age) end
redis.call('LPUSH', KEYS[1], now)
while now - redis.call('LINDEX', KEYS[1], -1) > {MINUTE} do redis.call('RPOP', KEYS[1]) end
redis.call('EXPIRE', KEYS[1], {MINUTE:.0f})
return '0'
"""


class RedisLedger:
    def __init__(self, address: RedisAddress) -> None:
        self._address = address
        self._writer = f"sseproxy:writer:{os.urandom(8).hex()}"
        self._client: Any = None

    def append(self, rows: Sequence[Row]) -> None:
        encode = msgspec.json.encode
        parts = [*tally(rows).items(), *((("meters", *meter), [n]) for meter, n in metered(rows).items())]
        sums = [(series, period, encode(labels).decode(), n) for (series, period, *labels), n in parts]
        batch = encode([encode(row).decode() for row in rows])
        with self._server() as server:
            server.eval(_APPEND, 1, self._writer, hashlib.sha256(batch).hexdigest(), batch, encode(sums))

    def admit(self, key: str, per_minute: int) -> float:
        with self._server() as server:
            return float(server.eval(_ADMIT, 1, f"sseproxy:admissions:{key}", min(per_minute, 2**62) - 1))

    def spent(self, meter: Meter) -> float:
        period, key = meter
        with self._server() as server:
            found = server.hget(f"sseproxy:meters:{period}", msgspec.json.encode([key]))
            return float(msgspec.json.decode(found)[0]) if found else 0

    def totals(self, series: Series, by: Sequence[str], since: str, until: str) -> dict[tuple[str, ...], Totals]:
        group_of = itemgetter(*map(LABELS.index, by))
        parts = defaultdict(list)
        with self._server() as server:
            for period in server.smembers(f"sseproxy:{series}"):
                if since <= period <= until:
                    found = _ARRAYS.decode(server.eval(_READ_HASH, 1, f"sseproxy:{series}:{period}"))
                    for labels, amounts in zip(found[::2], found[1::2], strict=True):
                        parts[group_of((period, *labels))].append(amounts)
        return {(group,) if len(by) == 1 else group: added(each) for group, each in parts.items()}

    def recent(self, count: int) -> list[Row]:
        with self._server() as server:
            entries = server.xrevrange("sseproxy:requests", count=count)
        return [msgspec.json.decode(fields["row"], type=Row) for _, fields in entries]

    def swap_cooldowns(self, ours: Mapping[str, float]) -> dict[str, float]:
        with self._server() as server:
            if ours:
                server.zadd("sseproxy:cooldowns", ours, gt=True)
                server.zremrangebyscore("sseproxy:cooldowns", 0, time.time())
            return dict(server.zrangebyscore("sseproxy:cooldowns", time.time(), "+inf", withscores=True))

    def prune(self, cutoffs: Cutoffs) -> bool:
        with self._server() as server:
            server.xtrim("sseproxy:requests", minid=int(cutoffs.requests * 1000), approximate=False)
            for series, oldest in (*cutoffs.periods.items(), ("meters", cutoffs.meters)):
                if old := [period for period in server.smembers(f"sseproxy:{series}") if period < oldest]:
                    server.unlink(*(f"sseproxy:{series}:{period}" for period in old))
                    server.srem(f"sseproxy:{series}", *old)
        return True

    def close(self) -> None:
        if self._client:
            self._client.connection_pool.disconnect()
            self._client = None

    @contextmanager
    def _server(self) -> Iterator[Any]:
        try:
            yield self._client or self._connect()
        except redis.AuthenticationError:
            raise WrongLedger(f"{self._address} refused the login; check ledger_password_env") from None
        except (redis.RedisError, OSError, ValueError) as error:
            raise LedgerError(f"{self._address}: {error}") from None

    def _connect(self) -> Any:
        client: Any = redis.Redis.from_url(
            self._address.url,
            password=self._address.password,
            socket_timeout=TIMEOUT,
            socket_connect_timeout=TIMEOUT,
            retry=Retry(NoBackoff(), 0),  # the journal decides when to try again
            decode_responses=True,
        )
        check_version(self._address, int(client.get("sseproxy:version") or VERSION))
        self._client = client
        return client
