"""The steps for kept answers: who writes one, who joins it, and who stops it."""

import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace as copy_with
from functools import partial
from hashlib import sha256
from math import inf
from time import monotonic, sleep
from urllib.parse import quote

from msgspec.structs import replace

from sseproxy.core.errors import CallerError, GatewayError, bad_request
from sseproxy.core.forks import PerProcess
from sseproxy.core.jsontext import dumps
from sseproxy.core.record import Record
from sseproxy.engine.call import Call
from sseproxy.engine.engine import Next
from sseproxy.engine.kept.reader import (
    POLL_SECONDS,
    SHUTTING_DOWN,
    UNREACHABLE,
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
from sseproxy.storage.answers.store import AnswerStore
from sseproxy.storage.location import StoreError

HEADER = "Idempotency-Key"
MAX_NAME = 256
LAST_CHANCE = 0.5  # seconds
BUSY_SECONDS = 1.0  # for which a worker that had no room for a take-over tries no other
RECORD_WAIT = 5.0  # seconds; a first client that has its ending waits for the charge, as any other does


class KeptAnswers:
    """Each method that takes `next` is a step. Without a store, and for an anonymous owner, nothing is kept."""

    def __init__(self, store: AnswerStore | None, take_over: Next) -> None:
        """`take_over` is the way through the steps for an answer that another worker began."""
        self._optional_store, self._take_over = store, take_over
        self._savers = PerProcess(lambda: Saver(self._store))
        self._writers: dict[str, Writer] = {}  # by call id, while the call is on its way through the steps
        self._readers: Counter[str] = Counter()  # by owner
        self._lock = threading.Lock()
        self._busy_until = 0.0

    def store_for(self, call: Call) -> AnswerStore | None:
        return None if call.owner.is_anonymous else self._optional_store

    def may_rejoin(self, call: Call) -> bool:
        return bool(_name_given(call) and self.store_for(call))

    def detach(self, call: Call, next: Next) -> Reply:
        """The outermost step. A writer's thread takes the reply with its slot and record, and the client follows."""
        reply = next(call)
        return reply.detach() if reply.detach else reply

    def limit_readers(self, call: Call, next: Next) -> Reply:
        """Reading costs nothing and holds a slot, so one owner's readers get only half of the slots."""
        reply, owner = next(call), call.owner.name
        if owner and isinstance(reply, Reader) and reply.call.operation is REJOIN:
            with self._lock:
                if self._readers[owner] >= max(call.server.max_streams // 2, 1):
                    raise Interrupted("Your readers of kept answers have half of all streams (max_streams).")
                self._readers[owner] += 1
            reply.on_close.append(partial(self._forget_reader, owner))
        return reply

    def join(self, call: Call, next: Next) -> Reply:
        """Gives a request the answer that has its name, or makes it that answer's writer."""
        if not (name := _name_given(call)):
            return next(call)
        if not self.store_for(call):
            _refuse_if_strict(call, why_not_kept(call))
            return next(call)
        entry = self._claim(call, _checked(name))
        if entry.id != call.id:
            return self._rejoin(call, entry)
        if not entry.is_stored:
            _refuse_if_strict(call, "Its store is failing (server.stored_responses).")
        return self.write(entry, call, next)

    def look_up(self, call: Call, next: Next) -> Reply:
        """Serves GET and DELETE of an answer's address."""
        if call.operation not in (REJOIN, DELETE_ANSWER):
            return next(call)
        entry = self._entry_at_address(call)
        if call.operation is DELETE_ANSWER:
            with unreachable_as_503():
                self._store.end(entry, "deleted")
            return own_answer(replace(call, answer_of=entry.id), dumps({"id": entry.id, "deleted": True}))
        reading = as_reading(call, entry, REJOIN.name)
        if entry.stream and not entry.array:
            return EventSourceReader(reading, self.follow(reading, entry), call.caller.header("last-event-id"))
        return Reader(reading, self.follow(reading, entry))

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
        writer = self._writers[call.id] = Writer(self._store, self._savers.get(), entry, call)
        reply = next(call)
        del self._writers[call.id]
        reply.detach = partial(self._start, writer, reply, call.asked.stream)
        return reply

    def follow(self, reading: Call, entry: Entry, after: int = 0) -> Iterator[Update]:
        return follow(self._store, reading, entry, after, partial(self.revive, reading))

    def revive(self, reading: Call, found: Found) -> None:
        """Takes over an answer whose lease has lapsed, or ends it. Of all who try, the store lets one."""
        store, entry = self._store, found.entry
        if reading.caller.stop_at() < inf:
            raise Interrupted(SHUTTING_DOWN)
        if monotonic() < self._busy_until:
            return
        _give_last_chance(store, entry)
        request = store.request(entry.name) if entry.takeovers_left else None
        log = store.read(entry.name, 0, entry.chunks) if request else None
        if not (request and log):
            store.swap(entry, replace(entry, state="lost"))
            return
        call = unpacked(request, entry, b"".join(log.chunks), reading)
        taken = store.swap(entry, replace(entry, writer=call.id, takeovers_left=entry.takeovers_left - 1))
        if not taken:
            return
        reply = self._take_over(call)
        if not reply.error:
            Writer(store, self._savers.get(), taken, call).start(reply)
            return
        reply.begin()
        reply.close()
        if reply.status == 503:  # another worker may have room, or this one soon
            self._busy_until = monotonic() + BUSY_SECONDS
            store.swap(taken, replace(entry, writer=""))
        else:
            store.swap(taken, replace(entry, state="lost"))

    @property
    def _store(self) -> AnswerStore:
        assert self._optional_store
        return self._optional_store

    def _forget_reader(self, owner: str) -> None:
        with self._lock:
            self._readers[owner] -= 1
            if not self._readers[owner]:
                del self._readers[owner]

    def _claim(self, call: Call, name: str) -> Entry:
        """The answer that has this name. It is this call's, unless one is whole or can still become so.

        While the store fails, a name that is known to be in use is refused, so that its answer is not paid for twice.
        Any other gets an entry that its writer stores as soon as it can.
        """
        store, saver = self._store, self._savers.get()
        new = new_entry(call, name_of(call.owner.name, "key", name))
        new = replace(new, fingerprint=fingerprint(call), is_starting=True)
        found = None
        while True:
            is_written_here = saver.has_answer(new.name)
            try:
                found = store.read(new.name)
                if is_written_here and not found:  # the store has yet to catch up
                    raise Interrupted(UNREACHABLE)
                if entry := _join_or_replace(store, found, new):
                    return entry
            except StoreError:
                if saver.has_answer(new.name) or (found and found.entry.is_usable):
                    raise Interrupted(UNREACHABLE) from None
                return new
            if call.caller.stop_at() < inf or (call.caller.has_left and call.caller.has_left()):
                raise Interrupted("The answer has not begun yet.")
            sleep(POLL_SECONDS)

    def _rejoin(self, call: Call, entry: Entry) -> Reply:
        reading = as_reading(call, entry, REJOIN.name)
        call.body.clear()  # the outer steps still refer to it
        if entry.background and not call.asked.stream:
            with unreachable_as_503():
                return polled(reading, self._store, entry)
        return _accepted(reading, entry) if _prefers_async(call) else Reader(reading, self.follow(reading, entry))

    def _start(self, writer: Writer, reply: Reply, wants_stream: bool) -> Reply:
        """Starts the writer, and returns the first client's reply. That has no record but the writer's."""
        call = reply.call
        reply.detach = None
        client = copy_with(call.caller, stop_at=lambda: inf)  # at a shutdown, the writer gives it its ending
        reading = replace(as_reading(call, writer.entry, GENERATE.name), caller=client, answer_of=None)
        is_polled = writer.entry.background and not wants_stream
        if is_polled and not reply.error:
            writer.save_now()
            first = as_json(replace(reading, asked=call.asked), writer.entry)
        elif _prefers_async(call) and not reply.error and writer.save_now():
            first = _accepted(reading, writer.entry)
        else:
            first = self._first_reader(writer, reply, reading)
        writer.start(reply)
        return first

    def _first_reader(self, writer: Writer, reply: Reply, reading: Call) -> Reader:
        """It gets the answer straight from the writer, and from the store if another writer takes over."""

        def updates(own: Iterator[Update], entry: Entry) -> Iterator[Update]:
            count = 0
            for update in own:
                entry, count = update.entry, count + len(update.chunks)
                yield update
            writer.first_client_left()
            reading.caller.stop_at = reply.call.caller.stop_at
            yield from self.follow(reading, entry, count)

        def take_writers_record(record: Record) -> None:
            has_seen_the_end = record.ending != "abandoned" and writer.entry.has_ending
            if has_seen_the_end and writer.is_writing and writer.closed.wait(RECORD_WAIT):
                reader.record, reader.error = reply.record, reply.error

        reader = Reader(reading, updates(writer.for_first_client(), writer.entry))
        reader.on_close.append(writer.first_client_left)
        reader.on_record.append(take_writers_record)
        return reader

    def _entry_at_address(self, call: Call) -> Entry:
        name, store = call.asked.route["name"], self.store_for(call)
        with unreachable_as_503():
            found = store.read(name_of(call.owner.name, "key", name)) if store else None
        if not found or found.entry.state == "deleted":
            why = "It was not made with this key, was deleted, or has expired." if store else why_not_kept(call)
            raise CallerError(404, f"There is no answer named '{name[:MAX_NAME]}'. {why}")
        return found.entry


def new_entry(call: Call, name: str) -> Entry:
    asked = call.asked
    model = asked.model[:500]
    for key in call.caller.keys:
        model = model.replace(key, "[redacted]")
    return Entry(
        name=name,
        id=call.id,
        owner=call.owner.name or "",
        format=call.client.wire.name,
        model=model,
        created=asked.created,
        stream=asked.stream,
        array=asked.array,
        writer=call.id,
    )


def fingerprint(call: Call) -> str:
    asked = call.asked
    hashed = sha256(dumps([call.client.wire.name, asked.model, asked.stream, asked.array]))
    for name in sorted(call.body):
        hashed.update(dumps([name, len(call.body[name])]))
        hashed.update(memoryview(call.body[name]))
    return hashed.hexdigest()


def why_not_kept(call: Call) -> str:
    """For a call that has no store."""
    if call.owner.is_anonymous:
        return "This gateway cannot tell its callers apart, so it keeps nothing for them. Give it `identify`."
    return "This gateway keeps no answers (server.stored_responses)."


def _join_or_replace(store: AnswerStore, found: Found | None, new: Entry) -> Entry | None:
    """None if the caller must look again: another change came first, or the answer has not begun."""
    if not found:
        return store.swap(None, new)
    old = found.entry
    if old.id == new.id:  # a claim that seemed to be refused had worked
        return old
    if old.state != "deleted" and old.fingerprint != new.fingerprint:
        raise CallerError(422, f"This {HEADER} was used for another request.", param=HEADER)
    if not old.is_usable:
        return store.swap(old, new)
    if found.has_lapsed and not old.takeovers_left:
        _give_last_chance(store, old)
        return store.swap(old, new)
    return None if old.is_starting else old  # if its worker dies before it begins, this request takes its place


def _give_last_chance(store: AnswerStore, entry: Entry) -> None:
    """A lease also lapses when the store fails. So this sees that it takes a write, and lets the writer catch up."""
    if entry.writer:
        store.mark_read(entry.name)
        sleep(LAST_CHANCE)


def _name_given(call: Call) -> str | None:
    return call.caller.idempotency_key if call.operation is GENERATE else None


def _checked(name: str) -> str:
    if len(name) > MAX_NAME or not name.isprintable() or name in (".", "..") or not name.strip("/"):
        raise bad_request(HEADER, f"must be 1 to {MAX_NAME} printable characters, and not `.`, `..` or only slashes.")
    return name


def _preferences(call: Call) -> set[str]:
    return {each.partition(";")[0].strip() for each in (call.caller.header("prefer") or "").lower().split(",")}


def _refuse_if_strict(call: Call, why_not_kept: str) -> None:
    """Its client will not wait, so nobody would read an answer that is not kept."""
    if {"respond-async", "handling=strict"} <= _preferences(call):
        raise GatewayError(503, f"The answer cannot be kept. {why_not_kept}")


def _prefers_async(call: Call) -> bool:
    return bool(call.caller.idempotency_key) and "respond-async" in _preferences(call)


def _accepted(call: Call, entry: Entry) -> Reply:
    name = call.caller.idempotency_key or ""
    prefix = quote(call.caller.environ.get("SCRIPT_NAME", "").rstrip("/"), encoding="latin-1", errors="replace")
    address = f"{prefix}/v1/answers/{quote(name, safe='')}"
    reply = own_answer(call, dumps({"id": entry.id, "location": address}), status=202)
    reply.headers |= {"location": address, "preference-applied": "respond-async"}
    return reply
