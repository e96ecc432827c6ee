"""Makes a `Billing` from a provider's values, leaving out what is ordinary or of the wrong type."""

from typing import Any

from sseproxy.core.record import Billing

MAX_NAME = 200
_ORDINARY_TERMS = ("", "auto", "default", "standard", "on_demand", "unspecified")


def billing_of(model: Any, units: dict[str, float], usd: float | None = None, **terms: Any) -> Billing:
    return Billing(
        usd=usd,
        model=model if _is_name(model) else None,
        terms={name: term for name, term in terms.items() if _is_name(term) and term not in _ORDINARY_TERMS},
        units={name: amount for name, amount in units.items() if amount},
    )


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and 0 < len(value) <= MAX_NAME and value.isprintable()
