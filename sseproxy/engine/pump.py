"""One attempt's loop. It gives the gate what the gate cannot know: the provider's lines, and the time."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import inf
from time import monotonic

from msgspec import Struct
from msgspec.structs import replace

from sseproxy.config.schema import Server
from sseproxy.core.errors import ApiError, CallerError, GatewayError, ProviderError, bad_answer
from sseproxy.engine.call import Call, ClientLeft
from sseproxy.engine.headers import request_id, retry_after
from sseproxy.engine.recording import Outcome
from sseproxy.formats.failures import read_failure
from sseproxy.formats.outcome import Flawed
from sseproxy.framing.frame import Piece, joined
from sseproxy.gate.gate import Gate
from sseproxy.gate.table import DONE, FINISHING, TABLE, WAITING
from sseproxy.operations.tariffs import Estimate, Estimator, Progress
from sseproxy.routing.router import Target
from sseproxy.upstream.client import fell_silent
from sseproxy.upstream.reader import ResponseReader

GRACE = 2.0  # for a usage chunk after a complete answer, and for the body of an HTTP error
LINGER = 0.1  # for the end of the HTTP body, without which the connection cannot serve again
TICK = 0.25  # how soon a client that left, or a shutdown, is noticed
MAX_ERROR_BYTES = 1 << 20


class ProviderReply(Struct, frozen=True):
    """Where one attempt's reply comes from."""

    reader: ResponseReader
    target: Target | None = None  # None for a reply that the gateway did not ask for
    dropped: Sequence[str] = ()  # from the request
    estimate: Estimator | None = None


