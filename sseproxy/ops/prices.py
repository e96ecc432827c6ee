"""What a request cost: from `[prices]`, else from the vendor's list price, else unknown."""

import logging
import subprocess
import sys
import time
from itertools import chain
from pathlib import Path

import msgspec

from sseproxy.config import Config
from sseproxy.config.schema import Price
from sseproxy.core.patterns import matches
from sseproxy.core.record import Attempt, Tokens
from sseproxy.ops.ledger.rows import Row

DAY = 86_400
MAX_CACHED = 10_000  # clients choose model names
RETRY_SECONDS = 60.0

# The second of the UTC day from which a price applies, and the input tokens above which it does.
Rate = tuple[int, int, Price]
Question = tuple[str, str, float]  # provider, model, days since 1970

log = logging.getLogger("sseproxy")


class NotLookedUp(Exception):
    """Ask again after `Prices.look_up`."""


class Prices:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._rates: dict[Question, list[Rate]] = {}  # empty if the price is unknown
        self._wanted: dict[Question, str] = {}  # with the vendor
        self._retry_at = 0.0

    def cost(self, row: Row) -> float | None:
        """US dollars, or None if unknown."""
        if row.provider is None or row.operation == "count":
            return 0.0
        if row.input_tokens is None:
            refused = row.ending == "failed" and row.first_output_seconds is None
            return 0.0 if refused else None
        prompt, output, cached, written, _ = row.tokens
        tokens = Tokens(input=prompt, output=output, cached=cached, cache_write=written)
        last = Attempt(provider=row.provider, model=row.provider_model or "", tokens=tokens)
        return self.cost_of(last, row.started_at)

    def cost_of(self, attempt: Attempt, at: float) -> float | None:
        """US dollars for an attempt that began at this Unix time, or None if unknown."""
        if attempt.billing and attempt.billing.usd is not None:
            return attempt.billing.usd
        if (tokens := attempt.tokens) is None:
            return 0.0 if attempt.ending == "failed" and attempt.estimate is None else None
        day, second = divmod(at, DAY)
        question = (attempt.provider, attempt.model.removeprefix("models/"), day)
        for start, above, price in reversed(self._rates_for(question)):
            if second >= start and tokens.input > above:
                return _dollars(tokens, price)
        return None

    def look_up(self) -> bool:
        """Fetch the list prices that `cost` lacked, if any. This takes about half a second."""
        wanted, self._wanted = self._wanted, {}
        if not wanted:
            return False
        try:
            answers = _list_prices([(vendor, model, day) for (_, model, day), vendor in wanted.items()])
        except (OSError, subprocess.SubprocessError, msgspec.DecodeError) as error:
            log.error("List prices could not be read, so costs are unknown for a minute: %s", error)
            self._retry_at = time.monotonic() + RETRY_SECONDS
        else:
            for question, rates in zip(wanted, answers, strict=True):
                self._remember(question, rates)
        return True

    def _rates_for(self, question: Question) -> list[Rate]:
        if (known := self._rates.get(question)) is not None:
            return known
        provider, model, _ = question
        prices, targets = self._config.prices, (f"{provider}/{model}", f"{provider}/models/{model}")
        patterns = (name for target in targets for name in prices if matches(target, [name]))
        price = next((prices[name] for name in chain(targets, patterns) if name in prices), None)
        vendor = self._config.providers[provider].pricing if provider in self._config.providers else None
        if price or not vendor:
            return self._remember(question, [(0, -1, price)] if price else [])
        if time.monotonic() < self._retry_at:
            return []
        self._wanted[question] = vendor
        raise NotLookedUp

    def _remember(self, question: Question, rates: list[Rate]) -> list[Rate]:
        if len(self._rates) >= MAX_CACHED:
            self._rates.clear()
        self._rates[question] = rates
        if not rates and any(key.usd_per_month is not None for key in self._config.keys.values()):
            target = "/".join(question[:2])
            log.warning("%r has no price, so it does not count toward usd_per_month; add it to [prices]", target)
        return rates


def _dollars(tokens: Tokens, price: Price) -> float:
    prompt, output, cached, written = tokens.input, tokens.output, tokens.cached, tokens.cache_write
    return (
        max(prompt - cached - written, 0) * price.input
        + cached * (price.input if price.cached is None else price.cached)
        + written * (price.input if price.cache_write is None else price.cache_write)
        + output * price.output
    ) / 1e6


def _list_prices(questions: list[tuple[str, str, float]]) -> list[list[Rate]]:
    """The price tables take 30 MB, so they are loaded in a process that ends at once."""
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
    return msgspec.json.decode(done.stdout, type=list[list[Rate]])
