"""Opening the ledger, sharing one connection between threads, and finding rows.

A search goes by a row's marks: its ids, ending, flaws, key, team, providers, user and tags. The index follows the rows
by a few seconds, and a search reads the newer ones directly. So a ledger of format 1 is one whose index is far behind.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import NamedTuple, TypeVar

from sseproxy.storage.ledger.interface import NEWEST, Ledger, mark_digest, row_marks
from sseproxy.storage.ledger.redis import RedisLedger
from sseproxy.storage.ledger.rows import MAX_ID, Row, printable
from sseproxy.storage.ledger.sqlite import SqliteLedger
from sseproxy.storage.location import Location, RedisAddress, StoreError

MAX_UNINDEXED = 5000  # rows that one search reads directly
MAX_STORY = 200  # requests; a cached answer may be replayed any number of times

_ROLES = {
    "rejoin": "rejoined",
    "cached": "got it from the cache",
    "generate": "took over",
    "cancel_response": "stopped it",
    "delete_answer": "deleted it",
}

T = TypeVar("T")

log = logging.getLogger("sseproxy")


def open_ledger(location: Location, *, create: bool = True) -> Ledger:
    return RedisLedger(location) if isinstance(location, RedisAddress) else SqliteLedger(location, create=create)


class LedgerConnection:
    """The one connection that the threads of a process share, and whether it works."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.problem: str | None = None  # while set, requests leave the ledger alone and the writer retries it
        self._ledger = open_ledger(location)
        self._using = threading.Lock()

    @contextmanager
    def use(self) -> Iterator[Ledger]:
        """Lends the ledger. Requests wait for it, so keep the work short."""
        with self._using:
            try:
                yield self._ledger
            except StoreError as error:
                if str(error) != self.problem:
                    log.error("The ledger is failing; requests go on and their rows wait in memory: %s", error)
                self.problem = str(error)
                self._ledger.close()
                raise

    def ask(self, question: Callable[[Ledger], T]) -> T | None:
        """Calls `question` with the ledger, or returns None at once while the ledger is failing."""
        if not self.problem:
            with suppress(StoreError), self.use() as ledger:
                if not self.problem:  # it may have failed while this thread waited
                    return question(ledger)
        return None

    def reader(self) -> AbstractContextManager[Ledger]:
        """A connection of its own, so that a long report holds up no request. Memory has only the one."""
        return closing(open_ledger(self.location, create=False)) if self.location else self.use()

    def disconnect(self) -> None:
        with self._using:
            self._ledger.close()


class Filter(NamedTuple):
    """A row must match all that is set."""

    ending: str | None = None
    key: str | None = None
    provider: str | None = None  # of any attempt
    user: str | None = None
    tag: str | None = None  # "name=value"
    flaw: str | None = None  # of any attempt; "any" stands for every kind
    team: str | None = None


class Page(NamedTuple):
    rows: list[Row]  # newest first
    older: int | None  # the `before` of the next page; None at the end


class Story(NamedTuple):
    """The requests that shared one kept answer."""

    answer_id: str  # that of the request which began it
    rows: list[Row]  # oldest first. The first request has none while it runs
    is_cut: bool  # there are more, and only the first request and the newest others are here

    @property
    def usd(self) -> float:
        return sum(row.known_usd for row in self.rows)

    @property
    def charged_usd(self) -> float:
        return sum(row.charged_usd for row in self.rows)

    @property
    def lacks_first(self) -> bool:
        return self.rows[0].id != self.answer_id

    @property
    def unpriced(self) -> bool:
        return self.lacks_first or any(row.unpriced for row in self.rows)

    def role(self, row: Row) -> str:
        if row.id == self.answer_id:
            return "began it"
        return _ROLES.get(row.operation, row.operation)


def search(ledger: Ledger, wanted: Filter, count: int, before: int | None = None) -> Page:
    """The work is bounded, so a page may be short or empty although `older` leads to more."""
    marks = [f"{name}:{printable(value, 2 * MAX_ID)}" for name, value in wanted._asdict().items() if value]
    return _page(ledger, marks, count, min(max(before or NEWEST, 1), NEWEST))


def find(ledger: Ledger, request_id: str, count: int = 20) -> list[Row]:
    """The request that the gateway gave this id, or else the newest that a caller or provider gave it.

    If the request has no row, those that shared its answer may have.
    """
    name = printable(request_id, MAX_ID)
    own = _collect(ledger, f"id:{name}", 1)
    return own or _collect(ledger, f"alias:{name}", count) or _collect(ledger, f"answer:{name}", 1)


def story_of(ledger: Ledger, row: Row) -> Story | None:
    """None if no other request shared the row's answer."""
    answer_id = row.answer_of or row.id
    first = [row] if row.id == answer_id else _collect(ledger, f"id:{answer_id}", 1)
    newest = _collect(ledger, f"answer:{answer_id}", MAX_STORY + 1)
    is_cut = len(newest) > MAX_STORY
    # Those that called a provider hold the cost, so no number of readers may push them out.
    paying = _collect(ledger, f"takeover:{answer_id}", MAX_STORY) if is_cut else []
    others = {each.id: each for each in (*newest[:MAX_STORY], *paying, row) if each.id != answer_id}
    if not others:
        return None
    in_order = sorted(others.values(), key=lambda each: each.started_at)
    return Story(answer_id, first + in_order, is_cut)


def _collect(ledger: Ledger, mark: str, count: int) -> list[Row]:
    rows, older = _page(ledger, [mark], count, NEWEST)
    while older and len(rows) < count:
        more, older = _page(ledger, [mark], count - len(rows), older)
        rows += more
    return rows


def _page(ledger: Ledger, marks: list[str], count: int, before: int) -> Page:
    """Reads the rows that the index has yet to reach, and then those that it finds. One extra row shows a next page."""
    indexed_to = ledger.indexed_to() if marks else 0
    limit = MAX_UNINDEXED if marks else count + 1
    entries = ledger.entries(limit, indexed_to, before)
    older = entries[-1][0] if len(entries) == limit else None
    if indexed_to and not older:
        more, older = ledger.marked([mark_digest(mark) for mark in marks], count + 1, min(before, indexed_to + 1))
        entries += more
    found = [(position, row) for position, row in entries if row_marks(row).issuperset(marks)]
    if len(found) > count:
        older, _ = found[count - 1]
    return Page([row for _, row in found[:count]], older)
