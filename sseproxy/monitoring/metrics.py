"""Prometheus metrics. Each worker counts in plain numbers, and a scrape adds up all the workers' files."""

import math
import os
import re
import threading
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from sseproxy.core.record import Attempt
from sseproxy.monitoring.stderr import STDERR
from sseproxy.storage.ledger.rows import TOKEN_KINDS, Row, counts

if TYPE_CHECKING:
    from prometheus_client import Metric

# The configuration bounds every label but `model`, which has a limit of its own.
MAX_UNNAMED_MODELS = 20  # for each provider, beside those that the configuration names
_PLAIN_NAME = re.compile(r"[\w./:@-]+", re.ASCII)
COUNTERS = {
    "requests": ("Requests, by the last provider tried.", ("provider", "format", "status", "ending")),
    "attempts": ("Calls to providers, fallbacks included.", ("provider", "ending")),
    "fallbacks": ("Attempts after which another key or target was tried.", ("provider",)),
    "resumes": ("Answers that broke off after output, and that a further attempt took over.", ("provider",)),
    "repairs": ("Repairs made to answers.", ("provider", "repair")),
    "answers": ("Answers from providers, sound or flawed.", ("provider", "model")),
    "flaws": (
        "Answers that had a flaw, whether or not a further attempt saved the request.",
        ("provider", "model", "flaw"),
    ),
    "tokens": (
        "Tokens of all attempts. input includes cached and cache_write; output, reasoning.",
        ("provider", "kind"),
    ),
    "cost_usd": ("Known cost in US dollars.", ("provider",)),
    "unpriced_requests": ("Requests whose cost is not known in full.", ("provider",)),
    "ledger_dropped_rows": ("Rows dropped because the ledger failed for too long.", ()),
    "log_dropped_lines": ("Log lines dropped because nothing read the log.", ()),
}
GAUGES = {
    "open_streams": "Requests that hold a stream slot.",
    "ledger_failing_workers": "Workers that cannot use the ledger.",
    "ledger_waiting_rows": "Rows that are not written yet.",
    "reload_failed": "1 if the last reload failed, so that the configuration before it still holds.",
}
FIRST_OUTPUT_BOUNDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, math.inf)
STALE_SECONDS = 30  # a file this old is a dead worker's: its counters stand and its gauges do not

Numbers = dict[tuple[str, ...], float]  # by the metric's name and then its labels


