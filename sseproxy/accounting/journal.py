"""Takes a process's rows to its ledger, so that requests go on while the ledger does not."""

import logging
import math
import threading
import time
from collections import deque
from contextlib import suppress

from sseproxy.accounting.counters import Counters
from sseproxy.accounting.link import Link
from sseproxy.storage.ledger.interface import HOLD_SECONDS, LedgerError, Location, RedisAddress
from sseproxy.storage.ledger.rows import Row
from sseproxy.storage.ledger.search import index_update
from sseproxy.storage.ledger.totals import expired

BATCH = 1000
MAX_BACKLOG = 50_000  # rows; about 60 MB
RETRY_SECONDS = 2.0
INDEX_SECONDS = 2.0
PRUNE_SECONDS = 3600.0
DAYS_IN_MEMORY = 31

log = logging.getLogger("sseproxy")


class Journal(Link):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.shares_cooldowns = isinstance(location, RedisAddress)
        self.counters = Counters(self)
        self._counting = threading.Lock()  # the backlog; never held while waiting for the ledger
        self._backlog: deque[Row] = deque()
        self._batch: list[Row] = []
        self._dropped = 0
        self._retry_at = self._renew_at = self._index_at = self._prune_at = 0.0

    def add(self, rows: list[Row]) -> None:
        self.counters.settle(rows)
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
            if self.problem:
                self._write_batch()
            holds_are_due = self.counters.has_unshared or (self.counters.held and time.monotonic() > self._renew_at)
            for _ in range(math.ceil(len(self._backlog) / BATCH) or bool(holds_are_due)):
                self._write_batch()
        except LedgerError:
            self._retry_at = time.monotonic() + RETRY_SECONDS

    def swap_cooldowns(self, ours: dict[str, float]) -> dict[str, float]:
        return self.ask(lambda ledger: ledger.swap_cooldowns(ours)) or {}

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

    def prune(self, retention_days: int | None) -> bool:
        """True if more is waiting to be removed."""
        if self.problem or time.monotonic() < self._prune_at:
            return False
        cutoffs = expired(time.time(), retention_days or (None if self.location else DAYS_IN_MEMORY))
        if done := self.ask(lambda ledger: ledger.prune(cutoffs)):
            self._prune_at = time.monotonic() + PRUNE_SECONDS
            self.counters.forget(cutoffs.meters)
        return not done

    def health(self) -> tuple[bool, int, int]:
        """Whether the ledger is failing, how many rows wait for it, and how many were dropped."""
        with self._counting:
            return bool(self.problem), len(self._backlog) + len(self._batch), self._dropped

    def close(self) -> None:
        self._retry_at = self._renew_at = 0
        self.write()
        if waiting := self.health()[1]:
            log.error("%d rows were never written: %s", waiting, self.problem)
        self.disconnect()

    def _write_batch(self) -> None:
        with self.use() as ledger:
            with self._counting:
                if not self._batch:  # a batch that failed is sent again unchanged, as `Ledger.append` asks
                    self._batch = [self._backlog.popleft() for _ in range(min(BATCH, len(self._backlog)))]
            with self.counters.writing(self._batch) as holds:
                ledger.append(self._batch, holds)
            self._batch = []
            self._renew_at = time.monotonic() + HOLD_SECONDS / 3
            if self.problem:
                log.warning("The ledger works again")
                self.problem = None
