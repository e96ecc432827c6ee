"""Gives the providers' histories what this process sees.

All histories are one note in the ledger, so that all workers and machines judge alike.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import msgspec

from sseproxy.core.record import Attempt, Record
from sseproxy.monitoring.alerts import Alert
from sseproxy.monitoring.health import LEAST_PATIENCE, History, Sighting
from sseproxy.operations.registry import OPERATIONS
from sseproxy.storage.ledger.store import LedgerConnection
from sseproxy.storage.location import StoreError

NOTE = "health-1"  # a layout that the last release cannot read takes a new name, so that both can run side by side
MAX_WAITING = 10_000
TRIES = 3
FORGET_SECONDS = 7 * 86400


@dataclass
class _Told:
    """What the histories have of a request that is still open."""

    ended: int = 0  # attempts
    silent: int | None = None  # the place of the attempt whose silence has counted
    taken: bool = False


class HealthTracker:
    """Adds the attempts of this process to the shared histories, and alerts when it is the one to change a state."""

    def __init__(self, connection: LedgerConnection, alert: Callable[[Alert], None]) -> None:
        self.named_targets: Collection[str] = ()
        self._connection, self._alert = connection, alert
        self._arriving: deque[Record] = deque(maxlen=MAX_WAITING)
        self._unshared: deque[Sighting] = deque(maxlen=MAX_WAITING)
        self._told: dict[str, _Told] = {}
        self._last_read: str | None = None
        self._lock = threading.Lock()

    def add(self, record: Record) -> None:
        if record.attempts:
            self._arriving.append(record)

    def watch(self, open_records: Callable[[], list[Record]]) -> None:
        """Counts the failures, silences and take-overs of open requests, so that none has to end first."""
        with self._lock:  # so a request that ends meanwhile is counted after this, and not before
            records = [record for record in open_records() if _tells_health(record)]
            if any(each.attempts[-1].silent_seconds >= LEAST_PATIENCE for each in records):
                self._refresh()
            histories = _decoded(self._last_read) if records else {}
            for record in records:
                self._see_open(record, histories.get(record.attempts[-1].provider) or History())

    def share(self) -> None:
        """If other workers keep writing first, or the ledger fails, the sightings wait for the next call."""
        with self._lock, suppress(StoreError):
            for _ in range(len(self._arriving)):
                self._see_ended(self._arriving.popleft())
            for _ in range(TRIES):
                if not self._unshared or self._connection.problem:
                    return
                old = self._read()
                histories, alerts = updated(old, self._unshared)
                new = msgspec.json.encode(histories).decode()
                with self._connection.use() as ledger:
                    if ledger.amend(NOTE, old, new):
                        self._last_read = new
                        self._unshared.clear()
                        for alert in alerts:
                            self._alert(alert)

    def histories(self) -> dict[str, History]:
        """Without the ledger: what it last held, and what this process has seen since."""
        self.share()
        with self._lock:
            self._refresh()
            return updated(self._last_read, self._unshared)[0]

    def _see_open(self, record: Record, history: History) -> None:
        told, last = self._told.setdefault(record.id, _Told()), record.attempts[-1]
        ended = len(record.attempts) - 1
        news = _untold(record.attempts[:ended], told)
        told.ended = ended
        is_running = last.ending == "abandoned"
        if is_running and told.silent != ended and history.is_overdue(last.silent_seconds, time.time()):
            told.silent = ended
            news.append(last)
        takes = is_running and last.first_output_seconds is not None and not told.taken
        told.taken |= takes
        if news or (takes and (ended or record.first_choice != last.provider)):
            taken_by = last.provider if takes else None
            self._unshared.append(Sighting(record, news, taken_by, self.named_targets, is_open=True))

    def _see_ended(self, record: Record) -> None:
        told = self._told.pop(record.id, None) or _Told()
        if _tells_health(record):
            taken_by = None if told.taken else answered_by(record)
            self._unshared.append(Sighting(record, _untold(record.attempts, told), taken_by, self.named_targets))

    def _refresh(self) -> None:
        if not self._connection.problem:
            with suppress(StoreError):
                self._read()

    def _read(self) -> str | None:
        with self._connection.use() as ledger:
            self._last_read = ledger.note(NOTE)
        return self._last_read


def answered_by(record: Record) -> str | None:
    last = record.attempts[-1]
    return last.provider if last.ending in ("clean", "repaired") else None


def _tells_health(record: Record) -> bool:
    """A token count, for one, may work while no model does."""
    return bool(record.attempts) and OPERATIONS[record.operation].is_billed


def _untold(attempts: list[Attempt], told: _Told) -> list[Attempt]:
    """An attempt whose silence has counted counts again only if it was answered after all."""
    new = enumerate(attempts[told.ended :], told.ended)
    return [each for place, each in new if place != told.silent or each.ending in ("clean", "repaired")]


def _decoded(note: str | None) -> dict[str, History]:
    try:
        return msgspec.json.decode(note or "{}", type=dict[str, History])
    except msgspec.DecodeError:  # a damaged note is begun afresh
        return {}


def updated(note: str | None, sightings: Iterable[Sighting]) -> tuple[dict[str, History], list[Alert]]:
    """The histories by provider, and an alert for each outage that began or ended on the way."""
    histories = defaultdict(History, _decoded(note))
    alerts = []
    for sighting in sightings:
        record = sighting.record
        names = {each.provider for each in record.attempts} | (histories.keys() & {record.first_choice or ""})
        were_out = {name for name in names if histories[name].is_out}
        for attempt in sighting.attempts:
            histories[attempt.provider].note(sighting, attempt)
        for name in names:
            if sighting.taken_by and name != sighting.taken_by:
                histories[name].stood_in(sighting.taken_by)
            if histories[name].is_out != (name in were_out):
                alerts.append(_alert(name, histories[name]))
    oldest = time.time() - FORGET_SECONDS
    return {name: each for name, each in histories.items() if each.recent and each.recent[-1][0] > oldest}, alerts


def _alert(provider: str, history: History) -> Alert:
    """The provider's own words stay out, since they may repeat a caller's."""
    if history.is_out and (trouble := history.trouble):
        status = history.setback.status if history.setback and history.setback.status else 0
        cause = f" Its last failure was a {status}." if status >= 400 else ""
        others = f" Its requests go to {', '.join(trouble.taken_by)}." if trouble.taken_by else ""
        since = time.strftime("%H:%M:%S", time.gmtime(trouble.since))
        text = f"The provider {provider!r} is {trouble.state}, since {since} UTC."
        return Alert("provider_down", text + cause + others)
    assert history.outage and history.outage.until
    lasted = timedelta(seconds=round(history.outage.until - history.outage.since))
    return Alert("provider_back", f"The provider {provider!r} answers again, after {lasted}.")
