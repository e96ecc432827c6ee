"""Where a store is, and the errors that every store raises."""

import os
import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from sseproxy.config.schema import DEFAULT_LEDGER, Server
from sseproxy.core.errors import ConfigError, needs_extra

_REDIS_URL = re.compile(r"rediss?://([\w.-]+@)?([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/\d*)?", re.ASCII)


class StoreError(Exception):
    """A store cannot be used at the moment. The message says where it is and why."""


class UnusableStore(StoreError):
    """Waiting will not help: the store is something else, is of a newer format, or refuses the login."""


class MissingStore(UnusableStore):
    """A reader found no file, or an empty one."""


class RedisAddress(NamedTuple):
    url: str
    password: str | None
    ca_file: str | None = None  # private authorities for rediss://, beside the usual ones

    def __repr__(self) -> str:
        return self.url


Location = Path | RedisAddress | None  # None is this process's memory


def locate(server: Server, folder: Path, secrets: Mapping[str, str]) -> Location:
    """The ledger's location. The other stores are beside it unless a setting moves them."""
    return locate_setting("ledger", server.ledger, server, folder, secrets)


def locate_setting(
    name: str, setting: str | bool | None, server: Server, folder: Path, secrets: Mapping[str, str]
) -> Location:
    """Reads the setting of this name under [server]."""
    if not isinstance(setting, str):
        return folder / DEFAULT_LEDGER if setting else None
    if not setting or "\0" in setting:
        raise ConfigError(f"server.{name}: write a file's path, a redis:// address or false")
    if "://" not in setting:
        return folder / os.path.expanduser(setting)  # noqa: PTH111 (Path raises for an unknown user)
    if not _REDIS_URL.fullmatch(setting):  # the error does not repeat it, since it may hold a password
        raise ConfigError(
            f"server.{name}: write redis[s]://[user@]host[:port][/db], and name the password's variable"
            " in ledger_password_env"
        )
    if not find_spec("redis"):
        raise ConfigError(f"server.{name}: Redis {needs_extra('redis')}")
    ca_file = str(folder / server.ca_file) if server.ca_file and setting.startswith("rediss:") else None
    return RedisAddress(setting, secrets.get(server.ledger_password_env or ""), ca_file)


def check_version(location: Location, found: int, newest: int) -> None:
    if found > newest:
        raise UnusableStore(f"{location} has format {found}, and this release reads {newest}; upgrade sseproxy")
