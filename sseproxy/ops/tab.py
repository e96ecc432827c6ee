"""What one process has put on the meters that the ledger does not hold as spent: reservations and unwritten rows."""

import threading
from collections.abc import Mapping

from sseproxy.ops.ledger.totals import Meter

Amounts = Mapping[Meter, float]
NOTHING = 1e-9  # less than this is rounding: ten dimes in floating point fall short of a dollar


class Tab:
    def __init__(self) -> None:
        self._amounts: dict[Meter, float] = {}
        self._lock = threading.Lock()

    def __getitem__(self, meter: Meter) -> float:
        return self._amounts.get(meter, 0)

    def add(self, amounts: Amounts) -> None:
        self._change(amounts, 1)

    def remove(self, amounts: Amounts) -> None:
        self._change(amounts, -1)

    def _change(self, amounts: Amounts, sign: int) -> None:
        with self._lock:
            for meter, amount in amounts.items():
                self._amounts[meter] = self[meter] + sign * amount
                if self._amounts[meter] < NOTHING:
                    del self._amounts[meter]