class Pump:
    def __init__(self, source: ProviderReply, gate: Gate, call: Call) -> None:
        self.source, self.reader, self.gate = source, source.reader, gate
        self._server, self._caller, self._capture = call.server, call.caller, call.capture
        self._hold = call.hold_reply
        self.heard_by_client_at = self._began = monotonic()
        self._first_output_at: float | None = None
        self._ended_at: float | None = None
        self._waiting_since = 0.0  # for the provider; 0 while the wait is for the client
        self._last_silence = 0.0
        self.resumed_by: str | None = None

    def run(self, silent_since: float, final: bool) -> Iterator[bytes]:
        """The client's writes, up to but not with a success ending. `final` says that no target could take over."""
        server = self._server
        reader, gate, stream, note_read = self.reader, self.gate, self.gate.stream, self._caller.note_read
        first_output, idle = timeouts(server, self.source.target)
        keepalive = server.keepalive if gate.plan.asked.stream and not gate.plan.asked.raw else inf
        is_rebuilt = bool(gate.plan.editors) or not gate.plan.same_family
        now, self.heard_by_client_at = monotonic(), silent_since
        look_at, deadline = min(now + TICK, self._caller.stop_at()), now + first_output
        line_limit = gate.plan.max_event_bytes if gate.plan.deframer.takes_lines else None
        patience = partial(self._patience, look_at, deadline) if keepalive == inf else None
        reader.start(line_limit, self._hold, patience)
        while gate.state in TABLE:
            if now >= look_at:
                look_at = self._look_around(now)
            self._waiting_since = self._waiting_since or now
            pieces = reader.take(min(deadline, look_at, self.heard_by_client_at + keepalive) - now)
            if pieces:
                self._waiting_since = 0
            if reader.status and reader.status >= 300 and gate.running:
                gate.refuse(self._http_error(reader.status, pieces))
                return
            outputs = gate.outputs
            self._feed(pieces)
            now, said_something = monotonic(), gate.outputs > outputs
            if said_something and not outputs:
                self._first_output_at = now
            if gate.state is FINISHING:
                deadline = now + GRACE if said_something else deadline
            elif gate.state is not WAITING:
                deadline = now + idle if pieces else max(deadline, reader.heard_at + idle)
            if reader.ended or now >= deadline or gate.state is DONE:
                self._conclude()
                if gate.state is DONE:
                    return
            written = stream.take()
            # The provider's comments do not count, since Codex's idle timer ignores them.
            is_heard = said_something and bool(written)
            if not is_heard and now >= self.heard_by_client_at + keepalive and gate.running:
                written, is_heard = written + stream.keepalive(final), True
            if written:
                yield written
                if note_read and pieces:
                    note_read()
                if said_something and gate.state is not FINISHING:
                    reader.pace.note_output(gate.outputs - outputs)
                waited = monotonic() - now  # a slow client is not the provider's fault
                now, deadline = now + waited, deadline + waited
                self.heard_by_client_at = now if is_heard else self.heard_by_client_at
            if gate.outputs:  # so this is a stream; a JSON body stays in memory until its end
                pieces, written = [], b""
                reader.passed_on(is_rebuilt)

    @property
    def seconds(self) -> float:
        return (self._ended_at or monotonic()) - self._began

    @property
    def flaw(self) -> Flawed | None:
        gate = self.gate
        if isinstance(gate.error, Flawed):
            return gate.error
        return gate.plan.transcript.flaw if gate.plan.transcript and gate.state is DONE else None

    def outcome(self) -> Outcome:
        gate, flaw, seconds = self.gate, self.flaw, self.seconds
        whole, is_complete = gate.state is DONE, self._is_complete()
        first_output_seconds = seconds if is_complete else None
        if self._first_output_at:
            first_output_seconds = self._first_output_at - self._began
        return Outcome(
            target=self.source.target,
            upstream_format=gate.plan.upstream.wire.name,
            status=self.reader.status,
            whole=whole,
            error=gate.error,
            repairs=list(gate.repairs),
            dropped=list(dict.fromkeys([*self.source.dropped, *gate.dropped])),
            breakdown=gate.classifier.breakdown or (flaw.message if flaw and whole else None),
            flaw=flaw.flaw if flaw else None,
            is_complete=is_complete,
            request_id=request_id(self.reader.headers),
            tokens=gate.tokens,
            estimate=self._estimate(),
            billing=gate.classifier.billing,
            began=self._began,
            first_output_seconds=first_output_seconds,
            seconds=seconds,
            silent_seconds=self._silence(),
            resumed_by=self.resumed_by,
        )

    def so_far(self) -> Outcome:
        """For another thread. Until the attempt is closed, its error may still hold a key."""
        return self.outcome() if self._ended_at else replace(self.outcome(), error=None)

    def close(self) -> None:
        """A client may leave at the finish reason, but its usage is still read. After the end, a little more is read,
        so that the connection can serve again and the gate notes what else came.
        """
        self._last_silence = self._silence()
        self._ended_at = self._ended_at or monotonic()
        try:
            if self.gate.state is FINISHING:
                for piece in self._rest(GRACE):
                    self._feed([piece])
                    if not self.gate.running:
                        break
            if self._is_complete() and not self.gate.stopped_early:
                self._feed(list(self._rest(LINGER)))
        finally:
            self.reader.close()

    def _conclude(self) -> None:
        gate = self.gate
        if gate.running and self.reader.ended:
            gate.close(self.reader.failure)
        elif gate.running:
            self._cut_off(_no_output() if gate.state is WAITING else fell_silent())

    def _silence(self) -> float:
        if self._ended_at:
            return self._last_silence
        if not self._first_output_at:
            return monotonic() - self._began
        since = self._waiting_since
        return monotonic() - max(since, self.reader.heard_at) if since else 0

    def _is_complete(self) -> bool:
        return self.gate.state is DONE or (isinstance(self.gate.error, Flawed) and self.gate.error.is_complete)

    def _estimate(self) -> Estimate:
        """For a call whose report is missing, or may be short."""
        gate = self.gate
        progress = Progress(
            reported=gate.tokens,
            billing=gate.classifier.billing,
            is_finished=(gate.state is FINISHING or self._is_complete()) and not gate.stopped_early,
            may_be_billed=self._may_be_billed(),
            events=gate.outputs,
            size=gate.output_bytes,
        )
        return self.source.estimate(progress) if self.source.estimate else Estimate()

    def _may_be_billed(self) -> bool:
        """Unless the provider refused the call, or hung up without a word, it may have done the work."""
        gate, reader = self.gate, self.reader
        if gate.outputs or gate.tokens:
            return True
        if not (reader.status or reader.was_sent) or (reader.status or 0) >= 300:
            return False
        if not isinstance(gate.error, ProviderError | CallerError):
            return True
        said_why = bool(gate.error.body)
        return not said_why and (bool(reader.heard_at) or gate.error.status == 504)

    def _feed(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if self._capture:
                self._capture.provider_said(piece)
            self.gate.feed(piece)

    def _look_around(self, now: float) -> float:
        """Returns when to look again."""
        if self._caller.has_left and self._caller.has_left():
            raise ClientLeft
        if now >= (stop_at := self._caller.stop_at()):
            self.gate.close(shutting_down())
        return min(now + TICK, stop_at)

    def _patience(self, first_look_at: float, deadline: float) -> float:
        """Keeps time from inside the call, which will do while no keep-alive has to be yielded."""
        now, look_at = monotonic(), first_look_at
        if now >= look_at:
            look_at = self._look_around(now)
        if now >= min(look_at, deadline):
            raise _no_output() if self.gate.running else shutting_down()
        return min(look_at, deadline) - now

    def _cut_off(self, cause: ApiError) -> None:
        """The reader may hold a last line that has no ending, and gives it up when its connection closes."""
        self.reader.close()
        if self.reader.status:
            self._feed(list(self._rest(LINGER)))
        self.gate.close(cause)

    def _http_error(self, status: int, first: list[Piece]) -> ApiError:
        body = b"".join(map(joined, [*first, *self._rest(GRACE)]))
        if self._capture:
            self._capture.provider_said(body)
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


def timeouts(server: Server, target: Target | None) -> tuple[float, float]:
    """For the first output, and for silence after it."""
    own = target.provider if target else server
    return own.first_output_timeout or server.first_output_timeout, own.idle_timeout or server.idle_timeout


def shutting_down() -> GatewayError:
    return GatewayError(503, "The gateway is shutting down before the answer is complete.", retry_after=1)


def _no_output() -> ProviderError:
    return ProviderError(504, "The provider gave no output in time (first_output_timeout).")
