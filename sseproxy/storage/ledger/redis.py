"""The ledger in Redis or Valkey, which several machines share.

Each Lua script runs alone, but one that fails halfway is not rolled back.
"""

import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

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
from sseproxy.storage.ledger.rows import Entry, Row
from sseproxy.storage.ledger.totals import (
    ALL_LABELS,
    Bucket,
    Cutoffs,
    Meter,
    Series,
    Totals,
    added,
    metered,
    tally,
    without_lost,
)
from sseproxy.storage.location import RedisAddress, check_version
from sseproxy.storage.redis import RedisConnection

_REQUESTS = "sseproxy:requests"
_PER_MILLISECOND = 10**6  # a stream's id, MILLISECONDS-NUMBER, is one position

_ROW = msgspec.json.Decoder(Row)
_ADMISSION = msgspec.json.Decoder(Admission)
_ARRAYS = msgspec.json.Decoder(list[tuple[Any, ...]])  # the garbage collector would go through lists again and again


# A period's totals or meters are one hash, whose fields and values are JSON arrays.
_ADD = """
local function add(series, period, field, amounts)
    local hash = 'sseproxy:' .. series .. ':' .. period
    local old = cjson.decode(redis.call('HGET', hash, field) or '[]')
    for i, amount in ipairs(amounts) do amounts[i] = string.format('%.17g', amount + (old[i] or 0)) end
    redis.call('SADD', 'sseproxy:' .. series, period)
    redis.call('HSET', hash, field, '[' .. table.concat(amounts, ',') .. ']')
end
"""

# A meter's holds are one hash: for each writer, its amount and when that lapses, by the server's clock.
_HOLD = f"""
local writer, now = ARGV[1], tonumber(redis.call('TIME')[1])
local function holds_on(period, field) return 'sseproxy:holds:' .. period .. ':' .. field end
local function hold(period, field, amount)
    local holds = holds_on(period, field)
    if amount == 0 then return redis.call('HDEL', holds, writer) end
    redis.call('HSET', holds, writer, cjson.encode({{amount, now + {HOLD_SECONDS}}}))
    redis.call('EXPIRE', holds, {HOLD_SECONDS:.0f})
end
"""

# A writer's announced rows are one hash, by id. The row of a request that was lost is kept under a key of its own.
_ANNOUNCED = """
local function announced_by(writer) return 'sseproxy:announced:' .. writer end
local function end_list(writer)
    if redis.call('EXISTS', announced_by(writer)) == 0 then redis.call('HDEL', 'sseproxy:open', writer) end
end
"""
ANNOUNCE = f"""{_ANNOUNCED}
redis.call('HSET', 'sseproxy:open', ARGV[1], ARGV[2])
for id, row in pairs(cjson.decode(ARGV[3])) do
    if redis.call('EXISTS', 'sseproxy:lost:' .. id) == 0 then redis.call('HSET', announced_by(ARGV[1]), id, row) end
end
end_list(ARGV[1])
"""

# Each writer notes how many steps of its last batch are done. So a batch that is sent again, after a lost reply or
# a command that failed, goes on from there: nothing is stored twice, and nothing is left out.
# Each format only adds keys, so raising the number upgrades an older ledger.
# It ends the announcements of `ids`, which `owner` made. If another writer has ended some first, it only returns those.
APPEND = f"""{_ADD}{_HOLD}{_ANNOUNCED}
local progress, digest, rows, sums = 'sseproxy:writer:' .. writer, ARGV[2], cjson.decode(ARGV[3]), cjson.decode(ARGV[4])
local last = cjson.decode(redis.call('GET', progress) or '[]')
local done = last[1] == digest and last[2] or 0
local owner, ids, ended = ARGV[6], cjson.decode(ARGV[7]), {{}}
for _, id in ipairs(last[1] == digest and {{}} or ids) do
    if owner == writer then
        ended[#ended + 1] = redis.call('GET', 'sseproxy:lost:' .. id) or nil
    elseif redis.call('HEXISTS', announced_by(owner), id) == 0 then
        ended[#ended + 1] = id
    end
end
if #ended > 0 then return ended end
local function note() redis.call('SET', progress, cjson.encode({{digest, done}}), 'EX', 604800) end
note()
local ok, problem = pcall(function()
    local version = tonumber(redis.call('GET', 'sseproxy:version') or 0)
    if version < {VERSION} then redis.call('SET', 'sseproxy:version', {VERSION}) end
    for i, id in ipairs(ids) do
        if owner ~= writer then redis.call('SET', 'sseproxy:lost:' .. id, rows[i], 'EX', {LOST_SECONDS}) end
        redis.call('HDEL', announced_by(owner), id)
    end
    if #ids > 0 or owner ~= writer then end_list(owner) end
    for step = done + 1, #rows + #sums do
        if step <= #rows then
            redis.call('XADD', 'sseproxy:requests', '*', 'row', rows[step])
        else
            add(unpack(sums[step - #rows]))
        end
        done = step
    end
end)
note()
if not ok then return redis.error_reply(type(problem) == 'table' and problem.err or problem) end
for _, each in ipairs(cjson.decode(ARGV[5])) do hold(unpack(each)) end
"""

