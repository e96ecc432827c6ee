"""The requests that are under way, as all workers see them, and the rows of those whose worker is gone.

A request that lasts is announced in the ledger, with the row that it gets if its worker is lost. Writing either that
row or the real one ends the announcement, in the same step, so the ledger takes only one of them.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import inf

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sseproxy.accounting.prices import Prices
from sseproxy.core.record import Record
from sseproxy.storage.ledger.interface import Ledger
from sseproxy.storage.ledger.rows import MAX_ID, Row, printable, row_of
from sseproxy.storage.ledger.store import LedgerConnection

SHORT = 1.0  # seconds; a request that ends sooner is never announced
BEAT = 0.7  # seconds between a worker's lists
LOST_AFTER = 15.0  # seconds for which a worker's list was seen to stand still
LOOK_SECONDS = 2.0  # between looks for lost workers
MAX_ROW_AGE = 10.0  # seconds; so much of a lost request's output may go uncharged
LOST = "The worker that served this request was lost before the request ended."

log = logging.getLogger("sseproxy")


class OpenRequest(Struct, kw_only=True, frozen=True):
    id: str
    started_at: float
    key: str | None
    team: str | None
    user: str | None
    model: str | None  # as the client asked for it
    operation: str
    target: str | None  # "provider/model"; None while no provider is being asked
    has_output: bool
    silent_seconds: float  # since the target was asked, or once it has given output, since it was last heard


class _List(Struct):
    at: float  # so it differs at each beat
    requests: list[OpenRequest]


@dataclass(slots=True)
class _Watched:
    began: float
    so_far: Callable[[], Record]
    prices: Prices
    announced: tuple[int, bool] | None = None  # the number of attempts then, and whether the last had output
    row_due: float = 0


class OpenRequests:
    """Requests call `add` and `remove`, and the writer's thread calls `announce` and `write_lost`."""

    def __init__(self, connection: LedgerConnection) -> None:
        self.announced: set[str] = set()  # ids whose row is not written yet. It changes only with the ledger in hand
        self._connection = connection
        self._watched: dict[str, _Watched] = {}
        self._beat_at = 0.0
        self._looked_at = -inf
        self._unchanged_since: dict[tuple[str, str], float] = {}  # by writer and list

    def add(self, request_id: str, so_far: Callable[[], Record], prices: Prices) -> None:
        self._watched[request_id] = _Watched(time.monotonic(), so_far, prices)

    def remove(self, request_id: str) -> None:
        self._watched.pop(request_id, None)

    def everywhere(self) -> list[OpenRequest]:
        """Oldest first. While the ledger fails, only this process's."""
        found: dict[str, OpenRequest] = {}
        for text in (self._connection.ask(lambda ledger: ledger.open_lists()) or {}).values():
            with suppress(msgspec.DecodeError):  # a later release may have another layout
                found |= {each.id: each for each in msgspec.json.decode(text, type=_List).requests}
        found |= {record.id: _summary(record) for _, record in self._records(0)}
        return sorted(found.values(), key=lambda each: each.started_at)

    def announce(self) -> list[Record]:
        """At each beat, tells the ledger of the requests that last, and returns their records so far."""
        if (now := time.monotonic()) < self._beat_at:
            return []
        self._beat_at = now + BEAT
        lasting = self._records(SHORT)
        records = [record for _, record in lasting]
        if not (lasting or self.announced) or not self._connection.location or self._connection.problem:
            return records
        due = [(each, record) for each, record in lasting if now >= each.row_due or each.announced != _stage(record)]
        rows = [_row_if_lost(record, each.prices) for each, record in due]
        text = msgspec.json.encode(_List(time.time(), [_summary(record) for record in records])).decode()

        def write(ledger: Ledger) -> None:
            still_open = [row for row in rows if row.id in self._watched]  # the others may have their rows by now
            self.announced.update(row.id for row in still_open)  # first, since a write that seems to fail may work
            ledger.announce(text, still_open)
            for each, record in due:
                each.announced, each.row_due = _stage(record), now + min(now - each.began, MAX_ROW_AGE)

        self._connection.ask(write)
        return records

    def write_lost(self) -> list[Row]:
        """Writes the rows that lost workers have announced, and returns them.

        Only the time that this process has watched counts. So neither an outage nor a wrong clock loses a worker.
        """
        now = time.monotonic()
        if now < self._looked_at + LOOK_SECONDS or not self._connection.location:
            return []
        lists = self._connection.ask(lambda ledger: ledger.open_lists()) or {}
        has_watched = time.monotonic() < self._looked_at + LOST_AFTER / 2  # the whole machine may have been paused
        seen = self._unchanged_since if has_watched else {}
        self._unchanged_since, self._looked_at = {each: seen.get(each, now) for each in lists.items()}, now
        rows: list[Row] = []
        for (writer, _), since in self._unchanged_since.items():
            if now >= since + LOST_AFTER:
                rows += self._connection.ask(partial(_write_rows_of, writer=writer)) or ()
        for row in rows:
            log.warning("request %s was lost with its worker, and is charged by an estimate", row.id)
        return rows

    def _records(self, min_age: float) -> list[tuple[_Watched, Record]]:
        latest, found = time.monotonic() - min_age, []
        for each in self._watched.copy().values():
            if each.began <= latest:
                with suppress(RuntimeError):  # its own thread changed what was being read; the next look will do
                    found.append((each, each.so_far()))
        return found


def _write_rows_of(ledger: Ledger, writer: str) -> list[Row]:
    rows = ledger.announced_by(writer)
    return rows if ledger.append_lost(writer, rows) else []


def _stage(record: Record) -> tuple[int, bool]:
    return len(record.attempts), any(each.first_output_seconds is not None for each in record.attempts[-1:])


def _row_if_lost(record: Record, prices: Prices) -> Row:
    status = 500 if record.status == 499 else record.status  # the client had none yet
    return row_of(*prices.priced(replace(record, ending="failed", status=status, error=LOST)))


def _summary(record: Record) -> OpenRequest:
    running = next((each for each in record.attempts[-1:] if each.ending != "failed"), None)
    return OpenRequest(
        id=record.id,
        started_at=record.started_at,
        key=record.key,
        team=record.team,
        user=record.user and printable(record.user, MAX_ID),
        model=record.model and printable(record.model),
        operation=record.operation,
        target=printable(running.target, MAX_ID) if running else None,
        has_output=any(each.first_output_seconds is not None for each in record.attempts),
        silent_seconds=round(running.silent_seconds, 3) if running else 0,
    )
