"""Writes a process's rows to the ledger, and keeps them in memory while the ledger fails."""

import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from sseproxy.accounting.balances import Balances
from sseproxy.accounting.limits import Limits
from sseproxy.accounting.open_requests import OpenRequests
from sseproxy.config import Config
from sseproxy.monitoring.alerts import LedgerAlarm, Webhook
from sseproxy.monitoring.health_tracker import HealthTracker
from sseproxy.monitoring.metrics import Metrics
from sseproxy.routing.cooldowns import Cooldowns
from sseproxy.storage.ledger.interface import HOLD_SECONDS, Ledger, index_update
from sseproxy.storage.ledger.rows import Row
from sseproxy.storage.ledger.store import LedgerConnection
from sseproxy.storage.ledger.totals import DAY, HOUR, Meter, accounts_of, expired
from sseproxy.storage.location import Location, RedisAddress, StoreError

INTERVAL = 0.25  # seconds between writes: what `kill -9` can lose, and how late other workers learn of spend
CATCHING_UP = 0.02  # the same while many rows wait to be indexed or removed
BATCH = 1000
MAX_BACKLOG = 50_000  # rows; about 60 MB
RETRY_SECONDS = 2.0
INDEX_SECONDS = 2.0
PRUNE_SECONDS = 3600.0
DOUBT_SECONDS = 60.0  # between looks at a clock that has jumped
DAYS_IN_MEMORY = 31

log = logging.getLogger("sseproxy")


class RowWriter:
    """The only class that writes rows. Its thread also indexes and prunes them, and shares what workers share."""

    def __init__(self, location: Location, config: Config, cooldowns: Cooldowns, metrics_folder: Path | None) -> None:
        self.connection = LedgerConnection(location)
        self.balances = Balances(self.connection)
        self.limits = Limits(self.balances)
        self.open_requests = OpenRequests(self.connection)
        self._webhook = Webhook()
        self._alarm = LedgerAlarm(self.connection, self._webhook, metrics_folder)
        self.health = HealthTracker(self.connection, self._webhook.send)
        self.metrics = Metrics(metrics_folder, self._status)
        self._cooldowns = _SharedCooldowns(cooldowns, self.connection) if isinstance(location, RedisAddress) else None
        self._backlog_lock = threading.Lock()  # never held while waiting for the ledger
        self._backlog: deque[Row] = deque()
        self._batch: list[Row] = []
        self._dropped = 0
        self._retry_at = self._renew_at = self._index_at = self._prune_at = 0.0
        # gunicorn lets a worker finish on SIGTERM. Any other program may die at once, with no exit hook run.
        under_gunicorn = os.environ.get("SERVER_SOFTWARE", "").startswith("gunicorn/")
        self._writes_at_once = location is not None and not under_gunicorn
        self._pid = os.getpid()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sseproxy-recorder", daemon=True)
        self.configure(config)
        self._thread.start()

    def configure(self, config: Config) -> None:
        listed = {f"{name}/{model}" for name, provider in config.providers.items() for model in provider.models}
        named = {target for model in config.models.values() for target in (*model.targets, *model.overflow)}
        self.metrics.named_targets = self.health.named_targets = listed | named
        self._retention_days = config.server.retention_days
        self._webhook.address = config.secrets.get(config.server.alert_webhook_env or "")
        self._webhook.ca_file = config.ca_file

    def add(self, row: Row) -> None:
        self.balances.settle(row)
        with self._backlog_lock:
            if len(self._backlog) < MAX_BACKLOG:
                self._backlog.append(row)
            else:
                if not self._dropped:
                    log.error("%d rows are waiting for the ledger, so newer ones are dropped", MAX_BACKLOG)
                self._dropped += 1
        self.metrics.count([row])
        if self._stop.is_set():  # the request has outlived the thread
            self._finish()
        elif self._writes_at_once:
            self.connection.ask(self._write_batch)  # after one failure this returns at once, and the thread retries

    def flush(self) -> None:
        self._write_backlog()
        self.health.share()

    def close(self) -> None:
        if self._pid == os.getpid():  # a forked process inherits the exit hook, but not the thread
            self._stop.set()
            if self._thread is not threading.current_thread():
                self._thread.join()

    def _run(self) -> None:
        while True:
            behind = False
            try:
                self.flush()
                self.health.watch(self.open_requests.announce)
                self._write_lost()
                self._alert()
                if self._cooldowns:
                    self._cooldowns.share()
                behind = self._index()
                behind |= self._prune()
                self.metrics.publish()
            except Exception:
                log.exception("Recording failed")
            if self._stop.wait(CATCHING_UP if behind else INTERVAL):
                return self._finish()

    def _finish(self) -> None:
        self._retry_at = self._renew_at = 0
        self.flush()
        self._alert()
        self._alarm.resign()
        _, waiting, _ = self._status()
        if waiting and self.connection.problem:
            log.error("%d rows were never written: %s", waiting, self.connection.problem)
        self.connection.disconnect()
        self.metrics.publish()

    def _write_backlog(self) -> None:
        if time.monotonic() < self._retry_at:
            return
        batches = math.ceil(len(self._backlog) / BATCH)
        if self.connection.problem or self._batch or self._holds_are_due():
            batches += 1
        try:
            for _ in range(batches):
                with self.connection.use() as ledger:
                    self._write_batch(ledger)
        except StoreError:
            self._retry_at = time.monotonic() + RETRY_SECONDS

    def _write_batch(self, ledger: Ledger) -> None:
        with self._backlog_lock:
            if not self._batch:  # a batch that failed is sent again unchanged, as `Ledger.append` asks
                self._batch = [self._backlog.popleft() for _ in range(min(BATCH, len(self._backlog)))]
        if not (self._batch or self.connection.problem or self._holds_are_due()):
            return  # another thread has written it all
        announced = [row.id for row in self._batch if row.id in self.open_requests.announced]
        with self.balances.writing(self._batch) as holds:
            ledger.append(self._batch, holds, announced)
        self.open_requests.announced.difference_update(announced)
        self._review(self._batch)
        self._batch = []
        self._renew_at = time.monotonic() + HOLD_SECONDS / 3
        if self.connection.problem:
            log.warning("The ledger works again")
            self.connection.problem = None

    def _write_lost(self) -> None:
        if rows := self.open_requests.write_lost():
            self.metrics.count(rows)
            self._review(rows)

    def _review(self, rows: Sequence[Row]) -> None:
        if self._webhook.address:
            self.limits.to_review.update([account for row in rows for account in accounts_of(row)])

    def _alert(self) -> None:
        self._alarm.check()
        if self._webhook.address and not self.connection.problem:
            accounts = self.limits.to_review.copy()
            self.limits.to_review -= accounts
            for alert in self.limits.alerts(accounts, self._mark):
                self._webhook.send(alert)

    def _mark(self, occasion: Meter) -> bool | None:
        return self.connection.ask(lambda ledger: ledger.mark(occasion))

    def _holds_are_due(self) -> bool:
        return self.balances.has_unshared or (bool(self.balances.held) and time.monotonic() > self._renew_at)

    def _index(self) -> bool:
        """Index some of the rows that any worker has written. True if more are waiting."""
        if self.connection.problem or not self.connection.location or time.monotonic() < self._index_at:
            return False
        self._index_at = time.monotonic() + INDEX_SECONDS
        with suppress(StoreError):
            with self.connection.use() as ledger:
                after = ledger.indexed_to()
                entries = ledger.entries(BATCH, after, oldest_first=True)
            if entries:
                update = index_update(after, entries)
                with self.connection.use() as ledger:
                    if ledger.index(update) and len(entries) == BATCH:  # a worker that came second stands back
                        self._index_at = 0
        return not self._index_at

    def _prune(self) -> bool:
        """True if more is waiting to be removed."""
        if self.connection.problem or time.monotonic() < self._prune_at:
            return False
        if (now := self.connection.ask(_trusted_time)) is None:
            self._prune_at = 0 if self.connection.problem else time.monotonic() + DOUBT_SECONDS
            return False
        cutoffs = expired(now, self._retention_days or (None if self.connection.location else DAYS_IN_MEMORY))
        if done := self.connection.ask(lambda ledger: ledger.prune(cutoffs)):
            self._prune_at = time.monotonic() + PRUNE_SECONDS
            self.balances.forget(cutoffs.meters)
        return not done

    def _status(self) -> tuple[bool, int, int]:
        """Whether the ledger is failing, how many rows wait for it, and how many were dropped."""
        with self._backlog_lock:
            return bool(self.connection.problem), len(self._backlog) + len(self._batch), self._dropped


