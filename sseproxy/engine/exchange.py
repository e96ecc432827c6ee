"""One request, from its arrival to its record."""

import logging
import secrets
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from math import ceil

from msgspec.structs import replace

from sseproxy.config.schema import Server
from sseproxy.core.errors import ApiError, GatewayError
from sseproxy.core.events import Editor
from sseproxy.core.record import Ending, Record
from sseproxy.engine import headers
from sseproxy.engine.attribution import Attribution
from sseproxy.engine.caller import Caller, ClientLeft
from sseproxy.engine.observer import Observer, Tap, taps_among
from sseproxy.engine.outcome import Outcome
from sseproxy.engine.pump import Pump, Source
from sseproxy.engine.recording import MAX_RECORDED_TEXT, with_outcomes, without_key
from sseproxy.formats.interfaces import ClientRequest, Format
from sseproxy.gate.converters import ReplyPlan
from sseproxy.gate.gate import Gate
from sseproxy.gate.stream import ClientStream
from sseproxy.routing.router import Target

CLIENT_LEFT = 499

# An answer comes as runs of writes, each used up before the next is asked for. So an event goes from the pump straight
# to the client, and not through each generator that chose its target.
Answer = Iterator[Iterable[bytes]]
Attempting = Generator[Iterable[bytes], None, Outcome]

log = logging.getLogger("sseproxy")


