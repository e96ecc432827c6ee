"""Reads what a POST asks for, and holds it against the caller's key."""

import re
from collections.abc import Callable
from functools import partial

from msgspec import Raw
from msgspec.structs import replace
from werkzeug import Request

from sseproxy.core.errors import CallerError
from sseproxy.core.jsontext import Fields, dumps
from sseproxy.core.signatures import MARK
from sseproxy.engine.attribution import user_of
from sseproxy.engine.exchange import Exchange
from sseproxy.engine.observer import OnRecord
from sseproxy.formats.interfaces import ClientRequest, fields_of
from sseproxy.routing.router import Router
from sseproxy.upstream.bodies import Upload
from sseproxy.web.access import Access
from sseproxy.web.body import read_body
from sseproxy.web.slots import Slot
from sseproxy.web.uploads import read_form

_ENVELOPE = MARK.encode()
_MODEL_LISTS = ("models", "fallbacks")  # with these, OpenRouter and others choose a model themselves

Read = Callable[[Fields], ClientRequest]


def read_request(
    request: Request, exchange: Exchange, route: re.Match[str], model_in_path: str | None, slot: Slot
) -> tuple[Fields, Read]:
    """Gives the exchange its request. Returns the body's fields, and what made that request of them."""
    wire, upload = exchange.client.wire, None
    if wire.takes_forms and request.mimetype == "multipart/form-data":
        upload = Upload()
        exchange.observers.append(OnRecord(lambda record: upload.close()))
        body = dumps(read_form(request, exchange.server, upload))
        slot.hold(len(body))
    else:
        body = read_body(request, exchange.server, slot.hold)
    for observer in exchange.observers:
        observer.client_asked(body)
    fields, has_envelopes = fields_of(body, "body"), _ENVELOPE in body
    if model_in_path:
        fields["model"] = Raw(dumps(model_in_path))
    read_fields = partial(wire.read, route, request.args if request.query_string else {})

    def read(fields: Fields) -> ClientRequest:
        return replace(read_fields(fields), has_envelopes=has_envelopes, upload=upload)

    exchange.accept(read(fields))
    if user := user_of(exchange.asked.fields):
        exchange.attribution = replace(exchange.attribution, user=user)
    return fields, read


def check_model(exchange: Exchange, key: str, access: Access, router: Router) -> None:
    asked = exchange.asked
    if not access.may_use(key, router.without_selector(asked.model)):
        raise CallerError(403, f"This key may not use the model `{asked.model[:500]}`.", param="model")
    # Servers written in Go read `Model` as `model`, which would also dodge the price.
    other_names = ("model", *_MODEL_LISTS) if access.settings(key).models is not None else ("model",)
    for name in (*asked.fields, *(asked.envelope or ())):
        if name != "model" and name.casefold().removesuffix("[]") in other_names:
            raise CallerError(403, f"This key may name its model only in `model`, not in `{name}`.", param=name)
