"""Takes things to a receiver that may be slow or gone, without ever making the sender wait."""

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

T = TypeVar("T")
BATCH = 256
EXIT_WAIT = 1.5  # seconds by which the spools may hold up the end of the process

_spools: "WeakSet[Spool[Any]]" = WeakSet()
_exit_deadline = 0.0


class Spool(Generic[T]):
    """Its thread runs only while there is work. `put` waits for no lock, so a signal handler may call it."""

    def __init__(self, deliver: Callable[[list[T]], None], *, limit: int, pause: float) -> None:
        self._deliver, self._limit, self._pause = deliver, limit, pause
        self.start_afresh()
        _spools.add(self)

    def put(self, item: T) -> bool:
        """False if `limit` items are waiting already, and this one was dropped."""
        if has_room := len(self._items) < self._limit:
            self._items.append(item)
        self._wake()
        if _exit_deadline:  # from a later exit hook, after which the thread would not live to deliver it
            self.drain(_exit_deadline)
        return has_room

    def drain(self, deadline: float) -> None:
        """Wait for all to be delivered, until `deadline` on the monotonic clock."""
        while self._items and time.monotonic() < deadline:
            self._wake()
            time.sleep(0.005)

    def start_afresh(self) -> None:
        self._items: deque[T] = deque()
        self._running = threading.Lock()

    def _wake(self) -> None:
        if self._items and self._running.acquire(blocking=False):
            try:
                threading.Thread(target=self._run, name="sseproxy-spool", daemon=True).start()
            except RuntimeError:  # out of threads; the next item tries again
                self._running.release()

    def _run(self) -> None:
        try:
            while self._items:
                # Items leave the queue only once they are delivered, which is what `drain` waits for.
                batch = [self._items[index] for index in range(min(len(self._items), BATCH))]
                try:
                    self._deliver(batch)
                finally:
                    for _ in batch:
                        self._items.popleft()
                if len(self._items) < BATCH:
                    time.sleep(self._pause)
        finally:
            self._running.release()
        self._wake()  # for an item that came just before the release


@atexit.register
def _drain_all() -> None:
    global _exit_deadline
    _exit_deadline = time.monotonic() + EXIT_WAIT
    for spool in list(_spools):
        spool.drain(_exit_deadline)


def _after_fork() -> None:
    """The parent delivers what it had queued, and its thread is not in this process."""
    for spool in _spools:
        spool.start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
