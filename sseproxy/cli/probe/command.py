"""`sseproxy check` runs the cases against a server, and prints the results."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import click

from sseproxy.cli.probe.fetch import CASES, Answer, Case, Endpoint, Unreachable
from sseproxy.cli.probe.judge import judge

_LONGEST_NOTE = 200
_COLUMNS = "{:<11}{:<23}{}  {}"
_HINTS = {
    401: "To send a key, name its variable with --key-env.",
    404: "Check the URL and the model, or pick the formats that this gateway serves with --format.",
}


class Row(NamedTuple):
    format: str
    request: str
    passed: bool
    status: int | None
    note: str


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
    cases = [case for case in CASES if not formats or case.format in formats]
    rows = _probe(Endpoint(url, key, timeout), model, cases)
    try:
        passed = _print_json(rows) if as_json else _print_table(rows)
    except Unreachable as error:
        _print_unreachable(url, error, as_json)
        sys.exit(2)
    sys.exit(0 if passed else 1)


def _probe(endpoint: Endpoint, model: str, cases: Iterable[Case]) -> Iterator[Row]:
    """Raises `Unreachable` if the first case finds no server. One that goes away later has failed."""
    for number, case in enumerate(cases):
        try:
            answer = endpoint.ask(case, model)
        except Unreachable as error:
            if number == 0:
                raise
            answer = Answer(broke=f"no connection: {error}")
        outcome, note = judge(case, answer)
        yield Row(case.format, case.label, outcome == "whole", answer.status, _printable(note, endpoint.key))


def _print_table(rows: Iterable[Row]) -> bool:
    """Prints each row as it comes, and returns whether all passed."""
    seen: list[Row] = []
    for row in rows:
        if not seen:
            click.secho(_COLUMNS.format("Format", "Request", "Result", "What came back"), bold=True)
        result = click.style("pass  ", fg="green") if row.passed else click.style("FAIL  ", fg="red", bold=True)
        click.echo(_COLUMNS.format(row.format, row.request, result, row.note))
        seen.append(row)
    failed = [row for row in seen if not row.passed]
    click.echo(f"\n{len(failed)} of {len(seen)} failed." if failed else f"\nAll {len(seen)} passed.")
    for status, hint in _HINTS.items():
        if any(row.status == status for row in failed):
            click.echo(hint)
    return not failed


def _print_json(rows: Iterable[Row]) -> bool:
    checks = [row._asdict() for row in rows]
    passed = all(check["passed"] for check in checks)
    click.echo(json.dumps({"result": "pass" if passed else "fail", "checks": checks}, indent=2))
    return passed


def _print_unreachable(url: str, error: Unreachable, as_json: bool) -> None:
    message = _printable(f"Cannot reach {url}: {error}", None)
    if as_json:
        click.echo(json.dumps({"result": "unreachable", "error": message, "checks": []}, indent=2))
    else:
        click.echo(message, err=True)


def _printable(note: str, key: str | None) -> str:
    """Returns a server's words without the key, as one line of ASCII that cannot steer a terminal."""
    if key:
        for spelling in (key, key.replace("/", "\\/"), key.lower()):
            note = note.replace(spelling, "[redacted]")
    line = " ".join(note.split())
    line = line if len(line) <= _LONGEST_NOTE else line[:_LONGEST_NOTE] + "..."
    return line.encode("unicode_escape").decode()
