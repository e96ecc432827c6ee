"""The ledger's interface, and the choice between a SQLite file, Redis and memory."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from sseproxy.config.schema import DEFAULT_LEDGER, Server
from sseproxy.core.errors import ConfigError

if TYPE_CHECKING:
    from sseproxy.storage.ledger.rows import Entry, Row
    from sseproxy.storage.ledger.search import IndexUpdate
    from sseproxy.storage.ledger.totals import Cutoffs, Meter, Series, Totals

VERSION = 2  # of the stored format
TIMEOUT = 2.0  # seconds to wait for a locked file or a silent server
MINUTE = 60.0
HOLD_SECONDS = 30.0  # a hold that is not renewed lapses, so a killed worker blocks no budget for long
NEWEST = 2**63 - 1  # a position after every row's
MAX_PROBES = 20_000  # index entries that one call looks at
PRUNE_ROWS = 1000  # at a time, so that no request waits long for the ledger

_REDIS_URL = re.compile(r"rediss?://([\w.-]+@)?([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/\d*)?", re.ASCII)


class LedgerError(Exception):
    """The ledger cannot be used at the moment. The message says where it is and why."""


class WrongLedger(LedgerError):
    """Waiting will not help: it is missing, something else, or of a newer format."""


class Claim(NamedTuple):
    """One process's request to hold part of a budget."""

    meter: Meter
    room: float  # what is spent, and what other processes hold, must stay under this
    hold: float  # all that this process will then hold


class Admission(NamedTuple):
    wait: float  # seconds until the last minute has room; 0 if it has, or if a meter is used up
    standing: list[tuple[float, float]]  # for each meter: what is spent, and what other processes hold


class Ledger(Protocol):
    """For one thread at a time. Each method connects if it has to, and raises only `LedgerError`."""

    def append(self, rows: Sequence[Row], holds: Sequence[tuple[Meter, float]] = ()) -> None:
        """Store the rows with their totals, and set this writer's holds. After a failure, pass the same rows again."""

    def reserve(self, claims: Sequence[Claim]) -> bool:
        """Set this writer's holds if every claim has room, and otherwise none."""

    def admit(self, key: str, per_minute: int | None, rooms: Sequence[tuple[Meter, float]] = ()) -> Admission:
        """Count a request, unless the last minute is full or what is spent on some meter has reached its room."""

    def balances(self, meters: Sequence[Meter]) -> dict[Meter, float]:
        """What is spent on each meter, in one query."""

    def totals(self, series: Series, by: Sequence[str], since: str, until: str) -> dict[tuple[str, ...], Totals]:
        """Sums over the periods from `since` to `until` inclusive, grouped by some of the series' labels."""

    def recent(self, count: int) -> list[Row]: ...

    def entries(self, count: int, after: int = 0, before: int = NEWEST, *, oldest_first: bool = False) -> list[Entry]:
        """The newest or oldest rows between two positions. A later row has a higher position."""

    def marked(self, marks: Sequence[int], count: int, before: int) -> tuple[list[Entry], int | None]:
        """The newest indexed rows that have all these marks, and the position to go on from if there may be more."""

    def indexed_to(self) -> int:
        """The position of the last row that the index covers."""

    def index(self, update: IndexUpdate) -> bool:
        """Apply all of it, or nothing and return False if another writer has come first."""

    def note(self, name: str) -> str | None:
        """A short text that all workers share."""

    def amend(self, name: str, old: str | None, new: str) -> bool:
        """Replace a note, unless another writer has changed it from `old`."""

    def swap_cooldowns(self, ours: Mapping[str, float]) -> dict[str, float]:
        """Share these due times, and return all that other machines can see."""

    def prune(self, cutoffs: Cutoffs) -> bool:
        """Remove what is older. False if there is more to remove."""

    def close(self) -> None: ...


class RedisAddress(NamedTuple):
    url: str
    password: str | None

    def __repr__(self) -> str:
        return self.url


Location = Path | RedisAddress | None  # None is this process's memory


def locate(server: Server, folder: Path, secrets: Mapping[str, str]) -> Location:
    setting = False if server.ledger is None else server.ledger
    if isinstance(setting, bool):
        return folder / DEFAULT_LEDGER if setting else None
    if not setting or "\0" in setting:
        raise ConfigError("server.ledger: write a file's path, a redis:// address or false")
    if "://" not in setting:
        return folder / Path(setting).expanduser()
    if not _REDIS_URL.fullmatch(setting):  # not repeated, since it may hold a password
        raise ConfigError(
            "server.ledger: write redis[s]://[user@]host[:port][/db], and name the password's variable"
            " in ledger_password_env"
        )
    if not find_spec("redis"):
        raise ConfigError("server.ledger: Redis needs a further package; run pip install 'sseproxy[redis]'")
    return RedisAddress(setting, secrets.get(server.ledger_password_env or ""))


def ledger_at(location: Location, *, create: bool = True) -> Ledger:
    if isinstance(location, RedisAddress):
        from sseproxy.storage.ledger.redis import RedisLedger

        return RedisLedger(location)
    from sseproxy.storage.ledger.sqlite import SqliteLedger

    return SqliteLedger(location, create=create)


def check_version(location: Location, found: int) -> None:
    if found > VERSION:
        raise WrongLedger(f"{location} has format {found}, and this release reads {VERSION}; upgrade sseproxy")
