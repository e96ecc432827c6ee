"""Turns a page's figures into HTML, inside the frame that all pages share."""

import base64
import hashlib
import json
import shlex
import time
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any, get_args
from urllib.parse import quote, urlencode

from jinja2 import Environment, FileSystemLoader

from sseproxy.accounting import reports
from sseproxy.accounting.recorder import Recorder
from sseproxy.config import Config
from sseproxy.config.keys import Key
from sseproxy.config.schema import Team
from sseproxy.core.record import Flaw
from sseproxy.core.version import __version__
from sseproxy.storage.ledger.totals import DAY, ENDINGS, HOUR, dollars

_FOLDER = Path(__file__).with_name("templates")

_SCRIPT = (_FOLDER / "page.js").read_text(encoding="utf-8")
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
POLICY = (
    f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{_SCRIPT_HASH}';"
    " connect-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)


@dataclass(frozen=True, kw_only=True)
class Site:
    """What the pages are about."""

    config: Config
    recorder: Recorder
    keys: list[Key]
    keys_needed: bool
    origin: str  # scheme and host; links leave it out, since a proxy may have changed it
    prefix: str = ""
    teams: dict[str, Team] = field(default_factory=dict)
    has_key_store: bool = True
    may_change: bool = False  # the visitor may add, change and revoke keys
    key_store_error: str | None = None
    reload_failure: tuple[float, str] | None = None


def render(template: str, site: Site, problem: str | None, **figures: Any) -> str:
    """`problem` is why the ledger could not be read for this page."""
    problem = problem or site.recorder.ledger.problem
    return _render(template, site.prefix, site=site, problem=problem, **figures)


def refusal(prefix: str, message: str, sign_in: str | None, has_key_store: bool) -> str:
    """Tells a visitor why, and shows nothing of the site. `sign_in` is the address that asks for another key."""
    return _render("refused.html", prefix, message=message, sign_in=sign_in, has_key_store=has_key_store)


def _render(template: str, prefix: str, **figures: Any) -> str:
    def link(path: str, **query: object) -> str:
        given = {name: value for name, value in query.items() if value}
        return prefix + quote(path) + (f"?{urlencode(given)}" if given else "")

    return _templates.get_template(template).render(figures, link=link, now=time.time())


def _short(number: float) -> str:
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{letter}"
    return f"{number:.0f}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "\N{EN DASH}"
    if seconds < 1:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    if seconds < 2 * HOUR:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / HOUR:.0f} h" if seconds < 2 * DAY else f"{seconds / DAY:.0f} days"


def _period(period: str) -> str:
    return f"{period[:10]} {period[11:]}:00" if "T" in period else period


def _tick(period: str) -> str:
    """A chart's axis has no room for a whole time."""
    if "T" in period:
        return f"{period[11:]}:00"
    return f"{date.fromisoformat(period):%b %d}" if len(period) > len("2030-01") else period


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


_templates = Environment(
    loader=FileSystemLoader(_FOLDER), autoescape=True, trim_blocks=True, lstrip_blocks=True, auto_reload=False
)
_templates.globals.update(
    ENDINGS=ENDINGS, FLAWS=get_args(Flaw), SCRIPT=_SCRIPT, reports=reports, version=__version__, dollars=dollars
)
_templates.filters.update(
    short=_short,
    duration=_duration,
    counted=_counted,
    commas="{:,.0f}".format,
    clock=reports.clock,
    tick=_tick,
    period=_period,
    shell=shlex.quote,
    quoted=json.dumps,
)
