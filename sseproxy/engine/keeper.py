"""The observer that stores an answer before its client has the ending."""

import logging

from sseproxy.engine.exchange import Exchange
from sseproxy.engine.observer import Observer
from sseproxy.engine.outbound import Outbound
from sseproxy.formats.responses.history import final_response, output_of
from sseproxy.routing.router import Target
from sseproxy.storage.responses.store import Account, Store
from sseproxy.upstream.reader import ResponseReader

log = logging.getLogger("sseproxy")


class Keeper(Observer):
    """Of an answer that passed through, it notes only who holds it. `history` is None if part of it is out of reach."""

    def __init__(self, store: Store, exchange: Exchange, history: list[bytes] | None, *, compacts: bool) -> None:
        self._store, self._exchange, self._history, self._compacts = store, exchange, history, compacts
        self._provider_has_it = False

    def provider_asked(self, call: Outbound, reader: ResponseReader) -> None:
        goes_on_after_a_cut = self._exchange.stream.begun
        self._provider_has_it = call.plan.same_family and not (self._compacts or goes_on_after_a_cut)

    def request_dropped(self) -> None:
        if self._provider_has_it:
            self._history = None  # it will not be needed, and the stream may be long

    def answered(self, ending: bytes, target: Target | None) -> None:
        try:
            self._keep(ending, target)
        except Exception:  # the answer is whole, and its client should have it
            log.exception("The response to request %s could not be stored", self._exchange.id)

    def _keep(self, ending: bytes, target: Target | None) -> None:
        owner = self._exchange.key
        if not (response := final_response(ending, self._exchange.asked.stream)):
            return
        if target and self._provider_has_it:
            ids = [each["id"] for each in (response, *output_of(response)) if isinstance(each.get("id"), str)]
            self._store.note_holder(owner, ids, Account(target.name, target.key_name))
        elif self._history is not None:
            self._store.keep(owner, response, self._history)
