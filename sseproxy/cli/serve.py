"""`sseproxy serve`."""

import dataclasses
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from sseproxy.config import Config
from sseproxy.config.presets import presets
from sseproxy.core.errors import ConfigError
from sseproxy.core.jsontext import present
from sseproxy.formats.registry import FORMATS

if TYPE_CHECKING:
    from sseproxy.web.standalone import Standalone

DEFAULT_FILE = "sseproxy.toml"
BACKLOG = 2048  # with the default of 128, a burst of clients waits for retransmissions


@click.command()
@click.option("--config", "path", metavar="FILE", help=f"By default $SSEPROXY_CONFIG, then ./{DEFAULT_FILE}.")
@click.option(
    "--provider", type=click.Choice(list(presets())), metavar="NAME", help=f"A preset: {', '.join(presets())}."
)
@click.option("--upstream", metavar="URL", help="A provider's base URL, as its SDK takes it.")
@click.option("--format", "wire_format", type=click.Choice(list(FORMATS)), help="What --upstream speaks.")
@click.option("--key-env", metavar="VARIABLE", help="The variable that holds the provider's key.")
@click.option("--host", help="By default 127.0.0.1.")
@click.option("--port", type=click.IntRange(0, 65535), help="By default 8787.")
@click.option("--workers", type=click.IntRange(1), help="By default 1.")
@click.option("--no-auth", is_flag=True, default=None, help="Answer anyone who can reach the port.")
def serve(
    path: str | None,
    provider: str | None,
    upstream: str | None,
    wire_format: str | None,
    key_env: str | None,
    **flags: Any,
) -> None:
    """Run the gateway, from a configuration file or for one provider."""
    from sseproxy.web.access import ADD_A_KEY, is_loopback
    from sseproxy.web.standalone import Standalone

    table = present(preset=provider, base_url=upstream, format=wire_format, api_key_env=key_env)
    if path and table:
        raise click.UsageError("Give either --config, or --provider or --upstream.")
    if table and not (provider or (upstream and wire_format)):
        raise click.UsageError("Give --provider NAME, or --upstream URL with --format F.")
    path = path or os.environ.get("SSEPROXY_CONFIG") or (DEFAULT_FILE if Path(DEFAULT_FILE).exists() else None)
    if not (table or path):
        raise click.UsageError("Give --config FILE, --provider NAME, or --upstream URL with --format F.")

    def load() -> Config:
        config = Config.from_file(path) if path and not table else _from_flags(table)
        config = dataclasses.replace(config, server=replace(config.server, **present(**flags)))
        if not (is_loopback(config.server.host) or config.keys or config.server.no_auth):
            raise ConfigError(f"server.host: {config.server.host} is open to other machines; {ADD_A_KEY} (--no-auth)")
        return config

    try:
        config = load()
        app = Standalone(config)
        app.check()
    except ConfigError as error:
        raise click.ClickException(str(error)) from None
    if os.name == "posix":
        from sseproxy.server.launcher import launch

        launch(app, config.server, _listen(config.server.host, config.server.port), load)
    else:
        _serve_without_gunicorn(app, config.server.host, config.server.port)


def _from_flags(table: dict[str, Any]) -> Config:
    preset = presets().get(table.get("preset", ""), {})
    if "base_url" not in preset | table:
        raise ConfigError(f"--provider {table['preset']} has no address of its own; add --upstream URL")
    return Config.from_dict(
        {"providers": {table.get("preset", "upstream"): present(api_key_env=preset.get("usual_key")) | table}}
    )


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        problem = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise click.ClickException(
            f"cannot listen on {host}:{port} ({problem}); choose another --host or --port"
        ) from None
    _announce(host, listener.getsockname()[1])
    return listener


def _serve_without_gunicorn(app: "Standalone", host: str, port: int) -> None:
    from sseproxy.web.threaded import serving

    click.echo("gunicorn does not run on this system, so Werkzeug's threaded server is used.", err=True)
    with serving(app, host, port) as bound, suppress(KeyboardInterrupt):
        _announce(host, bound)
        while True:
            time.sleep(1)


def _announce(host: str, port: int) -> None:
    click.echo(f"sseproxy is listening on http://{f'[{host}]' if ':' in host else host}:{port}", err=True)
