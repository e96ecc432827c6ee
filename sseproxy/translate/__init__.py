"""Makes the body that a provider gets: the client's own with few edits, or a translation of it."""

from collections.abc import Callable
from typing import Any

from sseproxy.errors import ApiError, bad_request
from sseproxy.formats.base import Ask, Destination, Format, Wire, plain
from sseproxy.jsontext import Json, without
from sseproxy.model import Request
from sseproxy.patterns import matches
from sseproxy.translate.history import tidy
from sseproxy.translate.names import Aliases

__all__ = ["Aliases", "addressed", "forwarded", "neutral", "translated"]


def forwarded(
    ask: Ask, wire: Wire, to: Destination, is_foreign: Callable[[Any], bool] | None
) -> tuple[Json, list[str]]:
    """The passthrough body, and what was dropped from it. Values that are not edited keep their bytes."""
    body: Json = dict(ask.fields)
    if ask.operation == "generate":
        wire.cap_output(body, to.quirks.output_cap(to.model), to.quirks)
    try:
        dropped = bool(is_foreign and wire.drop_reasoning(body, is_foreign))
    except (LookupError, TypeError, AttributeError):
        raise bad_request(wire.history_field, "does not have this format's shape.") from None
    return body, ["reasoning from another provider"] if dropped else []


def neutral(ask: Ask, client: Format) -> Request:
    return client.parse({name: plain(value) for name, value in ask.fields.items()})


def translated(ask: Ask, client: Format, upstream: Format, to: Destination) -> tuple[Json, list[str], Aliases]:
    """The translated body, what was dropped from it, and the tool names to restore in the reply."""
    if ask.operation == "embed":
        raise ApiError(400, f"Embeddings are not translated, and this provider speaks {upstream.wire.name}.")
    request = neutral(ask, client)
    tidy(request, to.issuer)
    aliases = Aliases(upstream.wire, to)
    aliases.apply(request)
    request.max_tokens = request.max_tokens or None  # some clients write 0 for "not set"
    if request.max_tokens and (cap := to.quirks.output_cap(to.model)):
        request.max_tokens = min(request.max_tokens, cap)
    if matches(to.model, to.quirks.no_sampling_models):
        request.sampling = request.take_sampling("seed")
    return upstream.render(request, to), list(dict.fromkeys(request.dropped)), aliases


def addressed(body: Json, ask: Ask, wire: Wire, to: Destination, stream: bool) -> Json:
    """The body with the provider's settings applied, and with its model and stream decision."""
    if ask.operation == "generate":
        body = _merged(body, to.quirks.extra_body)
    dropped = to.quirks.drop_fields  # from the body, and from what addressing adds or wraps around it
    return without(wire.address(without(body, *dropped), ask, to.model, stream, to.quirks), *dropped)


def _merged(body: Json, extra: Json) -> Json:
    """A table in `extra` adds to the object of the same name."""
    for name, value in extra.items():
        before = plain(body.get(name)) if isinstance(value, dict) else None
        body[name] = _merged(dict(before), value) if isinstance(before, dict) else value
    return body
