"""Tells when a worker's streams are all that it can carry.

A count cannot tell, since one core carries hundreds of silent streams and far fewer busy ones. Nor can delay alone:
a burst of new requests causes it too, but is soon worked off. So events must be late, and the streams be the cause.
"""

from math import inf

FEW = 100  # with no more open requests than this, each gets its turn soon enough
BEHIND = 0.5  # unless new connections have been queueing for so many seconds
WINDOW = 0.1  # seconds
STRAINED = 3  # windows, so that one alone decides nothing
LATE = 0.003  # seconds from a provider's bytes being read until the request's thread has them
LATE_SHARE = 0.4
BUSY = 6  # reads a second for each open request; `max_streams` is bound enough for slower ones
STREAMS_SHARE = 0.8
READS_PER_REQUEST = 12  # starting a request costs about as much as passing on so many reads


class Saturation:
    """Request threads add to the counts without a lock, since they need not be exact."""

    def __init__(self) -> None:
        self.saturated = False
        self.left_some_waiting = False  # in this turn of the worker's loop
        self.requests = self._reads = self._late = 0
        self._began, self._strain, self._behind_since = 0.0, 0, inf

    def note_reads(self, count: int, waited: float) -> None:
        self._reads += count
        if waited > LATE:
            self._late += count

    def review(self, open_requests: int, now: float) -> None:
        """Called once a turn."""
        self._behind_since = min(self._behind_since, now) if self.left_some_waiting else inf
        self.left_some_waiting = False
        if now - self._began >= WINDOW:
            are_late = self._late > LATE_SHARE * self._reads
            by_streams = self._reads > STREAMS_SHARE * (self._reads + READS_PER_REQUEST * self.requests)
            are_busy = self._reads > BUSY * open_requests * (now - self._began)
            if are_late and by_streams and are_busy:
                windows = 1 if now - self._began < 2 * WINDOW else 2  # the loop's turns are slow under strain
                self._strain = min(self._strain + windows, STRAINED + 1)
            else:
                self._strain = max(self._strain - 1, 0)
            self._began, self.requests, self._reads, self._late = now, 0, 0, 0
        is_crowded = self.saturated or open_requests > FEW or now - self._behind_since > BEHIND
        self.saturated = is_crowded and self._strain >= STRAINED
