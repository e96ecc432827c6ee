"""The ledger's daily totals, grouped as a report asks."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from sseproxy.storage.ledger.interface import Ledger
from sseproxy.storage.ledger.totals import LABELS, Totals, added

Groups = dict[tuple[str, ...], Totals]


def grouped(ledger: Ledger, by: Sequence[str], first_day: str, last_day: str) -> Groups:
    """By some of day, key, provider, model, user and tag:NAME. A request that lacks one has an empty label for it."""
    labels = ["period" if name == "day" else "tags" if name.startswith("tag:") else name for name in by]
    plain = [label for label in labels if label in LABELS]
    if plain == labels:
        return ledger.totals("days", labels, first_day, last_day)

    # Only requests with a user or tags are in the attributed series. The others are what is left of the days'
    # totals, which are read second so that they hold every request that the first read saw.
    attributed = ledger.totals("attributed", labels, first_day, last_day)
    parts: defaultdict[tuple[str, ...], list[tuple[float, ...]]] = defaultdict(list)
    for values, sums in ledger.totals("days", plain or ["period"], first_day, last_day).items():
        known = dict(zip(plain, values, strict=False))
        parts[tuple(known.get(label, "") for label in labels)].append(sums)
    for values, sums in attributed.items():
        unattributed = tuple(value if label in LABELS else "" for label, value in zip(labels, values, strict=True))
        parts[unattributed].append(tuple(-amount for amount in sums))
        parts[tuple(map(_label, by, values))].append(sums)
    groups = {values: added(each) for values, each in parts.items()}
    rounded = {values: sums._replace(usd=abs(round(sums.usd, 9))) for values, sums in groups.items()}
    return {values: sums for values, sums in rounded.items() if any(sums)}


def _label(name: str, value: str) -> str:
    if not name.startswith("tag:"):
        return value
    return msgspec.json.decode(value, type=dict[str, str]).get(name.removeprefix("tag:"), "")
