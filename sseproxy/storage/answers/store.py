"""The store of kept answers. It reports an outage once, and removes what has expired."""

import logging
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from sseproxy.config.schema import Server
from sseproxy.core.errors import ConfigError
from sseproxy.storage.answers.backends import Backend, RedisBackend, SqliteBackend
from sseproxy.storage.answers.entries import LEASE_SECONDS, Change, Entry, Found, State
from sseproxy.storage.location import RedisAddress, StoreError, UnusableStore

T = TypeVar("T")

log = logging.getLogger("sseproxy")


class AnswerStore:
    """Lies beside the stored responses. Any thread may call, and gets only `StoreError`."""

    def __init__(self, responses: Path | RedisAddress, server: Server) -> None:
        self.server = server
        self.location = responses.with_stem(f"{responses.stem}-answers") if isinstance(responses, Path) else responses
        self._backend: Backend = (
            SqliteBackend(self.location) if isinstance(self.location, Path) else RedisBackend(self.location)
        )
        self._is_failing = False
        self.tidied_at = time.monotonic()

    def read(self, name: str, after: int = 0, count: int = 0) -> Found | None:
        """The entry, with up to `count` of the chunks that follow chunk number `after`."""
        if self._is_unused():
            return None
        return self._ask(lambda: self._backend.read(name, after, count))

    def request(self, name: str) -> bytes | None:
        return self._ask(lambda: self._backend.request(name))

    def mark_read(self, name: str) -> None:
        self._ask(lambda: self._backend.mark_read(name))

    def apply(self, changes: Sequence[Change]) -> list[float | None]:
        """For each change, the seconds since its answer was last read, or None if another change came first."""
        results = self._ask(lambda: self._backend.apply(changes, self.server.kept_answers_bytes))
        if self._is_failing:
            self._is_failing = False
            log.warning("Answers are being kept again")
        return results

    def change(
        self, old: Entry | None, new: Entry, chunks: Sequence[bytes] = (), request: bytes | None = None
    ) -> Change:
        """Turns `old` into `new`. An answer that has ended needs its request no more."""
        if new.state != "running":
            new, request = replace(new, writer="", request_bytes=0), b""
        entry = replace(new, revision=secrets.token_hex(8))
        seconds = new.cache_seconds or self.server.kept_answers_seconds
        return Change(entry, old.revision if old else "", chunks, request, seconds)

    def swap(self, old: Entry | None, new: Entry, chunks: Sequence[bytes] = ()) -> Entry | None:
        """Returns the entry as it was stored, or None if the store no longer holds `old`."""
        change = self.change(old, new, chunks)
        return None if self.apply([change]) == [None] else change.entry

    def end(self, entry: Entry, state: State) -> Entry | None:
        """Stops an answer, whoever holds its lease, or deletes one. Returns None if it is gone."""
        while state == "deleted" or entry.state == "running":
            ended = replace(entry, state=state)
            if state == "deleted":
                ended = replace(ended, chunks=0, log_bytes=0)
            if stored := self.swap(entry, ended):
                return stored
            found = self.read(entry.name)
            if not found or found.entry.id != entry.id:
                return None
            entry = found.entry
        return entry

    def check(self) -> None:
        """Refuses a store that can never be used."""
        try:
            with closing(self._backend):
                if not self._is_unused():
                    self._backend.apply([], self.server.kept_answers_bytes)
        except UnusableStore as error:
            raise ConfigError(f"server.stored_responses: {error}") from None
        except StoreError:
            pass  # it may come back, and its first use reports it

    def tidy(self) -> None:
        """Each write removes what has expired. This is for a file that gets none; Redis expires keys by itself."""
        if isinstance(self.location, Path) and not self._is_unused():
            with suppress(StoreError):
                self.apply([])

    def close(self) -> None:
        self._backend.close()

    def _is_unused(self) -> bool:
        """A file is made only when there is something to keep."""
        return isinstance(self.location, Path) and not self.location.exists()

    def _ask(self, question: Callable[[], T]) -> T:
        try:
            return _again_after_pause(question)
        except StoreError as error:
            if not self._is_failing:
                self._is_failing = True
                log.warning("Answers cannot be kept or read, and their first clients still get them: %s", error)
            raise


def _again_after_pause(question: Callable[[], T]) -> T:
    """A process that wakes from a pause can find its time-out over, although the store has answered.

    Its writers would then give their clients more of answers that others have taken over. No change is made twice.
    """
    began = time.monotonic()
    try:
        return question()
    except StoreError:
        if time.monotonic() - began < LEASE_SECONDS:  # a store's own time-outs are shorter
            raise
    return question()
