"""What the keys have used, as one process knows it: the ledger's meters, and its own requests that they lack.

Other workers see those requests as this one's holds. While the ledger fails, the process counts alone.
"""

import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from sseproxy.ops.ledger.interface import MINUTE, Claim, Ledger, LedgerError
from sseproxy.ops.ledger.rows import Row
from sseproxy.ops.ledger.totals import Meter, metered
from sseproxy.ops.link import Link

Amounts = Mapping[Meter, float]
NOTHING = 1e-9  # less than this is rounding: ten dimes in floating point fall short of a dollar
FRESH_SECONDS = 10.0  # how long a balance serves the check before the body


class Counters:
    def __init__(self, link: Link) -> None:
        self.held: set[Meter] = set()  # those on which this process has a hold
        self._link = link
        self._lock = threading.Lock()  # never held while waiting for the ledger
        self._stored: dict[Meter, float] = {}
        self._read_at: dict[Meter, float] = {}
        self._unwritten: dict[Meter, float] = {}
        self._reserved: dict[Meter, float] = {}
        self._reservations: dict[str, Amounts] = {}  # by request id
        self._admitted: defaultdict[str, deque[float]] = defaultdict(deque)

    def admit(self, key: str, per_minute: int) -> float:
        """Like `Ledger.admit`."""
        wait = self._link.ask(lambda ledger: ledger.admit(key, per_minute))
        with self._lock:
            now, admitted = time.monotonic(), self._admitted[key]
            while admitted and admitted[0] <= now - MINUTE:
                admitted.popleft()
            if wait is None:
                wait = admitted[-per_minute] + MINUTE - now if len(admitted) >= per_minute else 0
            if not wait:
                admitted.append(now)
        return wait

    def spent(self, meters: Sequence[Meter], *, fresh: bool) -> dict[Meter, float]:
        """What the ledger holds, or last held, and what this process has still to write."""
        if self._must_read(meters, fresh):
            with suppress(LedgerError), self._link.use() as ledger:
                if self._must_read(meters, fresh):  # the ledger may have failed while this thread waited
                    self._read_at.update(dict.fromkeys(meters, time.monotonic()))
                    self._stored.update(ledger.balances(meters))
        with self._lock:
            return {meter: self._stored.get(meter, 0) + self._unwritten.get(meter, 0) for meter in meters}

    def reserve(self, request_id: str, ceilings: Amounts, amounts: Amounts) -> bool:
        """Reserve these amounts until the request's row comes, if every meter is still under its ceiling."""

        def claim(ledger: Ledger) -> bool:
            with self._lock:
                owed = {meter: self._owed(meter) for meter in ceilings}
            if not ledger.reserve(
                [Claim(each, ceilings[each] - n - NOTHING, n + amounts[each]) for each, n in owed.items()]
            ):
                return False
            self.held.update(amounts)
            with self._lock:
                self._note(request_id, amounts)
            return True

        if (granted := self._link.ask(claim)) is not None:
            return granted
        with self._lock:
            if any(self._stored.get(each, 0) + self._owed(each) >= n - NOTHING for each, n in ceilings.items()):
                return False
            self._note(request_id, amounts)
            return True

    def settle(self, rows: Sequence[Row]) -> None:
        """What these requests used takes the place of what they reserved."""
        used = metered(rows)
        with self._lock:
            _add(self._unwritten, used)
            for row in rows:
                self._release(row.id)

    def cancel(self, request_id: str) -> None:
        with self._lock:
            self._release(request_id)

    @contextmanager
    def writing(self, rows: Sequence[Row]) -> Iterator[list[tuple[Meter, float]]]:
        """Goes around the write of these rows, and gives the holds to write with them."""
        used = metered(rows)
        with self._lock:
            holds = {meter: self._owed(meter) - used.get(meter, 0) for meter in self.held}
        held = {meter for meter, amount in holds.items() if amount >= NOTHING}
        yield [(meter, amount if meter in held else 0) for meter, amount in holds.items()]
        self.held = held
        with self._lock:
            _add(self._unwritten, used, -1)
            _add(self._stored, used)

    def forget(self, before: str) -> None:
        """Drops the meters of periods that are over."""
        with self._lock:
            for known in self._stored, self._read_at, self._unwritten:
                for meter in [meter for meter in list(known) if meter[0] < before]:
                    del known[meter]

    def _must_read(self, meters: Sequence[Meter], fresh: bool) -> bool:
        if self._link.problem:  # a file that takes no writes may still be read, so each meter gets one try
            return any(meter not in self._read_at for meter in meters)
        oldest = math.inf if fresh else time.monotonic() - FRESH_SECONDS
        return any(self._read_at.get(meter, -math.inf) < oldest for meter in meters)

    def _owed(self, meter: Meter) -> float:
        return self._reserved.get(meter, 0) + self._unwritten.get(meter, 0)

    def _note(self, request_id: str, amounts: Amounts) -> None:
        self._release(request_id)
        self._reservations[request_id] = amounts
        _add(self._reserved, amounts)

    def _release(self, request_id: str) -> None:
        _add(self._reserved, self._reservations.pop(request_id, {}), -1)


def _add(sums: dict[Meter, float], amounts: Amounts, sign: int = 1) -> None:
    for meter, amount in amounts.items():
        sums[meter] = sums.get(meter, 0) + sign * amount
        if sums[meter] < NOTHING:
            del sums[meter]
