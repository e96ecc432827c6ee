"""Finding rows by what they are marked with: their ids, ending, key, providers, user and tags.

The index follows the rows by a few seconds, and a search reads the newer ones directly. So a ledger of format 1,
which has no index, is only one whose index is far behind.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

from sseproxy.storage.ledger.interface import NEWEST, Ledger
from sseproxy.storage.ledger.rows import MAX_ID, Entry, Row, printable
from sseproxy.storage.ledger.totals import RECENT, Bucket, Meter, Totals, coarser, meters_of, tally

MAX_UNINDEXED = 5000  # rows that one search reads directly


class Filter(NamedTuple):
    """A row must match all that is set."""

    ending: str | None = None
    key: str | None = None
    provider: str | None = None  # of any attempt
    user: str | None = None
    tag: str | None = None  # "name=value"


class Page(NamedTuple):
    rows: list[Row]  # newest first
    older: int | None  # the `before` of the next page; None at the end


class IndexUpdate(NamedTuple):
    after: int  # where the index must stand for this to apply
    to: int
    marks: list[tuple[int, int]]  # each with its row's position
    meters: dict[Meter, float]  # these two are what format 1 did not add up
    totals: dict[Bucket, Totals]


def search(ledger: Ledger, wanted: Filter, count: int, before: int | None = None) -> Page:
    """The work is bounded, so a page may be short or empty although `older` leads to more."""
    marks = [f"{name}:{printable(value, 2 * MAX_ID)}" for name, value in wanted._asdict().items() if value]
    return _page(ledger, marks, count, min(max(before or NEWEST, 1), NEWEST))


def find(ledger: Ledger, request_id: str, count: int = 20) -> list[Row]:
    """The request that the gateway gave this id, or else the newest that a caller or provider gave it."""
    name = printable(request_id, MAX_ID)
    return _collect(ledger, f"id:{name}", 1) or _collect(ledger, f"alias:{name}", count)


def index_update(after: int, entries: Sequence[Entry]) -> IndexUpdate:
    """For the rows that come next after this position, oldest first."""
    since = time.time() - RECENT
    of_format_1 = [row for _, row in entries if row.charged is None and row.started_at > since]
    meters: defaultdict[Meter, float] = defaultdict(float)
    for row in of_format_1:
        if row.key is not None and row.usd:
            meters[meters_of(row.key, row.started_at).usd_per_day] += row.usd
    return IndexUpdate(after, entries[-1][0], marks_of(entries), meters, coarser(tally(of_format_1)))


def marks_of(entries: Iterable[Entry]) -> list[tuple[int, int]]:
    return [(_digest(mark), position) for position, row in entries for mark in _marks(row)]


def _marks(row: Row) -> set[str]:
    marks = {f"id:{row.id}", f"ending:{row.ending}"}
    for name, value in ("key", row.key), ("user", row.user), ("alias", row.caller_request_id):
        if value:
            marks.add(f"{name}:{value}")
    for attempt in row.attempts:
        marks.add(f"provider:{attempt.provider}")
        if attempt.request_id:
            marks.add(f"alias:{attempt.request_id}")
    for name, value in row.tags.items():
        marks.add(f"tag:{name}={value}")
    return marks


@lru_cache(maxsize=1024)
def _digest(mark: str) -> int:
    """The index holds 56 bits of each mark, however long a client made it."""
    return int.from_bytes(blake2b(mark.encode(), digest_size=7).digest())


def _collect(ledger: Ledger, mark: str, count: int) -> list[Row]:
    rows, older = _page(ledger, [mark], count, NEWEST)
    while older and len(rows) < count:
        more, older = _page(ledger, [mark], count - len(rows), older)
        rows += more
    return rows


def _page(ledger: Ledger, marks: list[str], count: int, before: int) -> Page:
    indexed_to = ledger.indexed_to() if marks else 0
    limit = MAX_UNINDEXED if marks else count + 1
    entries = ledger.entries(limit, indexed_to, before)
    older = entries[-1][0] if len(entries) == limit else None
    if indexed_to and not older:
        more, older = ledger.marked([_digest(mark) for mark in marks], count + 1, min(before, indexed_to + 1))
        entries += more
    found = [(position, row) for position, row in entries if _marks(row).issuperset(marks)]
    return Page([row for _, row in found[:count]], found[count - 1][0] if len(found) > count else older)
