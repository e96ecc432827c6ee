"""Which targets failed lately, and when each is due again."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

FIRST_DELAY = 1.0
LONGEST_DELAY = 60.0
LONGEST_RETRY_AFTER = 3600.0
MAX_ENTRIES = 10_000  # clients choose model names, so the table needs a bound


class _Entry(NamedTuple):
    due: float = 0
    failed_at: float = 0
    delay: float = 0  # the last step of the growing delay


_HEALTHY = _Entry()


class Cooldowns:
    """Times are Unix times, so that other machines can share them."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._lock = threading.Lock()
        self.on_cool: Callable[[str, float], None] | None = None  # told each name and its due time

    def is_empty(self) -> bool:
        return not self._entries

    def due(self, name: str) -> float:
        return self._entries.get(name, _HEALTHY).due

    def failed(self, name: str, retry_after: float | None) -> None:
        now, (due, _, delay) = time.time(), self._entries.get(name, _HEALTHY)
        if due <= now:  # requests that were under way together count as one failure
            delay = min(delay * 2, LONGEST_DELAY)
        delay = delay or FIRST_DELAY
        due = max(due, now + (delay if retry_after is None else min(retry_after, LONGEST_RETRY_AFTER)))
        self._store(name, _Entry(due, now, delay))
        if self.on_cool:
            self.on_cool(name, due)

    def succeeded(self, name: str, seconds: float = 0) -> None:
        """An attempt that took `seconds` says nothing about a failure that came after it began."""
        with self._lock:
            if name in self._entries and self._entries[name].failed_at <= time.time() - seconds:
                del self._entries[name]

    def adopt(self, name: str, due: float) -> None:
        """Take over a cool-down that another process began."""
        if due > (entry := self._entries.get(name, _HEALTHY)).due:
            self._store(name, _Entry(due, time.time(), entry.delay))

    def _store(self, name: str, entry: _Entry) -> None:
        with self._lock:
            self._entries.pop(name, None)
            self._entries[name] = entry
            if len(self._entries) > MAX_ENTRIES:
                del self._entries[next(iter(self._entries))]
