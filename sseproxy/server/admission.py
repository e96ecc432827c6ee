"""What a request that has shown a key and the worker of `serve` tell each other. Other servers say nothing."""

import threading
from collections.abc import Callable


class _Current(threading.local):
    """The worker sets these on each request's thread."""

    refusal: Callable[[int], str | None] | None = None  # given the open requests: why this one cannot be taken on
    note_reads: Callable[[int, float], None] | None = None  # takes a provider's reads, and their wait for the thread


current = _Current()
