"""Room in the process: how many calls are served at once, and how much memory their bodies may take."""

import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from sseproxy.core.errors import GatewayError
from sseproxy.engine.call import Call, Caller
from sseproxy.engine.engine import Next
from sseproxy.engine.reply import Reply
from sseproxy.server import host

SLOT_WAIT = 0.05  # a client can be back before its last request has been cleaned up
CLOSE_WAIT = 3.0  # a thread that is stuck on its client is not waited for longer
UNCOUNTED_BYTES = 1 << 20  # of each body, so that large requests cannot keep ordinary ones out


class Slots:
    """The calls that are open in this process. At most `size` of them are served at once.

    Their bodies share one allowance, from their first byte until their answers' first output.
    """

    def __init__(self, size: int, on_change: Callable[[int], None]) -> None:
        self._free, self._on_change = threading.Semaphore(size), on_change
        self._taken: set[str] = set()
        self._open: dict[str, Caller] = {}  # by call id, until the call has its record
        self._pending = _PendingBytes()
        self._is_closed = False

    def track(self, call: Call, next: Next) -> Reply:
        """The outermost step, so that `close` can wait for every record."""
        call_id = call.id
        self._open[call_id] = call.caller
        reply = next(replace(call, refusal=closed()) if self._is_closed else call)
        reply.on_record.append(lambda record: self._open.pop(call_id))
        return reply

    def take(self, call: Call, next: Next) -> Reply:
        if (refusal := host.current.refusal) and (reason := refusal(len(self._taken))):
            raise _full(reason)
        if not self._free.acquire(timeout=SLOT_WAIT):
            raise _full("All streams are taken (max_streams).")
        self._taken.add(call_id := call.id)
        self._on_change(1)
        call.caller.note_reads = host.current.note_reads
        body = _PendingBody(self._pending, call.server.max_pending_bytes)
        reply = next(replace(call, hold=body.hold))
        reply.on_request_dropped.append(body.release)
        reply.on_close += [body.release, lambda: self._release(call_id)]
        return reply

    def close(self) -> None:
        """Gives each open answer its error ending, and waits for its record."""
        self._is_closed = True
        for caller in list(self._open.values()):
            caller.stop_at = lambda: 0
        deadline = time.monotonic() + CLOSE_WAIT
        while self._open and time.monotonic() < deadline:
            time.sleep(0.01)

    def _release(self, call_id: str) -> None:
        self._taken.discard(call_id)
        self._free.release()
        self._on_change(-1)


class _PendingBytes:
    def __init__(self) -> None:
        self._total, self._lock = 0, threading.Lock()

    def add(self, size: int, own: int, limit: int) -> None:
        """A request that is alone always fits, or it could never be served."""
        with self._lock:
            if self._total + size > limit and self._total > own:
                raise _full("Too many large requests are under way (max_pending_bytes).")
            self._total += size

    def remove(self, size: int) -> None:
        with self._lock:
            self._total -= size


class _PendingBody:
    """One body's part of the allowance."""

    def __init__(self, pending: _PendingBytes, limit: int) -> None:
        self._pending, self._limit = pending, limit
        self._size = self._counted = 0

    def hold(self, size: int) -> None:
        self._size += size
        if (more := self._size - UNCOUNTED_BYTES - self._counted) > 0:
            self._pending.add(more, self._counted, self._limit)
            self._counted += more

    def release(self) -> None:
        self._pending.remove(self._counted)
        self._counted = 0


def closed() -> GatewayError:
    return GatewayError(503, "The gateway has been closed.", retry_after=1)


def _full(reason: str) -> GatewayError:
    return GatewayError(503, f"{reason} Try again shortly.", retry_after=1)
