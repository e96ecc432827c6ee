"""The step for Responses clients: stored items and summaries, and the ids that providers hold."""

import logging
from functools import partial
from urllib.parse import quote, urlencode

from msgspec.structs import replace

from sseproxy.core.errors import CallerError, GatewayError, bad_request
from sseproxy.core.jsontext import Json, dumps, without
from sseproxy.engine.answer import Answer
from sseproxy.engine.call import Call, Owner
from sseproxy.engine.conversation import Conversation, gather, listed_id
from sseproxy.engine.engine import Next
from sseproxy.engine.outbound import Backends
from sseproxy.engine.reply import Reply, own_answer
from sseproxy.formats.interfaces import plain, value_of
from sseproxy.formats.responses import history
from sseproxy.formats.responses.history import SUMMARY, TRIGGER, Compactor, Head
from sseproxy.operations.conversations import (
    CANCEL_RESPONSE,
    DELETE_RESPONSE,
    GENERATE,
    GET_RESPONSE,
    LIST_INPUT,
    STORED_OPERATIONS,
)
from sseproxy.routing.router import Route, Router, Target
from sseproxy.storage.responses.store import Account, Store, StoredTurn

# Of a query, only these go to a provider, and so never `key`.
_PASSED_QUERY = ("after", "limit", "order", "include", "include[]", "stream", "starting_after", "include_obfuscation")

log = logging.getLogger("sseproxy")


class StoredResponses:
    """Compaction works without a store."""

    def __init__(self, store: Store | None, backends: Backends) -> None:
        self._store, self._backends = store, backends

    def open_for_hook(self, call: Call, next: Next) -> Reply:
        """Puts the stored items and summaries into the body, so that the hook sees all that the model will."""
        heads = _heads(call)
        if heads is not None and _names_stored(call, heads):
            call = _Turn(call, heads, self._store_for(call.owner), self._backends).opened()
        return next(call)

    def serve(self, call: Call, next: Next) -> Reply:
        store = self._store_for(call.owner)
        if call.operation in STORED_OPERATIONS:
            return _look_up(call, next, store, self._backends)
        if (heads := _heads(call)) is not None:
            return _Turn(call, heads, store, self._backends).serve(next)
        return next(call)

    def has_lost(self, call: Call, answer: bytes) -> bool:
        """Whether this earlier answer to the same request was to be stored, and its id is no longer known."""
        store = self._store_for(call.owner)
        if not (store and call.client.wire.keeps_state and _wants_storing(call)):
            return False
        response = history.final_response(answer, call.asked.stream)
        try:
            return bool(response and not store.response(call.owner.name, response["id"], call.hold, with_input=False))
        except GatewayError:
            return True

    def _store_for(self, owner: Owner) -> Store | None:
        return None if owner.is_anonymous else self._store


class _Turn:
    """One request that adds to a conversation."""

    def __init__(self, call: Call, heads: list[Head], store: Store | None, backends: Backends) -> None:
        self._call, self._heads, self._store, self._backends = call, heads, store, backends

    def opened(self) -> Call:
        return _with_items(self._call, self._gather())

    def serve(self, next: Next) -> Reply:
        call, fields = self._call, self._call.asked.fields
        passing, translated = split_targets(self._backends.router, call)
        has_trigger = any(head.kind == TRIGGER for head in self._heads)
        wants_summary = call.operation.summarizes or has_trigger
        store_in = self._store if _wants_storing(call) else None
        needs_rewriting = wants_summary or call.restored_ids or _names_stored(call, self._heads)

        call = call.asking(replace(call.asked, echoed=call.asked.echoed | {"store": bool(store_in)}))
        if plain(fields.get("conversation")):
            if call.owner.is_anonymous:
                raise bad_request("conversation", f"cannot be used. {_why_unknown(call.owner, None)}")
            call = replace(call, names_state=True)
        if not (needs_rewriting or store_in):
            return next(call)

        conversation = self._gather()
        if needs_rewriting:
            call = _with_items(call, conversation)
        if not conversation.is_whole:
            call = self._sent_to_holder(call, conversation, passing)
        if passing and call.restored_ids:
            call = _without_restored_ids(call)
        earlier = conversation.items if conversation.is_whole else None
        # Our own summary serves every target. A provider's is of no use to the others.
        if wants_summary and translated and conversation.is_whole:
            call = _asking_for_summary(call)
            earlier = []  # the summary takes the place of all before it

        reply = next(call)
        if store_in and isinstance(reply, Answer):
            _ResponseSaver(store_in, reply, earlier).attach()
        return reply

    def _gather(self) -> Conversation:
        call = self._call
        items = history.items_of(call.asked.fields.get("input"))

        def gather_from(store: Store | None) -> Conversation:
            max_bytes = call.server.max_request_bytes
            return gather(store, call.owner.name, _previous_id(call), items, self._heads, max_bytes, call.hold)

        try:
            return gather_from(self._store)
        except GatewayError:
            _, translated = split_targets(self._backends.router, call)
            if translated or not call.owner.is_alone:
                raise
            return gather_from(None)  # the provider still has it

    def _sent_to_holder(self, call: Call, conversation: Conversation, passing: list[Target]) -> Call:
        """For a gateway's only owner, each target that keeps state is asked for an id whose holder is not known."""
        holder = next(iter(conversation.holders.values()), None)
        if not call.owner.is_alone and (unknown := conversation.without_holder()):
            raise conversation.not_found(unknown, _why_unknown(call.owner, self._store))
        if not passing:
            held = holder and f"The provider `{holder.provider}` holds it, and does not serve this model."
            raise conversation.not_found(conversation.missing[0], held or _why_unknown(call.owner, self._store))
        call = replace(call, names_state=True)
        if holding := [each for each in passing if Account(each.name, each.key_name) == holder]:
            return replace(call, route=self._backends.route_for(call).only(holding))
        return call


