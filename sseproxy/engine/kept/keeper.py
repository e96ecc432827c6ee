"""The steps for kept answers: who writes one, who joins it, and who stops it."""

import re
from collections.abc import Iterator
from dataclasses import replace as copy_with
from functools import partial
from hashlib import sha256
from math import inf
from time import monotonic, sleep
from urllib.parse import quote

from msgspec.structs import replace

from sseproxy.core.errors import CallerError, bad_request
from sseproxy.core.forks import PerProcess
from sseproxy.core.jsontext import dumps
from sseproxy.core.record import Record
from sseproxy.engine.call import Call
from sseproxy.engine.engine import Next
from sseproxy.engine.kept.reader import (
    POLL_SECONDS,
    SHUTTING_DOWN,
    EventSourceReader,
    Interrupted,
    Reader,
    as_json,
    as_reading,
    follow,
    polled,
    unreachable_as_503,
)
from sseproxy.engine.kept.takeover import packed, unpacked
from sseproxy.engine.kept.writer import Saver, Update, Writer
from sseproxy.engine.reply import Reply, own_answer
from sseproxy.operations.conversations import DELETE_ANSWER, GENERATE, REJOIN
from sseproxy.storage.answers.entries import Entry, Found, name_of
from sseproxy.storage.answers.store import TIDY_SECONDS, AnswerStore
from sseproxy.storage.location import StoreError

HEADER = "Idempotency-Key"
MAX_NAME = 256
LAST_CHANCE = 0.5  # seconds
RECORD_WAIT = 5.0  # seconds; a first client that has its ending waits for the charge, as any other does
_ASYNC = re.compile(r"(^|,)\s*respond-async\s*($|[,;])", re.IGNORECASE)


