"""Stands between a process and its ledger, so that requests go on while the ledger does not."""

import logging
import math
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress

from sseproxy.ops.ledger.interface import MINUTE, Ledger, LedgerError, Location, RedisAddress, ledger_at
from sseproxy.ops.ledger.rows import Row
from sseproxy.ops.ledger.totals import Meter, expired, metered

BATCH = 1000
MAX_BACKLOG = 50_000  # rows; about 40 MB
RETRY_SECONDS = 2.0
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
        self._unwritten: defaultdict[Meter, float] = defaultdict(float)
        self._stored: dict[Meter, float] = {}
        self._admitted: defaultdict[str, deque[float]] = defaultdict(deque)
        self._retry_at = self._prune_at = 0.0
        if location and hasattr(os, "register_at_fork"):  # SQLite's locks break if a connection is inherited
            release = self._using.release
            os.register_at_fork(before=self._before_fork, after_in_parent=release, after_in_child=release)

    def add(self, rows: list[Row]) -> None:
        with self._counting:
            for meter, amount in metered(rows).items():
                self._unwritten[meter] += amount
            kept = rows[: MAX_BACKLOG - len(self._backlog)]
            self._backlog.extend(kept)
            if len(kept) < len(rows) and not self._dropped:
                log.error("%d rows are waiting for the ledger, so newer ones are dropped", MAX_BACKLOG)
            self._dropped += len(rows) - len(kept)

    def write(self) -> None:
        if time.monotonic() < self._retry_at:
            return
        try:
            if self.problem:
                self._write_batch()
            for _ in range(math.ceil(len(self._backlog) / BATCH)):
                self._write_batch()
        except LedgerError:
            self._retry_at = time.monotonic() + RETRY_SECONDS

    def spent(self, meter: Meter) -> float:
        """What the ledger holds, or last held, and what this process has still to write."""
        if not (self.problem and meter in self._stored):  # a file that takes no writes may still be read
            with suppress(LedgerError), self._use() as ledger:
                if not (self.problem and meter in self._stored):  # it may have failed while this thread waited
                    self._stored.setdefault(meter, 0)
                    self._stored[meter] = ledger.spent(meter)
                return self._stored[meter] + self._unwritten.get(meter, 0)  # before a write can move rows between them
        return self._stored.get(meter, 0) + self._unwritten.get(meter, 0)

    def admit(self, key: str, per_minute: int) -> float:
        """Like `Ledger.admit`. Without the ledger, this process counts its own requests alone."""
        wait = None
        if not self.problem:
            with suppress(LedgerError), self._use() as ledger:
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
            with suppress(LedgerError), self._use() as ledger:
                return ledger.swap_cooldowns(ours)
        return {}

    def prune(self, retention_days: int | None) -> None:
        if self.problem or time.monotonic() < self._prune_at:
            return
        cutoffs = expired(time.time(), retention_days or (None if self.location else DAYS_IN_MEMORY))
        with suppress(LedgerError), self._use() as ledger:
            if ledger.prune(cutoffs):
                self._prune_at = time.monotonic() + PRUNE_SECONDS
            self._stored = {each: n for each, n in self._stored.items() if each[0] >= cutoffs.meters}

    def health(self) -> tuple[bool, int, int]:
        """Whether the ledger is failing, how many rows wait for it, and how many were dropped."""
        with self._counting:
            return bool(self.problem), len(self._backlog) + len(self._batch), self._dropped

    def close(self) -> None:
        self._retry_at = 0
        self.write()
        if waiting := self.health()[1]:
            log.error("%d rows were never written: %s", waiting, self.problem)
        with self._using:
            self._ledger.close()

    def reader(self) -> AbstractContextManager[Ledger]:
        """A connection of its own, so that a long report holds up no request. Memory has only the one."""
        return closing(ledger_at(self.location)) if self.location else self._use()

    @contextmanager
    def _use(self) -> Iterator[Ledger]:
        with self._using:
            try:
                yield self._ledger
            except LedgerError as error:
                if str(error) != self.problem:
                    log.error("The ledger is failing; requests go on and their rows wait in memory: %s", error)
                self.problem = str(error)
                self._ledger.close()
                raise

    def _write_batch(self) -> None:
        with self._use() as ledger:
            with self._counting:
                if not self._batch:  # a batch that failed is sent again unchanged, as `Ledger.append` asks
                    self._batch = [self._backlog.popleft() for _ in range(min(BATCH, len(self._backlog)))]
            ledger.append(self._batch)
            with self._counting:
                for meter, amount in metered(self._batch).items():
                    self._unwritten[meter] -= amount
                    if meter in self._stored:
                        self._stored[meter] += amount
                self._batch = []
                if not (self._backlog or self._dropped):
                    self._unwritten.clear()
            if self.problem:
                log.warning("The ledger works again")
                self.problem = None

    def _before_fork(self) -> None:
        self._using.acquire()
        self._ledger.close()
