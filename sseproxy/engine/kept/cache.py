"""The step for a model's `cache`. A whole answer is kept under its request, and replayed from the same log."""

from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from sseproxy.engine.answer import Answer
from sseproxy.engine.call import Call
from sseproxy.engine.engine import Next
from sseproxy.engine.kept.answers import KeptAnswers, fingerprint, new_entry
from sseproxy.engine.kept.reader import Reader, as_reading, make_room
from sseproxy.engine.kept.writer import Update, hidden_keys, kept_headers
from sseproxy.engine.reply import Reply
from sseproxy.engine.stored import StoredResponses
from sseproxy.operations.conversations import CACHED, GENERATE
from sseproxy.routing.router import Router
from sseproxy.storage.answers.entries import Entry, Found, name_of
from sseproxy.storage.answers.store import AnswerStore
from sseproxy.storage.location import StoreError
from sseproxy.translate.demands import Demands

HEADER = "x-sseproxy-cache"


def use_cache(answers: KeptAnswers, stored: StoredResponses, router: Router, call: Call, next: Next) -> Reply:
    store = answers.store_for(call)
    if not (store and call.operation is GENERATE and (seconds := router.settings(call.asked.model).cache)):
        return next(call)
    if "background" in call.asked.echoed or call.asked.fields.get("background"):  # each has an id of its own
        return next(call)
    if Demands(call.asked.fields, call.client).writes_state:  # the provider must add this turn to its history
        return next(call)
    passed = [call.caller.header(name) for name in call.client.wire.passed_headers]
    name = name_of(call.owner.name, "cache", f"{fingerprint(call)} {passed}")
    directives = {each.strip() for each in (call.caller.header("cache-control") or "").lower().split(",")}

    found = None if "no-cache" in directives else _cached(store, call, name, seconds)
    if found and not stored.has_lost(call, found.chunks[0]):
        whole = Update(found.entry, found.chunks, is_last=True)
        replay = Reader(as_reading(call, found.entry, CACHED.name), iter([whole]))
        replay.headers[HEADER] = "hit"
        return replay
    reply = next(call)
    reply.headers[HEADER] = "miss"
    if isinstance(reply, Answer) and "no-store" not in directives:
        entry = replace(new_entry(call, name), cache_seconds=seconds)
        reply.writes = _copied(reply.writes, reply, store, entry)
    return reply


def _cached(store: AnswerStore, call: Call, name: str, seconds: float) -> Found | None:
    try:
        if found := store.read(name):
            make_room(call, found.entry.log_bytes)
            found = store.read(name, 0, 1)
    except StoreError:
        return None
    return found if found and found.chunks and found.idle <= seconds else None  # a reload may have lowered `cache`


def _copied(writes: Iterator[bytes], answer: Answer, store: AnswerStore, entry: Entry) -> Iterator[bytes]:
    """Keeps the answer before its client has the ending, so that the client's next request finds it."""
    server, copy = answer.call.server, bytearray()
    limit = min(server.max_folded_bytes, server.kept_answers_bytes // 2)
    for data in writes:
        if len(copy) <= limit:
            copy += data
        if answer.is_sound and len(copy) <= limit:
            _put(store, entry, answer, bytes(copy))
        yield data


def _put(store: AnswerStore, entry: Entry, answer: Answer, body: bytes) -> None:
    if any(key in body for key in hidden_keys(answer.call)):
        return
    whole = replace(entry, state="whole", status=200, headers=kept_headers(answer), chunks=1, log_bytes=len(body))
    with suppress(StoreError):
        old = store.read(entry.name)
        store.swap(old.entry if old else None, whole, [body])
