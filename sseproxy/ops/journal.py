"""Stands between a process and its ledger, so that requests go on while the ledger does not."""

import logging
import math
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress

from sseproxy.ops.ledger.interface import (
    HOLD_SECONDS,
    MINUTE,
    Claim,
    Ledger,
    LedgerError,
    Location,
    RedisAddress,
    ledger_at,
)
from sseproxy.ops.ledger.rows import Row
from sseproxy.ops.ledger.search import index_update
from sseproxy.ops.ledger.totals import Meter, expired, metered
from sseproxy.ops.tab import NOTHING, Amounts, Tab

BATCH = 1000
MAX_BACKLOG = 50_000  # rows; about 60 MB
RETRY_SECONDS = 2.0
INDEX_SECONDS = 2.0
FRESH_SECONDS = 5.0  # how long a balance serves the check before the body
PRUNE_SECONDS = 3600.0
DAYS_IN_MEMORY = 31

log = logging.getLogger("sseproxy")


class Journal:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.shares_cooldowns = isinstance(location, RedisAddress)
        self.problem: str | None = None  # while set, requests leave the ledger alone and `write` retries it
        self._ledger = ledger_at(location)
        self._using = threading.Lock()  # the ledger, and what has been read from it
        self._counting = threading.Lock()  # the backlog; never held while waiting for the ledger
        self._backlog: deque[Row] = deque()
        self._batch: list[Row] = []
        self._dropped = 0
        self._unwritten, self._reserved = Tab(), Tab()
        self._reservations: dict[str, Amounts] = {}  # by request id
        self._held: set[Meter] = set()  # the meters on which other workers can see this one's tabs
        self._stored: dict[Meter, float] = {}
        self._read_at: dict[Meter, float] = {}
        self._admitted: defaultdict[str, deque[float]] = defaultdict(deque)
        self._retry_at = self._renew_at = self._index_at = self._prune_at = 0.0
        if location and hasattr(os, "register_at_fork"):  # SQLite's locks break if a connection is inherited
            release = self._using.release
            os.register_at_fork(before=self._before_fork, after_in_parent=release, after_in_child=release)

    def add(self, rows: list[Row]) -> None:
        self._unwritten.add(metered(rows))
        for row in rows:
            self.release(row.id)
        with self._counting:
            kept = rows[: MAX_BACKLOG - len(self._backlog)]
            self._backlog.extend(kept)
            if len(kept) < len(rows) and not self._dropped:
                log.error("%d rows are waiting for the ledger, so newer ones are dropped", MAX_BACKLOG)
            self._dropped += len(rows) - len(kept)

    def write(self) -> None:
        if time.monotonic() < self._retry_at:
            return
        try:
            if self.problem or (self._held and time.monotonic() > self._renew_at):
                self._write_batch()
            for _ in range(math.ceil(len(self._backlog) / BATCH)):
                self._write_batch()
        except LedgerError:
            self._retry_at = time.monotonic() + RETRY_SECONDS

    def spent(self, meters: Sequence[Meter], *, fresh: bool) -> dict[Meter, float]:
        """What the ledger holds, or last held, and what this process has still to write."""
        if self._must_read(meters, fresh):
            with suppress(LedgerError), self.use() as ledger:
                if self._must_read(meters, fresh):  # the ledger may have failed while this thread waited
                    self._read_at.update(dict.fromkeys(meters, time.monotonic()))
                    self._stored.update(ledger.balances(meters))
        with self._counting:
            return {meter: self._stored.get(meter, 0) + self._unwritten[meter] for meter in meters}

    def reserve(self, request_id: str, ceilings: Amounts, amounts: Amounts) -> bool:
        """Reserve these amounts until the request's row comes, if every meter is still under its ceiling."""
        if not self.problem:
            with suppress(LedgerError), self.use() as ledger:
                owed = {meter: self._owed(meter) for meter in ceilings}
                claims = [Claim(each, ceilings[each] - n - NOTHING, n + amounts[each]) for each, n in owed.items()]
                if not self.problem:
                    if granted := ledger.reserve(claims):
                        self._held.update(amounts)
                        self._note(request_id, amounts)
                    return granted
        with self._counting:  # without the ledger, this process counts its own reservations alone
            if any(self._stored.get(each, 0) + self._owed(each) >= n - NOTHING for each, n in ceilings.items()):
                return False
            self._note(request_id, amounts)
            return True

    def release(self, request_id: str) -> None:
        if amounts := self._reservations.pop(request_id, None):
            self._reserved.remove(amounts)

    def admit(self, key: str, per_minute: int) -> float:
        """Like `Ledger.admit`. Without the ledger, this process counts its own requests alone."""
        wait = None
        if not self.problem:
            with suppress(LedgerError), self.use() as ledger:
                wait = None if self.problem else ledger.admit(key, per_minute)
        with self._counting:
            now, admitted = time.monotonic(), self._admitted[key]
            while admitted and admitted[0] <= now - MINUTE:
                admitted.popleft()
            if wait is None:
                wait = admitted[-per_minute] + MINUTE - now if len(admitted) >= per_minute else 0
            if not wait:
                admitted.append(now)
        return wait

    def swap_cooldowns(self, ours: dict[str, float]) -> dict[str, float]:
        if not self.problem:
            with suppress(LedgerError), self.use() as ledger:
                return ledger.swap_cooldowns(ours)
        return {}

    def index(self) -> bool:
        """Index some of the rows that any worker has written. True if more are waiting."""
        if self.problem or not self.location or time.monotonic() < self._index_at:
            return False
        self._index_at = time.monotonic() + INDEX_SECONDS
        with suppress(LedgerError):
            with self.use() as ledger:
                after = ledger.indexed_to()
                entries = ledger.entries(BATCH, after, oldest_first=True)
            if entries:
                update = index_update(after, entries)
                with self.use() as ledger:
                    if ledger.index(update) and len(entries) == BATCH:  # a worker that came second stands back
                        self._index_at = 0
        return not self._index_at

    def prune(self, retention_days: int | None) -> None:
        if self.problem or time.monotonic() < self._prune_at:
            return
        cutoffs = expired(time.time(), retention_days or (None if self.location else DAYS_IN_MEMORY))
        with suppress(LedgerError), self.use() as ledger:
            if ledger.prune(cutoffs):
                self._prune_at = time.monotonic() + PRUNE_SECONDS
            self._stored = {each: n for each, n in self._stored.items() if each[0] >= cutoffs.meters}
            self._read_at.clear()

    def health(self) -> tuple[bool, int, int]:
        """Whether the ledger is failing, how many rows wait for it, and how many were dropped."""
        with self._counting:
            return bool(self.problem), len(self._backlog) + len(self._batch), self._dropped

    def close(self) -> None:
        self._retry_at = self._renew_at = 0
        self.write()
        if waiting := self.health()[1]:
            log.error("%d rows were never written: %s", waiting, self.problem)
        with self._using:
            self._ledger.close()

    def reader(self) -> AbstractContextManager[Ledger]:
        """A connection of its own, so that a long report holds up no request. Memory has only the one."""
        return closing(ledger_at(self.location, create=False)) if self.location else self.use()

    @contextmanager
    def use(self) -> Iterator[Ledger]:
        """The connection that requests wait for, so only for short work."""
        with self._using:
            try:
                yield self._ledger
            except LedgerError as error:
                if str(error) != self.problem:
                    log.error("The ledger is failing; requests go on and their rows wait in memory: %s", error)
                self.problem = str(error)
                self._ledger.close()
                raise

    def _must_read(self, meters: Sequence[Meter], fresh: bool) -> bool:
        if self.problem:  # a file that takes no writes may still be read, so each meter gets one try
            return any(meter not in self._read_at for meter in meters)
        oldest = math.inf if fresh else time.monotonic() - FRESH_SECONDS
        return any(self._read_at.get(meter, -math.inf) < oldest for meter in meters)

    def _owed(self, meter: Meter) -> float:
        return self._reserved[meter] + self._unwritten[meter]  # in this order, a request that is ending is never missed

    def _note(self, request_id: str, amounts: Amounts) -> None:
        self.release(request_id)
        self._reservations[request_id] = amounts
        self._reserved.add(amounts)

    def _write_batch(self) -> None:
        with self.use() as ledger:
            with self._counting:
                if not self._batch:  # a batch that failed is sent again unchanged, as `Ledger.append` asks
                    self._batch = [self._backlog.popleft() for _ in range(min(BATCH, len(self._backlog)))]
            amounts = metered(self._batch)
            holds = {meter: self._owed(meter) - amounts.get(meter, 0) for meter in self._held}
            ledger.append(self._batch, [(meter, n if n >= NOTHING else 0) for meter, n in holds.items()])
            self._held = {meter for meter, n in holds.items() if n >= NOTHING}
            self._renew_at = time.monotonic() + HOLD_SECONDS / 3
            with self._counting:
                self._unwritten.remove(amounts)
                for meter in amounts.keys() & self._stored.keys():
                    self._stored[meter] += amounts[meter]
                self._batch = []
            if self.problem:
                log.warning("The ledger works again")
                self.problem = None

    def _before_fork(self) -> None:
        self._using.acquire()
        self._ledger.close()
