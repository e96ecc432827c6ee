"""Runs a capture's provider bytes through today's gate, offline."""

import json
from contextlib import suppress
from pathlib import Path

import msgspec

from sseproxy import translate
from sseproxy.config.schema import Server
from sseproxy.errors import ApiError
from sseproxy.exchange import relayed
from sseproxy.exchange.caller import Caller
from sseproxy.exchange.capture import VERSION, Call, CaptureFile
from sseproxy.exchange.delivery import Delivery
from sseproxy.formats import FORMATS
from sseproxy.formats.base import Ask, Destination, fields_of
from sseproxy.quirks import Quirks
from sseproxy.record import Record
from sseproxy.upstream import Reply


def load(path: Path) -> CaptureFile:
    """Raises ValueError with the cause."""
    try:
        content = json.loads(path.read_bytes())
        version = content["sseproxy_capture"]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ValueError("it is not a capture file") from None
    if type(version) is int and version > VERSION:
        raise ValueError(f"it has format version {version}, and this release reads {VERSION}; upgrade sseproxy")
    try:
        capture = msgspec.convert(content, CaptureFile)
    except msgspec.ValidationError as error:
        raise ValueError(f"it is damaged ({error})") from None
    if unknown := {capture.record.client_format, *(call.format for call in capture.calls)} - FORMATS.keys():
        raise ValueError(f"it holds the unknown format {unknown.pop()!r}")
    return capture


def replay(capture: CaptureFile, call: Call) -> tuple[Record, bytes]:
    """What one call's reply would give the client now."""
    original = capture.record
    client, upstream = FORMATS[original.client_format], FORMATS[call.format]
    delivery = Delivery(client, Server(), Caller(), lambda record: None)
    delivery.record.id, delivery.record.started_at = original.id, original.started_at
    settings = {"array": capture.array, "wants_usage": capture.wants_usage, "choices": capture.choices}
    ask = msgspec.convert({"operation": original.operation, "stream": original.stream, **settings}, Ask)
    ask.model = original.model or ""
    delivery.accept(ask)
    leg = delivery.leg(upstream, call.asked_stream)
    leg.issuer = call.issuer
    if not leg.same_family:
        with suppress(ApiError, RecursionError):  # without the whole request, tools keep their aliases
            ask.fields = fields_of(capture.client_in.data, "body")
            to = Destination(model=ask.model, quirks=Quirks(), issuer=call.issuer)
            leg.aliases = translate.translated(ask, client, upstream, to)[2]
    reply = Reply.holding(call.provider_in.data, status=call.status or 200)
    output = b"".join(delivery.writes(relayed(delivery, reply, leg)))
    delivery.finish()
    return delivery.record, output
