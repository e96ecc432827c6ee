"""One request's answer: runs replies through their gates against the clock, and keeps the record."""

import secrets
import time
from collections.abc import Callable, Generator, Iterator
from math import ceil
from urllib.parse import quote

from sseproxy.config.schema import Server
from sseproxy.errors import ApiError
from sseproxy.exchange import headers
from sseproxy.exchange.caller import Caller
from sseproxy.exchange.capture import Capture
from sseproxy.exchange.pump import Pump, linger
from sseproxy.formats.base import Ask, Format
from sseproxy.gate import Gate, Leg, State
from sseproxy.log import logger
from sseproxy.record import Record
from sseproxy.upstream import ClientLeft, Reply

MAX_RECORDED_TEXT = 500


class Delivery:
    """`status` and `headers` are settled by the time that `writes` yields its first bytes."""

    def __init__(self, client: Format, server: Server, caller: Caller, on_finish: Callable[[Record], None]) -> None:
        self.client, self.server, self.caller = client, server, caller
        self.record = Record(id=secrets.token_hex(12), started_at=time.time(), client_format=client.wire.name)
        self.ask = Ask(id=self.record.id)
        self.status: int | None = None
        self.headers = {"x-sseproxy-request-id": self.record.id}
        self.capture: Capture | None = None
        self.on_settled: Callable[[], None] | None = None  # before the wait for the provider's last bytes
        self._on_finish: Callable[[Record], None] | None = on_finish
        self._began = time.monotonic()
        self._pump = Pump(server, caller)
        self._gate: Gate | None = None
        self._reply: Reply | None = None
        self._delivered = False

    @property
    def streaming(self) -> bool:
        return self.status == 200 and self.ask.stream

    @property
    def provider_status(self) -> int | None:
        return self._reply.source.head.status if self._reply else None

    def accept(self, ask: Ask) -> None:
        record = self.record
        self.ask, ask.id, ask.created = ask, record.id, int(record.started_at)
        record.operation, record.stream, record.model = ask.operation, ask.stream, ask.model[:MAX_RECORDED_TEXT]

    def leg(self, upstream: Format, asked_stream: bool) -> Leg:
        return Leg(
            ask=self.ask,
            client=self.client,
            upstream=upstream,
            asked_stream=asked_stream,
            max_event_bytes=self.server.max_event_bytes,
            max_folded_bytes=self.server.max_folded_bytes,
        )

    def writes(self, answer: Iterator[bytes]) -> Iterator[bytes]:
        """Everything that the client gets."""
        writes = self._ended(answer)
        return map(self.capture.client_told, writes) if self.capture else writes

    def _ended(self, answer: Iterator[bytes]) -> Iterator[bytes]:
        """`answer` raises its failure, which gets its one spelling here."""
        try:
            yield from answer
        except ClientLeft:
            return
        except ApiError as error:
            yield from self._fail(error.with_traceback(None))  # whose frames would keep the request until a collection
        except Exception:
            logger.exception("request %s failed inside the gateway", self.record.id)
            yield from self._fail(ApiError(500, "The gateway failed. Its log has the cause."))
        self._delivered = True

    def carry(self, reply: Reply, leg: Leg, final: bool = True) -> Generator[bytes, None, Gate]:
        """Run one reply to its end. `final` says that no other could take its place."""
        self._gate = gate = Gate(leg, reply.split)
        self._reply, self.record.upstream_format = reply, leg.upstream.wire.name
        writes = self._pump.run(reply, gate, final, self.capture)
        for written in writes:
            if self.status is None:
                self._commit(200, known=final or gate.released)
            if gate.released and (gate.progress or gate.state is State.DONE):
                self.record.first_output_seconds = time.monotonic() - self._began
                self.ask.fields = {}  # no other target will need the request
                yield written
                break
            yield written
        yield from writes
        if gate.state is not State.DONE:
            reply.close()
        return gate

    def send(self, body: bytes) -> bytes:
        """An answer that the gateway made itself."""
        self._gate = self._reply = None
        self._commit(200, known=False)
        self.record.ending, self.record.error = "clean", None
        return body

    def finish(self) -> None:
        """The one clean-up path. Only the first call counts."""
        on_finish, self._on_finish = self._on_finish, None
        if not on_finish:
            return
        record, gate = self.record, self._gate
        record.seconds = time.monotonic() - self._began
        try:
            if self.on_settled:
                self.on_settled()
            if gate and self._reply and gate.state is State.DONE:
                linger(self._reply, gate, self.capture)
        finally:
            if self._reply:
                self._reply.close()
            if gate:
                gate.leave()
                self._note(gate)
            if self.capture:
                self.capture.save(record, self.ask)
            on_finish(record)

    def _note(self, gate: Gate) -> None:
        record, done = self.record, gate.state is State.DONE
        record.repairs, record.dropped = gate.leg.repairs, [each[:100] for each in gate.leg.dropped[:100]]
        record.tokens = gate.watcher.tokens
        record.tokens_partial = not done and bool(gate.progress or record.tokens)
        if record.attempts and (attempt := record.attempts[-1]).ending != "failed":
            attempt.status = self.provider_status
            attempt.seconds = record.seconds - sum(earlier.seconds for earlier in record.attempts[:-1])
            attempt.ending = ("repaired" if record.repairs else "clean") if done else "abandoned"
        # Only with the socket in sight does an unfinished iteration show that the last write failed.
        if done and (self._delivered or not self.caller.waiter.client):
            record.ending = "repaired" if record.repairs else "clean"

    def _commit(self, status: int, known: bool) -> None:
        self.status = self.record.status = status
        events = status == 200 and self.ask.stream and not self.ask.array
        self.headers["content-type"] = "text/event-stream; charset=utf-8" if events else "application/json"
        if self.streaming:
            self.headers |= {"cache-control": "no-cache", "x-accel-buffering": "no"}
        if known and self._reply and self._gate:
            self.headers |= headers.to_client(self._reply.source.head.headers, self._gate.leg.secrets)
        if known and self.record.target:
            self.headers["x-sseproxy-target"] = quote(self.record.target, safe="/:@+=[]")

    def _fail(self, error: ApiError) -> list[bytes]:
        self.record.ending, self.record.error = "failed", error.message[:MAX_RECORDED_TEXT]
        if self.status is not None and self._gate:
            return self._gate.error_ending(error)
        self._commit(error.status, known=True)
        if error.retry_after is not None:
            self.headers.setdefault("retry-after", str(ceil(error.retry_after)))
        return [self.client.wire.error_json(error)]
