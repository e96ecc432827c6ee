"""The requests that are open in this process: at most `max_streams`, and none once the gateway closes."""

import threading
import time
from collections.abc import Callable

from sseproxy.core.errors import GatewayError
from sseproxy.core.record import Record
from sseproxy.exchange.exchange import Exchange
from sseproxy.exchange.observer import Observer

SLOT_WAIT = 0.05  # a client can be back before its last request has been cleaned up
CLOSE_WAIT = 3.0  # a thread that is stuck on its client is not waited for longer


class Slots:
    def __init__(self, size: int, on_change: Callable[[int], None]) -> None:
        self.free, self.on_change = threading.Semaphore(size), on_change
        self.open: set[_Slot] = set()

    def take(self, exchange: Exchange) -> None:
        if not self.free.acquire(timeout=SLOT_WAIT):
            raise GatewayError(503, "All streams are taken (max_streams). Try again shortly.", retry_after=1)
        self.open.add(slot := _Slot(self, exchange))
        exchange.observers.append(slot)
        self.on_change(1)

    def end_all(self) -> None:
        """Give each open answer its error ending, and wait for its record."""
        for slot in (slots := list(self.open)):
            slot.caller.stop_at = lambda: 0
        deadline = time.monotonic() + CLOSE_WAIT
        while not self.open.isdisjoint(slots) and time.monotonic() < deadline:
            time.sleep(0.01)


class _Slot(Observer):
    def __init__(self, slots: Slots, exchange: Exchange) -> None:
        self._slots, self.caller = slots, exchange.caller

    def settled(self) -> None:
        self._slots.free.release()
        self._slots.on_change(-1)

    def finished(self, record: Record) -> None:
        self._slots.open.discard(self)
