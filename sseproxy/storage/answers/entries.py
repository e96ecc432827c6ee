"""What is stored about a kept answer. Every later release must read this; see docs/kept-answers.md."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Literal, NamedTuple

from msgspec import Struct

from sseproxy.core.jsontext import dumps

VERSION = 1  # of the stored format
LEASE_SECONDS = 5.0  # a writer that is silent for longer has lost its answer
ENTRY_BYTES, CHUNK_BYTES = 1000, 50  # what a store spends on each, roughly

State = Literal["running", "whole", "failed", "lost", "unread", "cancelled", "deleted"]


class Entry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """It holds no prompt and no answer. Each change to it or to its log gives it a new revision."""

    name: str  # from `name_of`
    id: str  # of the request that began the answer
    owner: str
    format: str
    model: str
    created: int
    stream: bool = False
    array: bool = False
    background: bool = False
    fingerprint: str = ""  # of the request as it arrived
    cache_seconds: float = 0

    revision: str = ""
    state: State = "running"
    writer: str = ""  # the id of the request that holds the lease
    is_starting: bool = False  # its request has yet to pass the hook, and so cannot be taken over
    takeovers_left: int = 0
    status: int | None = None  # it and the headers come with the first chunk
    headers: dict[str, str] = {}
    error: tuple[int, str] | None = None  # of an answer that failed
    chunks: int = 0  # they are numbered from 1, and each holds whole events
    log_bytes: int = 0
    request_bytes: int = 0

    @property
    def is_stored(self) -> bool:
        return bool(self.revision)

    @property
    def is_usable(self) -> bool:
        """It is whole, or may become so."""
        return self.state in ("running", "whole")

    @property
    def has_ending(self) -> bool:
        """Its log has one. In the other states that are over, each reader writes an error ending itself."""
        return self.state in ("whole", "failed")

    @property
    def size(self) -> int:
        return ENTRY_BYTES + self.chunks * CHUNK_BYTES + self.log_bytes + self.request_bytes


class Change(NamedTuple):
    """It is made whole or not at all, and only if the stored revision is `expected` ("" for no entry)."""

    entry: Entry
    expected: str
    chunks: Sequence[bytes]  # the last ones of the log
    request: bytes | None  # None leaves it as it is, and b"" removes it
    seconds: float  # until the answer expires

    @property
    def earlier_chunks(self) -> int:
        """With none, the log begins anew."""
        return self.entry.chunks - len(self.chunks)

    @property
    def lifetime(self) -> float:
        """An answer that is running must outlast the wait for a take-over."""
        return min(self.seconds, 1e9) + (2 * LEASE_SECONDS if self.entry.state == "running" else 0)


class Found(NamedTuple):
    entry: Entry
    idle: float  # seconds since the last change, by the store's clock
    chunks: list[bytes]

    @property
    def has_lapsed(self) -> bool:
        return self.entry.state == "running" and (not self.entry.writer or self.idle > LEASE_SECONDS)


def name_of(owner: str | None, kind: str, text: str) -> str:
    """A digest, so that no owner can spell another's name, and no user's text becomes a store's key."""
    return sha256(dumps([owner, kind, text])).hexdigest()[:32]