_STANDING = f"""{_HOLD}
local function standing(period, field)
    local spent, held = cjson.decode(redis.call('HGET', 'sseproxy:meters:' .. period, field) or '[0]')[1], 0
    local holds = redis.call('HGETALL', holds_on(period, field))
    for i = 1, #holds, 2 do
        local amount, lapses = unpack(cjson.decode(holds[i + 1]))
        if lapses <= now then
            redis.call('HDEL', holds_on(period, field), holds[i])
        elseif holds[i] ~= writer then
            held = held + amount
        end
    end
    return spent, held
end
"""

RESERVE = f"""{_STANDING}
local claims = cjson.decode(ARGV[2])
for _, claim in ipairs(claims) do
    local period, field, _, room = unpack(claim)
    local spent, held = standing(period, field)
    if spent + held >= room then return 0 end
end
for _, claim in ipairs(claims) do hold(unpack(claim)) end
return 1
"""

# The list holds the times of a key's latest admissions, newest first, by the server's clock.
ADMIT = f"""{_STANDING}
local clock = redis.call('TIME')
local at, found, waits, counts = clock[1] + clock[2] / 1e6, {{}}, {{}}, true
for i, meter in ipairs(cjson.decode(ARGV[2])) do
    local period, field, room = unpack(meter)
    local spent, held = standing(period, field)
    found[i] = string.format('[%.17g,%.17g]', spent, held)
    counts = counts and spent < room
end
local rates, has_budget = cjson.decode(ARGV[3]), counts
for i, rate in ipairs(rates) do
    local age = at - (redis.call('LINDEX', rate[1], rate[2]) or 0)
    waits[i] = has_budget and math.abs(age) < {MINUTE} and {MINUTE} - age or 0
    counts = counts and waits[i] == 0
end
for _, rate in ipairs(counts and rates or {{}}) do
    local admissions = rate[1]
    redis.call('LPUSH', admissions, at)
    while at - redis.call('LINDEX', admissions, -1) > {MINUTE} do redis.call('RPOP', admissions) end
    redis.call('EXPIRE', admissions, {MINUTE:.0f})
end
return '[[' .. table.concat(waits, ',') .. '],[' .. table.concat(found, ',') .. ']]'
"""

AMEND = """
if (redis.call('HGET', 'sseproxy:notes', ARGV[1]) or '') ~= ARGV[2] then return 0 end
redis.call('HSET', 'sseproxy:notes', ARGV[1], ARGV[3])
return 1
"""

# One text is read many times faster than a reply of thousands of parts.
BALANCES = """
local found = {}
for i, meter in ipairs(cjson.decode(ARGV[1])) do
    found[i] = redis.call('HGET', 'sseproxy:meters:' .. meter[1], meter[2]) or '[0]'
end
return '[' .. table.concat(found, ',') .. ']'
"""
SCAN_HASH = """
local cursor, found = unpack(redis.call('HSCAN', ARGV[1], ARGV[2], 'COUNT', 5000))
return {cursor, '[' .. table.concat(found, ',') .. ']'}
"""

# The index is one sorted set. Each member is a mark and then a position, both of fixed width.
INDEX = f"""{_ADD}
if (redis.call('GET', 'sseproxy:indexed') or '0') ~= ARGV[1] then return 0 end
for _, member in ipairs(cjson.decode(ARGV[3])) do redis.call('ZADD', 'sseproxy:marks', 0, member) end
redis.call('SET', 'sseproxy:indexed', ARGV[2])
for _, sum in ipairs(cjson.decode(ARGV[4])) do add(unpack(sum)) end
return 1
"""
MARKED = f"""
local marks, count, before = cjson.decode(ARGV[1]), tonumber(ARGV[2]), ARGV[3]
local index, sizes, found = 'sseproxy:marks', {{}}, {{}}
for _, mark in ipairs(marks) do sizes[mark] = redis.call('ZLEXCOUNT', index, '[' .. mark, '(' .. mark .. before) end
table.sort(marks, function(a, b) return sizes[a] < sizes[b] end)
local rarest = table.remove(marks, 1)
local limit = #marks == 0 and count or math.ceil({MAX_PROBES} / 2 / #marks)
local members = redis.call('ZREVRANGEBYLEX', index, '(' .. rarest .. before, '[' .. rarest, 'LIMIT', 0, limit)
local position
for _, member in ipairs(members) do
    position = member:sub(#rarest + 1)
    local matches = true
    for _, mark in ipairs(marks) do matches = matches and redis.call('ZSCORE', index, mark .. position) end
    if matches then found[#found + 1] = position end
    if #found == count then return {{found, position}} end
end
return {{found, #members == limit and position or '0'}}
"""


