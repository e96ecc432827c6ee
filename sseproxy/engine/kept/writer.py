"""The one writer of a kept answer, and the thread that saves all of a process's writers together."""

import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from math import inf
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import Any, NamedTuple
from weakref import WeakSet

from msgspec.structs import replace

from sseproxy.core.errors import GatewayError
from sseproxy.engine.answer import Answer
from sseproxy.engine.call import Call, ClientLeft
from sseproxy.engine.pump import TICK
from sseproxy.engine.recording import MAX_RECORDED_TEXT
from sseproxy.engine.reply import Reply
from sseproxy.engine.slots import UNCOUNTED_BYTES
from sseproxy.storage.answers.entries import LEASE_SECONDS, Change, Entry
from sseproxy.storage.answers.store import AnswerStore
from sseproxy.storage.location import StoreError
from sseproxy.upstream import threads

SAVE_SECONDS = 0.05  # events wait this long at most, so that one write to the store takes many
RENEW_SECONDS = 0.4  # of the lease. It is also how soon a writer hears that it was stopped
RETRY_SECONDS = 30  # for which a store that is failing is offered an answer that has ended
MIN_KEY = 16  # a shorter key may be an ordinary word, and hiding that would spoil a prompt or an answer
_OWN_HEADERS = ("x-sseproxy-request-id", "content-length")  # each reader has its own
_UNSOUND = "The provider ended its answer, but it is flawed or broken."

log = logging.getLogger("sseproxy")


class Update(NamedTuple):
    """What a reader learns: the entry as it is now, and the chunks that follow those it has."""

    entry: Entry
    chunks: Sequence[bytes] = ()
    is_last: bool = False


def hidden_keys(call: Call) -> list[bytes]:
    """Those that must not reach the store."""
    return [key.encode() for key in (*call.caller.keys, *call.secrets()) if len(key) >= MIN_KEY]


def kept_headers(reply: Reply) -> dict[str, str]:
    return {name: value for name, value in reply.headers.items() if name not in _OWN_HEADERS}