class Keeper:
    """Without a store, and for an anonymous owner, the headers are ignored."""

    def __init__(self, store: AnswerStore | None, take_over: Next) -> None:
        """`take_over` is the way through the steps for an answer that another worker began."""
        self._store, self._take_over = store, take_over
        self._savers = PerProcess(lambda: Saver(self._kept()))
        self._writers: dict[str, Writer] = {}  # by call id, while the call is on its way through the steps
        self._take_over_at = 0.0

    def store_for(self, call: Call) -> AnswerStore | None:
        return None if call.owner.is_anonymous else self._store

    def detach(self, call: Call, next: Next) -> Reply:
        """The outermost step. A writer's thread takes the reply with its slot and record, and the client follows."""
        if call.receive and call.caller.header(HEADER) and call.operation is GENERATE and self.store_for(call):
            call = replace(call, budget_after_body=True)
        reply = next(call)
        if (store := self._store) and monotonic() > store.tidy_at:
            store.tidy_at = monotonic() + TIDY_SECONDS
            reply.on_record.append(lambda record: store.tidy())
        return reply.detach() if reply.detach else reply

    def delete(self, call: Call, next: Next) -> Reply:
        """Comes before the slots, so that an answer can be stopped when they are all taken."""
        if call.operation is not DELETE_ANSWER:
            return next(call)
        entry = self._named(call)
        with unreachable_as_503():
            self._kept().end(entry, "deleted")
        return own_answer(replace(call, answer_of=entry.id), dumps({"id": entry.id, "deleted": True}))

    def join(self, call: Call, next: Next) -> Reply:
        """Gives a request the answer that has its name, or makes it that answer's writer."""
        if call.operation is REJOIN:
            return self._read(call)
        store, header = self.store_for(call), call.caller.header(HEADER)
        if not (header and store and call.operation is GENERATE):
            return next(call)
        name = _checked(_as_text(header))
        new = new_entry(call, name_of(call.owner.name, "key", name))
        try:
            entry = _claim(store, call, replace(new, fingerprint=fingerprint(call), is_starting=True))
        except StoreError:
            return next(call)
        return self.write(entry, call, next) if entry.id == call.id else self._rejoin(call, entry)

    def keep_request(self, call: Call, next: Next) -> Reply:
        """Keeps the request as the hook left it, if another worker may have to take its answer over."""
        reply = next(call)
        if writer := self.writer_of(call):
            route = None if reply.error else reply.call.route
            takeovers = route.max_resumes if route and route.on_cut != "error" else 0
            writer.note_request(packed(call) if takeovers else b"", takeovers, call.asked.stream)
        return reply

    def writer_of(self, call: Call) -> Writer | None:
        return self._writers.get(call.id)

    def write(self, entry: Entry, call: Call, next: Next) -> Reply:
        """Passes on a call that holds this entry's lease."""
        writer = self._writers[call.id] = Writer(self._kept(), self._savers.get(), entry, call)
        reply = next(call)
        del self._writers[call.id]
        reply.detach = partial(self._start, writer, reply, call.asked.stream)
        return reply

    def follow(self, reading: Call, entry: Entry, after: int = 0) -> Iterator[Update]:
        return follow(self._kept(), reading, entry, after, partial(self.revive, reading))

    def revive(self, reading: Call, found: Found) -> None:
        """Takes over an answer whose lease has lapsed, or ends it. Of all who try, the store lets one."""
        store, entry = self._kept(), found.entry
        if reading.caller.stop_at() < inf:
            raise Interrupted(SHUTTING_DOWN)
        if monotonic() < self._take_over_at:
            return
        if entry.writer:  # its silence may be the store's fault, so it gets a moment in which the store takes writes
            store.mark_read(entry.name)
            sleep(LAST_CHANCE)
        request = store.request(entry.name) if entry.takeovers_left else None
        log = store.read(entry.name, 0, entry.chunks) if request else None
        if not (request and log):
            store.swap(entry, replace(entry, state="lost"))
            return
        call = unpacked(request, entry, b"".join(log.chunks), reading)
        if not (taken := store.swap(entry, replace(entry, writer=call.id, takeovers_left=entry.takeovers_left - 1))):
            return
        reply = self._take_over(call)
        if not reply.error:
            Writer(store, self._savers.get(), taken, call).start(reply)
            return
        is_busy = reply.error.status == 503  # then another worker may have room, or this one soon
        self._take_over_at = monotonic() + is_busy
        reply.begin()
        reply.close()
        store.swap(taken, replace(entry, writer="") if is_busy else replace(entry, state="lost"))

    def _kept(self) -> AnswerStore:
        assert self._store
        return self._store

    def _rejoin(self, call: Call, entry: Entry) -> Reply:
        reading = as_reading(call, entry, REJOIN.name)
        call.body.clear()  # the outer steps still refer to it
        if entry.background and not call.asked.stream:
            with unreachable_as_503():
                return polled(reading, self._kept(), entry)
        return _accepted(reading, entry) if _prefers_async(call) else Reader(reading, self.follow(reading, entry))

    def _start(self, writer: Writer, reply: Reply, wants_stream: bool) -> Reply:
        """Starts the writer, and returns the first client's reply. That has no record but the writer's."""
        call, reply.detach = reply.call, None
        client = copy_with(call.caller, stop_at=lambda: inf)  # the writer gives it its ending
        reading = replace(as_reading(call, writer.entry, GENERATE.name), caller=client, answer_of=None)
        is_polled = writer.entry.background and not wants_stream
        if (is_polled or _prefers_async(call)) and not reply.error and (writer.save_now() or is_polled):
            first = as_json(replace(reading, asked=call.asked), writer.entry) if is_polled else None
            writer.start(reply)
            return first or _accepted(reading, writer.entry)

        def updates(own: Iterator[Update], entry: Entry) -> Iterator[Update]:
            count = 0
            for update in own:
                entry, count = update.entry, count + len(update.chunks)
                yield update
            writer.first_client_left()
            client.stop_at = call.caller.stop_at
            yield from self.follow(reading, entry, count)

        def take_writers_record(record: Record) -> None:
            has_seen_the_end = record.ending != "abandoned" and writer.entry.state in ("whole", "failed")
            if has_seen_the_end and writer.is_writing and writer.closed.wait(RECORD_WAIT):
                reader.record, reader.error = reply.record, reply.error

        reader = Reader(reading, updates(writer.for_first_client(), writer.entry))
        reader.on_close.append(writer.first_client_left)
        reader.on_record.append(take_writers_record)
        writer.start(reply)
        return reader

    def _read(self, call: Call) -> Reply:
        entry = self._named(call)
        reading = as_reading(call, entry, REJOIN.name)
        if entry.stream and not entry.array:
            return EventSourceReader(reading, self.follow(reading, entry), call.caller.header("last-event-id"))
        return Reader(reading, self.follow(reading, entry))

    def _named(self, call: Call) -> Entry:
        name, store = call.asked.route["name"], self.store_for(call)
        with unreachable_as_503():
            found = store.read(name_of(call.owner.name, "key", name)) if store else None
        if not found or found.entry.state == "deleted":
            why = why_not_kept(call, store) or "It was not made with this key, was deleted, or has expired."
            raise CallerError(404, f"There is no answer named '{name[:MAX_NAME]}'. {why}")
        return found.entry


