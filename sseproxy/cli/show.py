"""`sseproxy show`: one request and its attempts."""

import click

from sseproxy.cli.ledger_options import config_option, ledger_option, reading

MOST = 20  # a caller may give many requests one id


@click.command()
@click.argument("request_id", metavar="ID")
@config_option
@ledger_option
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list of the requests.")
def show(request_id: str, config: str | None, ledger: str | None, as_json: bool) -> None:
    """Show a request and its attempts.

    ID is the gateway's request id, the caller's x-request-id, or the id that a provider gave.
    """
    from sseproxy.ops import details
    from sseproxy.ops.ledger.search import find

    with reading(config, ledger) as source:
        rows = find(source, request_id.strip(), MOST + 1)
    if not rows:
        raise click.ClickException(f"No request has the id {request_id!r}. A request has a row once it has ended.")
    click.echo(details.as_json(rows[:MOST]) if as_json else "\n\n".join(map(details.as_text, rows[:MOST])))
    if len(rows) > MOST:
        click.echo(f"More requests have this id. These are the newest {MOST}.", err=True)
