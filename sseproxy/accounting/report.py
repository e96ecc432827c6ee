"""The ledger's totals as a table, JSON or CSV."""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any

from sseproxy.accounting.grouping import Groups
from sseproxy.storage.ledger.totals import Totals, added, dollars

_HEADINGS = [name.removesuffix("_tokens") for name in Totals._fields[:-2]]


def as_table(by: Sequence[str], groups: Groups) -> str:
    if not groups:
        return "No requests in this period.\n"
    total = added(groups.values())
    lines = [(*by, *_HEADINGS, "cost")]
    for labels, sums in [*sorted(groups.items()), (("total", *[" "] * (len(by) - 1)), total)]:
        counts = (f"{count:,}" for count in sums[: len(_HEADINGS)])
        lines.append((*(label or "-" for label in labels), *counts, dollars(sums.usd, sums.unpriced)))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    layout = "  ".join(f"{{:{'<' if index < len(by) else '>'}{width}}}" for index, width in enumerate(widths))
    text = "".join(layout.format(*line) + "\n" for line in lines)
    if total.unpriced:
        text += f"\nRequests that lack a price or their full usage: {total.unpriced:,}\n"
    return text


def as_json(by: Sequence[str], groups: Groups) -> str:
    return json.dumps(_entries(by, groups), indent=2) + "\n"


def as_csv(by: Sequence[str], groups: Groups) -> str:
    text = io.StringIO()
    # Quoting all text keeps it whole in a spreadsheet that splits cells at semicolons.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow([*by, *Totals._fields])
    writer.writerows(map(_cell, entry.values()) for entry in _entries(by, groups))
    return text.getvalue()


def _entries(by: Sequence[str], groups: Groups) -> list[dict[str, Any]]:
    return [
        {name: label or None for name, label in zip(by, labels, strict=True)}
        | sums._asdict()
        | {"usd": None if sums.unpriced and not sums.usd else round(sums.usd, 9)}
        for labels, sums in sorted(groups.items())
    ]


def _cell(value: Any) -> Any:
    """A spreadsheet may run text that starts with a sign such as =, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and not value[:1].isalnum() else value
