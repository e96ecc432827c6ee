"""The step that keeps a thread or a continuation token with the account that holds it and the owner that made it."""

from collections.abc import Iterator

from msgspec.structs import replace

from sseproxy.core.errors import CallerError, GatewayError
from sseproxy.engine.answer import Answer
from sseproxy.engine.call import Call
from sseproxy.engine.engine import Next
from sseproxy.engine.reply import Reply
from sseproxy.formats.state import STATES, State
from sseproxy.storage.responses.store import Account, Store


def keep_to_holder(store: Store | None, call: Call, next: Next) -> Reply:
    fields = call.asked.fields
    states = [each for each in STATES.get(call.client.wire.family, ()) if each.is_unasked or each.named_at[0] in fields]
    if not states:
        return next(call)
    store = None if call.owner.is_anonymous else store
    for state in states:
        if name := state.named_in(fields):
            call = _sent_to_holder(store, call, state, name)
    reply = next(call)
    if store and isinstance(reply, Answer):
        reply.writes = _noting(store, states, reply, reply.writes)
    return reply


def _sent_to_holder(store: Store | None, call: Call, state: State, name: str) -> Call:
    assert call.route
    try:
        holder = store.items(call.owner.name, [name]).get(name) if store else None
    except GatewayError:
        if not call.owner.is_alone:
            raise
        holder = None  # the provider still has it
    is_proof = state.is_secret and not store  # with no store, having the token is all that can be known
    if not (holder or call.owner.is_alone or is_proof):
        field = str(state.named_at[0])
        needs = "`identify`" if call.owner.is_anonymous else "server.stored_responses"
        raise CallerError(
            404, f"The `{field}` was not found for this caller. Owners are known through {needs}.", param=field
        )
    holding = [each for each in call.route.targets + call.route.overflow if Account(each.name, each.key_name) == holder]
    return replace(call, names_state=True, route=call.route.only(holding) if holding else call.route)


def _noting(store: Store, states: list[State], answer: Answer, writes: Iterator[bytes]) -> Iterator[bytes]:
    """Notes each name before the client has it, since Google's SDK reconnects at once, even after an error."""
    for write in writes:
        names = [name for state in states for name in state.given_in(write)]
        if names and (target := answer.forwarded_from):
            store.note_holder(answer.call.owner.name, names, Account(target.name, target.key_name))
        yield write
