"""How the commands find the configuration and the ledger."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

DEFAULT_FILE = "sseproxy.toml"
APP_CONFIG = "sseproxy.config"  # `flask sseproxy` leaves its app's configuration in click's context

config_option = click.option(
    "--config", "path", metavar="FILE", help=f"By default $SSEPROXY_CONFIG, then ./{DEFAULT_FILE}."
)


def config_path(given: str | None) -> str | None:
    from sseproxy.config.loading import path_from_variable

    return given or path_from_variable() or (DEFAULT_FILE if Path(DEFAULT_FILE).exists() else None)


if TYPE_CHECKING:
    from sseproxy.config import Config
    from sseproxy.storage.ledger.interface import Ledger
    from sseproxy.storage.location import Location

ledger_config_option = click.option("--config", metavar="FILE", help="Read the ledger that this file names.")
ledger_option = click.option("--ledger", metavar="FILE|URL", help="Read this ledger instead.")


def app_config(given: str | None) -> "Config | None":
    """That of the Flask app which runs the command, unless the command names a file."""
    context = click.get_current_context(silent=True)
    return context.meta.get(APP_CONFIG) if context and not given else None


@contextmanager
def reading(config: str | None, ledger: str | None) -> Iterator["Ledger"]:
    from sseproxy.core.errors import ConfigError
    from sseproxy.storage.ledger.store import open_ledger
    from sseproxy.storage.location import StoreError

    try:
        with closing(open_ledger(locate_ledger(config, ledger), create=False)) as source:
            yield source
    except (ConfigError, StoreError) as error:
        raise click.ClickException(str(error)) from None


def locate_ledger(config: str | None, ledger: str | None) -> "Location":
    """Reads `[server]` alone, so that a report needs no provider's key."""
    from msgspec.structs import replace

    from sseproxy.config import read_toml
    from sseproxy.config.loading import path_from_variable
    from sseproxy.config.schema import Server
    from sseproxy.config.tables import typed, variables
    from sseproxy.core.errors import ConfigError
    from sseproxy.storage.location import locate

    if (app := app_config(config)) and ledger is None:
        if (location := locate(app.server, app.folder, app.secrets)) is None:
            raise ConfigError("SSEPROXY: server.ledger is false, so nothing is recorded")
        return location
    config = config or (path_from_variable() if ledger else config_path(None))
    folder = Path(config).absolute().parent if config else Path.cwd()
    try:
        server = typed(read_toml(config).get("server", {}), Server, "server") if config else Server()
        secrets = variables(server, folder, os.environ) if server.ledger_password_env else {}
    except ConfigError as error:
        raise ConfigError(f"{config}: {error}") from None
    if ledger is not None:
        server, folder = replace(server, ledger=ledger), Path.cwd()
    location = locate(server.as_program(), folder, secrets)
    if location is None:
        raise ConfigError(f"{config}: server.ledger is false, so nothing is recorded")
    return location
