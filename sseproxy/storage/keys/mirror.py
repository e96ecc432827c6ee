"""One process's copy of the stored keys, which a thread keeps fresh. No request waits for the store to know a key."""

import logging
import os
import threading
import time
import weakref
from pathlib import Path

from sseproxy.config.keys import Key
from sseproxy.storage.keys.store import KeyStore, KeyStoreError, StoredKey, store_beside
from sseproxy.storage.ledger.interface import RedisAddress

INTERVAL = 0.5  # seconds between looks at the store
MIN_INTERVAL = 0.05  # however many unknown keys are offered

log = logging.getLogger("sseproxy")


class Mirror:
    """Nothing is opened or started before `start`, and a forked process starts its own."""

    def __init__(self, ledger: Path | RedisAddress) -> None:
        self.by_name: dict[str, Key] = {}
        self.by_digest: dict[str, Key] = {}
        self.was_read = False
        self.error: str | None = None  # why the last look failed
        self._ledger = ledger
        self._revision: str | None = None
        self._looked_at = 0.0
        self._pid: int | None = None
        self._starting = threading.Lock()

    def start(self) -> None:
        if self._pid == os.getpid():
            return
        with self._starting:
            if self._pid == os.getpid():
                return
            self._store: KeyStore = store_beside(self._ledger)
            self._looking, self._stop = threading.Lock(), threading.Event()
            self._look()
            arguments = (weakref.ref(self), self._stop)
            self._thread = threading.Thread(target=_follow, args=arguments, name="sseproxy-keys", daemon=True)
            self._thread.start()
            self._pid = os.getpid()

    def hurry(self) -> None:
        """Look now, so that a key works as soon as it has been made."""
        if not self.error and time.monotonic() - self._looked_at > MIN_INTERVAL:
            self.refresh()

    def refresh(self) -> None:
        if self._looking.acquire(blocking=False):
            try:
                self._look()
            finally:
                self._looking.release()

    def close(self) -> None:
        with self._starting:
            if self._pid == os.getpid():
                self._pid = None
                self._stop.set()
                self._thread.join()
                self._store.close()

    def _look(self) -> None:
        try:
            if (revision := self._store.revision()) != self._revision:
                self._take(self._store.read())
                self._revision = revision
        except KeyStoreError as error:
            if not self.error:
                log.error("Stored keys cannot be read, so only those last read are let in: %s", error)
            self.error = str(error)
        else:
            if self.error:
                log.warning("Stored keys can be read again")
            self.was_read, self.error = True, None
        self._looked_at = time.monotonic()

    def _take(self, stored: dict[str, StoredKey]) -> None:
        if not stored:  # a revoked key stays in the store, so this is a deleted file or an emptied Redis
            raise KeyStoreError(f"{self._store} has lost its keys")
        self.by_name = {name: each.as_key(name) for name, each in stored.items()}
        self.by_digest = {each.digest: self.by_name[name] for name, each in stored.items()}


def _follow(reference: weakref.ref[Mirror], stop: threading.Event) -> None:
    """Holds no reference while it waits, so that it ends with a gateway that was dropped unclosed."""
    while not stop.wait(INTERVAL) and (mirror := reference()):
        mirror.refresh()
        del mirror
