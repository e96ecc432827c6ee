"""The client's end of a request, as far as the WSGI server reveals it."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf


class ClientLeft(Exception):
    pass


@dataclass
class Caller:
    header: Callable[[str], str | None] = lambda name: None
    stop_at: Callable[[], float] = lambda: inf  # when a server that is shutting down wants the answer ended
    keys: tuple[str, ...] = ()  # those that it showed, which must reach no record or capture
    has_left: Callable[[], bool] | None = None  # None where the server hides the client's socket
    note_reads: Callable[[int, float], None] | None = None  # tells the server how long so many reads had to wait