class Exchange:
    """`status` and `headers` are settled by the time that `writes` yields its first bytes."""

    def __init__(
        self,
        client: Format,
        server: Server,
        caller: Caller,
        observers: Sequence[Observer],
        secrets_now: Callable[[], tuple[str, ...]] = tuple,
    ) -> None:
        self.client, self.server, self.caller, self.observers = client, server, caller, list(observers)
        self.id, self.started_at = secrets.token_hex(12), time.time()
        # What the web layer and the stages find out
        self.key: str | None = None  # the caller's name
        self.attribution = Attribution()
        self.editors: list[Callable[[], Editor]] = []  # from stages; with any, the reply is rebuilt
        self.pinned: list[Target] = []  # if any, the only targets: they hold state that the request names
        self.names_state = False  # it names an id that some provider may hold
        self.reserve: Callable[[Exchange, Target], None] | None = None  # may refuse, once the first target is known
        # What answering it finds out
        self.first_choice: str | None = None
        self.local = False  # the gateway answered by itself
        self.status: int | None = None
        self.headers = {"x-sseproxy-request-id": self.id}
        self.accept(ClientRequest())
        self._secrets = secrets_now
        self._began = self._silent_since = time.monotonic()
        self._first_output_seconds: float | None = None
        self._pumps: list[Pump] = []
        self._error: ApiError | None = None
        self._delivered = self._finished = False

    @property
    def streaming(self) -> bool:
        return self.status == 200 and self.asked.stream

    def accept(self, asked: ClientRequest) -> None:
        """The request as it was read, or as a stage has rewritten it."""
        self.asked = replace(asked, id=self.id, created=int(self.started_at))
        self.stream = ClientStream(self.client, self.asked)

    def writes(self, answer: Answer) -> Iterator[bytes]:
        """Everything that the client gets. A failure that `answer` raises becomes an HTTP error or an error ending."""
        writes = self._ended(answer)
        taps = taps_among(self.observers)
        return _tapped(writes, taps) if taps else writes

    def attempt(self, source: Source, plan: ReplyPlan, *, final: bool) -> Attempting:
        """Run one reply through a gate. `final` says that no other could take its place."""
        self._pumps.append(pump := Pump(source, Gate(plan, self.stream), self.caller, self.observers))
        writes = pump.run(self.server, self._silent_since, final)
        yield self._up_to_first_output(writes, final)
        yield writes
        if self.status is None and self.stream.ending == b"":  # an empty body
            self._settle(200, target_is_known=True)
            yield [b""]
        self._silent_since = pump.heard_by_client_at
        if error := pump.gate.error:
            error.scrub(self._secrets())
            pump.close()
        return pump.outcome()

    def resumed(self, repair: str) -> None:
        """The last attempt broke off, and a further one is about to take over."""
        self._pumps[-1].resumed_by = repair

    def answer_locally(self, body: bytes) -> bytes:
        self.local = True
        self.stream.new_attempt(None)
        self.stream.end(body)
        self._settle(200, target_is_known=False)
        return self.stream.take()

    def finish(self) -> None:
        """The one clean-up path. Only the first call counts."""
        if self._finished:
            return
        self._finished = True
        record = self._own_record()  # now, since what the pumps still read reaches no client
        try:
            for observer in self.observers:
                observer.settled()
            for pump in self._pumps:
                pump.close()
        finally:
            record = with_outcomes(record, [pump.outcome() for pump in self._pumps], self._began, self._secrets)
            for key in self.caller.keys:
                record = without_key(record, key)
            observers, self.observers = self.observers, []  # they may refer back to this exchange
            for observer in observers:
                observer.finished(record)

    def _up_to_first_output(self, writes: Iterator[bytes], final: bool) -> Iterator[bytes]:
        stream = self.stream
        for written in writes:
            if self.status is None:
                self._settle(200, target_is_known=stream.begun or (final and not stream.may_resume))
            if stream.has_output and stream.begun:
                self._note_first_output()
                yield written
                return
            yield written

    def _note_first_output(self) -> None:
        self._first_output_seconds = self._first_output_seconds or time.monotonic() - self._began
        if not self.stream.may_resume:
            self.asked.fields.clear()  # no other target will need them, and the stream may be long
            for observer in self.observers:
                observer.request_dropped()

    def _ended(self, answer: Answer) -> Iterator[bytes]:
        try:
            for writes in answer:
                yield from writes
        except ClientLeft:
            pass
        except ApiError as error:
            self._error = error.with_traceback(None)  # whose frames would keep the request until a collection
        except Exception:
            log.exception("request %s failed inside the gateway", self.id)
            self._error = GatewayError(500, "The gateway failed. Its log has the cause.")
        if self._error:
            yield from self._failure(self._error)
        self._delivered = True

    def _failure(self, error: ApiError) -> Iterator[bytes]:
        if self.status is not None and self.asked.raw:
            yield self.stream.take()
            raise ConnectionResetError  # audio has no error ending, so the client must not get HTTP's last chunk
        if self.status is not None:
            yield from self.stream.fail(error)
            return
        self._settle(error.status, target_is_known=True)
        if error.retry_after is not None:
            self.headers.setdefault("retry-after", str(ceil(error.retry_after)))
        yield self.client.wire.error_json(error)

    def _settle(self, status: int, target_is_known: bool) -> None:
        self.status = status
        self.headers |= headers.of_answer(self.asked) if status == 200 else {"content-type": "application/json"}
        if target_is_known and self._pumps:
            source = self._pumps[-1].source
            is_raw = status == 200 and self.asked.raw
            self.headers |= headers.to_client(source.reader.headers, source.target, is_raw, self._secrets)

    def _ending(self) -> Ending:
        if self._error:
            return "failed"
        # Only with the socket in sight does an unfinished iteration show that the last write failed.
        last_write_failed = self.caller.has_left and not self._delivered
        return "abandoned" if self.stream.ending is None or last_write_failed else "clean"

    def _own_record(self) -> Record:
        return Record(
            id=self.id,
            started_at=self.started_at,
            client_format=self.client.wire.name,
            operation=self.asked.operation,
            stream=self.asked.stream,
            key=self.key,
            model=self.asked.model[:MAX_RECORDED_TEXT] or None,
            first_choice=self.first_choice,
            local=self.local,
            status=self.status or CLIENT_LEFT,
            ending=self._ending(),
            error=self._error.message[:MAX_RECORDED_TEXT] if self._error else None,
            tags=self.attribution.tags,
            user=self.attribution.user,
            caller_request_id=self.attribution.caller_request_id,
            first_output_seconds=self._first_output_seconds,
            seconds=time.monotonic() - self._began,
        )


def _tapped(writes: Iterator[bytes], taps: list[Tap]) -> Iterator[bytes]:
    for data in writes:
        for tap in taps:
            tap.client_told(data)
        yield data
