"""A reply that is read from a kept answer's log, and the ways in which it can be shown."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf
from time import monotonic, sleep

from msgspec.structs import replace

from sseproxy.core.errors import ApiError, CallerError, GatewayError
from sseproxy.core.jsontext import Json, as_object, dumps
from sseproxy.engine.call import Call, ClientLeft
from sseproxy.engine.kept.writer import Update
from sseproxy.engine.reply import Reply, connection_reset, own_answer
from sseproxy.formats.interfaces import ClientRequest
from sseproxy.formats.registry import FORMATS
from sseproxy.formats.responses.background import snapshot
from sseproxy.framing.bodies import ArrayDeframer
from sseproxy.framing.frame import Frame
from sseproxy.framing.sse import EventDeframer
from sseproxy.storage.answers.entries import Entry, Found, State
from sseproxy.storage.answers.store import AnswerStore
from sseproxy.storage.location import StoreError

POLL_SECONDS = 0.04
PATIENCE = 4.0  # seconds to wait for a store that fails, or for a take-over once the lease has lapsed
COPIES = 3  # of a log that may be in memory while a reader catches up
PAGE = 256  # chunks in one read
STALE_SECONDS = 1.0  # a reader that was away for longer must first learn how much has been written since
_COMMENT = b": keep-alive\n"

LOST = (500, "The answer broke off inside the gateway: its worker stopped, or its store no longer holds it.")
SHUTTING_DOWN = "The gateway is shutting down before the answer is complete."
UNREACHABLE = "The gateway cannot reach its kept answers."
_ERRORS: dict[State, tuple[int, str]] = {
    "lost": LOST,
    "unread": (410, "The answer was stopped, since nobody was reading it (unread_timeout)."),
    "cancelled": (410, "The answer was cancelled."),
    "deleted": (410, "The answer was deleted."),
}


class Interrupted(GatewayError):
    """This reader cannot go on, though the answer may."""

    def __init__(self, cause: str) -> None:
        super().__init__(503, f"{cause} Ask for the answer again.", retry_after=1)


def error_of(entry: Entry) -> ApiError | None:
    found = entry.error or _ERRORS.get(entry.state)
    return GatewayError(*found) if found else None


@contextmanager
def unreachable_as_503() -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise Interrupted(UNREACHABLE) from None


def response_id(entry: Entry) -> str:
    """Of a background response. It says where the answer is, and so needs no entry of its own."""
    return f"resp_{entry.id}{entry.name}"


def as_reading(call: Call, entry: Entry, operation: str) -> Call:
    """The call of one who reads this answer. It lets go of its own body."""
    asked = ClientRequest(
        id=entry.id,
        created=entry.created,
        operation=operation,
        model=entry.model,
        stream=entry.stream,
        array=entry.array,
    )
    return replace(call, client=FORMATS[entry.format], body={}, read=None, asked=asked, answer_of=entry.id)


def make_room(call: Call, log_bytes: int) -> None:
    """What a reader takes from the store counts as a provider's reply does."""
    if call.hold_reply:
        call.hold_reply(COPIES * log_bytes)


def polled(call: Call, store: AnswerStore, entry: Entry) -> Reply:
    """A background response as JSON. Its first chunk has its beginning, and its last one has its end."""
    found = store.read(entry.name, after=entry.chunks - 1 if entry.has_ending else 0, count=1)
    events = b"".join(found.chunks) if found and found.entry.id == entry.id else b""
    if entry.state == "whole" and not events:  # it was dropped just now
        entry = replace(entry, state="lost")
    return as_json(call, entry, events)


def as_json(call: Call, entry: Entry, events: bytes = b"") -> Reply:
    response = snapshot(call.client.wire, call.asked, events, error_of(entry)) | {"id": response_id(entry)}
    if entry.state == "cancelled":
        response |= {"status": "cancelled", "error": None}
    reply = own_answer(replace(call, asked=replace(call.asked, stream=False)), dumps(response))
    reply.headers["cache-control"] = "no-store"
    return reply


def follow(
    store: AnswerStore, call: Call, entry: Entry, after: int, revive: Callable[[Found], object]
) -> Iterator[Update]:
    """The log after this chunk, and then live. `revive` is called for an answer that has lost its writer."""
    mark_seconds = min(store.server.unread_timeout / 4, 5)
    read_bytes = entry.log_bytes if after else 0
    read_at, give_up_at, mark_at = monotonic(), inf, 0.0
    while True:
        make_room(call, entry.log_bytes - read_bytes)
        update, problem = Update(entry), None
        count = PAGE if monotonic() < read_at + STALE_SECONDS else 0
        try:
            found, read_at = store.read(entry.name, after, count), monotonic()
            lacks_log = found and count and found.entry.chunks > after and not found.chunks
            if not found or found.entry.id != entry.id or lacks_log:
                yield Update(replace(entry, state="deleted" if found else "lost", error=None), is_last=True)
                return
            entry, after = found.entry, after + len(found.chunks)
            read_bytes += sum(map(len, found.chunks))
            update = Update(entry, found.chunks, is_last=entry.state != "running" and after >= entry.chunks)
            if found.has_lapsed and after >= entry.chunks and not found.chunks:
                problem = "No worker has taken the answer over."
                revive(found)
            if entry.state == "running" and monotonic() >= mark_at:
                mark_at = monotonic() + mark_seconds
                with suppress(StoreError):
                    store.mark_read(entry.name)
        except StoreError:
            problem = UNREACHABLE
        give_up_at = min(give_up_at, monotonic() + PATIENCE) if problem else inf
        if problem and monotonic() > give_up_at:
            raise Interrupted(problem)
        yield update
        if after >= entry.chunks or not update.chunks:
            sleep(POLL_SECONDS)


