"""Runs a capture's provider bytes through today's gate, offline."""

import json
from contextlib import suppress
from pathlib import Path

import msgspec

from sseproxy.config.schema import Server
from sseproxy.core.errors import ApiError
from sseproxy.core.quirks import Quirks
from sseproxy.core.record import Record
from sseproxy.exchange.attempts import from_reply
from sseproxy.exchange.caller import Caller
from sseproxy.exchange.exchange import Exchange
from sseproxy.exchange.observer import OnRecord
from sseproxy.exchange.outbound import reply_plan
from sseproxy.formats.interfaces import ClientRequest, Destination, fields_of
from sseproxy.formats.registry import FORMATS, PROVIDER_FORMATS
from sseproxy.operations.registry import OPERATIONS
from sseproxy.ops.captures import VERSION, CapturedCall, CaptureFile
from sseproxy.translate.bodies import Translation
from sseproxy.upstream.given import reader_holding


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
    unknown = {call.format for call in capture.calls} - PROVIDER_FORMATS.keys()
    if unknown := unknown | ({capture.record.client_format} - FORMATS.keys()):
        raise ValueError(f"it holds the unknown format {unknown.pop()!r}")
    if capture.record.operation not in OPERATIONS:
        raise ValueError(f"it holds the unknown operation {capture.record.operation!r}")
    return capture


def replay(capture: CaptureFile, call: CapturedCall) -> tuple[Record, bytes]:
    """What one call's reply would give the client now."""
    original = capture.record
    client, upstream = FORMATS[original.client_format], PROVIDER_FORMATS[call.format]
    records: list[Record] = []
    exchange = Exchange(client, Server(), Caller(), [OnRecord(records.append)])
    exchange.id, exchange.started_at = original.id, original.started_at
    asked = ClientRequest(
        operation=original.operation,
        model=original.model or "",
        stream=original.stream,
        array=capture.array,
        wants_usage=capture.wants_usage,
        choices=capture.choices,
        echoed=capture.echoed,
    )
    exchange.accept(asked)
    translation = Translation({})
    with suppress(ApiError, RecursionError):  # without the whole request, tools keep their aliases
        exchange.accept(msgspec.structs.replace(asked, fields=fields_of(capture.client_in.data, "body")))
        to = Destination(model=asked.model, quirks=Quirks(), issuer=call.issuer)
        translation = OPERATIONS[asked.operation].body(exchange.asked, client, upstream, to)
    details = {"asked_stream": call.asked_stream, "issuer": call.issuer, "editors": translation.editors}
    plan = reply_plan(exchange.asked, client, upstream, exchange.server, **details)
    reader = reader_holding(call.provider_in.data, call.status or 200)
    output = b"".join(exchange.writes(from_reply(exchange, reader, plan)))
    exchange.finish()
    return records[0], output
