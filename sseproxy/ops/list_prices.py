"""A script for prices.py: reads a JSON list of [vendor, model, days since 1970], and writes their rates."""

import json
import sys
from datetime import UTC, datetime, timedelta
from typing import Any

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelPrice, TieredPrices

FIELDS = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
}


def rates(vendor: str, name: str, day: float) -> list[tuple[int, int, dict[str, float]]]:
    try:
        _, model = get_snapshot().find_provider_model(name, None, vendor, None)
    except LookupError:
        return []
    midnight = datetime.fromtimestamp(day * 86400, UTC)
    found, previous = [], None
    for second in range(0, 86400, 900):  # some vendors are cheaper at night
        prices = model.get_prices(midnight + timedelta(seconds=second))
        if prices is not previous and (prices.input_mtok is not None or name.endswith(":free")):
            found += [(second, above, price) for above, price in tiers(prices)]
        previous = prices
    return found


def tiers(prices: ModelPrice) -> list[tuple[int, dict[str, float]]]:
    """Some models cost more for every token once the prompt passes a length."""
    listed = {ours: price for ours, theirs in FIELDS.items() if (price := getattr(prices, theirs)) is not None}
    starts = {tier.start for price in listed.values() for tier in getattr(price, "tiers", ())}
    return [
        (above, {"input": 0, "output": 0} | {field: amount(price, above) for field, price in listed.items()})
        for above in sorted({-1, *starts})
    ]


def amount(price: Any, above: int) -> float:
    if isinstance(price, TieredPrices):
        price = next((tier.price for tier in reversed(price.tiers) if tier.start <= above), price.base)
    return float(price)


if __name__ == "__main__":
    json.dump([rates(*question) for question in json.load(sys.stdin.buffer)], sys.stdout)
