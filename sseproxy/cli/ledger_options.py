"""How the commands that read the ledger find it."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from sseproxy.ops.ledger.interface import Ledger, Location

config_option = click.option(
    "--config", metavar="FILE", envvar="SSEPROXY_CONFIG", help="Read the ledger that this file names."
)
ledger_option = click.option("--ledger", metavar="FILE|URL", help="Read this ledger instead.")


@contextmanager
def reading(config: str | None, ledger: str | None) -> Iterator["Ledger"]:
    from sseproxy.core.errors import ConfigError
    from sseproxy.ops.ledger.interface import LedgerError, ledger_at

    try:
        with closing(ledger_at(locate_ledger(config, ledger), create=False)) as source:
            yield source
    except (ConfigError, LedgerError) as error:
        raise click.ClickException(str(error)) from None


def locate_ledger(config: str | None, ledger: str | None) -> "Location":
    """Reads `[server]` alone, so that a report needs no provider's key."""
    from msgspec.structs import replace

    from sseproxy.config import read_toml
    from sseproxy.config.schema import Server
    from sseproxy.config.tables import typed
    from sseproxy.core.errors import ConfigError
    from sseproxy.ops.ledger.interface import locate

    if config is None and ledger is None and Path("sseproxy.toml").exists():
        config = "sseproxy.toml"
    try:
        server = typed(read_toml(config).get("server", {}), Server, "server") if config else Server()
    except ConfigError as error:
        raise ConfigError(f"{config}: {error}") from None
    folder = Path(config).absolute().parent if config and ledger is None else Path.cwd()
    if ledger is not None:
        server = replace(server, ledger=ledger)
    secrets = {name: value.strip() for name, value in os.environ.items()}
    location = locate(server, folder, secrets, standalone=True)
    if location is None:
        raise ConfigError(f"{config}: server.ledger is false, so nothing is recorded")
    return location
