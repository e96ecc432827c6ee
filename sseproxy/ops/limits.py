"""The limits of a client key. Days and months are UTC."""

import math
import time
from datetime import UTC, datetime, timedelta

from sseproxy.config.schema import ClientKey
from sseproxy.core.errors import ApiError, CallerError
from sseproxy.ops.journal import Journal
from sseproxy.ops.ledger.totals import DAY, day_of, month_of


def has_budget(limits: ClientKey) -> bool:
    return limits.tokens_per_day is not None or limits.usd_per_month is not None


def enforce(key: str, limits: ClientKey, journal: Journal) -> None:
    """The longest wait is tested first, and the rate last so that a refused request does not count."""
    now = time.time()
    # Rounded, because ten dimes in floating point fall short of a dollar.
    if (usd := limits.usd_per_month) is not None and round(journal.spent((month_of(now), key)), 9) >= usd:
        raise _refusal(key, f"usd_per_month = {usd:.10g}", "insufficient_quota", _next_month(now) - now)
    if (tokens := limits.tokens_per_day) and journal.spent((day_of(now), key)) >= tokens:
        raise _refusal(key, f"tokens_per_day = {tokens}", "insufficient_quota", DAY - now % DAY)
    if (rate := limits.requests_per_minute) and (wait := journal.admit(key, rate)):
        raise _refusal(key, f"requests_per_minute = {rate}", "rate_limit_exceeded", wait)


def _next_month(now: float) -> float:
    first = datetime.fromtimestamp(now, UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    return (first + timedelta(days=31)).replace(day=1).timestamp()


def _refusal(key: str, limit: str, code: str, wait: float) -> ApiError:
    seconds = math.ceil(wait)
    message = f"The key {key!r} has reached its limit, {limit}. Try again in {timedelta(seconds=seconds)}."
    return CallerError(429, message, code=code, retry_after=seconds)
