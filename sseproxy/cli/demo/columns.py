"""Lays two answers side by side, one frame to a row, and marks where they differ."""

import json
import textwrap
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any, NamedTuple

import click

from sseproxy.cli.probe.fetch import Answer
from sseproxy.cli.probe.judge import Verdict, parse

_TELLING_FIELDS = ("error", "content", "text", "finish_reason", "stop_reason", "role")


class Cell(NamedTuple):
    text: str = ""
    mark: str = " "
    colour: str | None = None


def heading(left: str, right: str, width: int) -> Iterator[str]:
    yield f"  {click.style(left.ljust(width - 2), bold=True)} │   {click.style(right, bold=True)}"
    yield _rule(width)


def frames(sent: Answer, got: Answer, width: int) -> Iterator[str]:
    """Frames are compared in full, and shortened only for display."""
    left, right = _parts(sent), _parts(got)
    for change, left_from, left_to, right_from, right_to in SequenceMatcher(None, left, right).get_opcodes():
        removed, added = ((), ()) if change == "equal" else (("-", "red"), ("+", "green"))
        left_cells = [Cell(_gist(part), *removed) for part in left[left_from:left_to]]
        right_cells = [Cell(_gist(part), *added) for part in right[right_from:right_to]]
        for pair in zip_longest(left_cells, right_cells, fillvalue=Cell()):
            yield from _row(*pair, width)


def verdicts(sent: Verdict, got: Verdict, right_outcome: str, width: int) -> Iterator[str]:
    def cell(verdict: Verdict) -> Cell:
        note = "ends in an error, which SDKs raise" if verdict.outcome == "error" else verdict.note
        return Cell(note, "✓", "green") if verdict.outcome == right_outcome else Cell(note, "✗", "red")

    yield _rule(width)
    yield from _row(cell(sent), cell(got), width)


def _rule(width: int) -> str:
    return "┼".join(["─" * (width + 1)] * 2)


def _row(left: Cell, right: Cell, width: int) -> Iterator[str]:
    def lines(cell: Cell) -> list[str]:
        wrapped = textwrap.wrap(cell.text, width, initial_indent=f"{cell.mark} ", subsequent_indent="    ")
        return [click.style(line, fg=cell.colour) + " " * (width - len(line)) for line in wrapped]

    for pair in zip_longest(lines(left), lines(right), fillvalue=" " * width):
        yield " │ ".join(pair).rstrip()


def _parts(answer: Answer) -> list[str]:
    parts = (part.strip() for part in answer.body.decode().split("\n\n"))
    return [f"{answer.status} {answer.media_type}", *filter(None, parts)]


def _gist(part: str) -> str:
    if part.startswith("event:"):
        return part.partition("\n")[0]
    prefix, brace, rest = part.partition("{")
    fields = dict(_fields(parse(brace + rest)))
    name = next((name for name in _TELLING_FIELDS if name in fields), None)
    return f'{prefix}{{…"{name}": {json.dumps(fields[name])}…}}' if name else part


def _fields(value: Any) -> Iterator[tuple[str, Any]]:
    """Every field that holds text, at any depth."""
    match value:
        case {"error": {"message": message}}:
            yield "error", message
        case dict():
            for name, each in value.items():
                yield from [(name, each)] if isinstance(each, str) else _fields(each)
        case list():
            for each in value:
                yield from _fields(each)
