"""What an attempt cost: what the provider says, else by `[prices]`, else by the vendor's list price, else unknown.

A budget is charged even then, at the rates of `unpriced`.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from sseproxy.config import Config
from sseproxy.config.schema import Price
from sseproxy.core.profile import matches
from sseproxy.core.record import Attempt, Billing, Record, Tokens
from sseproxy.storage.ledger.rows import MAX_TOKENS, bounded

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

MAX_USD = 1e12  # a provider can report any number, and one that is not finite would spoil every sum
MAX_CACHED = 1024  # names, since clients choose them
MAX_NAME = 256  # characters; no listed model has more

FREE = "free"  # in place of a vendor

Counts = dict[str, float]  # by unit, named as in genai-prices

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
_NO_CHARGE = Price(input=0, output=0)

log = logging.getLogger("sseproxy")


class Bill(NamedTuple):
    """What a budget pays."""

    usd: float
    unpriced_usd: float = 0  # the part of it that is at the rates of `unpriced`


class Prices:
    def __init__(self, config: Config) -> None:
        self._vendors = {name: provider.pricing for name, provider in config.providers.items()}
        self._prices = config.prices
        self._unpriced = config.server.unpriced
        self._price_by_target: dict[tuple[str, str], Price | None] = {}
        self._dearest: dict[tuple[object, ...], tuple[str, str]] = {}

    def priced(self, record: Record) -> tuple[Record, float]:
        """Returns it with its costs, and the unpriced part of its charge. One unknown cost makes `usd` unknown."""
        attempts = [replace(each, usd=self.cost_of(each, record.started_at)) for each in record.attempts]
        known = [each.usd for each in attempts if each.usd is not None]
        usd = sum(known, 0.0) if len(known) == len(attempts) else None
        bills = [self.bill_for(each, record.started_at) for each in attempts]
        priced = replace(record, attempts=attempts, usd=usd, charged_usd=sum((each.usd for each in bills), 0.0))
        return priced, sum(each.unpriced_usd for each in bills)

    def bill_for(self, attempt: Attempt, at: float) -> Bill:
        """The attempt has its `usd`. Its estimate stands in for what its provider did not report."""
        billing, usd = attempt.billing or _NOTHING_MORE, attempt.usd
        if attempt.estimate:
            with_estimates = replace(billing, units=attempt.units | billing.units)
            estimated = self.cost_of(replace(attempt, tokens=attempt.estimate, billing=with_estimates), at)
            usd = usd if estimated is None else max(usd or 0.0, estimated)
        if usd is not None:
            return Bill(usd)
        if attempt.tokens is None and "calls" in attempt.units:
            prompt = {"input_tokens": float(attempt.estimate.input if attempt.estimate else 0)}
            usd = max(self._unpriced.per_request * attempt.units["calls"], _token_cost(self._unpriced, prompt))
        else:
            own = _counts(bounded(attempt.estimate or attempt.tokens))
            usd = sum(_token_cost(self._unpriced, each) for each in (own, *(call.units for call in billing.side_calls)))
        return Bill(min(usd, MAX_USD), min(usd, MAX_USD))

    def dearest(self, targets: frozenset[tuple[str, str]], most: Attempt, at: float) -> Bill:
        """The highest bill for this estimate, among these providers and models.

        A name may have dozens of targets, so the dearest is remembered for estimates of about the same size.
        """
        tokens = most.estimate or Tokens()
        kind = (targets, tokens.input.bit_length(), tokens.output.bit_length(), *most.units)
        known = self._dearest.get(kind)
        bills = {
            (provider, model): self.bill_for(replace(most, provider=provider, model=model), at)
            for provider, model in ([known] if known else targets)
        }
        if len(self._dearest) >= MAX_CACHED:
            self._dearest.clear()
        dearest = self._dearest[kind] = max(bills, key=bills.__getitem__)
        return bills[dearest]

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
        price = self._configured_price(attempt.provider, attempt.model)
        fee = price.per_request * attempt.units.get("calls", 1) if price else 0.0
        if attempt.tokens is None and not billing.units:
            if attempt.ending == "failed" and attempt.estimate is None:
                return 0.0
            is_known = price and _is_flat(price) and (attempt.ending in ("clean", "repaired") or not fee)
            return fee if is_known else None
        counts = _counts(bounded(attempt.tokens)) | billing.units
        total = self._cost(attempt.provider, attempt.model, billing.model, billing.terms, at, counts)
        for call in billing.side_calls:
            more = self._cost(attempt.provider, call.model or attempt.model, None, billing.terms, at, call.units)
            total = None if total is None or more is None else total + more
        return None if total is None else total + fee

    def _cost(
        self, provider: str, model: str, answered_by: str | None, terms: dict[str, str], at: float, counts: Counts
    ) -> float | None:
        if price := self._configured_price(provider, model):
            return _token_cost(price, counts) if _is_flat(price) or counts.keys() & _TOKEN_UNITS else None
        if vendor := self._vendors.get(provider):
            # Bedrock's price depends on the inference profile, which the reply's name for the model leaves out.
            names = (model, answered_by) if vendor == "aws" else (answered_by, model)
            for name in filter(None, names):
                if listed := _find_model(vendor, name.removeprefix("models/")[:MAX_NAME]):
                    return _list_price(*listed, name, terms, at, counts)
        return None

    def _configured_price(self, provider: str, model: str) -> Price | None:
        """A name beats a pattern."""
        with suppress(KeyError):
            return self._price_by_target[provider, model]
        bare = model.removeprefix("models/")
        targets = (f"{provider}/{model}", f"{provider}/{bare}", f"{provider}/models/{bare}")
        patterns = (name for target in targets for name in self._prices if matches(target, [name]))
        otherwise = _NO_CHARGE if self._vendors.get(provider) == FREE else None
        price = next((self._prices[name] for name in chain(targets, patterns) if name in self._prices), otherwise)
        if len(self._price_by_target) >= MAX_CACHED:
            self._price_by_target.clear()
        if len(model) <= MAX_NAME:
            self._price_by_target[provider, model] = price
        return price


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


def _is_flat(price: Price) -> bool:
    """Whether a call costs the same whatever its tokens."""
    return not (price.input or price.output or price.cached or price.cache_write)


def _token_cost(price: Price, counts: Counts) -> float:
    # The cache's tokens are a part of the input, so they add only the difference.
    parts = {"cache_read_tokens": price.cached, "cache_write_tokens": price.cache_write}
    rates = {unit: dollars - price.input for unit, dollars in parts.items() if dollars is not None}
    rates |= {"input_tokens": price.input, "output_tokens": price.output}
    return max(sum(min(counts.get(unit, 0), 2 * MAX_TOKENS) * rate for unit, rate in rates.items()), 0) / 1e6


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

    is_free = name.endswith(":free") or model.id == "moderation"
    has_token_price = is_free or model.get_prices(when, terms).input_mtok is not None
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
