"""What a provider reported that bears on the price, beyond the counts in `Tokens`."""

from msgspec import Struct


class Billing(Struct, kw_only=True, omit_defaults=True):
    usd: float | None = None  # the cost as the provider itself states it
