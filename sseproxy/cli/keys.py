"""`sseproxy keys`: client keys that are made, changed and revoked while the gateway runs."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from typing import Any

import click
import msgspec
from msgspec.structs import asdict, replace

from sseproxy.cli.options import app_config, config_option, config_path
from sseproxy.config import Config
from sseproxy.config.keys import Key, key_entry
from sseproxy.config.loading import outline, unmatched
from sseproxy.config.schema import ClientKey
from sseproxy.core.errors import ConfigError
from sseproxy.storage.keys.store import PREFIX, KeysMarker, KeyStore, StoredKey, digest_of, open_key_store
from sseproxy.storage.location import StoreError, locate

NONE = "none"

_NAME = re.compile(r"\w[\w.@+-]{0,99}")
_LIMITS = {"requests_per_minute": int, "tokens_per_day": int, "usd_per_day": float, "usd_per_month": float}
_SETTINGS = (
    click.option("--models", multiple=True, metavar="PATTERNS", help="The models that it may ask for, between commas."),
    click.option("--requests-per-minute", metavar="N"),
    click.option("--tokens-per-day", metavar="N"),
    click.option("--usd-per-day", metavar="DOLLARS"),
    click.option("--usd-per-month", metavar="DOLLARS"),
    click.option("--expires", metavar="DAY|TIME", help="When it stops working, as in 2030-01-31. UTC by default."),
    click.option("--admin/--no-admin", default=None, help="Whether it may open the status page and /metrics."),
)


def _with_settings(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_SETTINGS):
        command = option(command)
    return command


@click.group()
def keys() -> None:
    """Add, change, revoke and list client keys. A running gateway follows within 2 seconds."""


@keys.command()
@click.argument("name")
@_with_settings
@config_option
def add(name: str, path: str | None, **flags: Any) -> None:
    """Make a key, and print it. Only its hash is stored."""
    if not _NAME.fullmatch(name):
        raise click.UsageError("Name a key with up to 100 letters, digits and . @ + _ -, and begin with no sign.")
    secret = PREFIX + secrets.token_hex(32)
    key = StoredKey(digest=digest_of(secret), settings=_changed(ClientKey(key_env=""), flags), created=_now())

    def change(old: StoredKey | None) -> StoredKey:
        if old and not old.revoked:
            raise click.ClickException(f"the key {name} exists; change it with `keys set`, or revoke it first")
        return key

    with _opened(path, name) as (store, config):
        store.update(name, change)
    click.echo(secret)
    click.echo(f"The key {name} cannot be shown again. Its hash is in {store}.", err=True)
    _warn(Key(name, key.settings), config)


@keys.command("set")
@click.argument("name")
@_with_settings
@config_option
def set_(name: str, path: str | None, **flags: Any) -> None:
    """Change a key's settings. The value `none` removes a limit, and settings that are not given stay."""
    if all(value in (None, ()) for value in flags.values()):
        raise click.UsageError("Give a setting to change, as in --tokens-per-day 100000.")

    def change(old: StoredKey | None) -> StoredKey:
        if (key := _existing(name, old)).revoked:
            raise click.ClickException(f"the key {name} is revoked; `keys add` makes a new one of that name")
        return replace(key, settings=_changed(key.settings, flags))

    given = _changed(ClientKey(key_env=""), flags)
    with _opened(path, name) as (store, config):
        store.update(name, change)
    click.echo(f"The key {name} is changed.", err=True)
    _warn(Key(name, given), config)


@keys.command()
@click.argument("name")
@config_option
def revoke(name: str, path: str | None) -> None:
    """Stop a key for good. Answers that are under way go on."""

    def change(old: StoredKey | None) -> StoredKey:
        key = _existing(name, old)
        return replace(key, revoked=key.revoked or _now())

    with _opened(path, name) as (store, _):
        store.update(name, change)
    click.echo(f"The key {name} is revoked.", err=True)


@keys.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@config_option
def list_(path: str | None, as_json: bool) -> None:
    """Show each key's state and settings, with those under [keys]."""
    with _opened(path) as (store, config):
        found = {name: key.as_key(name) for name, key in store.read().items()}
    found |= {name: Key(name, settings) for name, settings in config.keys.items()}
    entries = [found[name].described() for name in sorted(found)]
    click.echo(json.dumps(entries, indent=2) if as_json else _table(entries))


@contextmanager
def _opened(path: str | None, changing: str | None = None) -> Iterator[tuple[KeyStore, Config]]:
    try:
        app = app_config(path)
        path = "SSEPROXY" if app else config_path(path)
        config = app or outline(path)
        if changing in config.keys:
            raise ConfigError(f"{path}: keys.{changing} is set there; change that file and reload, or use another name")
        if (ledger := locate(config.server.as_program(), config.folder, config.secrets)) is None:
            raise ConfigError(f"{path}: server.ledger is false, and keys are stored beside the ledger; set one")
        with closing(open_key_store(ledger)) as store:
            yield store, config
        if changing:
            KeysMarker(ledger, config.folder).set()
    except (ConfigError, StoreError) as error:
        raise click.ClickException(str(error)) from None


def _warn(key: Key, config: Config) -> None:
    """Neither is refused: the model may be about to be added, and a past day is a way to pause a key."""
    for problem in unmatched(key.settings.models, config):
        click.echo(f"Warning: {problem}", err=True)
    if key.state == "expired":
        click.echo("Warning: --expires is in the past, so the key does not work.", err=True)


def _existing(name: str, key: StoredKey | None) -> StoredKey:
    if key is None:
        raise click.ClickException(f"there is no key named {name!r}; `keys list` shows the names")
    return key


def _changed(settings: ClientKey, flags: dict[str, Any]) -> ClientKey:
    """Flags are checked by the same rules as a [keys] table."""
    given = {name: _value(name, value) for name, value in flags.items() if value not in (None, ())}
    try:
        return key_entry("", asdict(settings) | given)
    except ConfigError as error:
        setting, _, problem = str(error).removeprefix("keys..").partition(": ")
        raise click.BadParameter(problem, param_hint=_flag(setting)) from None


def _value(name: str, value: Any) -> Any:
    if name == "models":
        patterns = [pattern.strip() for each in value for pattern in each.split(",") if pattern.strip()]
        if not patterns:
            raise click.BadParameter(f"name a model, or write {NONE} for no limit", param_hint=_flag(name))
        return None if patterns == [NONE] else patterns
    if value == NONE:
        return None
    try:
        return _LIMITS[name](value) if name in _LIMITS else value
    except ValueError:
        kind = "a whole number" if _LIMITS[name] is int else "a number"
        raise click.BadParameter(f"write {kind} in plain digits, or {NONE}", param_hint=_flag(name)) from None


def _flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def _table(entries: list[dict[str, Any]]) -> str:
    if not entries:
        return "There are no keys. Make one with: sseproxy keys add NAME"
    rows = [("name", "state", "added", "settings")]
    for entry in entries:
        given = {name: entry[name] for name in ClientKey.__struct_fields__ if entry.get(name) is not None}
        words = [f"{name}={msgspec.json.encode(value).decode()}" for name, value in given.items() if value is not False]
        rows.append((entry["name"], entry["state"], (entry["created"] or "[keys]")[:10], " ".join(words) or "-"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
