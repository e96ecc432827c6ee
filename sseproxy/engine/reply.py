"""What a call gets: a status, headers, writes, and at its close a record."""

import errno
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial, reduce
from itertools import chain
from math import ceil

from sseproxy.core.errors import ApiError, GatewayError
from sseproxy.core.record import Ending, Record
from sseproxy.engine import headers
from sseproxy.engine.call import Call, ClientLeft
from sseproxy.engine.recording import MAX_RECORDED_TEXT, without_key
from sseproxy.upstream import threads

CLIENT_LEFT = 499

log = logging.getLogger("sseproxy")


class Reply:
    """Nothing is asked of a provider before `begin`, so a step may still add callbacks, or wrap `writes`."""

    def __init__(self, call: Call, writes: Iterable[bytes]) -> None:
        self.call = call  # as the innermost step had it
        self.status: int | None = None  # it and the headers are settled by the first write
        self.headers = {"x-sseproxy-request-id": call.id}
        self.writes = self._ended(writes)
        self.ending: bytes | None = None  # the last write of a whole answer
        self.error: ApiError | None = None
        self.is_local = False  # the gateway answered by itself
        self.record: Record | None = None  # once it is closed

        # Each list is called in order, so an inner step's callbacks come before an outer one's.
        self.on_request_dropped: list[Callable[[], object]] = []  # no further attempt can need the request's body
        self.on_whole: list[Callable[[], object]] = []  # the client is about to get `ending`
        self.on_close: list[Callable[[], object]] = []  # the client has all that it will get
        self.on_record: list[Callable[[Record], object]] = []

        # A step sets these for work that outlives the client.
        self.detach: Callable[[], Reply] | None = None  # gives this reply to a thread, and returns one for the client
        self.linger: Callable[[], object] | None = None  # `close` leaves the clean-up to a thread that runs this first

        self._first_output_seconds: float | None = None
        self._is_delivered = self._is_closed = False

    @property
    def is_stream(self) -> bool:
        return self.status == 200 and self.call.asked.stream

    def begin(self) -> None:
        """Waits for the first write, since only then is the status known. It stays None if the client left."""
        try:
            first = next(self.writes, None)
        except BaseException:
            self.close()
            raise
        if first is None:
            self.close()
            return
        if not self.is_stream and self.status != 204:
            self.headers["content-length"] = str(len(first))
        self.writes = chain((first,), self.writes, self._after_last_write())

    def close(self) -> None:
        """The one clean-up path. Only the first call counts."""
        if self._is_closed:
            return
        self._is_closed = True
        self.record = self._own_record()  # now, since what is still read from a provider reaches no client
        if self.linger:
            with suppress(RuntimeError):  # the system allows no more threads
                threads.start(partial(self._clean_up, self.record))
                return
            self.linger = None
        self._clean_up(self.record)

    def so_far(self) -> Record:
        """What its record would be if it ended now. Another thread may ask."""
        return reduce(without_key, self.call.caller.keys, self._with_attempts_so_far(self._own_record()))

    def _clean_up(self, record: Record) -> None:
        try:
            if self.linger:
                self.linger()
            for callback in self.on_close:
                callback()
        finally:
            self.record = self._completed(record)
            for key in self.call.caller.keys:
                self.record = without_key(self.record, key)
            for take in self.on_record:
                take(self.record)
            # These refer back to the reply, and would keep the request in memory until a collection.
            self.on_request_dropped, self.on_whole, self.on_close, self.on_record = [], [], [], []
            self.writes, self.linger = iter(()), None

    def answer_locally(self, body: bytes, status: int = 200) -> Iterator[bytes]:
        self.is_local = True
        self._note_whole(body)
        self._settle(status)
        yield body

    def _note_whole(self, ending: bytes) -> None:
        self.ending = ending
        for callback in self.on_whole:
            callback()

    def _drop_request(self) -> None:
        """Nothing will need it again, and the stream may be long."""
        self.call.body.clear()
        self.call.asked.fields.clear()
        for callback in self.on_request_dropped:
            callback()

    def _settle(self, status: int) -> None:
        self.status = status
        self.headers |= headers.of_answer(self.call.asked) if status == 200 else {"content-type": "application/json"}

    def _ended(self, writes: Iterable[bytes]) -> Iterator[bytes]:
        try:
            yield from writes
        except ClientLeft:
            if self.status is not None:  # one that only half-closed still reads, and must not get HTTP's last chunk
                raise connection_reset() from None
        except Exception as error:
            self.error = as_api_error(error, self.call)
        if self.error:
            yield from self._failure(self.error)

    def _failure(self, error: ApiError) -> Iterator[bytes]:
        self._settle(error.status)
        if error.retry_after is not None:
            self.headers.setdefault("retry-after", str(ceil(error.retry_after)))
        if not error.should_retry:
            self.headers["x-should-retry"] = "false"
        yield self.call.client.wire.error_json(error)

    def _after_last_write(self) -> Iterator[bytes]:
        self._is_delivered = True
        if not self.call.caller.has_left:  # a server that hides the socket may be slow to call close, or never do so
            self.close()
        yield from ()

    def _with_attempts_so_far(self, record: Record) -> Record:
        return record

    def _completed(self, record: Record) -> Record:
        """Frees what the reply holds, and adds to the record what only that shows."""
        return record

    def _recorded_ending(self) -> Ending:
        if self.error:
            return "failed"
        # Only with the socket in sight does an unfinished iteration show that the last write failed.
        last_write_failed = self.call.caller.has_left and not self._is_delivered
        return "abandoned" if self.ending is None or last_write_failed else "clean"

    def _own_record(self) -> Record:
        call = self.call
        return Record(
            id=call.id,
            started_at=call.started_at,
            client_format=call.client.wire.name,
            operation=call.asked.operation,
            stream=call.asked.stream,
            key=call.owner.name,
            team=call.owner.settings.team,
            model=call.asked.model[:MAX_RECORDED_TEXT] or None,
            first_choice=call.route.first_choice if call.route else None,
            local=self.is_local,
            answer_of=call.answer_of,
            status=self.status or CLIENT_LEFT,
            ending=self._recorded_ending(),
            error=self.error.message[:MAX_RECORDED_TEXT] if self.error else None,
            tags=call.attribution.tags,
            user=call.attribution.user,
            caller_request_id=call.attribution.caller_request_id,
            first_output_seconds=self._first_output_seconds,
            seconds=time.monotonic() - call.began,
        )


def connection_reset() -> ConnectionResetError:
    """Makes the server drop the connection. Without the number, gunicorn would log a traceback."""
    return ConnectionResetError(errno.ECONNRESET, "the answer is not whole")


def refusal(call: Call, error: ApiError) -> Reply:
    reply = Reply(call, ())
    reply.error = error.with_traceback(None)
    return reply


def own_answer(call: Call, body: bytes, status: int = 200) -> Reply:
    """A JSON body that needs no provider."""

    def writes() -> Iterator[bytes]:
        yield from reply.answer_locally(body, status)

    reply = Reply(call, writes())
    return reply


def as_api_error(error: Exception, call: Call) -> ApiError:
    """Any other exception is a bug, which is logged."""
    if isinstance(error, ApiError):
        return error.with_traceback(None)  # whose frames would keep the request until a collection
    log.error("request %s failed inside the gateway", call.id, exc_info=error)
    return GatewayError(500, "The gateway failed. Its log has the cause.")
