"""Runs the cases and prints what came of them."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import click

from sseproxy.cli.probe.cases import Case
from sseproxy.cli.probe.fetch import Answer, Endpoint, Unreachable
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


def probe(endpoint: Endpoint, model: str, cases: Iterable[Case]) -> Iterator[Row]:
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


def print_table(rows: Iterable[Row]) -> bool:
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


def print_json(rows: Iterable[Row]) -> bool:
    checks = [row._asdict() for row in rows]
    passed = all(check["passed"] for check in checks)
    click.echo(json.dumps({"result": "pass" if passed else "fail", "checks": checks}, indent=2))
    return passed


def print_unreachable(url: str, error: Unreachable, as_json: bool) -> None:
    message = _printable(f"Cannot reach {url}: {error}", None)
    if as_json:
        click.echo(json.dumps({"result": "unreachable", "error": message, "checks": []}, indent=2))
    else:
        click.echo(message, err=True)


def _printable(note: str, key: str | None) -> str:
    """A server's words as one line of ASCII, which cannot steer a terminal, and without the key."""
    if key:
        for spelling in (key, key.replace("/", "\\/"), key.lower()):
            note = note.replace(spelling, "[redacted]")
    line = " ".join(note.split())
    line = line if len(line) <= _LONGEST_NOTE else line[:_LONGEST_NOTE] + "..."
    return line.encode("unicode_escape").decode()
