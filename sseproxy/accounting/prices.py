"""What an attempt cost: what the provider says, else by `[prices]`, else by the vendor's list price, else unknown."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from itertools import chain
from typing import TYPE_CHECKING

from msgspec.structs import replace

from sseproxy.config import Config
from sseproxy.config.schema import Price
from sseproxy.core.profile import matches
from sseproxy.core.record import Attempt, Billing, Record, Tokens
from sseproxy.storage.ledger.rows import bounded

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

MAX_USD = 1e12  # a provider can report any number, and one that is not finite would spoil every sum
MAX_CACHED = 1024  # names, since clients choose them
MAX_NAME = 256  # characters; no listed model has more

Counts = dict[str, float]  # by unit, named as in genai-prices
Rate = dict[str, float]  # US dollars per million of each unit, on top of the rate of what it is a part of

_TOKEN_UNITS = {"input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "output_reasoning_tokens"}
_MEDIA = ("audio", "image", "video")
_ALL_UNITS = {
    *_TOKEN_UNITS,
    *(f"{side}_{medium}_tokens" for side in ("input", "output") for medium in _MEDIA),
    *(f"cache_{medium}_read_tokens" for medium in _MEDIA),
    *("cache_write_1h_tokens", "web_searches", "storage_searches"),
    *("audio_seconds", "input_audio_seconds", "input_characters"),
}
_NOTHING_MORE = Billing()

log = logging.getLogger("sseproxy")


class Prices:
    def __init__(self, config: Config) -> None:
        self._vendors = {name: provider.pricing for name, provider in config.providers.items()}
        self._rates = {name: _rate(price) for name, price in config.prices.items()}
        self._rate_by_target: dict[tuple[str, str], Rate] = {}

    def priced(self, record: Record) -> Record:
        """Returns it with `usd` on it and on its attempts. One unknown cost makes the sum unknown."""
        attempts = [replace(each, usd=self.cost_of(each, record.started_at)) for each in record.attempts]
        known = [each.usd for each in attempts if each.usd is not None]
        return replace(record, attempts=attempts, usd=sum(known, 0.0) if len(known) == len(attempts) else None)

    def charge_for(self, priced: Record) -> float:
        """What a budget pays. An attempt's estimate stands in for what its provider did not report."""
        total = 0.0
        for attempt in priced.attempts:
            usd = attempt.usd or 0.0
            if attempt.estimate:
                usd = max(usd, self.cost_of(replace(attempt, tokens=attempt.estimate), priced.started_at) or 0.0)
            total += usd
        return total

    def cost_of(self, attempt: Attempt, at: float) -> float | None:
        """US dollars for an attempt that began at this Unix time, or None if unknown."""
        try:
            usd = self._total(attempt, at)
        except Exception:  # the row matters more than its cost
            log.exception("%r could not be priced", attempt.target[:MAX_NAME])
            return None
        return usd if usd is not None and 0 <= usd <= MAX_USD else None

    def _total(self, attempt: Attempt, at: float) -> float | None:
        billing = attempt.billing or _NOTHING_MORE
        if billing.usd is not None:
            return billing.usd
        if attempt.tokens is None and not billing.units:
            return 0.0 if attempt.ending == "failed" and attempt.estimate is None else None
        counts = _counts(bounded(attempt.tokens)) | billing.units
        total = self._cost(attempt.provider, attempt.model, billing.model, billing.terms, at, counts)
        for call in billing.side_calls:
            more = self._cost(attempt.provider, call.model or attempt.model, None, billing.terms, at, call.units)
            total = None if total is None or more is None else total + more
        return total

    def _cost(
        self, provider: str, model: str, answered_by: str | None, terms: dict[str, str], at: float, counts: Counts
    ) -> float | None:
        if rate := self._configured_rate(provider, model):
            if not rate.keys() & counts.keys():
                return None
            per_million = sum(count * rate.get(unit, 0) for unit, count in counts.items())
            return max(per_million, 0) / 1e6
        if vendor := self._vendors.get(provider):
            for name in filter(None, (answered_by, model)):
                if listed := _find_model(vendor, name.removeprefix("models/")[:MAX_NAME]):
                    return _list_price(*listed, name, terms, at, counts)
        return None

    def _configured_rate(self, provider: str, model: str) -> Rate:
        """Empty if `[prices]` has none. A name beats a pattern."""
        if (rate := self._rate_by_target.get((provider, model))) is not None:
            return rate
        bare = model.removeprefix("models/")
        targets = (f"{provider}/{model}", f"{provider}/{bare}", f"{provider}/models/{bare}")
        patterns = (name for target in targets for name in self._rates if matches(target, [name]))
        rate = next((self._rates[name] for name in chain(targets, patterns) if name in self._rates), {})
        if len(self._rate_by_target) >= MAX_CACHED:
            self._rate_by_target.clear()
        if len(model) <= MAX_NAME:
            self._rate_by_target[provider, model] = rate
        return rate


def _counts(tokens: Tokens | None) -> Counts:
    if tokens is None:
        return {}
    return {
        "input_tokens": max(tokens.input, tokens.cached + tokens.cache_write),
        "cache_read_tokens": tokens.cached,
        "cache_write_tokens": tokens.cache_write,
        "output_tokens": tokens.output,
        "output_reasoning_tokens": min(tokens.reasoning, tokens.output),
    }


def _rate(price: Price) -> Rate:
    parts = {"cache_read_tokens": price.cached, "cache_write_tokens": price.cache_write}
    wholes = {"input_tokens": price.input, "output_tokens": price.output}
    return wholes | {unit: dollars - price.input for unit, dollars in parts.items() if dollars is not None}


@lru_cache(maxsize=MAX_CACHED)
def _find_model(vendor: str, name: str) -> tuple[Provider, ModelInfo] | None:
    """The first call loads the price tables, which take 17 MB."""
    from genai_prices.data_snapshot import DataSnapshot, get_snapshot

    # A snapshot remembers every name that it is asked for, so this one is thrown away.
    snapshot = DataSnapshot(providers=get_snapshot().providers, from_auto_update=False)
    try:
        return snapshot.find_provider_model(name, None, vendor, None)
    except LookupError:
        return None


def _list_price(
    vendor: Provider, model: ModelInfo, name: str, terms: dict[str, str], at: float, counts: Counts
) -> float | None:
    from genai_prices import Usage

    when = datetime.fromtimestamp(at, UTC)

    def cost(usage: Counts) -> float:
        price = model.calc_price(Usage(**usage), vendor, genai_request_timestamp=when, price_context=terms)
        return float(price.total_price)

    has_token_price = model.get_prices(when, terms).input_mtok is not None or name.endswith(":free")
    for usage in _usages(counts):
        with suppress(ValueError):
            usd = cost(usage)
            # A model that is priced by a unit which the reply does not count is not free.
            is_counted = (has_token_price and "input_tokens" in counts) or usd > cost({})
            return usd if is_counted else None
    return None


def _usages(counts: Counts) -> Iterator[Counts]:
    """genai-prices refuses parts that exceed their whole, so each further usage leaves more parts out."""
    # It also refuses to guess an overlap, such as cached audio, so the zeros are spelled out.
    units = _TOKEN_UNITS if counts.keys() <= _TOKEN_UNITS else _ALL_UNITS
    usage = {unit: counts.get(unit, 0) for unit in units}
    yield usage
    yield {unit: 0 if unit.startswith("cache_") or "reasoning" in unit else count for unit, count in usage.items()}
    yield {unit: usage[unit] for unit in ("input_tokens", "output_tokens")}
