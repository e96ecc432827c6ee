"""The step for Responses' `background`. The gateway runs such a response, unless each of its targets can."""

import re
from collections.abc import Iterator
from functools import partial
from math import inf
from time import monotonic, sleep
from urllib.parse import quote

from msgspec import Raw
from msgspec.structs import replace

from sseproxy.core.errors import bad_request
from sseproxy.core.jsontext import Json, as_object, dumps, without
from sseproxy.core.record import Record
from sseproxy.engine.answer import Answer
from sseproxy.engine.attempts import from_targets
from sseproxy.engine.call import Call, Caller
from sseproxy.engine.engine import Next
from sseproxy.engine.kept.answers import KeptAnswers, new_entry, why_not_kept
from sseproxy.engine.kept.reader import CursorReader, as_reading, polled, response_id, unreachable_as_503
from sseproxy.engine.outbound import Backends
from sseproxy.engine.pump import TICK
from sseproxy.engine.reply import Reply, own_answer
from sseproxy.engine.stored import asks_for_stream, deletion_of, rewritten, split_targets, too_late_to_cancel
from sseproxy.formats.interfaces import ClientRequest, plain
from sseproxy.formats.responses.background import GivenId, is_pending, responses_in
from sseproxy.operations.conversations import CANCEL_RESPONSE, DELETE_RESPONSE, GENERATE, GET_RESPONSE, REJOIN
from sseproxy.routing.router import Route, Target
from sseproxy.storage.answers.entries import Found, name_of
from sseproxy.storage.answers.store import AnswerStore
from sseproxy.storage.location import StoreError
from sseproxy.storage.responses.store import Account, Store

FIRST_POLL, SLOWEST_POLL = 0.25, 10.0  # seconds between questions to a provider that runs a response
MAX_FAILED_POLLS = 20  # in a row
MAX_WATCH_SECONDS = 86400

_OWN_ID = re.compile(r"resp_(?P<id>[0-9a-f]{24})(?P<name>[0-9a-f]{32})")


class Background:
    def __init__(self, answers: KeptAnswers, responses: Store | None, backends: Backends) -> None:
        self._answers, self._responses, self._backends = answers, responses, backends

    def serve(self, call: Call, next: Next) -> Reply:
        if call.operation in (GET_RESPONSE, CANCEL_RESPONSE, DELETE_RESPONSE):
            with unreachable_as_503():
                return self._look_up(call, next)
        if not _asks_for_background(call):
            return next(call)
        passing, translated = split_targets(self._backends.router, call)
        store = self._answers.store_for(call)
        if store and translated:
            return self._run_here(store, call, next)
        if not passing:
            raise bad_request("background", f"cannot be used with this provider. {why_not_kept(call)}")
        # The provider goes on after a cut, so a further attempt would be paid for twice.
        reply = next(replace(call, route=replace(self._backends.route_for(call), on_cut="error")))
        if isinstance(reply, Answer):
            responses = None if call.owner.is_anonymous else self._responses
            _ProviderWatch(reply, responses, self._backends).attach()
        return reply

    def _run_here(self, store: AnswerStore, call: Call, next: Next) -> Reply:
        """Its log is a stream, whatever the client asked for. If the store fails, the client waits for its answer."""
        call = rewritten(call, without(call.body, "background"))
        call = call.asking(replace(call.asked, echoed=call.asked.echoed | {"background": True}))
        streamed = rewritten(call, call.body | {"stream": Raw(b"true")})

        def run(call: Call) -> Reply:
            writer = self._answers.writer_of(call)
            assert writer
            writer.amend(background=True, stream=True)
            return next(replace(streamed, editors=(*call.editors, partial(GivenId, response_id(writer.entry)))))

        if writer := self._answers.writer_of(call):  # it has an Idempotency-Key
            return run(call) if writer.is_safe else next(call)
        try:
            entry = store.swap(None, new_entry(call, name_of(call.owner.name, "response", call.id)))
        except StoreError:
            return next(call)
        assert entry
        return self._answers.write(entry, call, run)

    def _look_up(self, call: Call, next: Next) -> Reply:
        store, query = self._answers.store_for(call), dict(call.asked.query)
        if not (store and (found := _own_response(store, call))):
            return next(call)
        entry = found.entry
        if call.operation is DELETE_RESPONSE:
            store.end(entry, "deleted")
            reply = next(call)  # a whole one is among the stored responses too
            was_only_kept = reply.error and reply.error.status == 404
            return own_answer(call, dumps(deletion_of(response_id(entry)))) if was_only_kept else reply
        if call.operation is CANCEL_RESPONSE:
            entry = store.end(entry, "cancelled") or entry
            if entry.has_ending:
                raise too_late_to_cancel()
            return polled(as_reading(call, entry, CANCEL_RESPONSE.name), store, entry)
        reading = as_reading(call, entry, REJOIN.name)
        if asks_for_stream(query):
            return CursorReader(reading, self._answers.follow(reading, entry), _cursor(query.get("starting_after")))
        if found.has_lapsed:
            self._answers.revive(reading, found)
        return polled(reading, store, entry)


