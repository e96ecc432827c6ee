"""The first page: what is wrong now, then traffic, providers, keys and the latest requests."""

import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

from sseproxy.accounting.open_requests import OpenRequest
from sseproxy.config import Config
from sseproxy.monitoring.health import History, State
from sseproxy.storage.ledger.interface import Ledger
from sseproxy.storage.ledger.rows import Row
from sseproxy.storage.ledger.totals import DAY, HOUR, Series, Totals, added, day_of, hour_of
from sseproxy.storage.location import StoreError
from sseproxy.web.status_pages.keys import standings
from sseproxy.web.status_pages.rendering import Site, render

RECENT = 10
TOP = 8
FLAW_DAYS = 7
FLAW_ROWS = 20
MAX_MODEL = 200
WAITING = 2.0  # seconds of silence from which a request is shown as waiting
_CANNOT_CHAT = re.compile(
    r"embed|rerank|moderat|whisper|transcri|\b(tts|bge|e5|gte|minilm|dall-e|gpt-image|imagen)\b", re.I
)


class ProviderHealth(NamedTuple):
    name: str
    state: State
    history: History
    silences: list[float]  # of the open requests that wait for it


class FlawRate(NamedTuple):
    provider: str
    model: str
    answers: int
    flawed: int


def overview(site: Site, query: Mapping[str, str]) -> str:
    now, problem = time.time(), None
    figures: dict[str, Any] = {}
    try:
        with site.recorder.ledger.reader() as ledger:
            figures = _figures(ledger, now)
        figures["keys"] = standings(site, now)
    except StoreError as error:
        figures, problem = {}, str(error)
    chosen = query.get("model", "").strip()[:MAX_MODEL]
    known = _chat_models(site.config, figures.get("recent", []), figures.get("flaw_rates", []))
    model = chosen if chosen and chosen.isprintable() else next(iter(known), None)
    return render(
        "overview.html",
        site,
        problem,
        providers=_providers(site, now),
        streams=site.recorder.metrics.open_streams(),
        model=model,
        needs_provider=len(site.config.providers) > 1 or bool(site.config.models),
        known_models=known,
        top=TOP,
        flaw_days=FLAW_DAYS,
        **figures,
    )


def _providers(site: Site, now: float) -> list[ProviderHealth]:
    """The worst come first."""
    histories, running = site.recorder.health.histories(), site.recorder.open_requests()
    providers = []
    for name in site.config.providers:
        history = histories.get(name) or History()
        providers.append(ProviderHealth(name, history.state(now), history, _silences(name, running)))
    return sorted(providers, key=lambda each: get_args(State).index(each.state))


def _silences(provider: str, running: list[OpenRequest]) -> list[float]:
    own = (each for each in running if each.target and each.target.startswith(f"{provider}/"))
    return [each.silent_seconds for each in own if each.silent_seconds >= WAITING]


def _figures(ledger: Ledger, now: float) -> dict[str, Any]:
    hours = [hour_of(now - back * HOUR) for back in reversed(range(24))]
    days = [day_of(now - back * DAY) for back in reversed(range(30))]

    def by(labels: str, series: Series, periods: list[str]) -> dict[str, Totals]:
        found = ledger.totals(series, labels.split("/"), periods[0], periods[-1])
        return {"/".join(names): sums for names, sums in found.items()}

    hourly = dict.fromkeys(hours, Totals()) | by("period", "hours", hours)
    models = by("provider/model", "models", days)
    models.pop("/", None)  # requests that reached no provider
    return {
        "hourly": hourly,
        "since": f"{hours[0]}:00:00Z",
        "daily": dict.fromkeys(days, Totals()) | by("period", "models", days),
        "last_day": added(hourly.values()),
        "attempts": by("provider", "attempts", hours),
        "resumed": by("provider", "resumed", hours),
        "models": sorted(models.items(), key=lambda each: (-each[1].usd, -each[1].requests))[:TOP],
        "flaw_rates": _flaw_rates(ledger, days[-FLAW_DAYS], days[-1]),
        "flaws_since": days[-FLAW_DAYS],
        "recent": ledger.recent(RECENT),
    }


def _flaw_rates(ledger: Ledger, first_day: str, last_day: str) -> list[FlawRate]:
    """Picks the targets with most flaws, and then the busiest. The providers of one model stand together."""
    flawed = ledger.totals("flawed", ["provider", "model"], first_day, last_day)
    answers = ledger.totals("answers", ["provider", "model"], first_day, last_day)
    rates = [
        FlawRate(provider, model, sums.requests, flawed.get((provider, model), Totals()).requests)
        for (provider, model), sums in answers.items()
    ]
    shown = sorted(rates, key=lambda each: (-each.flawed, -each.answers))[:FLAW_ROWS]
    return sorted(shown, key=lambda each: (each.model.rpartition("/")[2].casefold(), each.provider))


def _chat_models(config: Config, recent: list[Row], answered: list[FlawRate]) -> list[str]:
    """Returns names for the snippets. The configuration's come first, and of those, the ones that just answered."""
    targets = {name: model.targets for name, model in config.models.items() if "*" not in name}
    listed = [f"{name}/{model}" for name, provider in config.providers.items() for model in provider.models]
    listed += [target for model in config.models.values() for target in model.targets]
    targets |= {name: (name,) for name in listed if name not in targets and "*" not in name}
    embedders = {row.model for row in recent if row.ending == "clean" and row.operation == "embed"}
    proven = [row.model for row in recent if row.model and row.operation == "generate" and row.ending == "clean"]
    likely = [
        name
        for name, (first, *_) in targets.items()
        if name not in embedders and not _CANNOT_CHAT.search(f"{name} {first.partition('/')[2]}")
    ]
    used = [f"{each.provider}/{each.model}" for each in answered if each.provider in config.providers]
    return list(dict.fromkeys([*(name for name in likely if name in proven), *likely, *proven, *used]))
