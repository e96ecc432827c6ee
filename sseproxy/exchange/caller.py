"""The client's end of a request, as far as the WSGI server reveals it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

from sseproxy.upstream import Waiter


@dataclass
class Caller:
    header: Callable[[str], str | None] = lambda name: None
    waiter: Waiter = field(default_factory=Waiter)
    stop_at: Callable[[], float] = lambda: inf  # when a server that is shutting down wants the answer ended
