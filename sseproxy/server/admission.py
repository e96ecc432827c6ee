"""Lets the worker of `serve` have a say in each request that has shown a key. Other servers have none."""

import threading
from collections.abc import Callable


class _Current(threading.local):
    ask: Callable[[int], str | None] | None = None


current = _Current()  # the worker sets `ask` on each request's thread


def refusal(open_requests: int) -> str | None:
    """Why this thread's request cannot be taken on, if the worker knows a reason."""
    return current.ask(open_requests) if current.ask else None
