"""The requests that are open in this process: at most `max_streams`, and none once the gateway closes.

Their bodies share one allowance, from their first byte until their answers' first output.
"""

import threading
import time
from collections.abc import Callable

from sseproxy.core.errors import GatewayError
from sseproxy.core.record import Record
from sseproxy.engine.exchange import Exchange
from sseproxy.engine.observer import Observer
from sseproxy.server.host import current

SLOT_WAIT = 0.05  # a client can be back before its last request has been cleaned up
CLOSE_WAIT = 3.0  # a thread that is stuck on its client is not waited for longer
UNCOUNTED_BYTES = 1 << 20  # of each body, so that large requests cannot keep ordinary ones out


class Slots:
    def __init__(self, size: int, on_change: Callable[[int], None]) -> None:
        self.free, self.on_change = threading.Semaphore(size), on_change
        self.open: set[Slot] = set()
        self.pending = _PendingBytes()

    def take(self, exchange: Exchange) -> "Slot":
        if (refusal := current.refusal) and (reason := refusal(len(self.open))):
            raise _full(reason)
        if not self.free.acquire(timeout=SLOT_WAIT):
            raise _full("All streams are taken (max_streams).")
        self.open.add(slot := Slot(self, exchange))
        exchange.observers.append(slot)
        exchange.caller.note_reads = current.note_reads
        self.on_change(1)
        return slot

    def end_all(self) -> None:
        """Give each open answer its error ending, and wait for its record."""
        for slot in (slots := list(self.open)):
            slot.caller.stop_at = lambda: 0
        deadline = time.monotonic() + CLOSE_WAIT
        while not self.open.isdisjoint(slots) and time.monotonic() < deadline:
            time.sleep(0.01)


class Slot(Observer):
    def __init__(self, slots: Slots, exchange: Exchange) -> None:
        self._slots, self._exchange, self.caller = slots, exchange, exchange.caller
        self._size = self._counted = 0

    def hold(self, size: int) -> None:
        """Count more bytes of the body, or refuse the request."""
        self._size += size
        if (more := self._size - UNCOUNTED_BYTES - self._counted) > 0:
            self._slots.pending.add(more, self._counted, self._exchange.server.max_pending_bytes)
            self._counted += more

    def request_dropped(self) -> None:
        self._slots.pending.remove(self._counted)
        self._counted = 0

    def settled(self) -> None:
        self.request_dropped()
        self._slots.free.release()
        self._slots.on_change(-1)

    def finished(self, record: Record) -> None:
        self._slots.open.discard(self)


class _PendingBytes:
    def __init__(self) -> None:
        self._total, self._lock = 0, threading.Lock()

    def add(self, size: int, own: int, limit: int) -> None:
        """A request that is alone always fits, or it could never be served."""
        with self._lock:
            if self._total + size > limit and self._total > own:
                raise _full("Too many large requests are under way (max_pending_bytes).")
            self._total += size

    def remove(self, size: int) -> None:
        with self._lock:
            self._total -= size


def _full(reason: str) -> GatewayError:
    return GatewayError(503, f"{reason} Try again shortly.", retry_after=1)
