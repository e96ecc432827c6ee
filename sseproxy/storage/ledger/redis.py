"""The ledger in Redis or Valkey, which several machines share."""

import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

import msgspec
from msgspec.json import encode
from redis.exceptions import NoScriptError

from sseproxy.storage.ledger import redis_scripts as scripts
from sseproxy.storage.ledger.interface import NEWEST, PRUNE_ROWS, VERSION, Admission, Claim, RedisAddress, check_version
from sseproxy.storage.ledger.redis_connection import RedisConnection
from sseproxy.storage.ledger.rows import Entry, Row
from sseproxy.storage.ledger.search import IndexUpdate, marks_of
from sseproxy.storage.ledger.totals import (
    ATTRIBUTED_LABELS,
    Bucket,
    Cutoffs,
    Meter,
    Series,
    Totals,
    added,
    metered,
    tally,
)

_REQUESTS = "sseproxy:requests"
_PER_MILLISECOND = 10**6  # a stream's id, MILLISECONDS-NUMBER, is one position

_ROW = msgspec.json.Decoder(Row)
_ADMISSION = msgspec.json.Decoder(Admission)
_ARRAYS = msgspec.json.Decoder(list[tuple[Any, ...]])  # the garbage collector would go through lists again and again


class RedisLedger:
    def __init__(self, address: RedisAddress) -> None:
        def check(server: Any) -> None:
            check_version(address, int(server.get("sseproxy:version") or VERSION))

        self._connection = RedisConnection(address, check, pooled=False)
        self._writer = os.urandom(8).hex()

    def append(self, rows: Sequence[Row], holds: Sequence[tuple[Meter, float]] = ()) -> None:
        batch = encode([encode(row).decode() for row in rows])
        sums = _sums(tally(rows), metered(rows))
        held = encode([(period, _field(key), amount) for (period, key), amount in holds])
        self._run(scripts.APPEND, self._writer, hashlib.sha256(batch).hexdigest(), batch, sums, held)

    def reserve(self, claims: Sequence[Claim]) -> bool:
        given = encode([(period, _field(key), hold, room) for (period, key), room, hold in claims])
        return bool(self._run(scripts.RESERVE, self._writer, given))

    def admit(self, key: str, per_minute: int | None, rooms: Sequence[tuple[Meter, float]] = ()) -> Admission:
        given = encode([(period, _field(key), room) for (period, key), room in rooms])
        return _ADMISSION.decode(self._run(scripts.ADMIT, self._writer, given, key, min(per_minute or 0, 2**62) - 1))

    def balances(self, meters: Sequence[Meter]) -> dict[Meter, float]:
        found = _ARRAYS.decode(self._run(scripts.BALANCES, encode([(period, _field(key)) for period, key in meters])))
        return {meter: amount for meter, (amount,) in zip(meters, found, strict=True)}

    def totals(self, series: Series, by: Sequence[str], since: str, until: str) -> dict[tuple[str, ...], Totals]:
        group_of = itemgetter(*map(ATTRIBUTED_LABELS.index, by))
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
        found, older = self._run(scripts.MARKED, encode([f"{mark:014x}" for mark in marks]), count, f"{before:019}")
        with self._connection.opened() as server, server.pipeline(transaction=False) as reads:
            for stream_id in map(_stream_id, map(int, found)):
                reads.xrange(_REQUESTS, stream_id, stream_id)
            return [entry for each in reads.execute() for entry in _entries(each)], int(older) or None

    def indexed_to(self) -> int:
        with self._connection.opened() as server:
            return int(server.get("sseproxy:indexed") or 0)

    def index(self, update: IndexUpdate) -> bool:
        members, sums = encode(_members(update.marks)), _sums(update.totals, update.meters)
        return bool(self._run(scripts.INDEX, update.after, update.to, members, sums))

    def note(self, name: str) -> str | None:
        with self._connection.opened() as server:
            text: str | None = server.hget("sseproxy:notes", name)
        return text

    def amend(self, name: str, old: str | None, new: str) -> bool:
        return bool(self._run(scripts.AMEND, name, old or "", new))

    def swap_cooldowns(self, ours: Mapping[str, float]) -> dict[str, float]:
        with self._connection.opened() as server:
            if ours:
                server.zadd("sseproxy:cooldowns", ours, gt=True)
                server.zremrangebyscore("sseproxy:cooldowns", 0, time.time())
            return dict(server.zrangebyscore("sseproxy:cooldowns", time.time(), "+inf", withscores=True))

    def prune(self, cutoffs: Cutoffs) -> bool:
        old = self.entries(PRUNE_ROWS, before=int(cutoffs.requests * 1000) * _PER_MILLISECOND or 1, oldest_first=True)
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

    def _run(self, script: str, *arguments: bytes | str | int) -> Any:
        with self._connection.opened() as server:
            try:
                return server.evalsha(_sha(script), 0, *arguments)
            except NoScriptError:
                return server.eval(script, 0, *arguments)

    def _hash(self, name: str) -> dict[tuple[Any, ...], tuple[Any, ...]]:
        """Read in parts, since one with a field for each end user would hold up the server."""
        fields: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        cursor = None
        while cursor != "0":
            cursor, text = self._run(scripts.SCAN_HASH, name, cursor or "0")
            found = _ARRAYS.decode(text)
            fields.update(zip(found[::2], found[1::2], strict=True))
        return fields


@cache
def _sha(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()


def _field(*labels: str) -> str:
    return encode(labels).decode()


def _sums(totals: Mapping[Bucket, Totals], meters: Mapping[Meter, float]) -> bytes:
    parts = [*totals.items(), *((("meters", *meter), [amount]) for meter, amount in meters.items())]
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
