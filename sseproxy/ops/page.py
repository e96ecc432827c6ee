"""The status page: gathers what `page.html` shows."""

import base64
import hashlib
import json
import re
import shlex
import time
from datetime import date
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sseproxy.config import Config
from sseproxy.core.version import __version__
from sseproxy.ops.journal import Journal
from sseproxy.ops.ledger.interface import Ledger, LedgerError
from sseproxy.ops.ledger.totals import DAY, ENDINGS, HOUR, Series, Totals, added, day_of, dollars, hour_of, month_of

if TYPE_CHECKING:
    from jinja2 import Environment

RECENT = 25
TOP = 8

# Browsers offer the clipboard on HTTPS and loopback only; elsewhere the text is left selected.
SCRIPT = """
for (const button of document.querySelectorAll("button.copy")) {
  button.hidden = false;
  button.onclick = async () => {
    const text = button.nextElementSibling;
    getSelection().selectAllChildren(text);
    await navigator.clipboard?.writeText(text.textContent);
    button.textContent = navigator.clipboard ? "Copied" : "Selected";
  };
}
"""
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()
POLICY = (
    f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{_SCRIPT_HASH}';"
    " base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def render(config: Config, journal: Journal, cooling: dict[str, float], streams: int, base_url: str) -> str:
    now, problem = time.time(), journal.problem
    try:
        with journal.reader() as ledger:
            figures = _figures(config, ledger, now)
    except LedgerError as error:
        figures, problem = {}, str(error)
    example = next((name for name in config.models if "*" not in name), f"{next(iter(config.providers))}/MODEL")
    template = _templates().get_template("page.html")
    return template.render(
        figures,
        config=config,
        problem=problem,
        in_memory=journal.location is None,
        cooling={name: due - now for name, due in sorted(cooling.items())},
        streams=streams,
        base_url=base_url,
        prefix=re.sub("^[^/]*//[^/]*", "", base_url),  # links leave out the host, which a proxy may have changed
        model=example,
        now=now,
    )


def _figures(config: Config, ledger: Ledger, now: float) -> dict[str, Any]:
    hours = [hour_of(now - back * HOUR) for back in reversed(range(24))]
    days = [day_of(now - back * DAY) for back in reversed(range(30))]

    def by(labels: str, series: Series, periods: list[str]) -> dict[str, Totals]:
        found = ledger.totals(series, labels.split("/"), periods[0], periods[-1])
        return {"/".join(names): sums for names, sums in found.items()}

    hourly = dict.fromkeys(hours, Totals()) | by("period", "hours", hours)
    models = by("provider/model", "days", days)
    models.pop("/", None)  # requests that reached no provider
    return {
        "hourly": hourly,
        "daily": dict.fromkeys(days, Totals()) | by("period", "days", days),
        "last_day": added(hourly.values()),
        "attempts": dict.fromkeys(config.providers, Totals()) | by("provider", "attempts", hours),
        "latest_attempts": by("provider", "attempts", hours[-2:]),
        "models": sorted(models.items(), key=lambda each: (-each[1].usd, -each[1].requests))[:TOP],
        "keys": dict.fromkeys(config.keys, Totals()) | by("key", "days", days),
        "spent": {key: (ledger.spent((days[-1], key)), ledger.spent((month_of(now), key))) for key in config.keys},
        "recent": ledger.recent(RECENT),
    }


def _short(number: float) -> str:
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{letter}"
    return f"{number:.0f}"


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, FileSystemLoader

    templates = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(ENDINGS=ENDINGS, SCRIPT=SCRIPT, version=__version__, dollars=dollars)
    templates.filters.update(
        short=_short,
        commas="{:,.0f}".format,
        duration=lambda seconds: f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s",
        clock=lambda moment: time.strftime("%b %d %H:%M:%S", time.gmtime(moment)),
        tick=lambda period: f"{period[11:]}:00" if "T" in period else f"{date.fromisoformat(period):%b %d}",
        shell=shlex.quote,
        quoted=json.dumps,
    )
    return templates
