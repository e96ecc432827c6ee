"""The stage that gives a Responses request its stored items and summaries, or sends it to whoever holds them."""

import logging
import time
from functools import partial

from msgspec.structs import replace

from sseproxy.config import Config
from sseproxy.core.errors import GatewayError
from sseproxy.core.jsontext import without
from sseproxy.core.signatures import MARK
from sseproxy.engine.backends import Backends
from sseproxy.engine.conversation import Conversation, gather
from sseproxy.engine.exchange import Exchange
from sseproxy.engine.keeper import Keeper
from sseproxy.engine.observer import OnRecord
from sseproxy.formats import responses
from sseproxy.formats.interfaces import ClientRequest, plain, value_of
from sseproxy.formats.responses import history
from sseproxy.formats.responses.history import SUMMARY, TRIGGER, Compactor, Head, opened, summary_request
from sseproxy.operations.registry import OPERATIONS
from sseproxy.routing.router import Target
from sseproxy.storage.responses.shelf import shelf_location
from sseproxy.storage.responses.store import TIDY_SECONDS, Account, Store

log = logging.getLogger("sseproxy")


class StoredResponses:
    """Opens nothing until a request needs it. Compaction works without a store."""

    def __init__(self, config: Config) -> None:
        self._location = shelf_location(config)
        self.store = Store(self._location, config.server) if self._location else None

    def stage(self, backends: Backends, exchange: Exchange) -> None:
        if (store := self.store) and time.monotonic() > store.tidy_at:
            store.tidy_at = time.monotonic() + TIDY_SECONDS  # one request does it, once its client has the answer
            exchange.observers.append(OnRecord(lambda record: store.tidy()))
        if exchange.client is responses.FORMAT and exchange.asked.operation in ("generate", "count", "compact"):
            _Turn(self.store, exchange, backends).prepare()

    def notice(self) -> str | None:
        if not self.store:
            return None
        return (
            f"Prompts and answers of Responses clients are kept in {self._location} for"
            f" {self.store.server.stored_responses_days} days; stored_responses = false turns that off"
        )

    def check(self) -> None:
        if self.store:
            self.store.check()

    def reload(self, config: Config) -> None:
        if shelf_location(config) != self._location:
            log.warning("server.stored_responses has changed; that takes effect at the next start")
        if self.store:
            self.store.server = config.server

    def close(self) -> None:
        if self.store:
            self.store.close()


def why_unknown(store: Store | None) -> str:
    if not store:
        return "This gateway stores no responses (server.stored_responses), so send the whole conversation."
    return "It was not stored for this key, was deleted, or has expired."


class _Turn:
    def __init__(self, store: Store | None, exchange: Exchange, backends: Backends) -> None:
        self._store, self._exchange, self._asked = store, exchange, exchange.asked
        targets = backends.router.every_target(self._asked.model)
        self._passing = [target for target in targets if self._passes_through(target)]
        self._translates = len(self._passing) < len(targets)

    def prepare(self) -> None:
        exchange, asked = self._exchange, self._asked
        try:
            heads = history.heads_of(asked.fields.get("input"))
        except (ValueError, RecursionError):
            return  # the translation or the provider says what is wrong with it
        previous = value_of(asked.fields, "previous_response_id", str, "a string")
        kinds = {head.kind for head in heads}
        wants_summary = asked.operation == "compact" or TRIGGER in kinds
        needs_rewriting = previous or wants_summary or kinds & {"item_reference", SUMMARY}
        wants_keeping = asked.operation == "generate" and plain(asked.fields.get("store")) is not False
        keep_in = self._store if wants_keeping else None
        exchange.names_state = bool(plain(asked.fields.get("conversation")))
        exchange.accept(replace(asked, echoed={"store": bool(keep_in)}))
        if not (needs_rewriting or keep_in):
            return

        conversation = self._gather(previous, heads)
        if not conversation.is_whole:
            self._send_to_holder(conversation)
        # Our own summary serves every target. A provider's is of no use to the others.
        compacts = wants_summary and self._translates and conversation.is_whole
        if needs_rewriting:
            exchange.accept(self._rewritten(exchange.asked, conversation, compacts))
        if compacts:
            exchange.editors.append(partial(Compactor, exchange.id))
        if keep_in:
            earlier = [] if compacts else conversation.items  # a summary takes the place of all before it
            keeper = Keeper(keep_in, exchange, earlier if conversation.is_whole else None, compacts=compacts)
            exchange.observers.append(keeper)

    def _passes_through(self, target: Target) -> bool:
        client = self._exchange.client
        endpoint = OPERATIONS["generate"].endpoint(self._asked, client, target.provider, target.model)
        return endpoint.format.wire.family == client.wire.family

    def _gather(self, previous: str | None, heads: list[Head]) -> Conversation:
        items, limit = history.items_of(self._asked.fields.get("input")), self._exchange.server.max_request_bytes
        try:
            return gather(self._store, self._exchange.key, previous, items, heads, limit)
        except GatewayError:
            if self._translates:
                raise
            return gather(None, self._exchange.key, previous, items, heads, limit)  # the provider still has it

    def _send_to_holder(self, conversation: Conversation) -> None:
        """If no holder is known, each target that keeps state is asked in turn."""
        holder = next(iter(conversation.holders.values()), None)
        if not self._passing:
            held = f"The provider `{holder.provider}` holds it, and does not serve this model." if holder else None
            raise conversation.not_found(held or why_unknown(self._store))
        holding = [each for each in self._passing if Account(each.name, each.key_name) == holder]
        self._exchange.pinned = [replace(each, first_choice=True) for each in holding]
        self._exchange.names_state = True

    def _rewritten(self, asked: ClientRequest, conversation: Conversation, compacts: bool) -> ClientRequest:
        items = []
        heads = history.heads_of(history.as_input(conversation.items))
        for place, (item, head) in enumerate(zip(conversation.items, heads, strict=True)):
            if head.kind == SUMMARY:
                items.append(opened(item))
            elif place in conversation.restored and head.id and self._passing:
                items.append(history.without_id(item))
            elif not (compacts and head.kind == TRIGGER):
                items.append(item)
        if conversation.restored or items != conversation.items:
            has_envelopes = any(MARK.encode() in item for item in items)
            asked = replace(
                asked, fields=asked.fields | {"input": history.as_input(items)}, has_envelopes=has_envelopes
            )
        if conversation.continues:
            echoed = asked.echoed | {"previous_response_id": plain(asked.fields["previous_response_id"])}
            asked = replace(asked, fields=without(asked.fields, "previous_response_id"), echoed=echoed)
        return summary_request(asked, items) if compacts else asked
