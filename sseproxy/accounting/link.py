"""A process's one connection to its ledger, and whether that works."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import TypeVar

from sseproxy.storage.ledger.interface import Ledger, LedgerError, Location, ledger_at

T = TypeVar("T")

log = logging.getLogger("sseproxy")


class Link:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.problem: str | None = None  # while set, requests leave the ledger alone and the journal retries it
        self._ledger = ledger_at(location)
        self._using = threading.Lock()
        if location and hasattr(os, "register_at_fork"):  # SQLite's locks break if a connection is inherited
            release = self._using.release
            os.register_at_fork(before=self._before_fork, after_in_parent=release, after_in_child=release)

    @contextmanager
    def use(self) -> Iterator[Ledger]:
        """Requests wait for this connection, so it is only for short work."""
        with self._using:
            try:
                yield self._ledger
            except LedgerError as error:
                if str(error) != self.problem:
                    log.error("The ledger is failing; requests go on and their rows wait in memory: %s", error)
                self.problem = str(error)
                self._ledger.close()
                raise

    def ask(self, question: Callable[[Ledger], T]) -> T | None:
        """None while the ledger is failing."""
        if not self.problem:
            with suppress(LedgerError), self.use() as ledger:
                if not self.problem:  # it may have failed while this thread waited
                    return question(ledger)
        return None

    def reader(self) -> AbstractContextManager[Ledger]:
        """A connection of its own, so that a long report holds up no request. Memory has only the one."""
        return closing(ledger_at(self.location, create=False)) if self.location else self.use()

    def disconnect(self) -> None:
        with self._using:
            self._ledger.close()

    def _before_fork(self) -> None:
        self._using.acquire()
        self._ledger.close()
