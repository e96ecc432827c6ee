"""A forked process must not share its parent's connections, and has none of its threads."""

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Holds one value for each process, made on first use.

    A child keeps its parent's value untouched, since closing an inherited connection would break it for the parent.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}
        self._locks: dict[int, threading.RLock] = {}  # a fork may copy a lock that is held

    def get(self) -> T:
        pid = os.getpid()
        if pid not in self._values:
            with self._locks.setdefault(pid, threading.RLock()):
                if pid not in self._values:
                    self._values[pid] = self._make()
        return self._values[pid]

    def peek(self) -> T | None:
        """This process's value, if it has been made."""
        return self._values.get(os.getpid())

    def pop(self) -> T | None:
        return self._values.pop(os.getpid(), None)
