"""A bounded queue whose own thread delivers to a receiver that may be slow or gone. The sender never waits."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from sseproxy.core.forks import PerProcess

T = TypeVar("T")
BATCH = 256
EXIT_WAIT = 1.5  # seconds by which the spools may hold up the end of the process

_spools: "WeakSet[Spool[Any]]" = WeakSet()
_exit_deadline = 0.0


class _Queue(Generic[T]):
    def __init__(self) -> None:
        self.items: deque[T] = deque()
        self.has_thread = threading.Lock()


class Spool(Generic[T]):
    """Its thread runs only while there is work. A forked child starts empty, since the parent delivers its own."""

    def __init__(
        self, deliver: Callable[[list[T]], None], *, limit: int, pause: float, thread_name: str = "sseproxy-spool"
    ) -> None:
        self._deliver, self._limit, self._pause, self._thread_name = deliver, limit, pause, thread_name
        self._queue: PerProcess[_Queue[T]] = PerProcess(_Queue)
        _spools.add(self)

    def put(self, item: T) -> bool:
        """Returns False if `limit` items are waiting already, and this one was dropped."""
        queue = self._queue.get()
        if has_room := len(queue.items) < self._limit:
            queue.items.append(item)
        self._wake(queue)
        if _exit_deadline:  # a later exit hook is calling, and the thread would not live to deliver the item
            self.drain(_exit_deadline)
        return has_room

    def drain(self, deadline: float) -> None:
        """Waits for all items to be delivered, until `deadline` on the monotonic clock."""
        queue = self._queue.get()
        while queue.items and time.monotonic() < deadline:
            self._wake(queue)
            time.sleep(0.005)

    def _wake(self, queue: _Queue[T]) -> None:
        if queue.items and queue.has_thread.acquire(blocking=False):
            try:
                threading.Thread(target=self._run, args=(queue,), name=self._thread_name, daemon=True).start()
            except RuntimeError:  # the system is out of threads, and the next item tries again
                queue.has_thread.release()

    def _run(self, queue: _Queue[T]) -> None:
        items = queue.items
        try:
            while items:
                # Items leave the queue only once they are delivered, which is what `drain` waits for.
                batch = [items[index] for index in range(min(len(items), BATCH))]
                try:
                    self._deliver(batch)
                finally:
                    for _ in batch:
                        items.popleft()
                if len(items) < BATCH:
                    time.sleep(self._pause)
        finally:
            queue.has_thread.release()
        self._wake(queue)  # an item may have come just before the release


@atexit.register
def _drain_all() -> None:
    global _exit_deadline
    _exit_deadline = time.monotonic() + EXIT_WAIT
    for spool in list(_spools):
        spool.drain(_exit_deadline)
