"""`sseproxy validate`: all that `serve` checks, and the slips that it would serve in silence."""

import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import click

from sseproxy.cli.options import DEFAULT_FILE, app_config, config_option, config_path
from sseproxy.config import Config
from sseproxy.config.loading import overlap, unmatched, without_variables
from sseproxy.config.tables import nearest
from sseproxy.core.errors import ConfigError
from sseproxy.storage.keys.store import Contents, open_key_store
from sseproxy.storage.location import StoreError, locate


@click.command()
@config_option
@click.option("--file-only", is_flag=True, help="Leave out what depends on this machine: variables, paths and keys.")
def validate(path: str | None, file_only: bool) -> None:
    """Check a configuration without serving. Exits with 1 if anything is wrong."""
    app = app_config(path)
    path = "SSEPROXY" if app else config_path(path) or DEFAULT_FILE
    try:
        config = app or without_variables(path)
    except ConfigError as error:
        raise click.ClickException(str(error)) from None
    problems = [*_unknown_vendors(config), *_unmatched_prices(config), *_unmatched_models(config)]
    if not file_only:
        problems += _on_this_machine(path, app)
    for problem in problems:
        click.echo(f"{path}: {problem}", err=True)
    if problems:
        raise SystemExit(1)
    click.echo(f"{path} is valid.")


def _unknown_vendors(config: Config) -> Iterator[str]:
    from genai_prices.data_snapshot import find_provider_by_id, get_snapshot

    vendors = get_snapshot().providers
    for name, provider in config.providers.items():
        if provider.pricing and provider.pricing != "free" and not find_provider_by_id(vendors, provider.pricing):
            fix = nearest(provider.pricing, [each.id for each in vendors])
            yield f"providers.{name}.pricing: there are no list prices for {provider.pricing!r}; {fix}"


def _unmatched_prices(config: Config) -> Iterator[str]:
    for pattern in config.prices:
        if not any(overlap(pattern, f"{name}/*") for name in config.providers):
            fix = f"write provider/model, with one of {', '.join(config.providers)}"
            yield f'prices."{pattern}": matches no target; {fix}'


def _unmatched_models(config: Config) -> Iterator[str]:
    for name, settings in config.keys.items():
        yield from (f"keys.{name}.models: {each}" for each in unmatched(settings.models, config))


def _on_this_machine(path: str, app: Config | None) -> Iterator[str]:
    """Nothing is written, and no provider is called."""
    from sseproxy.web.access import check_host
    from sseproxy.web.program import Program

    try:
        config = app or Config.from_file(path)
        Program(config)
        check_host(config)
        ledger = locate(config.server.as_program(), config.folder, config.secrets)
    except ConfigError as error:
        yield str(error).removeprefix(f"{path}: ")
        return
    if isinstance(ledger, Path) and (ledger.is_dir() or not os.access(ledger.parent, os.W_OK)):
        yield f"server.ledger: {ledger} cannot be written; name a file in a folder that exists and is writable"
    elif ledger:
        try:
            with closing(open_key_store(ledger)) as store:
                yield from _key_problems(store.read(), config)
        except StoreError as error:
            yield f"server.ledger: {error}"
    else:
        yield from _key_problems(Contents({}, {}), config)


def _key_problems(stored: Contents, config: Config) -> Iterator[str]:
    for name in sorted(stored.teams.keys() & config.teams.keys()):
        yield f"teams.{name}: hides the stored team of that name; rename it"
    keys = [key.as_key(name) for name, key in stored.keys.items()]
    in_use = {key.name: key.settings for key in keys if key.state == "active"} | config.keys
    for name, settings in in_use.items():
        if settings.team is not None and settings.team not in config.teams and settings.team not in stored.teams:
            yield f"the key {name}: its team {settings.team!r} is not defined, so it is refused; add the team"
    for key in keys:
        if key.state == "active" and key.name in config.keys:
            yield f"keys.{key.name}: hides the stored key of that name; rename it"
        elif key.state == "active":
            yield from (f"the stored key {key.name}: {each}" for each in unmatched(key.settings.models, config))
