"""Where the commands look for the configuration."""

import os
from pathlib import Path

import click

DEFAULT_FILE = "sseproxy.toml"

config_option = click.option(
    "--config", "path", metavar="FILE", help=f"By default $SSEPROXY_CONFIG, then ./{DEFAULT_FILE}."
)


def config_path(given: str | None) -> str | None:
    return given or os.environ.get("SSEPROXY_CONFIG") or (DEFAULT_FILE if Path(DEFAULT_FILE).exists() else None)