def _trusted_time(ledger: Ledger) -> float | None:
    """The time to prune by, or None while the clock is in doubt.

    A clock that is ahead for a moment would erase rows and spent budgets. So a jump of over a day since the last
    look is believed only when a look an hour later agrees.
    """
    now, note = time.time(), ledger.note("clock")
    trusted, doubted = msgspec.json.decode(note, type=tuple[float, float | None]) if note else (now, None)
    if now <= trusted + DAY:
        trusted, doubted = now, None
    elif doubted is None or now < doubted:
        doubted = now
    elif now >= doubted + HOUR:
        trusted, doubted = doubted, None
    ledger.amend("clock", note, msgspec.json.encode((trusted, doubted)).decode())
    return None if doubted else trusted


class _SharedCooldowns:
    """Tells other machines of this process's cool-downs, through Redis, and adopts theirs."""

    def __init__(self, cooldowns: Cooldowns, connection: LedgerConnection) -> None:
        self._cooldowns = cooldowns
        self._connection = connection
        self._adopted: dict[str, float] = {}
        unshared: deque[tuple[str, float]] = deque(maxlen=10_000)
        self._unshared = unshared
        cooldowns.on_cool = lambda name, due: unshared.append((name, due))  # the table must not keep this object alive

    def share(self) -> None:
        ours = dict(self._unshared.popleft() for _ in range(len(self._unshared)))
        shared = self._connection.ask(lambda ledger: ledger.swap_cooldowns(ours)) or {}
        # Each is adopted once, or it would come back after a success here had ended it.
        for name, due in shared.items() - self._adopted.items() - ours.items():
            self._cooldowns.adopt(name, due)
        self._adopted = shared
