"""`sseproxy serve`."""

import dataclasses
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, get_args

import click
from msgspec.structs import replace

from sseproxy.cli.options import config_option, config_path
from sseproxy.config import Config, loading
from sseproxy.config.presets import presets
from sseproxy.config.schema import OnCut
from sseproxy.config.tables import variables
from sseproxy.core.errors import ConfigError
from sseproxy.core.jsontext import present
from sseproxy.formats.registry import PROVIDER_FORMATS

if TYPE_CHECKING:
    from sseproxy.web.program import Program

BACKLOG = 2048  # with the default of 128, a burst of clients waits for retransmissions


@click.command()
@config_option
@click.option(
    "--provider", type=click.Choice(list(presets())), metavar="NAME", help=f"A preset: {', '.join(presets())}."
)
@click.option("--upstream", metavar="URL", help="A provider's base URL, as its SDK takes it.")
@click.option("--format", "wire_format", type=click.Choice(list(PROVIDER_FORMATS)), help="What --upstream speaks.")
@click.option("--key-env", metavar="VARIABLE", help="The variable that holds the provider's key.")
@click.option("--host", help="By default 127.0.0.1.")
@click.option("--port", type=click.IntRange(0, 65535), help="By default 8787.")
@click.option("--workers", type=click.IntRange(1), help="By default 1.")
@click.option("--on-cut", type=click.Choice(get_args(OnCut)), help="What to do when an answer breaks off.")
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
    # These load Werkzeug and requests, which `--help` should not.
    from sseproxy.monitoring.log import take_over
    from sseproxy.web.access import check_host
    from sseproxy.web.program import Program

    table = present(preset=provider, base_url=upstream, format=wire_format, api_key_env=key_env)
    if path and table:
        raise click.UsageError("Give either --config, or --provider or --upstream.")
    if table and not (provider or (upstream and wire_format)):
        raise click.UsageError("Give --provider NAME, or --upstream URL with --format F.")
    path = None if table else config_path(path)
    if not (table or path):
        advice = "Give --config FILE, --provider NAME, or --upstream URL with --format F."
        raise click.UsageError(advice + _preset_hints())
    environment = _Environment()

    def load() -> Config:
        """Runs at the start, and at each reload."""
        config = loading.load(path, environment.own) if path else _from_flags(table)
        config = dataclasses.replace(config, server=replace(config.server, **present(**flags)))
        with environment.exporting(config):
            Program(config)  # some faults show only with the new variables
        return config

    try:
        if os.name == "posix":
            from sseproxy.server.launcher import check_system, launch

            check_system()
        config = load()
        check_host(config)
        app = Program(config)
        app.check()
    except ConfigError as error:
        raise click.ClickException(str(error)) from None
    take_over(config.server.log_format)
    if os.name == "posix":
        listener = _listen(config.server.host, config.server.port)
        _announce(app, config.server.host, listener.getsockname()[1])
        launch(app, config.server, listener, load)
    else:
        _serve_without_gunicorn(app, config.server.host, config.server.port)


class _Environment:
    """Libraries read the process's environment, so that is where `env_file` must put AWS_PROFILE and the like."""

    def __init__(self) -> None:
        self.own = dict(os.environ)  # as the process was started
        self._exported: set[str] = set()

    @contextmanager
    def exporting(self, config: Config) -> Iterator[None]:
        """Exports the variables of `env_file`, and takes that back if the block raises a ConfigError."""
        before = dict(os.environ)
        try:
            self._export(config)
            yield
        except ConfigError:
            os.environ.clear()
            os.environ.update(before)
            raise

    def _export(self, config: Config) -> None:
        known = variables(config.server, config.folder, self.own)
        added = {name: value for name, value in known.items() if not self.own.get(name, "").strip()}
        for name in self._exported - added.keys():
            os.environ.pop(name, None)
        try:
            os.environ.update(added)
        except ValueError as error:
            raise ConfigError(f"server.env_file: {config.server.env_file} cannot be exported ({error})") from None
        self._exported |= added.keys()


def _preset_hints() -> str:
    """Names the presets whose key is set. None is used unasked, since that would spend someone's money."""
    commands: dict[str, str] = {}
    for name, preset in presets().items():
        if os.environ.get(variable := preset.get("key_variable", "")):
            address = "" if "base_url" in preset else " --upstream URL"
            commands.setdefault(variable, f"sseproxy serve --provider {name}{address}")
    return "".join(f"\n{variable} is set, which fits: {command}" for variable, command in commands.items())


def _from_flags(table: dict[str, Any]) -> Config:
    preset = presets().get(table.get("preset", ""), {})
    if "base_url" not in preset | table:
        raise ConfigError(f"--provider {table['preset']} has no address of its own; add --upstream URL")
    provider = present(api_key_env=preset.get("key_variable")) | table
    return Config.from_dict({"providers": {table.get("preset", "upstream"): provider}})


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        problem = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise click.ClickException(
            f"cannot listen on {host}:{port} ({problem}); choose another --host or --port"
        ) from None


def _serve_without_gunicorn(app: "Program", host: str, port: int) -> None:
    from sseproxy.web.threaded import serving

    click.echo("gunicorn does not run on this system, so Werkzeug's threaded server is used.", err=True)
    with serving(app, host, port) as bound, suppress(KeyboardInterrupt):
        _announce(app, host, bound)
        while True:
            time.sleep(1)


def _announce(app: "Program", host: str, port: int) -> None:
    url_host = f"[{host}]" if ":" in host else host
    click.echo(f"sseproxy is listening on http://{url_host}:{port}", err=True)
    app.say_what_is_kept()
