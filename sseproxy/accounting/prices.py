"""What an attempt cost: what the provider says, else by `[prices]`, else by the vendor's list price, else unknown."""

import logging
import subprocess
import sys
import time
from itertools import chain
from pathlib import Path

import msgspec

from sseproxy.config import Config
from sseproxy.config.schema import Price
from sseproxy.core.profile import matches
from sseproxy.core.record import Attempt, Billing, Tokens

DAY = 86_400
MAX_CACHED = 10_000  # clients choose model names
RETRY_SECONDS = 60.0

Rate = dict[str, float]  # US dollars per million of each unit, on top of the rate of what it is a part of
Rates = list[tuple[int, int, Rate]]  # each from a second of the UTC day on, and above a number of input tokens
Terms = tuple[tuple[str, str], ...]
Question = tuple[str, str, Terms, float]  # vendor, model, terms, days since 1970

_NOTHING_MORE = Billing()
_NOT_SEEN: Rate = {}

log = logging.getLogger("sseproxy")


class NotLookedUp(Exception):
    """Ask again after `Prices.look_up`."""


class Prices:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._listed: dict[Question, Rates] = {}  # empty if the price is unknown
        self._configured: dict[tuple[str, str], Rate | None] = {}  # by provider and model
        self._wanted: set[Question] = set()
        self._retry_at = 0.0

    def cost_of(self, attempt: Attempt, at: float) -> float | None:
        """US dollars for an attempt that began at this Unix time, or None if unknown."""
        billing = attempt.billing or _NOTHING_MORE
        if billing.usd is not None:
            return billing.usd
        if attempt.tokens is None and not billing.units:
            return 0.0 if attempt.ending == "failed" and attempt.estimate is None else None
        terms = tuple(sorted(billing.terms.items()))
        counts = _counts(attempt.tokens) | billing.units
        total = self._cost(attempt.provider, attempt.model, billing.model, terms, at, counts)
        for call in billing.side_calls:
            more = self._cost(attempt.provider, call.model or attempt.model, None, terms, at, call.units)
            total = None if total is None or more is None else total + more
        return total

    def look_up(self) -> bool:
        """Fetch the list prices that `cost_of` lacked, if any. This takes about half a second."""
        wanted = list(self._wanted)  # other threads may add to it meanwhile
        if not wanted:
            return False
        try:
            answers = _list_prices(wanted)
        except (OSError, subprocess.SubprocessError, msgspec.DecodeError) as error:
            log.error("List prices could not be read, so costs are unknown for a minute: %s", error)
            self._retry_at = time.monotonic() + RETRY_SECONDS
        else:
            if len(self._listed) >= MAX_CACHED:
                self._listed.clear()
            self._listed.update(zip(wanted, answers, strict=True))
        self._wanted.difference_update(wanted)
        return True

    def _cost(
        self, provider: str, model: str, answered_by: str | None, terms: Terms, at: float, counts: dict[str, float]
    ) -> float | None:
        rate = self._configured_rate(provider, model)
        if rate is None and provider in self._config.providers and (vendor := self._config.providers[provider].pricing):
            day, second = divmod(at, DAY)
            names = dict.fromkeys(name.removeprefix("models/") for name in (answered_by, model) if name)
            rates = self._listed_rates([(vendor, name, terms, day) for name in names])
            prompt = counts.get("input_tokens", 0)
            rate = next((rate for start, above, rate in reversed(rates) if second >= start and prompt > above), None)
        if not rate or not rate.keys() & counts.keys():
            return None
        dollars = rate.get("requests", 0) + sum(count * rate.get(unit, 0) for unit, count in counts.items())
        return max(dollars, 0) / 1e6

    def _configured_rate(self, provider: str, model: str) -> Rate | None:
        if (rate := self._configured.get((provider, model), _NOT_SEEN)) is not _NOT_SEEN:
            return rate
        bare, prices = model.removeprefix("models/"), self._config.prices
        targets = (f"{provider}/{model}", f"{provider}/{bare}", f"{provider}/models/{bare}")
        patterns = (name for target in targets for name in prices if matches(target, [name]))
        rate = next((_rate(prices[name]) for name in chain(targets, patterns) if name in prices), None)
        if len(self._configured) >= MAX_CACHED:
            self._configured.clear()
        self._configured[provider, model] = rate
        return rate

    def _listed_rates(self, questions: list[Question]) -> Rates:
        """Those of the first model that has any."""
        answers = [self._listed.get(question) for question in questions]
        if None in answers and time.monotonic() >= self._retry_at:
            self._wanted.update([question for question in questions if question not in self._listed])
            raise NotLookedUp
        return next(filter(None, answers), [])


def _counts(tokens: Tokens | None) -> dict[str, float]:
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


def _list_prices(questions: list[Question]) -> list[Rates]:
    """The price tables take 16 MB, so they are loaded in a process that ends at once."""
    script = Path(__file__).with_name("list_prices.py")
    done = subprocess.run(
        [sys.executable, "-P", script],
        input=msgspec.json.encode(questions),
        capture_output=True,
        timeout=20,
        start_new_session=True,  # Ctrl-C would otherwise end it, and leave the last rows unpriced
    )
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise subprocess.SubprocessError(last_line or f"exit status {done.returncode}")
    return msgspec.json.decode(done.stdout, type=list[Rates])
