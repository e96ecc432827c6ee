"""What the ledger does, whether it is in SQLite or Redis, and how its rows are indexed."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple, Protocol

from sseproxy.storage.ledger.rows import Entry, Row
from sseproxy.storage.ledger.totals import RECENT, Bucket, Cutoffs, Meter, Series, Totals, coarser, meters_of, tally

VERSION = 3  # of the stored format
MINUTE = 60.0
HOLD_SECONDS = 30.0  # a hold that is not renewed lapses, so a killed worker blocks no budget for long
LOST_SECONDS = 7 * 86400  # for which a worker that was only paused can learn that its requests have their rows
NEWEST = 2**63 - 1  # a position after every row's
MAX_PROBES = 20_000  # index entries that one call looks at
MAX_RATE = 2**62  # requests a minute; a higher limit would not fit the stores' integers
PRUNE_ROWS = 1000  # at a time, so that no request waits long for the ledger


class Claim(NamedTuple):
    """One process's request to hold part of a budget."""

    meter: Meter
    room: float  # what is spent, and what other processes hold, must stay under this
    hold: float  # all that this process will then hold


class Admission(NamedTuple):
    waits: list[float]  # for each rate, the seconds until the last minute has room; all 0 if a meter is used up
    standing: list[tuple[float, float]]  # for each meter: what is spent, and what other processes hold


class IndexUpdate(NamedTuple):
    after: int  # where the index must stand for this to apply
    to: int
    marks: list[tuple[int, int]]  # each with its row's position
    meters: dict[Meter, float]  # these two are what format 1 did not add up
    totals: dict[Bucket, Totals]


class Ledger(Protocol):
    """For one thread at a time. Each method connects if it has to, and raises only `StoreError`."""

    def append(
        self, rows: Sequence[Row], holds: Sequence[tuple[Meter, float]] = (), announced: Sequence[str] = ()
    ) -> None:
        """Store the rows with their totals, and set this writer's holds. After a failure, pass the same rows again.

        `announced` has the ids among them that were given to `announce`. One that was lost gets no second row.
        """

    def announce(self, open_list: str, rows: Sequence[Row]) -> None:
        """Set this writer's list of open requests, and the rows that some of them get if the writer is lost.

        The list is kept while the writer has any such row.
        """

    def open_lists(self) -> dict[str, str]:
        """Those of the other writers, by writer."""

    def announced_by(self, writer: str) -> list[Row]:
        """The rows that its open requests get if it is lost."""

    def append_lost(self, writer: str, rows: Sequence[Row]) -> bool:
        """Store rows that another writer announced, or none and return False if one has been written since."""

    def mark(self, meter: Meter) -> bool:
        """True for the one writer that is first to mark it. The mark goes with the meters of its period."""

    def reserve(self, claims: Sequence[Claim]) -> bool:
        """Set this writer's holds if every claim has room, and otherwise none."""

    def admit(self, rates: Sequence[tuple[str, int]], rooms: Sequence[tuple[Meter, float]] = ()) -> Admission:
        """Count a request toward all these keys' rates, or toward none if a minute is full or a meter has no room."""

    def balances(self, meters: Sequence[Meter]) -> dict[Meter, float]:
        """What is spent on each meter, in one query."""

    def totals(self, series: Series, by: Sequence[str], since: str, until: str) -> dict[tuple[str, ...], Totals]:
        """Sums over the periods from `since` to `until` inclusive, grouped by some of the series' labels."""

    def recent(self, count: int) -> list[Row]: ...

    def entries(self, count: int, after: int = 0, before: int = NEWEST, *, oldest_first: bool = False) -> list[Entry]:
        """The newest or oldest rows between two positions. A later row has a higher position."""

    def marked(self, marks: Sequence[int], count: int, before: int) -> tuple[list[Entry], int | None]:
        """The newest indexed rows that have all these marks, and the position to go on from if there may be more."""

    def indexed_to(self) -> int:
        """The position of the last row that the index covers."""

    def index(self, update: IndexUpdate) -> bool:
        """Apply all of it, or nothing and return False if another writer has come first."""

    def note(self, name: str) -> str | None:
        """A short text that all workers share."""

    def amend(self, name: str, old: str | None, new: str) -> bool:
        """Replace a note, unless another writer has changed it from `old`."""

    def swap_cooldowns(self, ours: Mapping[str, float]) -> dict[str, float]:
        """Share these due times, and return all that other machines can see."""

    def prune(self, cutoffs: Cutoffs) -> bool:
        """Remove what is older. False if there is more to remove."""

    def close(self) -> None: ...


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
    """Each mark's digest, with its row's position."""
    return [(mark_digest(mark), position) for position, row in entries for mark in row_marks(row)]


def row_marks(row: Row) -> set[str]:
    """The terms by which a search finds the row."""
    marks = {f"id:{row.id}", f"ending:{row.ending}"}
    named = {
        "key": row.key,
        "team": row.team,
        "user": row.user,
        "alias": row.caller_request_id,
        "answer": row.answer_of,
    }
    marks.update(f"{name}:{value}" for name, value in named.items() if value)
    if row.answer_of and row.attempts:
        marks.add(f"takeover:{row.answer_of}")
    if flaws := row.flaws:
        marks.update(f"flaw:{flaw}" for flaw in (*flaws, "any"))
    for attempt in row.attempts:
        marks.add(f"provider:{attempt.provider}")
        if attempt.request_id:
            marks.add(f"alias:{attempt.request_id}")
    for name, value in row.tags.items():
        marks.add(f"tag:{name}={value}")
    return marks


@lru_cache(maxsize=1024)
def mark_digest(mark: str) -> int:
    """The index holds 56 bits of each mark, however long a client made it."""
    return int.from_bytes(blake2b(mark.encode(), digest_size=7).digest())
