"""`sseproxy usage`: tokens, cost and endings from the ledger."""

import os
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from sseproxy.ops.ledger.interface import Location

_DAY = click.DateTime(["%Y-%m-%d"])


@click.command()
@click.option("--config", metavar="FILE", envvar="SSEPROXY_CONFIG", help="Read the ledger that this file names.")
@click.option("--ledger", metavar="FILE|URL", help="Read this ledger instead.")
@click.option(
    "--by",
    type=click.Choice(["day", "key", "model", "provider"]),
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
    config: str | None,
    ledger: str | None,
    by: tuple[str, ...],
    since: datetime | None,
    until: datetime | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Show tokens, cost and endings from the ledger."""
    from sseproxy.core.errors import ConfigError
    from sseproxy.ops import report
    from sseproxy.ops.ledger.interface import LedgerError, ledger_at

    first, last = (since or datetime.min).date().isoformat(), (until or datetime.max).date().isoformat()
    if first > last:
        raise click.UsageError("--since is later than --until.")
    if as_json and as_csv:
        raise click.UsageError("Choose --json or --csv, not both.")
    by = tuple(dict.fromkeys(by))
    try:
        with closing(ledger_at(_locate(config, ledger), create=False)) as source:
            groups = source.totals("days", ["period" if each == "day" else each for each in by], first, last)
    except (ConfigError, LedgerError) as error:
        raise click.ClickException(str(error)) from None
    write = report.as_json if as_json else report.as_csv if as_csv else report.as_table
    click.echo(write(by, groups), nl=False)


def _locate(config: str | None, ledger: str | None) -> "Location":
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
