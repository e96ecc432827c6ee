"""A conversation's body for one provider: the client's own with few edits, or a translation of it."""

from collections.abc import Callable
from functools import partial

from msgspec import Struct

from sseproxy.core.errors import bad_request
from sseproxy.core.events import Editor
from sseproxy.core.jsontext import Json
from sseproxy.core.model import Request
from sseproxy.core.signatures import holds_envelopes, is_sealed
from sseproxy.formats.interfaces import ClientRequest, Destination, Format, Wire, plain
from sseproxy.formats.registry import FORMATS
from sseproxy.translate.editors import FreshCallIds, Stops, ThinkTags, check_stops
from sseproxy.translate.fitting import Aliases, FirstCall, fit
from sseproxy.translate.history import refuse_unserved_search, tidy

MAX_LISTED, MAX_LISTED_LENGTH = 100, 200  # the names are the caller's own, and go into the log and the record


class Translation(Struct, frozen=True):
    body: Json
    dropped: list[str] = []
    editors: tuple[Callable[[], Editor], ...] = ()  # they undo in the reply what was done to the request


def for_provider(asked: ClientRequest, client: Format, upstream: Format, to: Destination) -> Translation:
    if client.wire.family == upstream.wire.family and not client.wire.spelled_in(asked.fields):
        return _forwarded(asked, upstream.wire, to)
    return _translated(asked, client, upstream, to)


def neutral(asked: ClientRequest, client: Format) -> Request:
    spelling = FORMATS[name] if (name := client.wire.spelled_in(asked.fields)) else client
    return spelling.parse(asked.fields)


def merged(body: Json, extra: Json) -> Json:
    """A table in `extra` adds to the object of the same name, unless it gives that another `type`."""
    body = dict(body)
    for name, value in extra.items():
        before = plain(body.get(name)) if isinstance(value, dict) else None
        adds = isinstance(before, dict) and value.get("type") in (None, before.get("type"))
        body[name] = merged(before, value) if before and adds else value
    return body


def _forwarded(asked: ClientRequest, wire: Wire, to: Destination) -> Translation:
    """Returns the client's own body. Values that are not edited keep their bytes."""
    body: Json = dict(asked.fields)
    all_are_foreign = wire.signs_per_key and not to.first_choice
    cap = to.quirks.output_cap(to.model) if to.operation == "generate" else None
    capped = [f"output limit, sent as {cap}"] if cap and wire.output_limit(asked.fields) > cap else []
    if not (all_are_foreign or holds_envelopes(asked.fields)):
        return Translation(body, capped)
    try:
        dropped = wire.drop_reasoning(body, bool if all_are_foreign else is_sealed)
    except (LookupError, TypeError, AttributeError):
        raise bad_request(wire.history_field, "does not have this format's shape.") from None
    return Translation(body, [*capped, "reasoning from another provider"] if dropped else capped)


def _translated(asked: ClientRequest, client: Format, upstream: Format, to: Destination) -> Translation:
    request = neutral(asked, client)
    tidy(request, to.issuer)
    aliases = Aliases(upstream.wire, to)
    aliases.apply(request)
    editors = fit(request, to.profile)
    body = upstream.render(request, to)
    refuse_unserved_search(request)
    if request.stop and to.operation == "generate":
        check_stops(request.stop, request.stop_field)
        editors.insert(0, partial(Stops, request.stop))
    if to.quirks.think_tags:
        editors.insert(0, partial(ThinkTags, to.issuer))
    if request.parallel_calls is False and "parallel_tool_calls" in request.dropped:
        editors.append(FirstCall)
    if aliases.past_ids:
        editors.append(partial(FreshCallIds, aliases.past_ids))
    dropped = [name[:MAX_LISTED_LENGTH] for name in dict.fromkeys(request.dropped)]
    return Translation(body, dropped[-MAX_LISTED:], (*editors, aliases.restorer))
