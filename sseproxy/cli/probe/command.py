"""`sseproxy check`."""

import os
import re
import sys

import click

from sseproxy.cli.probe.fetch import CASES


def _base_url(_context: click.Context, _parameter: click.Parameter, url: str) -> str:
    address = re.fullmatch(r"https?://(?:[\w.-]+|\[[\da-fA-F:]+\])(?::(\d+))?(/[\w./~%:-]*)?", url, re.ASCII)
    if not address or not 0 < int(address[1] or 80) < 65536:
        raise click.BadParameter("write http(s)://host[:port][/prefix], with no password or query")
    return re.sub(r"/v1(beta)?$", "", url.rstrip("/"))


def _key(_context: click.Context, _parameter: click.Parameter, variable: str | None) -> str | None:
    if variable is None:
        return None
    # Neither message repeats the argument, which may be the key itself.
    if not (key := os.environ.get(variable, "").strip()):
        raise click.BadParameter("give the name of an environment variable that is set, not the key")
    if not re.fullmatch(r"[!-~]+", key):
        raise click.BadParameter("the key holds a space, a line break or a non-ASCII character; copy it again")
    return key


@click.command()
@click.argument("url", callback=_base_url)
@click.option("--model", required=True, help="The model to ask for.")
@click.option("--key-env", "key", metavar="NAME", callback=_key, help="The variable that holds the gateway's key.")
@click.option(
    "--format",
    "formats",
    type=click.Choice(list(dict.fromkeys(case.format for case in CASES))),
    multiple=True,
    help="Check only this format. May be repeated.",
)
@click.option(
    "--timeout", type=click.IntRange(1, 3600), default=60, show_default=True, help="Seconds to wait for an answer."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def check(url: str, model: str, key: str | None, formats: tuple[str, ...], timeout: int, as_json: bool) -> None:
    """Check that a running gateway ends its answers correctly.

    Sends one short prompt for each format and stream mode to URL, which may be any gateway or provider.
    Exits with 0 if all pass, 1 if any fails, and 2 if URL cannot be reached.
    """
    from sseproxy.cli.probe.fetch import Endpoint, Unreachable
    from sseproxy.cli.probe.judge import print_json, print_table, print_unreachable, probe

    cases = [case for case in CASES if not formats or case.format in formats]
    rows = probe(Endpoint(url, key, timeout), model, cases)
    try:
        passed = print_json(rows) if as_json else print_table(rows)
    except Unreachable as error:
        print_unreachable(url, error, as_json)
        sys.exit(2)
    sys.exit(0 if passed else 1)
