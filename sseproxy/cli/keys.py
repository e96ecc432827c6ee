"""`sseproxy keys` and `sseproxy teams`: what is made, changed and revoked while the gateway runs."""

import getpass
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import click
from msgspec.structs import asdict

from sseproxy.cli.options import app_config, config_option, config_path
from sseproxy.config.keys import Key
from sseproxy.config.loading import outline
from sseproxy.core.errors import CallerError, ConfigError
from sseproxy.storage.keys.manager import KEY_SETTINGS, BadSetting, KeyManager, as_words, settings_from_text
from sseproxy.storage.location import StoreError, locate

NONE = "none"

Command = Callable[..., None]

_LIMITS = (
    click.option("--requests-per-minute", metavar="N"),
    click.option("--tokens-per-day", metavar="N"),
    click.option("--usd-per-day", metavar="DOLLARS"),
    click.option("--usd-per-month", metavar="DOLLARS"),
)
_SETTINGS = (
    click.option("--models", multiple=True, metavar="PATTERNS", help="The models that it may ask for, between commas."),
    *_LIMITS,
    click.option("--team", metavar="NAME", help="The team whose limits it shares."),
    click.option("--expires", metavar="DAY|TIME", help="When it stops working, as in 2030-01-31. UTC by default."),
    click.option("--admin/--no-admin", default=None, help="Whether it may use the pages, /metrics and /admin."),
)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _with_options(options: tuple[Callable[[Command], Command], ...]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


@click.group()
def keys() -> None:
    """Add, change, rotate, revoke and list client keys. A running gateway follows within 2 seconds."""


@keys.command()
@click.argument("name")
@_with_options(_SETTINGS)
@config_option
def add(name: str, path: str | None, **flags: Any) -> None:
    """Make a key, and print it. Only its hash is stored."""
    with _manager(path) as manager:
        key, secret = manager.add_key(name, _settings(flags))
    _show_secret(secret)
    _warn(manager, key)


@keys.command("set")
@click.argument("name")
@_with_options(_SETTINGS)
@config_option
def set_key(name: str, path: str | None, **flags: Any) -> None:
    """Change a key's settings. The value `none` removes a limit, and settings that are not given stay."""
    with _manager(path) as manager:
        if not (settings := _settings(flags)):
            raise click.UsageError("Give a setting to change, as in --tokens-per-day 100000.")
        _warn(manager, manager.change_key(name, settings))


@keys.command()
@click.argument("name")
@click.option("--overlap", type=float, default=0, metavar="SECONDS", help="How long the old secret still works.")
@config_option
def rotate(name: str, overlap: float, path: str | None) -> None:
    """Give a key a new secret, and print it. Its settings and its use so far stay."""
    with _manager(path) as manager:
        key, secret = manager.rotate_key(name, overlap)
    _show_secret(secret)
    _warn(manager, key)


@keys.command()
@click.argument("name")
@config_option
def revoke(name: str, path: str | None) -> None:
    """Stop a key for good. Answers that are under way go on."""
    with _manager(path) as manager:
        manager.revoke_key(name)


@keys.command("list")
@_json_option
@config_option
def list_keys(path: str | None, as_json: bool) -> None:
    """Show each key's state and settings, with those under [keys]."""
    with _manager(path) as manager:
        entries = [key.described() for key in manager.keys().values()]
    if as_json:
        click.echo(json.dumps(entries, indent=2))
        return
    rows = []
    for entry in entries:
        added = entry["created"][:10] if entry["created"] else "[keys]"
        settings = {name: entry[name] for name in KEY_SETTINGS}
        rows.append((entry["name"], entry["state"], added, _described(settings)))
    click.echo(_table(("name", "state", "added", "settings"), rows) or "There are no keys. `keys add NAME` makes one.")


@click.group()
def teams() -> None:
    """Set, delete and list teams, whose keys and users share limits."""


@teams.command("set")
@click.argument("name")
@_with_options(_LIMITS)
@config_option
def set_team(name: str, path: str | None, **flags: Any) -> None:
    """Add a team, or change it. The value `none` removes a limit, and limits that are not given stay."""
    with _manager(path) as manager:
        manager.set_team(name, _settings(flags), keep_others=True)


@teams.command()
@click.argument("name")
@config_option
def delete(name: str, path: str | None) -> None:
    """Delete a team that has no keys."""
    with _manager(path) as manager:
        manager.delete_team(name)


@teams.command("list")
@_json_option
@config_option
def list_teams(path: str | None, as_json: bool) -> None:
    """Show each team's limits, with those under [teams]."""
    with _manager(path) as manager:
        found = {name: asdict(team) for name, team in manager.teams().items()}
    if as_json:
        click.echo(json.dumps([{"name": name, **limits} for name, limits in found.items()], indent=2))
        return
    rows = [(name, _described(limits)) for name, limits in found.items()]
    click.echo(_table(("name", "limits"), rows) or "There are no teams. `teams set NAME` makes one.")


@contextmanager
def _manager(path: str | None) -> Iterator[KeyManager]:
    """The manager logs each change, and with no handler that line goes to standard error."""
    try:
        config = app_config(path) or outline(config_path(path))
        ledger = locate(config.server.as_program(), config.folder, config.secrets)
        yield KeyManager(config, ledger, f"{_login()} (command line)")
    except BadSetting as error:
        raise click.BadParameter(error.problem, param_hint=f"--{error.param}".replace("_", "-")) from None
    except (CallerError, ConfigError, StoreError) as error:
        raise click.ClickException(str(error)) from None


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "someone"


def _settings(flags: Mapping[str, Any]) -> dict[str, Any]:
    """An empty flag is refused, since it is what a shell makes of a variable that is not set."""
    texts = {name: value for name, value in flags.items() if value is not None}
    if patterns := texts.pop("models", ()):
        texts["models"] = ",".join(patterns)
    admin = {"admin": texts.pop("admin")} if "admin" in texts else {}
    for name, text in texts.items():
        if not text.strip():
            raise BadSetting(name, f"give a value, or {NONE}")
    return settings_from_text({name: "" if text == NONE else text for name, text in texts.items()}) | admin


def _show_secret(secret: str) -> None:
    click.echo(secret)
    click.echo("This secret cannot be shown again. Only its hash is stored.", err=True)


def _warn(manager: KeyManager, key: Key) -> None:
    for warning in manager.warnings(key):
        click.echo(f"Warning: {warning}", err=True)


def _described(settings: Mapping[str, Any]) -> str:
    return as_words({name: each for name, each in settings.items() if each is not None and each is not False}) or "-"


def _table(headings: tuple[str, ...], rows: list[Any]) -> str:
    if not rows:
        return ""
    lines = [headings, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