def new_entry(call: Call, name: str) -> Entry:
    asked, owner = call.asked, call.owner.name or ""
    model = asked.model[:500]
    for key in call.caller.keys:
        model = model.replace(key, "[redacted]")
    entry = Entry(name=name, id=call.id, owner=owner, format=call.client.wire.name, model=model, created=asked.created)
    return replace(entry, stream=asked.stream, array=asked.array, writer=call.id)


def fingerprint(call: Call) -> str:
    asked = call.asked
    hashed = sha256(dumps([call.client.wire.name, asked.model, asked.stream, asked.array]))
    for name in sorted(call.body):
        hashed.update(dumps([name, len(call.body[name])]))
        hashed.update(memoryview(call.body[name]))
    return hashed.hexdigest()


def why_not_kept(call: Call, store: AnswerStore | None) -> str | None:
    if call.owner.is_anonymous:
        return "This gateway cannot tell its callers apart, so it keeps nothing for them. Give it `identify`."
    return None if store else "This gateway keeps no answers (server.stored_responses)."


def _claim(store: AnswerStore, call: Call, new: Entry) -> Entry:
    """The answer that has this name, which is `new` unless one is whole or can still become so."""
    while True:
        found = store.read(new.name)
        old = found.entry if found else None
        if old and old.state != "deleted" and old.fingerprint != new.fingerprint:
            raise CallerError(422, f"This {HEADER} was used for another request.", param=HEADER)
        is_beyond_help = found and found.has_lapsed and not found.entry.takeovers_left
        if not old or old.state not in ("running", "whole") or is_beyond_help:
            if claimed := store.swap(old, new):
                return claimed
        elif not old.is_starting:
            return old
        elif call.caller.stop_at() < inf or (call.caller.has_left and call.caller.has_left()):
            raise Interrupted("The answer has not begun yet.")
        else:
            sleep(POLL_SECONDS)  # if its worker dies now, this request takes its place


def _as_text(header: str) -> str:
    """WSGI hands over a header's bytes as Latin-1, and a path's as UTF-8."""
    try:
        return header.encode("latin-1").decode()
    except UnicodeError:
        return header


def _checked(name: str) -> str:
    if len(name) > MAX_NAME or not name.isprintable() or name in (".", ".."):
        raise bad_request(HEADER, f"must be 1 to {MAX_NAME} printable characters, and not `.` or `..`.")
    return name


def _prefers_async(call: Call) -> bool:
    return bool(call.caller.header(HEADER) and _ASYNC.search(call.caller.header("prefer") or ""))


def _accepted(call: Call, entry: Entry) -> Reply:
    name = _as_text(call.caller.header(HEADER) or "")
    prefix = quote(call.caller.environ.get("SCRIPT_NAME", "").rstrip("/"), encoding="latin-1", errors="replace")
    address = f"{prefix}/v1/answers/{quote(name, safe='')}"
    reply = own_answer(call, dumps({"id": entry.id, "location": address}), status=202)
    reply.headers |= {"location": address, "preference-applied": "respond-async"}
    return reply
