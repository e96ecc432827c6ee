"""What SQLite and Redis each provide: nodes, and names that keep them alive."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from sseproxy.config import Config
from sseproxy.core.errors import ConfigError
from sseproxy.storage.ledger.interface import Location, RedisAddress, WrongLedger, locate
from sseproxy.storage.responses.nodes import Node

VERSION = 1  # of the stored format
DEFAULT_FILE = "responses.db"
PRUNE_NAMES = 200  # at a time, so that no answer waits long


class Shelf(Protocol):
    """A node lasts as long as a name or another node refers to it. Any thread may call. It fails as a ledger does."""

    def put(self, names: Mapping[str, str], nodes: Mapping[str, Node], now: float) -> None:
        """Point each name at a node, all or none. `nodes` has every node below them, each after its children."""

    def named(self, names: Sequence[str], since: float) -> dict[str, Node]:
        """The node of each name that was put at `since` or later."""

    def nodes(self, digests: Sequence[str]) -> dict[str, Node]: ...

    def remove(self, names: Sequence[str]) -> None: ...

    def prune(self, since: float, max_bytes: int) -> bool:
        """Remove older names, and then the oldest until the rest fits. False if older ones are left."""

    def close(self) -> None: ...


def shelf_location(config: Config) -> Location:
    """None if nothing is to be kept."""
    server, setting = config.server, config.server.stored_responses
    if isinstance(setting, str):
        try:
            return locate(replace(server, ledger=setting), config.folder, config.secrets)
        except ConfigError as error:
            raise ConfigError(str(error).replace("server.ledger:", "server.stored_responses:")) from None
    if not setting:
        return None
    ledger = locate(server, config.folder, config.secrets)
    if isinstance(ledger, Path):
        return ledger.with_name(DEFAULT_FILE if ledger.name != DEFAULT_FILE else f"stored-{DEFAULT_FILE}")
    return ledger or config.folder / DEFAULT_FILE


def shelf_at(location: Path | RedisAddress) -> Shelf:
    if isinstance(location, RedisAddress):
        from sseproxy.storage.responses.redis import RedisShelf

        return RedisShelf(location)
    from sseproxy.storage.responses.sqlite import SqliteShelf

    return SqliteShelf(location)


def check_version(location: Location, found: int) -> None:
    if found > VERSION:
        raise WrongLedger(f"{location} has format {found}, and this release reads {VERSION}; upgrade sseproxy")