class _ResponseSaver:
    """Stores an answer before its client has the ending. Of one that passed through, it notes only who holds it."""

    def __init__(self, store: Store, answer: Answer, earlier: list[bytes] | None) -> None:
        self._store, self._answer = store, answer
        self._earlier = earlier  # None if a part of the conversation is out of reach

    def attach(self) -> None:
        self._answer.on_request_dropped.append(self._forget_unneeded)
        self._answer.on_whole.append(self._save)

    def _forget_unneeded(self) -> None:
        if self._answer.forwarded_from:
            self._earlier = None

    def _save(self) -> None:
        answer, owner = self._answer, self._answer.call.owner.name
        try:
            if not (response := history.final_response(answer.ending or b"", answer.call.asked.stream)):
                return
            if target := answer.forwarded_from:
                held = (response, *history.output_of(response))
                ids = [each["id"] for each in held if isinstance(each.get("id"), str)]
                self._store.note_holder(owner, ids, Account(target.name, target.key_name))
            elif self._earlier is not None:
                self._store.keep(owner, response, self._earlier)
        except Exception:  # the answer is whole, and its client should have it
            log.exception("The response to request %s could not be stored", answer.call.id)


def split_targets(router: Router, call: Call) -> tuple[list[Target], list[Target]]:
    """Those that the request passes through to, and those that it is translated for."""
    asked, client = call.asked, call.client
    passing: list[Target] = []
    translated: list[Target] = []
    for target in router.every_target(asked.model):
        upstream = GENERATE.endpoint(asked, client, target.provider, target.model).format
        (passing if upstream.wire.family == client.wire.family else translated).append(target)
    return passing, translated


def _heads(call: Call) -> list[Head] | None:
    """None for a request that is no turn of a Responses conversation, or whose input has another shape."""
    if not (call.client.wire.keeps_state and call.operation.has_conversation):
        return None
    try:
        return history.heads_of(call.asked.fields.get("input"))
    except (ValueError, RecursionError):
        return None  # the translation or the provider says what is wrong with it


def _wants_storing(call: Call) -> bool:
    return call.operation is GENERATE and plain(call.asked.fields.get("store")) is not False


def _previous_id(call: Call) -> str | None:
    previous: str | None = value_of(call.asked.fields, "previous_response_id", str, "a string")
    return previous


def _names_stored(call: Call, heads: list[Head]) -> bool:
    return bool(_previous_id(call)) or any(head.kind in ("item_reference", SUMMARY) for head in heads)


def _with_items(call: Call, conversation: Conversation) -> Call:
    """The call with the conversation's items as its input, and with our summaries as text."""
    heads = history.heads_of(history.as_input(conversation.items))
    pairs = zip(conversation.items, heads, strict=True)
    items = [history.opened(item) if head.kind == SUMMARY else item for item, head in pairs]
    body = call.body
    if conversation.restored or items != conversation.items:
        body = body | {"input": history.as_input(items)}
    if conversation.continues:
        call = call.asking(replace(call.asked, echoed=call.asked.echoed | {"previous_response_id": _previous_id(call)}))
        body = without(body, "previous_response_id")
    restored = {heads[place].id for place in conversation.restored if isinstance(heads[place].id, str)}
    return replace(rewritten(call, body), restored_ids=call.restored_ids | restored)


