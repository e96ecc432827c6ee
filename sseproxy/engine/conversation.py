"""A request's whole conversation, with what the gateway has kept in the place of each id."""

import re
from dataclasses import dataclass, field

from sseproxy.core.errors import CallerError, bad_request
from sseproxy.core.jsontext import MAX_VALUES, VALUE_BYTES, Hold, check_size, weight_of
from sseproxy.formats.responses import history
from sseproxy.formats.responses.history import Head
from sseproxy.storage.responses.store import MAX_ITEMS, Account, Store, StoredTurn

MAX_LISTED_FROM = 16  # responses whose input items one request may name

_LISTED_ID = re.compile(r"item_(?P<place>[0-9]{1,9})_(?P<response>.+)")


def listed_id(response_id: str, place: int) -> str:
    """For an input item that came without an id. It says where the item is, and so needs no entry of its own."""
    return f"item_{place}_{response_id}"


@dataclass
class Conversation:
    items: list[bytes]
    restored: set[int] = field(default_factory=set)  # the places of the items that came from the store
    continues: bool = False  # the previous response was found, and its items come first
    holders: dict[str, Account] = field(default_factory=dict)  # by id, for what a provider holds
    missing: list[str] = field(default_factory=list)  # ids that the gateway does not hold, though a provider may
    previous: str | None = None  # the request's `previous_response_id`

    @property
    def is_whole(self) -> bool:
        return not self.missing

    def add_missing(self, id: str, holder: Account | None) -> None:
        self.missing.append(id)
        if holder:
            self.holders[id] = holder

    def without_holder(self) -> str | None:
        """The first missing id that no provider is known to hold for this owner."""
        return next((id for id in self.missing if id not in self.holders), None)

    def not_found(self, id: str, why: str) -> CallerError:
        return history.unknown_response(id, why) if id == self.previous else history.unknown_item(id, why)


def gather(
    store: Store | None,
    owner: str | None,
    previous: str | None,
    items: list[bytes],
    heads: list[Head],
    max_bytes: int,
    hold: Hold,
) -> Conversation:
    hold = _within(max_bytes, hold)
    conversation = Conversation([], previous=previous)
    earlier = store.response(owner, previous, hold) if store and previous else None
    if isinstance(earlier, StoredTurn):
        conversation.items, conversation.continues = earlier.input + earlier.output, True
        conversation.restored = set(range(len(conversation.items)))
    elif previous:
        conversation.add_missing(previous, earlier)
    ids = [head.reference for head in heads if head.reference]
    found = _referenced(store, owner, ids, hold) if store and ids else {}
    for item, head in zip(items, heads, strict=True):
        stored = found.get(head.reference or "")
        if isinstance(stored, bytes):
            conversation.restored.add(len(conversation.items))
        elif head.reference:
            conversation.add_missing(head.reference, stored)
        conversation.items.append(stored if isinstance(stored, bytes) else item)
    if conversation.restored:
        if sum(map(len, conversation.items)) > max_bytes:
            raise _too_large(max_bytes)
        check_size(b",".join(conversation.items))
        referenced = [item for item in map(found.get, ids) if isinstance(item, bytes)]  # each as often as it is named
        hold(weight_of(b",".join(referenced)))
    return conversation


def _within(max_bytes: int, hold: Hold) -> Hold:
    """Stops the reading once it is far past what any request may hold."""
    left = 2 * max_bytes + MAX_VALUES * VALUE_BYTES

    def hold_within(weight: int) -> None:
        nonlocal left
        left -= weight
        if left < 0:
            raise _too_large(max_bytes)
        hold(weight)

    return hold_within


def _too_large(max_bytes: int) -> CallerError:
    return CallerError(413, f"With its stored items, the request is over max_request_bytes ({max_bytes}).")


def _referenced(store: Store, owner: str | None, ids: list[str], hold: Hold) -> dict[str, bytes | Account]:
    if len(ids) > MAX_ITEMS:
        raise bad_request("input", f"refers to more than {MAX_ITEMS} items.")
    found = store.items(owner, ids, hold)
    places: dict[str, list[int]] = {}  # by response
    for listed in filter(None, map(_LISTED_ID.fullmatch, ids)):
        places.setdefault(listed["response"], []).append(int(listed["place"]))
    if len(places) > MAX_LISTED_FROM:  # each is read whole
        raise bad_request("input", f"refers to input items of more than {MAX_LISTED_FROM} responses.")
    for response_id, wanted in places.items():
        if isinstance(kept := store.response(owner, response_id, hold), StoredTurn):
            found |= {listed_id(response_id, place): kept.input[place] for place in wanted if place < len(kept.input)}
    return found
