"""How the commands find the configuration."""

from pathlib import Path

import click

from sseproxy.config import Config
from sseproxy.config.loading import path_from_variable

DEFAULT_FILE = "sseproxy.toml"
APP_CONFIG = "sseproxy.config"  # `flask sseproxy` leaves its app's configuration in click's context

config_option = click.option(
    "--config", "path", metavar="FILE", help=f"By default $SSEPROXY_CONFIG, then ./{DEFAULT_FILE}."
)


def config_path(given: str | None) -> str | None:
    return given or path_from_variable() or (DEFAULT_FILE if Path(DEFAULT_FILE).exists() else None)


def app_config(given: str | None) -> Config | None:
    """Returns the configuration of the Flask app that runs the command, unless the command names a file."""
    return None if given else click.get_current_context().meta.get(APP_CONFIG)