def rewritten(call: Call, body: Json) -> Call:
    """The call with another body. Its model stays, since the hook may have chosen another than the body names."""
    changed = call.with_body(body)
    return changed.asking(replace(changed.asked, model=call.asked.model))


def _without_restored_ids(call: Call) -> Call:
    """A provider that keeps state would look them up, and not find them."""
    items = [
        history.without_id(item) if isinstance(head.id, str) and head.id in call.restored_ids else item
        for item, head in _items(call)
    ]
    return rewritten(call, call.body | {"input": history.as_input(items)})


def _asking_for_summary(call: Call) -> Call:
    items = [item for item, head in _items(call) if head.kind != TRIGGER]
    summary = history.summary_request(call.asked, items)
    if not call.operation.is_billed:  # its tokens are only counted
        return call.asking(replace(call.asked, fields=without(summary.fields, "store")))
    return replace(call.asking(summary), editors=(*call.editors, partial(Compactor, call.id)))


def _items(call: Call) -> list[tuple[bytes, Head]]:
    given = call.asked.fields.get("input")
    return list(zip(history.items_of(given), history.heads_of(given), strict=True))


def _look_up(call: Call, next: Next, store: Store | None, backends: Backends) -> Reply:
    """A request about one response, which the gateway has stored or a provider holds."""
    owner, response_id, query = call.owner, call.asked.route["id"], dict(call.asked.query)
    wants_stream = call.operation is GET_RESPONSE and asks_for_stream(query)
    with_input = call.operation is LIST_INPUT
    found = store.response(owner.name, response_id, call.hold, with_input=with_input) if store else None
    holder = backends.router.account(*found) if isinstance(found, Account) else None
    if store and isinstance(found, StoredTurn):
        if wants_stream:
            raise bad_request("stream", "is offered only for a background response, while its answer is kept.")
        if call.operation is CANCEL_RESPONSE:
            raise too_late_to_cancel()
        reply = own_answer(call, dumps(_stored_answer(call, found, query)))
    elif store and holder:
        asked = replace(call.asked, route={"held": _path_at_holder(call)}, stream=wants_stream)
        reply = next(replace(call.asking(asked), route=Route.to(holder), names_state=True))
    else:
        raise CallerError(404, f"Response with id '{response_id[:200]}' not found. {_why_unknown(owner, store)}")
    if call.operation is DELETE_RESPONSE:
        output = found.response["output"] if isinstance(found, StoredTurn) else ()
        reply.on_whole.append(partial(store.delete, owner.name, response_id, output))
    reply.headers["cache-control"] = "no-store"
    return reply


def asks_for_stream(query: dict[str, str]) -> bool:
    return query.get("stream", "").lower() == "true"


def too_late_to_cancel() -> CallerError:
    return CallerError(400, "A response that has ended cannot be cancelled.")


def deletion_of(response_id: str) -> Json:
    return {"id": response_id, "object": "response.deleted", "deleted": True}


def _stored_answer(call: Call, stored: StoredTurn, query: dict[str, str]) -> Json:
    response_id = stored.response["id"]
    if call.operation is DELETE_RESPONSE:
        return deletion_of(response_id)
    if call.operation is LIST_INPUT:
        items = [history.as_listed(item, listed_id(response_id, place)) for place, item in enumerate(stored.input)]
        return history.page_of(items, query.get("order", "desc"), query.get("after"), query.get("limit", "20"))
    return stored.response


def _path_at_holder(call: Call) -> str:
    path = call.asked.route["path"].replace("<id:id>", quote(call.asked.route["id"], safe=""))
    query = urlencode([(name, value) for name, value in call.asked.query if name in _PASSED_QUERY])
    return f"{path}?{query}" if query else path


def _why_unknown(owner: Owner, store: Store | None) -> str:
    if owner.is_anonymous:
        return "This gateway cannot tell its callers apart, so it stores nothing for them. Give it `identify`."
    if not store:
        return "This gateway stores no responses (server.stored_responses), so send the whole conversation."
    return "It was not stored for this key (server.stored_responses), was deleted, or has expired."
