"""One attempt's loop. It gives the gate what the gate cannot know: the provider's lines, and the time."""

from collections.abc import Iterator, Sequence
from math import inf
from time import monotonic

from msgspec import Struct

from sseproxy.config.schema import Server
from sseproxy.core.errors import ApiError, GatewayError, ProviderError, bad_answer
from sseproxy.exchange.caller import Caller, ClientLeft
from sseproxy.exchange.headers import request_id, retry_after
from sseproxy.exchange.observer import Observer
from sseproxy.exchange.outcome import Outcome
from sseproxy.formats.failures import read_failure
from sseproxy.framing.frame import Piece, joined
from sseproxy.gate.gate import Gate
from sseproxy.gate.table import DONE, FINISHING, TABLE, WAITING
from sseproxy.routing.router import Target
from sseproxy.upstream.faults import fell_silent
from sseproxy.upstream.reader import ResponseReader

GRACE = 2.0  # for a usage chunk after a complete answer, and for the body of an HTTP error
LINGER = 0.1  # for the end of the HTTP body, without which the connection cannot serve again
TICK = 0.25  # how soon a client that left, or a shutdown, is noticed
MAX_ERROR_BYTES = 1 << 20


class Patience(Struct, frozen=True, kw_only=True):
    """Seconds of silence."""

    first_output: float
    idle: float
    keepalive: float

    @classmethod
    def of(cls, server: Server) -> "Patience":
        return cls(first_output=server.first_output_timeout, idle=server.idle_timeout, keepalive=server.keepalive)


class Pump:
    def __init__(
        self,
        reader: ResponseReader,
        gate: Gate,
        caller: Caller,
        observers: Sequence[Observer],
        target: Target | None,
        dropped: Sequence[str],
    ) -> None:
        self.reader, self.gate, self.target = reader, gate, target
        self._caller, self._observers, self._dropped = caller, observers, dropped
        self.wrote_at = self._began = monotonic()
        self._ended_at: float | None = None

    def run(self, patience: Patience, silent_since: float, final: bool) -> Iterator[bytes]:
        """The client's writes, until the gate has its verdict. `final` says that no other target could take over."""
        reader, gate, stream = self.reader, self.gate, self.gate.stream
        reader.start(gate.plan.max_event_bytes if gate.plan.deframer.takes_lines else None)
        keepalive = patience.keepalive if gate.plan.asked.stream else inf
        now, self.wrote_at = monotonic(), silent_since
        look_at, deadline, outputs = min(now + TICK, self._caller.stop_at()), now + patience.first_output, 0
        while gate.state in TABLE:
            if now >= look_at:
                look_at = self._look_around(now)
            pieces = reader.take(min(deadline, look_at, self.wrote_at + keepalive) - now)
            if reader.status and reader.status >= 300 and gate.running:
                gate.refuse(self._http_error(reader.status, pieces))
                return
            self._feed(pieces)
            now = monotonic()
            if gate.state is FINISHING:
                deadline = deadline if gate.outputs == outputs else now + GRACE
            elif gate.state is not WAITING:
                deadline = now + patience.idle if pieces else max(deadline, reader.heard_at + patience.idle)
            outputs = gate.outputs
            if reader.ended and gate.running:
                gate.close(self._failure())
            elif now >= deadline and gate.running:
                self._cut_off(_no_output() if gate.state is WAITING else fell_silent())
            if stream.ending is not None:
                for observer in self._observers:
                    observer.answered(stream.ending, self.target)
            written = stream.take()
            if not written and now >= self.wrote_at + keepalive and gate.running:
                written = stream.keepalive(final)
            if written:
                yield written
                self.wrote_at = monotonic()
                deadline += self.wrote_at - now  # a slow client is not the provider's fault
                now = self.wrote_at

    def outcome(self) -> Outcome:
        gate = self.gate
        return Outcome(
            target=self.target,
            upstream_format=gate.plan.upstream.wire.name,
            status=self.reader.status,
            whole=gate.state is DONE,
            error=gate.error,
            had_output=gate.outputs > 0,
            repairs=list(gate.repairs),
            dropped=list(dict.fromkeys([*self._dropped, *gate.dropped])),
            breakdown=gate.classifier.breakdown,
            request_id=request_id(self.reader.headers),
            tokens=gate.tokens,
            estimate=None,
            billing=gate.classifier.billing,
            began=self._began,
            seconds=(self._ended_at or monotonic()) - self._began,
        )

    def close(self) -> None:
        """After a whole answer, read on briefly: the connection can serve again, and the gate notes what else came."""
        self._ended_at = self._ended_at or monotonic()
        try:
            if self.gate.state is DONE:
                self._feed(list(self._rest(LINGER)))
        finally:
            self.reader.close()

    def _feed(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            for observer in self._observers:
                observer.provider_said(piece)
            self.gate.feed(piece)

    def _look_around(self, now: float) -> float:
        """Returns when to look again."""
        if self._caller.has_left and self._caller.has_left():
            raise ClientLeft
        if now >= (stop_at := self._caller.stop_at()):
            message = "The gateway is shutting down before the answer is complete."
            self.gate.close(GatewayError(503, message, retry_after=1))
        return min(now + TICK, stop_at)

    def _failure(self) -> ApiError | None:
        failure = self.reader.failure
        if failure is None or isinstance(failure, ApiError):
            return failure
        raise failure

    def _cut_off(self, cause: ApiError) -> None:
        """The reader may hold a last line that has no ending, and gives it up when its connection closes."""
        self.reader.close()
        if self.reader.status:
            self._feed(list(self._rest(LINGER)))
        self.gate.close(cause)

    def _http_error(self, status: int, first: list[Piece]) -> ApiError:
        body = b"".join(map(joined, [*first, *self._rest(GRACE)]))
        for observer in self._observers:
            observer.provider_said(body)
        if status < 400:
            return bad_answer(f"answered with a redirect ({status}), which is never followed")
        error = read_failure(self.gate.plan.upstream.wire, body, status)
        if (delay := retry_after(self.reader.headers)) is not None:
            error.retry_after = delay
        return error

    def _rest(self, seconds: float) -> Iterator[Piece]:
        deadline, size = monotonic() + seconds, 0
        while not self.reader.ended and size <= MAX_ERROR_BYTES and (left := deadline - monotonic()) > 0:
            for piece in self.reader.take(left):
                size += len(joined(piece))
                yield piece


def _no_output() -> ProviderError:
    return ProviderError(504, "The provider gave no output in time (first_output_timeout).")
