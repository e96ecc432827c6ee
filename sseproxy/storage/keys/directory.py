"""All client keys and teams of one configuration: those in its tables, and a fresh copy of the stored ones."""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

from sseproxy.config import Config
from sseproxy.config.keys import Key
from sseproxy.config.schema import Team
from sseproxy.core.errors import CallerError, GatewayError
from sseproxy.core.forks import PerProcess
from sseproxy.storage.keys.store import PREFIX, Contents, KeysMarker, digest_of, open_key_store
from sseproxy.storage.location import Location, RedisAddress, StoreError, locate

INTERVAL = 0.5  # seconds between looks at the store
MIN_INTERVAL = 0.05  # however many unknown keys are offered

log = logging.getLogger("sseproxy")


class Directory:
    """A name in the configuration hides a stored one. A look-up takes the same time with any number of keys."""

    def __init__(self, config: Config, before: Directory | None = None) -> None:
        """`before` is the directory that a reload replaces."""
        self._by_name = {name: Key(name, settings) for name, settings in config.keys.items()}
        self._by_digest = {digest_of(config.secrets[key.settings.key_env]): key for key in self._by_name.values()}
        self._teams = config.teams
        self._no_auth = config.server.no_auth
        self._needed: bool = bool(config.keys or (before and before._needed and not self._no_auth))
        ledger = locate(config.server, config.folder, config.secrets)
        self._stored: KeyCache | None = before._stored if before else None
        self.location: Location = before.location if before else ledger  # a reload does not move the store
        if ledger and not before:
            self._stored = KeyCache(ledger, config.folder)

    @property
    def needed(self) -> bool:
        """A store that was never read may hold keys."""
        if not (stored := self.start()):
            return self._needed
        may_hold_keys = not stored.was_read and not self._no_auth
        return self._needed or stored.has_had_keys or may_hold_keys

    @property
    def unread(self) -> bool:
        return bool(self._stored and not self._stored.was_read)

    @property
    def error(self) -> str | None:
        """Why the stored keys cannot be read at the moment."""
        return self._stored.error if self._stored else None

    def start(self) -> KeyCache | None:
        if self._stored:
            self._stored.start()
        return self._stored

    def find(self, offered: Sequence[str]) -> Key | None:
        """Only hashes are compared, so the time that this takes tells nothing about a key."""
        digests = [digest_of(each) for each in offered]
        stored = self.start()
        key = self._first(digests)
        if not key and stored and any(each.startswith(PREFIX) for each in offered):
            stored.refresh_early()
            return self._first(digests)
        return key

    def named(self, name: str) -> Key | None:
        return self._by_name.get(name) or (self._stored.by_name.get(name) if self._stored else None)

    def listed(self) -> list[Key]:
        stored = self.start()
        by_name = (stored.by_name if stored else {}) | self._by_name
        return [by_name[name] for name in sorted(by_name)]

    def teams(self) -> dict[str, Team]:
        stored = self.start()
        return (stored.teams if stored else {}) | self._teams

    def limits_of_team(self, name: str) -> Team:
        """Refuses a team that is not defined, so that neither a slip nor a lost store lifts a budget."""
        if team := self._teams.get(name):
            return team
        if stored := self.start():
            if name not in stored.teams:
                stored.refresh_early()
            if team := stored.teams.get(name):
                return team
            if not stored.was_read:
                message = "The gateway cannot read its stored teams. Its log has the cause."
                raise GatewayError(503, message, retry_after=1)
        raise CallerError(403, f"The team {name!r} is not defined. An admin can add it, also with no limits.")

    def refresh(self) -> None:
        """After this process has changed the store, so that its next request sees that."""
        if self._stored:
            self._stored.refresh(wait=True)

    def close(self) -> None:
        if self._stored:
            self._stored.close()

    def _first(self, digests: list[str]) -> Key | None:
        for digest in digests:
            if key := self._by_digest.get(digest):
                return key
            if self._stored and (key := self._stored.by_digest.get(digest)) and key.name not in self._by_name:
                return key
        return None


class KeyCache:
    """A copy of the stored keys, which a thread keeps fresh, so that no request waits for the store to know a key.

    Nothing is opened or started before `start`, and a forked process starts its own thread.
    """

    def __init__(self, ledger: Path | RedisAddress, config_folder: Path) -> None:
        self.by_name: dict[str, Key] = {}
        self.by_digest: dict[str, Key] = {}
        self.teams: dict[str, Team] = {}
        self.was_read = False
        self.has_had_keys = False
        self.error: str | None = None  # why the last look failed
        self._store = open_key_store(ledger)
        self._marker = KeysMarker(ledger, config_folder)
        self._revision: str | None = None
        self._looked_at = 0.0
        self._is_closed = False
        self._looking = PerProcess(threading.Lock)
        self._stop = PerProcess(threading.Event)
        self._thread = PerProcess(self._start_thread)

    def start(self) -> None:
        if not self._is_closed:
            self._thread.get()
        elif time.monotonic() - self._looked_at > INTERVAL:  # a late request must not get in with a revoked key
            self.refresh()
            self._store.close()

    def refresh_early(self) -> None:
        """Looks now, so that a key works as soon as it has been made."""
        if not self.error and time.monotonic() - self._looked_at > MIN_INTERVAL:
            self.refresh()

    def refresh(self, *, wait: bool = False) -> None:
        looking = self._looking.get()
        if looking.acquire(blocking=wait):
            try:
                self._look()
            finally:
                looking.release()

    def close(self) -> None:
        self._is_closed = True
        self._stop.get().set()
        if thread := self._thread.pop():
            thread.join()
        self._store.close()

    def _start_thread(self) -> threading.Thread:
        self._look()
        arguments = (weakref.ref(self), self._stop.get())
        thread = threading.Thread(target=_keep_fresh, args=arguments, name="sseproxy-keys", daemon=True)
        thread.start()
        return thread

    def _look(self) -> None:
        self.has_had_keys = self.has_had_keys or bool(self._marker.find())
        try:
            revision = self._store.revision()
            if revision != self._revision or (self.has_had_keys and not self.by_name):
                self._take(self._store.read())
                self._revision = revision
        except StoreError as error:
            if not self.error:
                log.error("Stored keys cannot be read, so only those last read are let in: %s", error)
            self.error = str(error)
        else:
            if self.error:
                log.warning("Stored keys can be read again")
            self.was_read, self.error = True, None
        self._looked_at = time.monotonic()

    def _take(self, stored: Contents) -> None:
        if self.has_had_keys and not stored.keys:  # a revoked key stays, so the file was deleted or Redis emptied
            way_out = f"to do without keys, delete {self._marker.find() or 'the store'} and restart"
            raise StoreError(f"{self._store} has lost its keys; restore them or add new ones, or, {way_out}")
        if stored.keys:
            self.has_had_keys = True
            self._marker.set()
        self.teams = stored.teams
        self.by_name = {name: each.as_key(name) for name, each in stored.keys.items()}
        self.by_digest = {digest: key for name, each in stored.keys.items() for digest, key in each.by_digest(name)}


def _keep_fresh(reference: weakref.ref[KeyCache], stop: threading.Event) -> None:
    """Holds no reference while it waits, so that it ends with a gateway that was dropped unclosed."""
    while not stop.wait(INTERVAL) and (cache := reference()):
        cache.refresh()
        del cache