class RedisLedger:
    def __init__(self, address: RedisAddress) -> None:
        def check(server: Any) -> None:
            check_version(address, int(server.get("sseproxy:version") or VERSION), VERSION)

        self._connection = RedisConnection(address, check, pooled=False)
        self._writer = os.urandom(8).hex()

    def append(
        self, rows: Sequence[Row], holds: Sequence[tuple[Meter, float]] = (), announced: Sequence[str] = ()
    ) -> None:
        lost: list[Row] = []
        to_store, meters = rows, metered(rows)
        while ended := self._append(to_store, meters, holds, self._writer, announced):
            lost += map(_ROW.decode, ended)
            to_store, meters = without_lost(rows, lost)
            announced = list(set(announced) - {row.id for row in lost})

    def announce(self, open_list: str, rows: Sequence[Row]) -> None:
        self._connection.run(ANNOUNCE, self._writer, open_list, encode({row.id: encode(row).decode() for row in rows}))

    def open_lists(self) -> dict[str, str]:
        with self._connection.opened() as server:
            return {writer: text for writer, text in server.hgetall("sseproxy:open").items() if writer != self._writer}

    def announced_by(self, writer: str) -> list[Row]:
        with self._connection.opened() as server:
            return [_ROW.decode(text) for text in server.hvals(f"sseproxy:announced:{writer}")]

    def append_lost(self, writer: str, rows: Sequence[Row]) -> bool:
        return not self._append(rows, metered(rows), (), writer, [row.id for row in rows])

    def mark(self, meter: Meter) -> bool:
        period, key = meter
        with self._connection.opened() as server:
            server.sadd("sseproxy:meters", period)
            return bool(server.hsetnx(f"sseproxy:meters:{period}", _field(key), "[1]"))

    def reserve(self, claims: Sequence[Claim]) -> bool:
        given = encode([(period, _field(key), hold, room) for (period, key), room, hold in claims])
        return bool(self._connection.run(RESERVE, self._writer, given))

    def admit(self, rates: Sequence[tuple[str, int]], rooms: Sequence[tuple[Meter, float]] = ()) -> Admission:
        given = encode([(period, _field(key), room) for (period, key), room in rooms])
        places = encode([(f"sseproxy:admissions:{key}", str(min(limit, MAX_RATE) - 1)) for key, limit in rates])
        return _ADMISSION.decode(self._connection.run(ADMIT, self._writer, given, places))

    def balances(self, meters: Sequence[Meter]) -> dict[Meter, float]:
        given = encode([(period, _field(key)) for period, key in meters])
        found = _ARRAYS.decode(self._connection.run(BALANCES, given))
        return {meter: amount for meter, (amount,) in zip(meters, found, strict=True)}

    def totals(self, series: Series, by: Sequence[str], since: str, until: str) -> dict[tuple[str, ...], Totals]:
        group_of = itemgetter(*map(ALL_LABELS.index, by))
        parts = defaultdict(list)
        with self._connection.opened() as server:
            periods = [period for period in server.smembers(f"sseproxy:{series}") if since <= period <= until]
        for period in periods:
            for labels, amounts in self._hash(f"sseproxy:{series}:{period}").items():
                parts[group_of((period, *labels))].append(amounts)
        return {(group,) if len(by) == 1 else group: added(each) for group, each in parts.items()}

    def recent(self, count: int) -> list[Row]:
        return [row for _, row in self.entries(count)]

    def entries(self, count: int, after: int = 0, before: int = NEWEST, *, oldest_first: bool = False) -> list[Entry]:
        with self._connection.opened() as server:
            read = server.xrange if oldest_first else server.xrevrange
            return _entries(read(_REQUESTS, min=_stream_id(after + 1), max=_stream_id(before - 1), count=count))

    def marked(self, marks: Sequence[int], count: int, before: int) -> tuple[list[Entry], int | None]:
        found, older = self._connection.run(MARKED, encode([f"{mark:014x}" for mark in marks]), count, f"{before:019}")
        with self._connection.opened() as server, server.pipeline(transaction=False) as reads:
            for stream_id in map(_stream_id, map(int, found)):
                reads.xrange(_REQUESTS, stream_id, stream_id)
            return [entry for each in reads.execute() for entry in _entries(each)], int(older) or None

    def indexed_to(self) -> int:
        with self._connection.opened() as server:
            return int(server.get("sseproxy:indexed") or 0)

    def index(self, update: IndexUpdate) -> bool:
        members, sums = encode(_members(update.marks)), _sums(update.totals, update.meters)
        return bool(self._connection.run(INDEX, update.after, update.to, members, sums))

    def note(self, name: str) -> str | None:
        with self._connection.opened() as server:
            text: str | None = server.hget("sseproxy:notes", name)
        return text

    def amend(self, name: str, old: str | None, new: str) -> bool:
        return bool(self._connection.run(AMEND, name, old or "", new))

    def swap_cooldowns(self, ours: Mapping[str, float]) -> dict[str, float]:
        with self._connection.opened() as server:
            if ours:
                server.zadd("sseproxy:cooldowns", ours, gt=True)
                server.zremrangebyscore("sseproxy:cooldowns", 0, time.time())
            return dict(server.zrangebyscore("sseproxy:cooldowns", time.time(), "+inf", withscores=True))

    def prune(self, cutoffs: Cutoffs) -> bool:
        first_kept = int(cutoffs.requests * 1000) * _PER_MILLISECOND
        old = self.entries(PRUNE_ROWS, before=max(first_kept, 1), oldest_first=True)
        with self._connection.opened() as server:
            if old:
                server.zrem("sseproxy:marks", *_members(marks_of(old)))
                server.xtrim(_REQUESTS, minid=_stream_id(old[-1][0] + 1), approximate=False)
            for series, oldest in (*cutoffs.periods.items(), ("meters", cutoffs.meters)):
                if periods := [period for period in server.smembers(f"sseproxy:{series}") if period < oldest]:
                    server.unlink(*(f"sseproxy:{series}:{period}" for period in periods))
                    server.srem(f"sseproxy:{series}", *periods)
        return len(old) < PRUNE_ROWS

    def close(self) -> None:
        self._connection.close()

    def _append(
        self,
        rows: Sequence[Row],
        meters: Mapping[Meter, float],
        holds: Sequence[tuple[Meter, float]],
        owner: str,
        ids: Sequence[str],
    ) -> list[str]:
        batch, sums = encode([encode(row).decode() for row in rows]), _sums(tally(rows), meters)
        held = encode([(period, _field(key), amount) for (period, key), amount in holds])
        digest = hashlib.sha256(batch + sums).hexdigest()
        arguments = self._writer, digest, batch, sums, held, owner, encode(ids)
        return list(self._connection.run(APPEND, *arguments) or ())

    def _hash(self, name: str) -> dict[tuple[Any, ...], tuple[Any, ...]]:
        """Read in parts, since one with a field for each end user would hold up the server."""
        fields: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        cursor = None
        while cursor != "0":
            cursor, text = self._connection.run(SCAN_HASH, name, cursor or "0")
            found = _ARRAYS.decode(text)
            fields.update(zip(found[::2], found[1::2], strict=True))
        return fields


def _field(*labels: str) -> str:
    return encode(labels).decode()


def _sums(totals: Mapping[Bucket, Totals], meters: Mapping[Meter, float]) -> bytes:
    of_meters = [(("meters", *meter), [amount]) for meter, amount in meters.items()]
    parts = [*totals.items(), *of_meters]
    return encode([(series, period, _field(*labels), amounts) for (series, period, *labels), amounts in parts])


def _members(marks: Iterable[tuple[int, int]]) -> list[str]:
    return [f"{mark:014x}{position:019}" for mark, position in marks]


def _stream_id(position: int) -> str:
    milliseconds, number = divmod(position, _PER_MILLISECOND)
    return f"{milliseconds}-{number}"


def _entries(found: Iterable[tuple[str, dict[str, str]]]) -> list[Entry]:
    entries = []
    for stream_id, fields in found:
        milliseconds, number = map(int, stream_id.split("-"))
        entries.append((milliseconds * _PER_MILLISECOND + number, _ROW.decode(fields["row"])))
    return entries