class Reader(Reply):
    """Gives the log's bytes as they were written. It adds an error ending only where the log will never have one."""

    def __init__(self, call: Call, updates: Iterator[Update]) -> None:
        super().__init__(call, self._read(updates))
        self._writer = call.client.writer(call.client.wire, call.asked)  # it follows the events, for that ending
        self._deframer = (ArrayDeframer if call.asked.array else EventDeframer)(sys.maxsize)
        self._entry: Entry | None = None
        self._has_logged_error = False  # the log has an error ending of its own

    def _read(self, updates: Iterator[Update]) -> Iterator[bytes]:
        caller = self.call.caller
        self._drop_request()
        for entry, chunks, is_last in updates:
            self._entry = entry
            if entry.stream != self.call.asked.stream:  # the hook changed that after this reader had come
                self.call = as_reading(self.call, entry, self.call.asked.operation)
            if is_last and entry.state == "failed":  # Google's SDKs need each write of an error ending by itself
                self.error, self._has_logged_error = error_of(entry), True
                yield from self._written([self._shown(chunk) for chunk in chunks])
                return
            data = b"".join(map(self._shown, chunks))
            if is_last and entry.state == "whole":
                self._note_whole(data)
            yield from self._written([data])
            if is_last:
                self.error = error_of(entry)
                if self.status is None and not self.error:
                    yield from self._nothing_follows()
                return
            if not chunks and caller.has_left and caller.has_left():
                raise ClientLeft
            if monotonic() >= caller.stop_at():
                raise Interrupted(SHUTTING_DOWN)

    def _written(self, writes: list[bytes]) -> Iterator[bytes]:
        for data in filter(None, writes):
            if self.status is None:
                assert self._entry
                self._settle(self._entry.status or 200)
                self.headers = self._entry.headers | {"cache-control": "no-store"} | self.headers
                self._first_output_seconds = monotonic() - self.call.began
            yield data

    def _shown(self, chunk: bytes) -> bytes:
        if not (self._entry and self._entry.status == 200 and self.call.asked.stream):
            return chunk
        events = []
        with suppress(ApiError):  # what follows an array's end
            for frame in self._deframer.feed(chunk):
                data = as_object(frame.data) if frame.data else None
                events.append((frame, data))
                self._writer.forward(frame, data)
        return self._view(chunk, events)

    def _view(self, chunk: bytes, events: list[tuple[Frame, Json | None]]) -> bytes:
        return chunk

    def _nothing_follows(self) -> Iterator[bytes]:
        self._settle(200)
        yield b""

    def _failure(self, error: ApiError) -> Iterator[bytes]:
        has_begun = self._entry and self._entry.status == 200 and self._entry.chunks
        if self.status is None and not (has_begun or self._has_logged_error):
            yield from super()._failure(error)
            return
        if not self._has_logged_error:
            yield from self._written([self._shown(each) for each in self._writer.error_ending(error)])
        if self.status is None:
            yield from self._nothing_follows()


class CursorReader(Reader):
    """Leaves out the events up to a sequence number."""

    def __init__(self, call: Call, updates: Iterator[Update], cursor: int) -> None:
        super().__init__(call, updates)
        self._cursor = cursor

    def _view(self, chunk: bytes, events: list[tuple[Frame, Json | None]]) -> bytes:
        shown = [frame.raw for frame, data in events if data and data.get("sequence_number", inf) > self._cursor]
        return b"".join(shown) if events else chunk


class EventSourceReader(Reader):
    """Gives each event an id, and leaves out those up to `last_id`. An id names its answer, since a name is reused."""

    def __init__(self, call: Call, updates: Iterator[Update], last_id: str | None) -> None:
        super().__init__(call, updates)
        self._number = 0  # of the latest event
        self._skipped = _number_in(last_id, call.asked.id) if last_id else 0

    def _view(self, chunk: bytes, events: list[tuple[Frame, Json | None]]) -> bytes:
        shown = []
        for frame, _ in events:
            self._number += bool(frame.data)
            if frame.data and self._number > self._skipped:
                event_id = f"{self.call.asked.id}-{self._number}".encode()
                shown.append(b"%b\nid: %b\n\n" % (frame.raw.rstrip(b"\r\n"), event_id))  # last, so that it counts
        if shown or self._number < self._skipped or any(frame.data for frame, _ in events):
            return b"".join(shown)
        if self.error:  # Gemini's error ending has a line outside any event
            return chunk if self._number > self._skipped else b""
        return _COMMENT if self._entry and self._entry.state == "running" else b""

    def _nothing_follows(self) -> Iterator[bytes]:
        self.status, self.headers["cache-control"] = 204, "no-store"
        yield b""

    def _failure(self, error: ApiError) -> Iterator[bytes]:
        """An EventSource comes back after a dropped connection, but not after an HTTP error."""
        if not isinstance(error, Interrupted):
            yield from super()._failure(error)
            return
        if self.status is None:
            self._settle(200)
        yield _COMMENT
        raise connection_reset()


def _number_in(last_id: str, answer_id: str) -> int:
    if not (parts := re.fullmatch(r"(\w+)-([0-9]{1,12})", last_id.strip())):
        raise CallerError(400, "Last-Event-ID is not the id of an event of a kept answer.")
    if parts[1] != answer_id:
        raise CallerError(410, "Last-Event-ID belongs to an earlier answer of this name. Read this one from its start.")
    return int(parts[2])