def _asks_for_background(call: Call) -> bool:
    return call.client.wire.keeps_state and call.operation is GENERATE and plain(call.body.get("background")) is True


def _own_response(store: AnswerStore, call: Call) -> Found | None:
    parts = _OWN_ID.fullmatch(call.asked.route["id"])
    if not (parts and (found := store.read(parts["name"]))):
        return None
    entry = found.entry
    is_own = entry.owner == (call.owner.name or "") and entry.id == parts["id"]
    return found if is_own and entry.background and entry.state != "deleted" else None


def _cursor(text: str | None) -> int:
    if text is not None and not re.fullmatch(r"-?[0-9]{1,12}", text):
        raise bad_request("starting_after", "must be a whole number.")
    return int(text or -1)


class _ProviderWatch:
    """Holds back the record of a response that a provider runs until it ends, so that its real usage is charged."""

    def __init__(self, answer: Answer, responses: Store | None, backends: Backends) -> None:
        self._answer, self._responses, self._backends = answer, responses, backends
        self._id: str | None = None
        self._ended: Json | None = None

    def attach(self) -> None:
        self._answer.writes = self._watched(self._answer.writes)
        self._answer.on_record.append(self._add_usage)

    def _watched(self, writes: Iterator[bytes]) -> Iterator[bytes]:
        answer = self._answer
        for data in writes:
            may_have_news = not self._id or answer.ending is not None  # only the first and last events tell anything
            if may_have_news and (holder := answer.forwarded_from):
                for response in responses_in(data) if answer.is_stream else [as_object(data) or {}]:
                    self._note(response, holder)
            yield data

    def _note(self, response: Json, holder: Target) -> None:
        if not isinstance(response.get("id"), str):
            return
        if self._responses and not self._id:  # its client may leave, and ask for it before it is whole
            account = Account(holder.name, holder.key_name)
            self._responses.note_holder(self._answer.call.owner.name, [response["id"]], account)
        self._id = self._id or response["id"]
        self._answer.linger = partial(self._wait_for_end, holder) if is_pending(response) else None

    def _wait_for_end(self, holder: Target) -> None:
        caller, began = self._answer.call.caller, monotonic()
        pause, failures = FIRST_POLL, 0
        while failures < MAX_FAILED_POLLS and monotonic() < began + MAX_WATCH_SECONDS:
            poll_at = monotonic() + pause
            pause = min(pause * 1.5, SLOWEST_POLL)
            while monotonic() < poll_at and caller.stop_at() == inf:
                sleep(TICK)
            status, response = self._poll(holder)
            if status == 200 and not is_pending(response):
                self._ended = response
            if self._ended or status == 404 or caller.stop_at() < inf:
                return
            failures = 0 if status == 200 else failures + 1

    def _poll(self, holder: Target) -> tuple[int | None, Json]:
        call, path = self._answer.call, "/responses/" + quote(self._id or "", safe="")
        asked = ClientRequest(operation=GET_RESPONSE.name, route={"held": path})
        caller = Caller(stop_at=lambda: call.caller.stop_at())
        poll = Call(client=call.client, server=call.server, caller=caller, secrets=call.secrets, asked=asked)
        reply = from_targets(self._backends, replace(poll, route=Route.to(holder)))
        reply.begin()
        response = as_object(b"".join(reply.writes)) or {}
        reply.close()
        return reply.status, response

    def _add_usage(self, record: Record) -> None:
        classifier = self._answer.call.client.classifier(1)
        if self._ended:
            classifier.body(self._ended)
        if tokens := classifier.tokens:
            *earlier, last = record.attempts
            last = replace(last, tokens=tokens, billing=classifier.billing, estimate=None)
            self._answer.record = replace(record, attempts=[*earlier, last], tokens=tokens, tokens_partial=False)
