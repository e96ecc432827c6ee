"""What a provider reported that bears on the price, beyond the counts in `Tokens`."""

from msgspec import Struct


class Billing(Struct, kw_only=True, omit_defaults=True):
    """`terms` and `units` use the names of the genai-prices package."""

    usd: float | None = None  # the cost as the provider itself states it
    model: str | None = None  # the one that answered, which may not be the one that was asked for
    terms: dict[str, str] = {}  # service_tier, speed
    units: dict[str, float] = {}  # such as cache_write_1h_tokens or web_searches; they go over the counts in `Tokens`
    side_calls: list["Billing"] = []  # other models that the provider consulted, with all their tokens in `units`
