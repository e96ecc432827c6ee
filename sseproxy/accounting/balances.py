"""What keys and teams have spent and reserved, and how many requests they have made in the last minute."""

import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from sseproxy.storage.ledger.interface import MINUTE, Claim, Ledger
from sseproxy.storage.ledger.rows import Row
from sseproxy.storage.ledger.store import LedgerConnection
from sseproxy.storage.ledger.totals import Meter, metered
from sseproxy.storage.location import StoreError

Amounts = Mapping[Meter, float]
EPSILON = 1e-9  # less than this is rounding: ten dimes in floating point fall short of a dollar

# Far from a limit, a reservation needs no call to the ledger, and the next write shares it. It is far if this process
# owes only a small part of what was left at the key's last admission, and that admission is fresh.
SMALL_PART = 0.01
FRESH_SECONDS = 1.0


class Balances:
    """What the keys have used, as one process knows it: the ledger's meters, and its own requests that they lack.

    Other workers see those requests as this one's holds. While the ledger fails, the process counts alone.
    """

    def __init__(self, connection: LedgerConnection) -> None:
        self.held: set[Meter] = set()  # those on which this process has a hold
        self.has_unshared = False  # reservations that no hold covers yet
        self._connection = connection
        self._lock = threading.Lock()  # never held while waiting for the ledger
        self._stored: dict[Meter, float] = {}  # spent, as the ledger last said
        self._taken: dict[Meter, tuple[float, float]] = {}  # spent or held by others, and when that was read
        self._unwritten: dict[Meter, float] = {}  # spent by requests whose rows are waiting
        self._reserved: dict[Meter, float] = {}
        self._reservations: dict[str, Amounts] = {}  # by request id
        self._admitted: defaultdict[str, deque[float]] = defaultdict(deque)  # the last minute's times, by key

    def admit(self, rates: Mapping[str, int], ceilings: Amounts) -> tuple[Meter | None, dict[str, float]]:
        """Counts a request, or returns the first meter that is used up, or the seconds until full minutes have room."""

        def ask(ledger: Ledger) -> tuple[Meter | None, list[float]]:
            rooms = {meter: ceiling - self._unwritten.get(meter, 0) - EPSILON for meter, ceiling in ceilings.items()}
            waits, standing = ledger.admit(list(rates.items()), list(rooms.items()))
            now = time.monotonic()
            for meter, (spent, held) in zip(rooms, standing, strict=True):
                self._stored[meter], self._taken[meter] = spent, (spent + held, now)
            return next((meter for meter, room in rooms.items() if self._stored[meter] >= room), None), waits

        used_up, waits = self._connection.ask(ask) or (self.used_up(ceilings), None)
        if used_up or not rates:
            return used_up, {}
        with self._lock:
            now = time.monotonic()
            own_waits = [self._wait(key, rate, now) for key, rate in rates.items()]
            full = {key: wait for key, wait in zip(rates, waits or own_waits, strict=True) if wait}
            if not full:
                for key in rates:
                    self._admitted[key].append(now)
        return None, full

    def fullest(self, ceilings: Amounts) -> Meter:
        """The meter that has the greatest part of its ceiling spent or reserved."""
        rooms = [(meter, 0.0) for meter in ceilings]
        standing = self._connection.ask(lambda ledger: ledger.admit([], rooms).standing)  # with no rates, it only reads
        taken = dict(zip(ceilings, map(sum, standing), strict=True)) if standing else self._stored

        def part_taken(meter: Meter) -> float:
            return (taken.get(meter, 0) + self._owed(meter)) / (ceilings[meter] or EPSILON)

        with self._lock:
            return max(ceilings, key=part_taken)

    def used_up(self, ceilings: Amounts) -> Meter | None:
        spent = self.spent(list(ceilings))
        return next((meter for meter, ceiling in ceilings.items() if spent[meter] >= ceiling - EPSILON), None)

    def spent(self, meters: Sequence[Meter]) -> dict[Meter, float]:
        """What the ledger holds, or last held, and what this process has still to write."""
        if self._must_read(meters):
            with suppress(StoreError), self._connection.use() as ledger:
                if self._must_read(meters):  # the ledger may have failed while this thread waited
                    for meter in meters:
                        self._stored.setdefault(meter, 0)
                    self._stored.update(ledger.balances(meters))
        with self._lock:
            return {meter: self._stored.get(meter, 0) + self._unwritten.get(meter, 0) for meter in meters}

    def reserve(self, request_id: str, ceilings: Amounts, amounts: Amounts) -> bool:
        """Reserves these amounts until the request's row comes, if every meter is still under its ceiling."""

        def claim(ledger: Ledger) -> bool:
            with self._lock:
                claims = [self._claim(meter, ceiling, amounts[meter]) for meter, ceiling in ceilings.items()]
            if not ledger.reserve(claims):
                return False
            self.held.update(amounts)
            with self._lock:
                self._note(request_id, amounts)
            return True

        with self._lock:
            if all(self._is_far_below(meter, ceiling, amounts[meter]) for meter, ceiling in ceilings.items()):
                self._note(request_id, amounts)
                self.has_unshared = True
                return True
        if (granted := self._connection.ask(claim)) is not None:
            return granted
        with self._lock:  # the ledger is failing
            for meter, ceiling in ceilings.items():
                if self._stored.get(meter, 0) + self._owed(meter) >= ceiling - EPSILON:
                    return False
            self._note(request_id, amounts)
            return True

    def settle(self, row: Row) -> None:
        """What a request used takes the place of what it reserved."""
        used = metered([row])
        with self._lock:
            _add(self._unwritten, used)
            self._release(row.id)

    def cancel(self, request_id: str) -> None:
        with self._lock:
            self._release(request_id)

    @contextmanager
    def writing(self, rows: Sequence[Row]) -> Iterator[list[tuple[Meter, float]]]:
        """Goes around the write of these rows, and gives the holds to write with them."""
        used = metered(rows)
        with self._lock:
            holds = {meter: self._owed(meter) - used.get(meter, 0) for meter in self.held | self._reserved.keys()}
            self.has_unshared = False
        held = {meter for meter, amount in holds.items() if amount >= EPSILON}
        yield [(meter, amount if meter in held else 0) for meter, amount in holds.items()]
        self.held = held
        with self._lock:
            _add(self._unwritten, used, -1)
            for meter in used.keys() & self._stored.keys():
                self._stored[meter] += used[meter]
                self._taken.pop(meter, None)

    def forget(self, before: str) -> None:
        """Drops the meters of periods that are over, and the keys that made no request in the last minute."""
        with self._lock:
            for known in self._stored, self._taken, self._unwritten:
                for meter in [meter for meter in list(known) if meter[0] < before]:
                    del known[meter]
            minute_ago = time.monotonic() - MINUTE
            for key, times in list(self._admitted.items()):
                if not times or times[-1] <= minute_ago:
                    del self._admitted[key]

    def _wait(self, key: str, per_minute: int, now: float) -> float:
        """By this process's requests alone."""
        admitted = self._admitted[key]
        while admitted and admitted[0] <= now - MINUTE:
            admitted.popleft()
        return admitted[-per_minute] + MINUTE - now if len(admitted) >= per_minute else 0

    def _must_read(self, meters: Sequence[Meter]) -> bool:
        """A file that takes no writes may still be read, so while the ledger fails each meter gets one try."""
        return not self._connection.problem or any(meter not in self._stored for meter in meters)

    def _is_far_below(self, meter: Meter, ceiling: float, amount: float) -> bool:
        taken, read_at = self._taken.get(meter, (0, -math.inf))
        is_fresh = time.monotonic() - read_at < FRESH_SECONDS
        return is_fresh and self._owed(meter) + amount <= SMALL_PART * (ceiling - taken - EPSILON)

    def _claim(self, meter: Meter, ceiling: float, amount: float) -> Claim:
        owed = self._owed(meter)
        return Claim(meter, room=ceiling - owed - EPSILON, hold=owed + amount)

    def _owed(self, meter: Meter) -> float:
        """What this process has reserved or spent beyond what the ledger's meter shows."""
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
        if sums[meter] < EPSILON:
            del sums[meter]
