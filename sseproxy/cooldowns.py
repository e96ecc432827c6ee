"""Which targets failed lately, and when each is due again."""

import threading
import time
from collections.abc import Callable

FIRST_DELAY = 1.0
LONGEST_DELAY = 60.0
LONGEST_RETRY_AFTER = 3600.0
MAX_ENTRIES = 10_000  # clients choose model names, so the table needs a bound


class Cooldowns:
    """Times are Unix times, so that other machines can share them."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[float, float]] = {}  # name -> (due, the next delay)
        self._lock = threading.Lock()
        self.on_cool: Callable[[str, float], None] | None = None  # told each name and its due time

    def due(self, name: str) -> float:
        return self._entries.get(name, (0.0,))[0]

    def cooling(self) -> dict[str, float]:
        now = time.time()
        with self._lock:
            return {name: due for name, (due, _) in self._entries.items() if due > now}

    def failed(self, name: str, retry_after: float | None) -> None:
        delay = self._next_delay(name)
        due = time.time() + (delay if retry_after is None else min(retry_after, LONGEST_RETRY_AFTER))
        self._store(name, due, min(delay * 2, LONGEST_DELAY))
        if self.on_cool:
            self.on_cool(name, due)

    def succeeded(self, name: str) -> None:
        with self._lock:
            self._entries.pop(name, None)

    def adopt(self, name: str, due: float) -> None:
        """Take over a cool-down that another process began."""
        if due > self.due(name):
            self._store(name, due, self._next_delay(name))

    def _next_delay(self, name: str) -> float:
        return self._entries.get(name, (0.0, FIRST_DELAY))[1]

    def _store(self, name: str, due: float, next_delay: float) -> None:
        with self._lock:
            self._entries.pop(name, None)
            self._entries[name] = (due, next_delay)
            if len(self._entries) > MAX_ENTRIES:
                del self._entries[next(iter(self._entries))]
