"""Tells when a worker's streams are all that it can carry.

A count cannot tell: one core carries hundreds of silent streams, and far fewer busy ones. So the worker measures
how long one of its threads waits for its turn. While that is long it takes no new connection. If a burst of new
requests was the cause, the wait then ends. If it lasts, the streams are the cause, and the worker is saturated.
"""

from collections.abc import Callable
from math import inf
from time import monotonic

FEW = 100  # with no more open requests than this, each gets its turn soon enough
PROBE_INTERVAL = 0.02
LONG_WAIT = 0.015
LASTING = 0.3


class Saturation:
    def __init__(self, start_thread: Callable[[Callable[[], None]], None]) -> None:
        self._start_thread = start_thread
        self.strained = self.saturated = False
        self._strained_since = inf
        self._probed_at, self._wait, self._probing = 0.0, 0.0, False

    def review(self, open_requests: int) -> None:
        now = monotonic()
        if open_requests <= FEW:
            self._wait = 0
        elif self._probing:
            self._wait = max(self._wait, now - self._probed_at)
        elif now - self._probed_at >= PROBE_INTERVAL:
            self._probed_at, self._probing = now, True
            try:
                self._start_thread(self._probe)
            except RuntimeError:
                self._wait, self._probing = 0, False
        self.strained = self._wait > LONG_WAIT
        self._strained_since = min(self._strained_since, now) if self.strained else inf
        self.saturated = now - self._strained_since > LASTING

    def _probe(self) -> None:
        self._wait, self._probing = monotonic() - self._probed_at, False