class Metrics:
    def __init__(self, folder: Path | None, ledger_health: Callable[[], tuple[bool, int, int]]) -> None:
        self._file = folder / f"{os.urandom(8).hex()}.json" if folder else None
        self._ledger_health = ledger_health
        self._numbers: Numbers = defaultdict(float)
        self._published: Numbers = {}
        self.named_targets: set[str] = set()  # "provider/model", as the configuration has them
        self._unnamed_models: defaultdict[str, set[str]] = defaultdict(set)  # by provider
        self._renew_at = 0.0
        self._lock = threading.Lock()
        self._publishing = threading.Lock()

    def add_streams(self, change: int) -> None:
        with self._lock:
            self._numbers["open_streams",] += change

    def reloaded(self, ok: bool) -> None:
        with self._lock:
            self._numbers["reload_failed",] = float(not ok)

    def count(self, rows: list[Row]) -> None:
        with self._lock:
            for row in rows:
                _count(row, self._numbers)
                for attempt in row.judged:
                    model = self._model_label(attempt)
                    self._numbers["answers", attempt.provider, model] += 1
                    if attempt.flaw:
                        self._numbers["flaws", attempt.provider, model, attempt.flaw] += 1

    def publish(self) -> Numbers:
        """This worker's numbers, which the others can read from now on."""
        with self._publishing:
            with self._lock:
                numbers = dict(self._numbers)
            names = ("ledger_failing_workers",), ("ledger_waiting_rows",), ("ledger_dropped_rows",)
            numbers.update(zip(names, map(float, self._ledger_health()), strict=True))
            numbers["log_dropped_lines",] = STDERR.dropped
            must_renew = time.monotonic() > self._renew_at and any(numbers.get((name,)) for name in GAUGES)
            if self._file and (numbers != self._published or must_renew):
                with suppress(OSError):  # the others keep reading the last file
                    # Cleaners remove idle folders. At exit the last worker does, and that one must stay away.
                    if threading.main_thread().is_alive():
                        self._file.parent.mkdir(mode=0o700, exist_ok=True)
                    draft = self._file.with_suffix(".draft")
                    draft.write_bytes(msgspec.json.encode(list(numbers.items())))
                    draft.replace(self._file)
                    self._published, self._renew_at = numbers, time.monotonic() + STALE_SECONDS / 6
            return numbers

    def open_streams(self) -> int:
        return int(self._of_all_workers()["open_streams",])

    def exposition(self) -> tuple[bytes, str]:
        from prometheus_client import generate_latest

        return generate_latest(self), "text/plain; version=0.0.4; charset=utf-8"

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
        from prometheus_client.utils import floatToGoString

        numbers = self._of_all_workers()
        series = sorted(numbers)
        for name, (meaning, labels) in COUNTERS.items():
            counter = CounterMetricFamily(f"sseproxy_{name}", meaning, labels=labels)
            for each in series:
                if each[0] == name:
                    counter.add_metric(each[1:], numbers[each])
            yield counter
        for name, meaning in GAUGES.items():
            yield GaugeMetricFamily(f"sseproxy_{name}", meaning, numbers[name,])
        histogram = HistogramMetricFamily(
            "sseproxy_first_output_seconds", "Time from the request to its first output.", labels=["provider"]
        )
        bounds = list(map(floatToGoString, FIRST_OUTPUT_BOUNDS))
        for provider in (each[1] for each in series if each[0] == "first_output_sum"):
            counts = accumulate(numbers["first_output", provider, str(index)] for index in range(len(bounds)))
            buckets = list(zip(bounds, counts, strict=True))
            histogram.add_metric([provider], buckets, numbers["first_output_sum", provider])
        yield histogram

    def _model_label(self, attempt: Attempt) -> str:
        """Clients choose names, and some servers answer to any."""
        if attempt.target in self.named_targets:
            return attempt.model
        seen = self._unnamed_models[attempt.provider]
        if len(seen) < MAX_UNNAMED_MODELS and _PLAIN_NAME.fullmatch(attempt.model):
            seen.add(attempt.model)
        return attempt.model if attempt.model in seen else "(other)"

    def _of_all_workers(self) -> Numbers:
        # Publishing first keeps a counter from falling when the next scrape reaches another worker.
        numbers = defaultdict(float, self.publish())
        for file in set(self._file.parent.glob("*.json")) - {self._file} if self._file else ():
            with suppress(OSError, msgspec.DecodeError):
                alive = time.time() - file.stat().st_mtime < STALE_SECONDS
                for each, value in msgspec.json.decode(file.read_bytes(), type=list[tuple[tuple[str, ...], float]]):
                    if each[0] == "reload_failed":  # every worker knows it, and a dead one's may be out of date
                        continue
                    if alive or each[0] not in GAUGES:
                        numbers[each] += value
        return numbers


def _count(row: Row, numbers: Numbers) -> None:
    provider = row.provider or ""
    numbers["requests", provider, row.client_format, str(row.status), row.ending] += 1
    for attempt in row.attempts:
        numbers["attempts", attempt.provider, attempt.ending] += 1
        if attempt.resumed:
            numbers["resumes", attempt.provider] += 1
    for attempt in row.attempts[:-1]:
        numbers["fallbacks", attempt.provider] += 1
    for repair in row.repairs:
        numbers["repairs", provider, repair] += 1
    _count_use(row, numbers)
    if row.unpriced:
        numbers["unpriced_requests", provider] += 1
    if (seconds := row.first_output_seconds) is not None:
        numbers["first_output", provider, str(bisect_left(FIRST_OUTPUT_BOUNDS, seconds))] += 1
        numbers["first_output_sum", provider] += seconds


def _count_use(row: Row, numbers: Numbers) -> None:
    """Each attempt's tokens and cost go to its own provider."""
    for attempt in row.attempts:
        for kind, count in zip(TOKEN_KINDS, counts(attempt.tokens), strict=True):
            if count:
                numbers["tokens", attempt.provider, kind] += count
        if attempt.usd:
            numbers["cost_usd", attempt.provider] += attempt.usd