class _Feed:
    """The queue from a writer to its first client."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Update | None] = SimpleQueue()
        self._put_bytes = self._taken_bytes = 0

    @property
    def size(self) -> int:
        return self._put_bytes - self._taken_bytes

    def put(self, update: Update) -> None:
        self._put_bytes += sum(map(len, update.chunks))
        self._queue.put(update)

    def end(self) -> None:
        self._queue.put(None)

    def updates(self, entry: Entry) -> Iterator[Update]:
        while True:
            try:
                update = self._queue.get(timeout=TICK)
            except Empty:
                update = Update(entry)  # so that the reader can see whether its client has left
            if not update:
                return
            yield update
            self._taken_bytes += sum(map(len, update.chunks))
            entry = update.entry


class Writer:
    """Holds an answer's lease, and takes its reply to the end on a thread of its own.

    The first client gets each chunk once it is saved, so that a take-over never contradicts what it has seen.
    Only while the store fails does it get them sooner.
    """

    def __init__(self, store: AnswerStore, saver: "Saver", entry: Entry, call: Call) -> None:
        self.entry = self._saved = entry  # with, and without, what is not saved yet
        self._is_kept = True  # the store holds the answer, or is still being offered it
        self.closed = threading.Event()
        self._store, self._saver, self._server, self._caller = store, saver, call.server, call.caller
        self._keys = hidden_keys(call)

        self._lock = threading.RLock()
        self._events = bytearray()  # they become the next chunk
        self._unsaved: list[bytes] = []
        self._request: bytes | None = None  # until it is saved
        self._saved_at = self._read_at = monotonic()
        self._ended_at = inf
        self._is_stopped = False
        self._store_fails = not entry.is_stored
        self._all_offered = threading.Event()  # the store has taken or refused the latest change

        self._feed: _Feed | None = None
        self._unfed: list[bytes] = []  # the chunks that have not gone into the feed
        saver.add(self)

    @property
    def is_writing(self) -> bool:
        """Nobody has stopped it or taken its place."""
        return not self._is_stopped

    @property
    def is_safe(self) -> bool:
        """The store holds the answer, and takes its changes."""
        return self._is_kept and not self._store_fails

    @property
    def backlog(self) -> int:
        """The bytes that wait in memory, for the store or for the first client."""
        unsaved = self.entry.log_bytes - self._saved.log_bytes if self._is_kept else 0
        feed = self._feed
        return len(self._events) + len(self._request or b"") + unsaved + (feed.size if feed else 0)

    def note_request(self, request: bytes, takeovers: int, stream: bool) -> None:
        """The request has passed the hook. With no `request`, the answer cannot be taken over."""
        with self._lock:
            self._request = self._without_keys(request)
            self.amend(is_starting=False, takeovers_left=takeovers, request_bytes=len(self._request), stream=stream)

    def amend(self, chunks: Iterable[bytes] = (), **fields: Any) -> None:
        """Adds chunks to the log and changes the entry. Both are saved together."""
        with self._lock:
            chunks = [self._without_keys(each) for each in (bytes(self._events), *chunks) if each]
            self._events.clear()
            if chunks or fields:
                self._all_offered.clear()
                if self._is_kept:
                    self._unsaved += chunks
                self._unfed += chunks
                count, size = self.entry.chunks + len(chunks), self.entry.log_bytes + sum(map(len, chunks))
                self.entry = replace(self.entry, chunks=count, log_bytes=size, **fields)
            if not self.is_safe:
                self._feed_up_to(self.entry)

    def save_now(self) -> bool:
        """Waits for the store, and says whether it has all so far."""
        self._saver.hurry()
        while self.is_safe and not self._all_offered.wait(SAVE_SECONDS):
            pass
        return self.is_safe

    def for_first_client(self) -> Iterator[Update]:
        """Call it before `start`. It ends early if the answer passes out of this writer's hands."""
        self._feed = _Feed()
        return self._feed.updates(self.entry)

    def first_client_left(self) -> None:
        self._feed, self._read_at = None, monotonic()

    def start(self, reply: Reply) -> None:
        self._caller.has_left = self._must_stop
        reply.on_whole.insert(0, self._confirm_lease)
        try:
            threads.start(lambda: self._run(reply))
        except RuntimeError:  # the system allows no more threads
            reply.writes, reply.error = iter(()), GatewayError(503, "No thread is free.", retry_after=1)
            self._run(reply)

    # The saver calls the next three.

    def next_change(self) -> Change | None:
        with self._lock:
            self.amend()
            has_news = self._store_fails or not self._all_offered.is_set()
            if has_news or monotonic() > self._saved_at + RENEW_SECONDS:
                return self._store.change(self._saved, self.entry, [*self._unsaved], self._request)
            return None

    def note_result(self, change: Change, unread_seconds: float | None) -> None:
        if unread_seconds is None:
            self._note_refusal()
            return
        with self._lock:
            self._note_saved(change.entry)
            if change.request is not None:
                self._request = None
            self._read_at = max(self._read_at, self._saved_at - unread_seconds)
            self._feed_up_to(change.entry)
            if self._is_all_in(change.entry):
                self._all_offered.set()
                if not change.entry.writer:
                    self._saver.remove(self)

    def note_failure(self) -> None:
        with self._lock:
            self._store_fails = True
            patience = 0 if self._saver.is_crowded else RETRY_SECONDS
            if not self._saver.has_room_for(self) or monotonic() >= self._ended_at + patience:
                self._go_on_unkept()
            self.amend()

    def _run(self, reply: Reply) -> None:
        try:
            try:
                with suppress(ConnectionResetError):  # the answer was stopped, which to the reply is a client that left
                    self._take_all(reply)
            finally:
                if self.entry.state == "running" and not self._is_stopped:
                    self._end_early()
                if self._is_stopped:
                    reply.ending = None  # no reader gets it, so it is not the answer
                self._wait_for_room()  # until then the slot and its memory stay taken
                reply.close()
        except BaseException:  # such as SystemExit in a hook. This thread has nobody to raise it to
            log.exception("request %s failed inside the gateway", reply.call.id)
        finally:
            self._end_feed()
            self.closed.set()

    def _take_all(self, reply: Reply) -> None:
        had_begun = self.entry.status is not None
        reply.begin()
        for data in reply.writes:
            if had_begun:  # a take-over's first write is what the log holds already
                had_begun = False
            elif isinstance(reply, Answer) and reply.ending is not None and not reply.is_sound:
                self._end([data], **self._head(reply), state="failed", error=(502, _UNSOUND))
            elif reply.ending is not None:
                self._end([data], **self._head(reply), state="whole")
            elif reply.error and self._hands_over():
                return
            elif error := reply.error:
                message = self._without_keys(error.message[:MAX_RECORDED_TEXT].encode(errors="replace")).decode()
                self._end([data, *reply.writes], **self._head(reply), state="failed", error=(error.status, message))
            elif self.entry.status is None:
                self.amend([data], **self._head(reply))
                self._saver.hurry()
            else:
                self._write(data)
            if self._is_stopped:
                return

    def _confirm_lease(self) -> None:
        """A writer that was paused must not store or cache an answer that another has taken over."""
        if monotonic() - self._saved_at > LEASE_SECONDS / 2:
            self._all_offered.clear()
            self.save_now()
        if self._is_stopped:
            raise ClientLeft

    def _write(self, data: bytes) -> None:
        with self._lock:
            self._events += data
            if not self.is_safe:
                self.amend()
        self._wait_for_room()

    def _wait_for_room(self) -> None:
        while not (self._saver.has_room_for(self) or self._must_stop() or monotonic() >= self._caller.stop_at()):
            sleep(SAVE_SECONDS)

    def _head(self, reply: Reply) -> dict[str, Any]:
        """The entry's fields that come with the first chunk."""
        return {} if self.entry.status else {"status": reply.status, "headers": kept_headers(reply)}

    def _end(self, chunks: Iterable[bytes] = (), **fields: Any) -> None:
        self._ended_at = monotonic()
        self.amend(chunks, writer="", **fields)
        self.save_now()

    def _end_early(self) -> None:
        if self._hands_over():
            self._end()
        else:
            self._end(state="unread" if self._is_unread() else "lost")

    def _must_stop(self) -> bool:
        return self._is_stopped or self._hands_over() or self._is_unread()

    def _hands_over(self) -> bool:
        """A worker that is told to stop gives up at once what another can go on with."""
        return self._caller.stop_at() < inf and self.is_safe and self.entry.takeovers_left > 0

    def _is_unread(self) -> bool:
        if self._feed:
            return False
        is_overdue = not self.entry.background and monotonic() - self._read_at > self._server.unread_timeout
        return is_overdue or not self._is_kept

    def _note_refusal(self) -> None:
        """The store refused a change, since it holds another revision or none."""
        found = self._store.read(self.entry.name)
        with self._lock:
            if not found:  # it was emptied, or is full
                self._go_on_unkept()
            elif self._has_written(found.entry):  # a write that seemed to fail had worked
                self._note_saved(found.entry)
            elif self._is_still_needed(found.entry):
                self._go_on_unkept()
            else:
                self._end_feed()
                self._is_stopped, self._is_kept = True, False
                self._saver.remove(self)

    def _has_written(self, stored: Entry) -> bool:
        if stored.id != self.entry.id:
            return False
        if stored.writer:
            return stored.writer == self._saved.writer
        return not self.entry.writer and self._is_all_in(stored)

    def _is_still_needed(self, stored: Entry) -> bool:
        """Whether the first client can get its answer only from this writer, although the store holds another entry."""
        if stored.id != self.entry.id:  # only a store that fails lets a name pass on without a stop
            return self._store_fails
        if not self._feed or stored.state in ("cancelled", "deleted"):
            return False
        client_is_ahead = self.entry.chunks - len(self._unfed) > self._saved.chunks
        return client_is_ahead or stored.state == "lost"

    def _is_all_in(self, stored: Entry) -> bool:
        """Whether this stored entry has every change so far."""
        return replace(self._store.change(None, self.entry).entry, revision=stored.revision) == stored

    def _note_saved(self, stored: Entry) -> None:
        del self._unsaved[: stored.chunks - self._saved.chunks]
        self._saved, self._saved_at, self._store_fails = stored, monotonic(), False

    def _go_on_unkept(self) -> None:
        self._is_kept, self._unsaved, self._request = False, [], None
        self._saver.remove(self)
        self.amend()

    def _feed_up_to(self, entry: Entry) -> None:
        """Gives the first client the log as far as `entry` has it."""
        count = len(self._unfed) - (self.entry.chunks - entry.chunks)
        if count < 0:
            return
        chunks, self._unfed = self._unfed[:count], self._unfed[count:]
        if (feed := self._feed) and (chunks or entry.state != "running"):
            feed.put(Update(entry, chunks, is_last=entry.state != "running"))

    def _end_feed(self) -> None:
        if feed := self._feed:
            feed.end()

    def _without_keys(self, data: bytes) -> bytes:
        for key in self._keys:
            data = data.replace(key, b"[redacted]")
        return data


