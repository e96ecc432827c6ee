"""All client keys of one configuration: those under [keys], and the stored ones."""

from __future__ import annotations

from collections.abc import Sequence

from sseproxy.config import Config
from sseproxy.config.keys import Key
from sseproxy.storage.keys.mirror import Mirror
from sseproxy.storage.keys.store import PREFIX, digest_of
from sseproxy.storage.ledger.interface import locate


class Directory:
    """A name under [keys] hides a stored key of that name. A look-up takes the same time with any number of keys."""

    def __init__(self, config: Config, before: Directory | None = None) -> None:
        """`before` is the directory that a reload replaces."""
        self._by_name = {name: Key(name, settings) for name, settings in config.keys.items()}
        self._by_digest = {digest_of(config.secrets[key.settings.key_env]): key for key in self._by_name.values()}
        self._no_auth = config.server.no_auth
        self._needed: bool = bool(config.keys or (before and before._needed and not self._no_auth))
        ledger = locate(config.server, config.folder, config.secrets)
        self._stored: Mirror | None = before._stored if before else Mirror(ledger) if ledger else None

    @property
    def needed(self) -> bool:
        """A store that was never read may hold keys."""
        stored = self.start()
        return self._needed or bool(stored and (stored.by_name or not (stored.was_read or self._no_auth)))

    @property
    def unread(self) -> bool:
        return bool(self._stored and not self._stored.was_read)

    @property
    def error(self) -> str | None:
        """Why the stored keys cannot be read at the moment."""
        return self._stored.error if self._stored else None

    def start(self) -> Mirror | None:
        if self._stored:
            self._stored.start()
        return self._stored

    def find(self, offered: Sequence[str]) -> Key | None:
        """Only hashes are compared, so the time that this takes tells nothing about a key."""
        digests = [digest_of(each) for each in offered]
        stored = self.start()
        if (key := self._first(digests)) is None and stored and any(each.startswith(PREFIX) for each in offered):
            stored.hurry()
            return self._first(digests)
        return key

    def named(self, name: str) -> Key | None:
        return self._by_name.get(name) or (self._stored.by_name.get(name) if self._stored else None)

    def listed(self) -> list[Key]:
        stored = self.start()
        return [key for _, key in sorted(((stored.by_name if stored else {}) | self._by_name).items())]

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
