"""How many connections each worker has. Left to the kernel, the one that slept last would get nearly all."""

import mmap


class Shares:
    """Made before the workers fork, in memory that they share."""

    def __init__(self, workers: int) -> None:
        self._counts = memoryview(mmap.mmap(-1, 8 * workers)).cast("q")

    def note(self, seat: int, connections: int) -> None:
        self._counts[seat % len(self._counts)] = connections

    def is_ahead(self, seat: int, connections: int) -> bool:
        """A small lead is allowed, so that few clients are made to wait."""
        self.note(seat, connections)
        return connections > min(self._counts) * 1.05 + 1
