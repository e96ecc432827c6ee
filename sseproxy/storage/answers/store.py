"""The store of kept answers. It reports an outage once, and removes what has expired."""

import logging
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from sseproxy.config.schema import Server
from sseproxy.core.errors import ConfigError
from sseproxy.storage.answers.backends import Backend, RedisBackend, SqliteBackend
from sseproxy.storage.answers.entries import Change, Entry, Found, State
from sseproxy.storage.location import RedisAddress, StoreError, UnusableStore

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
        with self._watched():
            return self._backend.read(name, after, count)

    def request(self, name: str) -> bytes | None:
        with self._watched():
            return self._backend.request(name)

    def mark_read(self, name: str) -> None:
        with self._watched():
            self._backend.mark_read(name)

    def apply(self, changes: Sequence[Change]) -> list[float | None]:
        """For each change, the seconds since its answer was last read, or None if another change came first."""
        with self._watched():
            results = self._backend.apply(changes, self.server.kept_answers_bytes)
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
        """Ends an answer over its writer's head, or deletes one. Returns None if it is gone."""
        while state == "deleted" or entry.state == "running":
            ended = replace(entry, state=state)
            if stored := self.swap(entry, replace(ended, chunks=0, log_bytes=0) if state == "deleted" else ended):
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

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            if not self._is_failing:
                self._is_failing = True
                log.warning("Answers cannot be kept or read, and their first clients still get them: %s", error)
            raise
