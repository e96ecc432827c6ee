"""Spaces the reads of a busy worker's streams. A read costs far more than an event, so each then brings several.

Much of a read's cost is that of waking up to cold caches, so streams are read in groups, one right after another.
"""

from itertools import count
from math import inf

SPACING = 0.04  # seconds from one read of a group to the next, and so the longest pause
GROUP_SIZE = 32  # a larger crowd would queue for the interpreter's lock
GROUPS = 8  # they take their turns evenly spread over `SPACING`
BUSY_EVENTS = 500  # a second; read one by one, they take up to a tenth of a core
MOST_PER_STREAM = 200  # of those, so that one or two very fast streams do not make a worker busy
WINDOW = 0.1  # seconds over which events are counted
BURST_BYTES = 1 << 14  # no model writes so much between two reads
BURST_SECONDS = 0.25  # for which a stream is read freely after such a read


class _Load:
    """Counts a worker's events, since its reads and CPU time both fall as soon as the spacing begins.

    Threads add to it without a lock, since it need not be exact.
    """

    def __init__(self) -> None:
        self.is_busy = False
        self._events = self._since = 0.0

    def add(self, events: float, now: float) -> None:
        self._events += events
        if (seconds := now - self._since) >= WINDOW:
            self.is_busy = self._events > BUSY_EVENTS * seconds
            self._events, self._since = 0, now


_load = _Load()
_stream_numbers = count()


class Pace:
    """When one stream is next to be read."""

    def __init__(self) -> None:
        self.next_read_at = 0.0
        self._read_at = self._earlier_read_at = self._burst_ends_at = -inf
        self._offset: float | None = None  # of its group's turns

    def note_read(self, size: int, now: float) -> None:
        self._earlier_read_at, self._read_at = self._read_at, now
        if size >= BURST_BYTES:
            self._burst_ends_at = now + BURST_SECONDS

    def note_output(self, events: int) -> None:
        """The last read gave the client so many events. No other read is followed by a pause."""
        now = self._read_at
        if now < self._burst_ends_at:
            return
        seconds = now - self._earlier_read_at
        _load.add(min(events, MOST_PER_STREAM * seconds), now)
        comes_faster_than_spacing = seconds < events * SPACING
        if comes_faster_than_spacing and _load.is_busy:
            if self._offset is None:
                group = next(_stream_numbers) // GROUP_SIZE % GROUPS
                self._offset = group * SPACING / GROUPS
            last_turn = now - (now - self._offset) % SPACING
            self.next_read_at = last_turn + SPACING
