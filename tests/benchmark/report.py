"""The results, as Markdown."""

import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from tests.benchmark.job import Failed

FAILED = "failed"


class Table(NamedTuple):
    title: str
    note: str
    columns: list[str]
    rows: list[list]  # text, counts, measured floats, or None where nothing applies

    def markdown(self):
        rows = [self.columns, ["---"] * len(self.columns), *([cell(each) for each in row] for row in self.rows)]
        return "\n".join([f"### {self.title}", "", self.note, "", *(f"| {' | '.join(row)} |" for row in rows), ""])


def attempt(what, measure, *arguments, cells=None):
    """A measurement that fails gives no figure. `cells` is for one that returns a list."""
    try:
        return measure(*arguments)
    except Failed as error:
        print(f"{what} failed: {error}", file=sys.stderr)
        return [FAILED] * cells if cells else FAILED


def cell(value):
    if value is None:
        return "-"
    if isinstance(value, str):
        return value
    decimals = 0 if isinstance(value, int) or abs(value) >= 100 else 1 if abs(value) >= 1 else 2
    return f"{value:z,.{decimals}f}"


def machine():
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    packages = ", ".join(f"{name} {version(name)}" for name in ("sseproxy", "gunicorn", "werkzeug", "requests"))
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB, "
        f"Linux {platform.release()}, Python {platform.python_version()}, {packages}"
    )
