"""Every provider's history, kept as one note in the ledger, so that all workers and machines judge alike."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from sseproxy.core.record import Record
from sseproxy.ops.health.history import History
from sseproxy.ops.journal import Journal
from sseproxy.ops.ledger.interface import LedgerError

NOTE = "health-1"  # a new layout takes a new name, so that two releases can run side by side
MAX_WAITING = 10_000
TRIES = 3
FORGET_SECONDS = 7 * 86400


class Board:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._arriving: deque[Record] = deque(maxlen=MAX_WAITING)
        self._unshared: deque[Record] = deque(maxlen=MAX_WAITING)
        self._last_read: str | None = None
        self._lock = threading.Lock()

    def add(self, record: Record) -> None:
        if record.attempts:
            self._arriving.append(record)

    def share(self) -> None:
        """If other workers keep writing first, or the ledger fails, the records wait for the next call."""
        with self._lock, suppress(LedgerError):
            self._unshared.extend(self._arriving.popleft() for _ in range(len(self._arriving)))
            for _ in range(TRIES):
                if not self._unshared or self._journal.problem:
                    return
                old = self._read()
                new = msgspec.json.encode(updated(old, self._unshared)).decode()
                with self._journal.use() as ledger:
                    if ledger.amend(NOTE, old, new):
                        self._last_read = new
                        self._unshared.clear()

    def histories(self) -> dict[str, History]:
        """Without the ledger: what it last held, and what this process has seen since."""
        self.share()
        with self._lock:
            if not self._journal.problem:
                with suppress(LedgerError):
                    self._read()
            return updated(self._last_read, self._unshared)

    def _read(self) -> str | None:
        with self._journal.use() as ledger:
            self._last_read = ledger.note(NOTE)
        return self._last_read


def updated(note: str | None, records: Iterable[Record]) -> dict[str, History]:
    histories: defaultdict[str, History] = defaultdict(History)
    with suppress(msgspec.DecodeError):  # a damaged note is begun afresh
        histories |= msgspec.json.decode(note or "{}", type=dict[str, History])
    for record in records:
        for attempt in record.attempts:
            histories[attempt.provider].note(record, attempt)
        last = record.attempts[-1]
        if last.ending in ("clean", "repaired"):
            for name in {record.first_choice, *(each.provider for each in record.attempts)} - {last.provider}:
                if name and name in histories:
                    histories[name].stood_in(last.provider)
    oldest = time.time() - FORGET_SECONDS
    return {name: each for name, each in histories.items() if each.recent and each.recent[-1][0] > oldest}
