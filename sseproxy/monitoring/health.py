"""Each provider's recent attempts, and the state that follows from them.

All histories are one note in the ledger, so that all workers and machines judge alike.
"""

import threading
import time
from bisect import insort
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct

from sseproxy.core.record import Attempt, Record
from sseproxy.storage.ledger.store import LedgerConnection
from sseproxy.storage.location import StoreError

Result = Literal["answered", "failed", "limited", "silent"]
State = Literal["down", "hanging", "rate limited", "degraded", "recovering", "healthy", "idle"]

WINDOW = 10  # attempts
IN_A_ROW = 3  # setbacks that make an outage, and answers that end the recovery from one
LATELY = 900.0  # seconds
SHORTEST_SILENCE, LONGEST_SILENCE = 0.25, 10.0
MAX_REASON = 300
_OUTAGES: dict[Result, State] = {"failed": "down", "limited": "rate limited", "silent": "hanging"}


class Setback(Struct, kw_only=True):
    model: str
    key: str | None
    status: int | None
    reason: str
    request_id: str


class Trouble(Struct, kw_only=True):
    """From a setback until an attempt that began after it is answered."""

    since: float
    until: float | None = None
    state: State = "degraded"  # the outage that it came to, if any
    setbacks: int = 0
    taken_by: dict[str, int] = {}  # requests that other providers answered in its place


class History(Struct, kw_only=True, omit_defaults=True):
    recent: list[tuple[float, Result]] = []  # by the time at which they ended
    answered_at: float = 0  # when the latest attempt that was answered began
    usual_wait: float = 0  # for the first output
    setback: Setback | None = None  # the latest
    trouble: Trouble | None = None
    outage: Trouble | None = None  # the last that is over

    def state(self, now: float) -> State:
        """An outage stands until an answer ends it. All else is forgotten when it is no longer recent."""
        if self.trouble and (outage := self._outage(self.trouble)):
            return outage
        results = [result for at, result in self.recent if at > now - LATELY]
        if not results:
            return "idle"
        if results[-1] in ("failed", "limited"):
            return "degraded"
        since_outage = [result for at, result in self.recent if self.outage and at >= (self.outage.until or 0)]
        if self.outage and len(since_outage) < len(self.recent):  # the outage's own setbacks count no longer
            if len(since_outage) < IN_A_ROW:
                return "recovering"
            results = since_outage
        return "degraded" if len(results) - results.count("answered") > 1 else "healthy"

    def note(self, record: Record, attempt: Attempt) -> None:
        if not (result := self._result(attempt)):
            return
        began = record.started_at + attempt.after_seconds
        ended = began + attempt.seconds
        insort(self.recent, (ended, result))
        del self.recent[:-WINDOW]
        if result == "answered":
            self._answered(began, ended, attempt.first_output_seconds or attempt.seconds)
            return
        reason = attempt.error or f"No output in {attempt.seconds:.1f} s, and then the client gave up."
        self.setback = Setback(
            model=_text(attempt.model),
            key=attempt.key,
            status=attempt.status,
            reason=_text(reason),
            request_id=record.id,
        )
        went_wrong = began if attempt.first_output_seconds is None else ended
        if went_wrong >= self.answered_at:  # otherwise it is old news, such as a time-out that outlasted a hang
            self.trouble = self.trouble or Trouble(since=went_wrong)
            self.trouble.since = min(self.trouble.since, went_wrong)
            self.trouble.setbacks += 1
            self._review(self.trouble)

    def stood_in(self, other: str) -> None:
        if self.trouble:
            self.trouble.taken_by[other] = self.trouble.taken_by.get(other, 0) + 1
            self._review(self.trouble)

    def _answered(self, began: float, ended: float, wait: float) -> None:
        self.answered_at = max(self.answered_at, began)
        self.usual_wait = 0.9 * self.usual_wait + 0.1 * wait if self.usual_wait else wait
        if self.trouble and began >= self.trouble.since:
            if self.trouble.state != "degraded":
                self.outage, self.trouble.until = self.trouble, ended
            self.trouble = None

    def _review(self, trouble: Trouble) -> None:
        trouble.state = self._outage(trouble) or trouble.state

    def _outage(self, trouble: Trouble) -> State | None:
        """A provider that is cooling gets few attempts, so the requests that went round it count too."""
        latest = [result for _, result in self.recent[-IN_A_ROW:]]
        in_a_row = len(latest) == IN_A_ROW and "answered" not in latest
        if in_a_row or sum(trouble.taken_by.values()) >= IN_A_ROW:
            return _OUTAGES.get(latest[-1])
        return None

    def _result(self, attempt: Attempt) -> Result | None:
        """None if the attempt says nothing about the provider."""
        if attempt.ending == "failed":
            return _blamed(attempt)
        if attempt.ending != "abandoned" or attempt.first_output_seconds is not None:
            return "answered"
        fair_wait = min(max(1.5 * self.usual_wait, SHORTEST_SILENCE), LONGEST_SILENCE)
        return "silent" if attempt.seconds >= fair_wait else None


def _blamed(attempt: Attempt) -> Result | None:
    status = attempt.status or 502
    if status == 429:
        return "limited"
    if status == 504 and attempt.first_output_seconds is None:
        return "silent"
    if status == 403 and "model" in (attempt.error or "").lower():
        return None  # as with a 404, the caller has named a model that the account does not have
    return None if 400 <= status < 500 and status not in (401, 402, 403, 408) else "failed"


def _text(text: str) -> str:
    return text[:MAX_REASON].encode(errors="replace").decode()


NOTE = "health-1"  # a new layout takes a new name, so that two releases can run side by side
MAX_WAITING = 10_000
TRIES = 3
FORGET_SECONDS = 7 * 86400


class HealthTracker:
    """Adds the attempts of this process to the shared histories."""

    def __init__(self, connection: LedgerConnection) -> None:
        self._connection = connection
        self._arriving: deque[Record] = deque(maxlen=MAX_WAITING)
        self._unshared: deque[Record] = deque(maxlen=MAX_WAITING)
        self._last_read: str | None = None
        self._lock = threading.Lock()

    def add(self, record: Record) -> None:
        if record.attempts:
            self._arriving.append(record)

    def share(self) -> None:
        """If other workers keep writing first, or the ledger fails, the records wait for the next call."""
        with self._lock, suppress(StoreError):
            self._unshared.extend(self._arriving.popleft() for _ in range(len(self._arriving)))
            for _ in range(TRIES):
                if not self._unshared or self._connection.problem:
                    return
                old = self._read()
                new = msgspec.json.encode(updated(old, self._unshared)).decode()
                with self._connection.use() as ledger:
                    if ledger.amend(NOTE, old, new):
                        self._last_read = new
                        self._unshared.clear()

    def histories(self) -> dict[str, History]:
        """Without the ledger: what it last held, and what this process has seen since."""
        self.share()
        with self._lock:
            if not self._connection.problem:
                with suppress(StoreError):
                    self._read()
            return updated(self._last_read, self._unshared)

    def _read(self) -> str | None:
        with self._connection.use() as ledger:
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
