"""Spaces the reads of a busy worker's streams. A read costs far more than an event, so each then brings several.

A worker is busy while its streams together bring more than `BUSY_EVENTS` a second. Events are counted, since reads
and CPU time both fall as soon as the spacing begins.
"""

from math import inf

SPACING = 0.04  # seconds from one read of a stream to the next, and so the most that an event is held up
BUSY_EVENTS = 1500  # read one by one, they take about a fifth of a core
WINDOW = 0.1  # seconds over which they are counted
BURST_BYTES = 1 << 14  # no model writes so much between two reads
BURST_SECONDS = 0.25  # for which a stream is read freely after such a read


class _EventRate:
    """Threads add to the count without a lock, since it need not be exact."""

    def __init__(self) -> None:
        self.per_second = 0.0
        self._count, self._since = 0, 0.0

    def add(self, events: int, now: float) -> None:
        self._count += events
        if (elapsed := now - self._since) >= WINDOW:
            self.per_second = self._count / elapsed
            self._count, self._since = 0, now


_rate = _EventRate()


class Pace:
    """When one stream may be read again."""

    def __init__(self) -> None:
        self.next_read_at = 0.0
        self._read_at = self._earlier_read_at = self._burst_ends_at = -inf

    def note_read(self, size: int, now: float) -> None:
        self._earlier_read_at, self._read_at = self._read_at, now
        if size >= BURST_BYTES:
            self._burst_ends_at = now + BURST_SECONDS

    def note_output(self, events: int) -> None:
        """The last read gave the client so many events. No other read is followed by a pause."""
        if self._read_at < self._burst_ends_at:
            return
        _rate.add(events, self._read_at)
        comes_faster_than_spacing = self._read_at - self._earlier_read_at < events * SPACING
        if comes_faster_than_spacing and _rate.per_second > BUSY_EVENTS:
            self.next_read_at = self._read_at + SPACING
