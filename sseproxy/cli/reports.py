"""The commands that read the ledger: `sseproxy usage` and `sseproxy show`."""

from datetime import datetime

import click

from sseproxy.accounting import reports
from sseproxy.cli.options import ledger_config_option, ledger_option, reading
from sseproxy.storage.ledger.store import find, story_of

MAX_SHOWN = 20  # a caller may give many requests one id

_DAY = click.DateTime(["%Y-%m-%d"])


@click.command()
@ledger_config_option
@ledger_option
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
    config: str | None,
    ledger: str | None,
    by: tuple[str, ...],
    since: datetime | None,
    until: datetime | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Show tokens, cost and endings from the ledger."""
    first, last = (since or datetime.min).date().isoformat(), (until or datetime.max).date().isoformat()
    if first > last:
        raise click.UsageError("--since is later than --until.")
    if as_json and as_csv:
        raise click.UsageError("Choose --json or --csv, not both.")
    by = tuple(dict.fromkeys(by))
    with reading(config, ledger) as source:
        groups = reports.grouped(source, by, first, last)
    write = reports.usage_as_json if as_json else reports.usage_as_csv if as_csv else reports.usage_as_table
    click.echo(write(by, groups), nl=False)


@click.command()
@click.argument("request_id", metavar="ID")
@ledger_config_option
@ledger_option
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list of the requests.")
def show(request_id: str, config: str | None, ledger: str | None, as_json: bool) -> None:
    """Show a request, its attempts, and who shared its answer.

    ID is the gateway's request id, the caller's x-request-id, or the id that a provider gave.
    """
    with reading(config, ledger) as source:
        rows = find(source, request_id.strip(), MAX_SHOWN + 1)
        found = [(row, story_of(source, row)) for row in rows[:MAX_SHOWN]]
    if not rows:
        raise click.ClickException(f"No request has the id {request_id!r}. A request has a row once it has ended.")
    texts = (reports.request_as_text(row, story) for row, story in found)
    click.echo(reports.requests_as_json(found) if as_json else "\n\n".join(texts))
    if len(rows) > MAX_SHOWN:
        click.echo(f"More requests have this id. These are the newest {MAX_SHOWN}.", err=True)
