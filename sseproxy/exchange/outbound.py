"""The call that one target gets."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from sseproxy import translate
from sseproxy.errors import ApiError, bad_request
from sseproxy.exchange import headers
from sseproxy.exchange.delivery import Delivery
from sseproxy.exchange.services import Services
from sseproxy.formats import FORMATS
from sseproxy.formats.base import Ask, Destination, Wire
from sseproxy.gate import Leg
from sseproxy.jsontext import dumps
from sseproxy.routing import Target
from sseproxy.signatures import is_sealed


class Outbound(Struct):
    leg: Leg
    url: str
    headers: dict[str, str]
    body: bytes


def prepare(delivery: Delivery, target: Target, services: Services) -> Outbound | None:
    """None if the provider has no counter for a count. Raises if it cannot express the request."""
    ask, provider = delivery.ask, target.provider
    upstream = FORMATS[provider.format]
    wire = upstream.wire
    stream = ask.stream or (provider.force_stream and ask.operation == "generate")
    if stream and not ask.stream and ask.choices > 1:
        raise bad_request("n", "above 1 cannot be folded from a provider that only streams.")
    if (path := wire.path(ask, target.model, stream, provider)) is None:
        if ask.operation == "count":
            return None
        raise ApiError(400, f"Embeddings are not translated, and this provider speaks {wire.name}.")
    leg = delivery.leg(upstream, stream)
    leg.secrets = services.secrets
    leg.issuer = f"{target.name}#{target.key_name}" if wire.signs_per_key and target.key_name else target.name
    to = Destination(model=target.model, quirks=provider, issuer=leg.issuer, operation=ask.operation)
    try:
        if leg.same_family or (
            ask.operation == "embed" and path == delivery.client.wire.path(ask, "", False, provider)
        ):
            body, leg.dropped = translate.forwarded(ask, wire, to, _foreign_test(ask, wire, target))
        else:
            body, leg.dropped, leg.aliases = translate.translated(ask, delivery.client, upstream, to)
        encoded = dumps(translate.addressed(body, ask, wire, to, stream))
    except RecursionError:
        raise bad_request("body", "is nested too deeply.") from None
    base, mark, query = provider.base_url.partition("?")
    url = base.rstrip("/") + path + ("&" if mark and "?" in path else mark) + query
    sent = headers.to_provider(wire, provider, services.config.secrets, delivery.caller.header, leg.same_family)
    if target.key_name:
        sent = headers.with_key(sent, provider.key_header or wire.key_header, services.config.secrets[target.key_name])
    return Outbound(leg, url, sent, encoded)


def _foreign_test(ask: Ask, wire: Wire, target: Target) -> Callable[[Any], bool] | None:
    """Tells the signatures that this target did not make, if the request can hold any."""
    if ask.operation == "embed":
        return None
    if wire.signs_per_key and not target.first_choice:
        return bool  # after a fallback, that is all of them
    return is_sealed if ask.has_envelopes else None
