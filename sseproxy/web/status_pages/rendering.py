"""Turns a page's figures into HTML, inside the frame that all pages share."""

import base64
import hashlib
import json
import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args
from urllib.parse import quote, urlencode

from sseproxy.accounting.recorder import Recorder
from sseproxy.config import Config
from sseproxy.config.keys import Key
from sseproxy.core.record import Flaw
from sseproxy.core.version import __version__
from sseproxy.storage.ledger.rows import lacks_usage
from sseproxy.storage.ledger.totals import DAY, ENDINGS, HOUR, dollars

if TYPE_CHECKING:
    from jinja2 import Environment

# The pages work without this. Browsers offer the clipboard on HTTPS and loopback only; elsewhere the text is selected.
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
    " base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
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
    key_store_error: str | None = None
    reload_failure: tuple[float, str] | None = None

    def catch_up(self) -> None:
        """So that a request which has just ended is in the ledger, and a ledger with none exists."""
        self.recorder.flush()
        self.recorder.ledger.ask(lambda ledger: ledger.indexed_to())


def render(template: str, site: Site, problem: str | None, **figures: Any) -> str:
    """`problem` is why the ledger could not be read for this page."""
    problem = problem or site.recorder.ledger.problem
    return _render(template, site.prefix, site=site, problem=problem, **figures)


def refusal(prefix: str, status: int, message: str, keys_needed: bool) -> str:
    """For a visitor who may see nothing of the site."""
    return _render("refused.html", prefix, status=status, message=message, keys_needed=keys_needed)


def number_in(query: Mapping[str, str], name: str) -> int | None:
    text = query.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 20 else None


def _render(template: str, prefix: str, **figures: Any) -> str:
    def link(path: str, **query: object) -> str:
        given = {name: value for name, value in query.items() if value}
        return prefix + quote(path) + (f"?{urlencode(given)}" if given else "")

    return _templates().get_template(template).render(figures, link=link, now=time.time())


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
        return f"{seconds:.{int(seconds < 10)}f} s"
    if seconds < 2 * HOUR:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / HOUR:.0f} h" if seconds < 2 * DAY else f"{seconds / DAY:.0f} days"


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, FileSystemLoader  # most workers never show a page

    templates = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.globals.update(
        ENDINGS=ENDINGS,
        FLAWS=get_args(Flaw),
        lacks_usage=lacks_usage,
        SCRIPT=SCRIPT,
        version=__version__,
        dollars=dollars,
    )
    templates.filters.update(
        short=_short,
        duration=_duration,
        counted=_counted,
        commas="{:,.0f}".format,
        clock=lambda moment: time.strftime("%b %d %H:%M:%S", time.gmtime(moment)),
        tick=lambda period: f"{period[11:]}:00" if "T" in period else f"{date.fromisoformat(period):%b %d}",
        shell=shlex.quote,
        quoted=json.dumps,
    )
    return templates
