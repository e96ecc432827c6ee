"""The commands that read the ledger: `sseproxy usage` and `sseproxy show`."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path

import click
from msgspec.structs import replace

from sseproxy.accounting import reports
from sseproxy.cli.options import app_config, config_option, config_path
from sseproxy.config.loading import path_from_variable, read_toml, server_entry
from sseproxy.config.schema import Server
from sseproxy.config.tables import variables
from sseproxy.core.errors import ConfigError
from sseproxy.storage.ledger.interface import Ledger
from sseproxy.storage.ledger.store import find, open_ledger, story_of
from sseproxy.storage.location import Location, StoreError, locate

MAX_SHOWN = 20  # a caller may give many requests one id

_DAY = click.DateTime(["%Y-%m-%d"])
_ledger_option = click.option("--ledger", metavar="FILE|URL", help="Read this ledger instead of the configured one.")


@click.command()
@config_option
@_ledger_option
@click.option(
    "--by",
    type=reports.checked_group,
    metavar=f"[{'|'.join(reports.GROUPS)}|tag:NAME]",
    multiple=True,
    default=["day"],
    show_default=True,
    help="What to group by. May be repeated.",
)
@click.option("--since", type=_DAY, metavar="YYYY-MM-DD", help="The first UTC day to include.")
@click.option("--until", type=_DAY, metavar="YYYY-MM-DD", help="The last UTC day to include.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def usage(
    path: str | None,
    ledger: str | None,
    by: tuple[str, ...],
    since: datetime | None,
    until: datetime | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Show tokens, cost and endings from the ledger."""
    first = (since or datetime.min).date().isoformat()
    last = (until or datetime.max).date().isoformat()
    if first > last:
        raise click.UsageError("--since is later than --until.")
    if as_json and as_csv:
        raise click.UsageError("Choose --json or --csv, not both.")
    by = tuple(dict.fromkeys(by))
    with _reading(path, ledger) as source:
        groups = reports.grouped(source, by, first, last)
    if as_json:
        text = reports.usage_as_json(by, groups)
    elif as_csv:
        text = reports.usage_as_csv(by, groups)
    else:
        text = reports.usage_as_table(by, groups)
    click.echo(text, nl=False)


@click.command()
@click.argument("request_id", metavar="ID")
@config_option
@_ledger_option
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list of the requests.")
def show(request_id: str, path: str | None, ledger: str | None, as_json: bool) -> None:
    """Show a request, its attempts, and who shared its answer.

    ID is the gateway's request id, the caller's x-request-id, or the id that a provider gave.
    """
    with _reading(path, ledger) as source:
        rows = find(source, request_id.strip(), MAX_SHOWN + 1)
        found = [(row, story_of(source, row)) for row in rows[:MAX_SHOWN]]
    if not rows:
        raise click.ClickException(f"No request has the id {request_id!r}. A request has a row once it has ended.")
    texts = (reports.request_as_text(row, story) for row, story in found)
    click.echo(reports.requests_as_json(found) if as_json else "\n\n".join(texts))
    if len(rows) > MAX_SHOWN:
        click.echo(f"More requests have this id. These are the newest {MAX_SHOWN}.", err=True)


@contextmanager
def _reading(path: str | None, ledger: str | None) -> Iterator[Ledger]:
    try:
        with closing(open_ledger(_locate_ledger(path, ledger), create=False)) as source:
            yield source
    except (ConfigError, StoreError) as error:
        raise click.ClickException(str(error)) from None


def _locate_ledger(path: str | None, ledger: str | None) -> Location:
    """Reads `[server]` alone, so that a report needs no provider's key."""
    if (app := app_config(path)) and ledger is None:
        path, server, folder, secrets = "SSEPROXY", app.server, app.folder, app.secrets
    else:
        # A ledger that is named does not get the password of a file that merely lies in this folder.
        path = (path or path_from_variable()) if ledger else config_path(path)
        folder = Path(path).absolute().parent if path else Path.cwd()
        try:
            server = server_entry(read_toml(path)) if path else Server()
            secrets = variables(server, folder, os.environ) if server.ledger_password_env else {}
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
    if ledger is not None:
        server, folder = replace(server, ledger=ledger), Path.cwd()
    location = locate(server.as_program(), folder, secrets)
    if location is None:
        raise ConfigError(f"{path}: server.ledger is false, so nothing is recorded")
    return location
