"""How many connections each worker has, and whether it is saturated.

Left to the kernel, the worker that slept last would get nearly all connections.
"""

import mmap


class Shares:
    """Made before the workers fork, in memory that they share."""

    def __init__(self, workers: int) -> None:
        self._counts = memoryview(mmap.mmap(-1, 8 * workers)).cast("q")
        self._saturated = memoryview(mmap.mmap(-1, workers))

    def note(self, seat: int, connections: int, saturated: bool = False) -> None:
        seat %= len(self._counts)
        self._counts[seat], self._saturated[seat] = connections, saturated

    def is_ahead(self, seat: int, connections: int) -> bool:
        """Of a worker that could take more. A small lead is allowed, so that few clients are made to wait."""
        self.note(seat, connections)
        fewest = min(count for count, saturated in zip(self._counts, self._saturated, strict=True) if not saturated)
        return connections > fewest * 1.05 + 1

    def all_saturated(self) -> bool:
        return all(self._saturated)