class Saver:
    """Saves this process's writers in one write to the store. Its thread runs only while there are any."""

    def __init__(self, store: AnswerStore) -> None:
        self._store = store
        self._writers: set[Writer] = set()
        self._behind: WeakSet[Writer] = WeakSet()  # those that have had a large backlog, which may outlast their end
        self._lock = threading.Lock()
        self._hurried = threading.Event()
        self._is_running = False

    @property
    def is_crowded(self) -> bool:
        """Answers that have ended hold no slot, and a failing store would let them pile up."""
        return len(self._writers) > 2 * self._store.server.max_streams

    def add(self, writer: Writer) -> None:
        with self._lock:
            if not self._is_running:
                threads.start(self._run)
            self._is_running = True
            self._writers.add(writer)

    def remove(self, writer: Writer) -> None:
        with self._lock:
            self._writers.discard(writer)

    def has_answer(self, name: str) -> bool:
        """Whether a usable answer of this name is being written here, or has yet to be saved."""
        with self._lock:
            return any(each.entry.name == name and each.entry.is_usable for each in self._writers)

    def has_room_for(self, writer: Writer) -> bool:
        """All large backlogs share half of `max_pending_bytes`."""
        if writer.backlog <= UNCOUNTED_BYTES:
            return True
        with self._lock:
            self._behind.add(writer)
            return sum(each.backlog for each in self._behind) <= self._store.server.max_pending_bytes // 2

    def hurry(self) -> None:
        self._hurried.set()

    def _run(self) -> None:
        while True:
            self._hurried.wait(SAVE_SECONDS)
            self._hurried.clear()
            with self._lock:
                if not (writers := list(self._writers)):
                    self._is_running = False
                    return
            try:
                self._save(writers)
            except Exception as error:
                if not isinstance(error, StoreError):
                    log.exception("Kept answers could not be saved")
                for writer in writers:
                    writer.note_failure()

    def _save(self, writers: list[Writer]) -> None:
        changes = {writer: change for writer in writers if (change := writer.next_change())}
        if changes:
            results = self._store.apply(list(changes.values()))
            for (writer, change), result in zip(changes.items(), results, strict=True):
                writer.note_result(change, result)
