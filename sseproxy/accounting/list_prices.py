"""A script for prices.py: reads a JSON list of [vendor, model, terms, days since 1970], and writes their rates.

Within one tier and time of day, a cost grows in a straight line with each count. So genai-prices is asked what one
more of each unit costs, and a worker needs none of its tables.
"""

import json
import sys
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Any

from genai_prices import Usage
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelPrice, PriceCalculation

MEDIA = ("audio", "image", "video")
# A usage in which every count can grow by one, and still be less than those that it is a part of.
SAMPLE = {
    **dict.fromkeys(("input_tokens", "output_tokens"), 1000),
    **dict.fromkeys(("cache_read_tokens", "cache_write_tokens", "output_reasoning_tokens", "audio_seconds"), 100),
    **{f"{side}_{medium}_tokens": 100 for side in ("input", "output") for medium in MEDIA},
    **{f"cache_{medium}_read_tokens": 10 for medium in MEDIA},
    **dict.fromkeys(("cache_write_1h_tokens", "web_searches", "storage_searches"), 10),
    **dict.fromkeys(("input_audio_seconds", "input_characters"), 20),
}


def rates(vendor: str, name: str, terms: list[tuple[str, str]], day: float) -> list[tuple[int, int, dict[str, float]]]:
    try:
        provider, model = get_snapshot().find_provider_model(name, None, vendor, None)
    except LookupError:
        return []
    midnight = datetime.fromtimestamp(day * 86400, UTC)
    found, previous = [], None
    for second in range(0, 86400, 900):  # some vendors are cheaper at night
        when = midnight + timedelta(seconds=second)
        prices = model.get_prices(when, dict(terms))
        if prices != previous:
            cost = partial(model.calc_price, provider=provider, genai_request_timestamp=when, price_context=dict(terms))
            by_tokens = prices.input_mtok is not None or name.endswith(":free")
            found += [(second, above, per_million(cost, above, by_tokens)) for above in tiers(prices)]
        previous = prices
    return found


def tiers(prices: ModelPrice) -> list[int]:
    """Some models cost more for every token once the prompt passes a length."""
    return sorted({-1, *(tier.start for price in vars(prices).values() for tier in getattr(price, "tiers", ()))})


def per_million(cost: Callable[[Usage], PriceCalculation], above: int, by_tokens: bool) -> dict[str, float]:
    """A part's rate is what it adds to that of its whole, so a cached token's is below zero."""

    def dollars(counts: dict[str, int]) -> Decimal:
        return cost(Usage(**counts)).total_price

    sample = SAMPLE | {"input_tokens": SAMPLE["input_tokens"] + above}
    base = dollars(sample)
    steps = {unit: dollars(sample | {unit: count + 1}) - base for unit, count in sample.items()}
    steps["requests"] = dollars(dict.fromkeys(sample, 0))
    listed = {unit: float(step * 10**6) for unit, step in steps.items() if step}
    return {"input_tokens": 0} | listed if by_tokens else listed


def rates_or_none(question: list[Any]) -> list[tuple[int, int, dict[str, float]]]:
    try:
        return rates(*question)
    except ValueError:  # the model has a price for a unit that no reply counts
        return []


if __name__ == "__main__":
    json.dump(list(map(rates_or_none, json.load(sys.stdin.buffer))), sys.stdout)
