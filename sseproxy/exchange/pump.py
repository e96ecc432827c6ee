"""The reading loop. It gives the gate what the gate cannot know: the bytes, and the time."""

from collections.abc import Iterator
from contextlib import suppress
from math import inf
from time import monotonic

from sseproxy.config.schema import Server
from sseproxy.errors import ApiError, bad_answer
from sseproxy.exchange.caller import Caller
from sseproxy.exchange.capture import Capture
from sseproxy.exchange.headers import retry_after
from sseproxy.formats.failures import read_failure
from sseproxy.gate import Gate
from sseproxy.gate.table import FINISHING, HOLDING, TABLE
from sseproxy.upstream import Reply, Waiter

GRACE = 2.0  # for a usage chunk after a complete answer, and for the body of an HTTP error
LINGER = 0.1  # for the end of the HTTP body, without which the connection cannot serve again
TICK = 1.0  # how soon a silent stream notices a shutdown
MAX_ERROR_BYTES = 1 << 20


class Stopping(ApiError):
    def __init__(self) -> None:
        super().__init__(503, "The gateway is shutting down before the answer is complete.", retry_after=1)


class Pump:
    def __init__(self, server: Server, caller: Caller) -> None:
        self._server, self._caller = server, caller
        self._wrote_at = monotonic()  # outlives an attempt: the client's silence began before it

    def run(self, reply: Reply, gate: Gate, final: bool, capture: Capture | None) -> Iterator[bytes]:
        server, source, waiter = self._server, reply.source, self._caller.waiter
        keepalive = server.keepalive if gate.leg.ask.stream else inf
        idle = reply.read_timeout or server.idle_timeout
        now = look_at = monotonic()
        deadline, progress = now + (reply.read_timeout or server.first_output_timeout), 0
        while gate.state in TABLE:
            written = b""
            try:
                if now >= look_at:
                    if now >= (stop_at := self._caller.stop_at()):
                        raise Stopping
                    look_at = min(now + TICK, stop_at)
                data = source.read(waiter, min(deadline, look_at, self._wrote_at + keepalive) - now)
                now = monotonic()
                if (status := source.head.status) and status >= 300:
                    gate.refuse(self._http_error(reply, gate, data or b"", capture))
                elif data:
                    if capture:
                        capture.provider_said(data)
                    written = gate.feed(data)
                    if gate.state is FINISHING:
                        deadline = deadline if gate.progress == progress else now + GRACE
                    elif gate.state is not HOLDING or reply.read_timeout:
                        deadline = now + idle
                    progress = gate.progress
                elif data is not None:
                    written = gate.close()
                if now >= deadline:
                    raise _silence(gate)
            except ApiError as cause:
                written += gate.close(cause)
            if not written and now >= self._wrote_at + keepalive and gate.running:
                written = gate.keepalive(final)
            if written:
                yield written
                self._wrote_at = monotonic()
                deadline += self._wrote_at - now  # a slow client is not the provider's fault
                now = self._wrote_at

    def _http_error(self, reply: Reply, gate: Gate, first: bytes, capture: Capture | None) -> ApiError:
        head = reply.source.head
        body = bytearray(first)
        for data in _rest(reply, self._caller.waiter, GRACE):
            body += data
            if len(body) > MAX_ERROR_BYTES:
                break
        if capture:
            capture.provider_said(bytes(body))
        if (head.status or 0) < 400:
            return bad_answer(f"answered with a redirect ({head.status}), which is never followed")
        error = read_failure(gate.leg.upstream.wire, bytes(body), head.status)
        if (delay := retry_after(head.headers)) is not None:
            error.retry_after = delay
        return error


def linger(reply: Reply, gate: Gate, capture: Capture | None) -> None:
    """Read on briefly after the client has its ending. The gate notes what else the provider sent."""
    if reply.source.may_linger:
        for data in _rest(reply, Waiter(), LINGER):
            if capture:
                capture.provider_said(data)
            gate.feed(data)


def _rest(reply: Reply, waiter: Waiter, seconds: float) -> Iterator[bytes]:
    deadline = monotonic() + seconds
    with suppress(ApiError):
        while (left := deadline - monotonic()) > 0 and (data := reply.source.read(waiter, left)) != b"":
            if data:
                yield data


def _silence(gate: Gate) -> ApiError:
    if gate.state is HOLDING:
        return ApiError(504, "The provider gave no output in time (first_output_timeout).")
    return ApiError(504, "The provider fell silent before the answer was complete (idle_timeout).")
