"""Runs a capture's provider bytes through today's gate, offline, and says what it finds."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from sseproxy.config.schema import Server
from sseproxy.core.errors import ApiError
from sseproxy.core.profile import Quirks
from sseproxy.core.record import Record
from sseproxy.engine.answer import from_reader
from sseproxy.engine.call import Call
from sseproxy.engine.engine import Engine
from sseproxy.engine.judge import judged
from sseproxy.engine.outbound import reply_plan
from sseproxy.formats.interfaces import ClientRequest, Destination, fields_of
from sseproxy.formats.registry import FORMATS, PROVIDER_FORMATS
from sseproxy.gate.table import REPAIRS
from sseproxy.monitoring.captures import VERSION, CapturedCall, CaptureFile
from sseproxy.operations.registry import OPERATIONS
from sseproxy.translate.bodies import Translation
from sseproxy.translate.demands import Demands
from sseproxy.upstream.reader import reader_holding

_REPLAYED = ("generate", "count", "embed")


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
    unknown |= {capture.record.client_format} - FORMATS.keys()
    if unknown:
        raise ValueError(f"it holds the unknown format {unknown.pop()!r}")
    if capture.record.operation not in OPERATIONS:
        raise ValueError(f"it holds the unknown operation {capture.record.operation!r}")
    return capture


def client_bytes(capture: CaptureFile) -> bytes:
    """Returns what the last call's reply would give the client now, or raises ValueError with the cause."""
    if not (capture.calls and capture.calls[-1].status):
        raise ValueError("no provider answered")
    if capture.record.operation not in _REPLAYED:
        raise ValueError(f"a request for {capture.record.operation} is not replayed; the capture has its bytes")
    _, output = _rerun(capture, capture.calls[-1])
    return output


def _rerun(capture: CaptureFile, call: CapturedCall) -> tuple[Record, bytes]:
    original = capture.record
    client, upstream = FORMATS[original.client_format], PROVIDER_FORMATS[call.format]
    offline = Call(id=original.id, started_at=original.started_at, client=client, server=Server())
    asked = ClientRequest(
        operation=original.operation,
        model=original.model or "",
        stream=original.stream,
        array=capture.array,
        wants_usage=capture.wants_usage,
        choices=capture.choices,
        echoed=capture.echoed,
    )
    offline = offline.asking(asked)
    translation = Translation({})
    with suppress(ApiError, RecursionError):  # without the whole request, tools keep their aliases
        offline = offline.asking(msgspec.structs.replace(asked, fields=fields_of(capture.client_in.data, "body")))
        to = Destination(model=asked.model, quirks=Quirks(), issuer=call.issuer)
        translation = OPERATIONS[asked.operation].body(offline.asked, client, upstream, to)
    plan = reply_plan(
        offline.asked,
        client,
        upstream,
        offline.server,
        asked_stream=call.asked_stream,
        issuer=call.issuer,
        editors=translation.editors,
    )
    if offline.operation.can_resume:
        plan = judged(plan, Demands(offline.asked.fields, client), text_calls="text_became_call" in original.repairs)
    reader = reader_holding(call.provider_in.data, call.status or 200)
    reply = Engine([], partial(from_reader, reader, plan)).open(offline)
    output = b"".join(reply.writes)
    assert reply.record
    return reply.record, output


def report(capture: CaptureFile) -> Iterator[str]:
    record = capture.record
    mode = "stream" if record.stream else "JSON"
    yield f"Request {record.id}: {record.client_format} client, {mode}, model {record.model or 'unknown'}"
    yield f"When captured: {_outcome(record)}"
    if not capture.calls:
        yield "No provider was called, so there is nothing to replay."
    for number, call in enumerate(capture.calls, 1):
        yield ""
        heading = f"Call {number}, to {call.issuer} ({call.format})"
        if call.status:
            yield f"{heading}: status {call.status}, {len(call.provider_in.data):,} bytes"
            yield from (f"  {line}" for line in _findings(capture, call))
        else:
            yield f"{heading}: no answer"


def _findings(capture: CaptureFile, call: CapturedCall) -> Iterator[str]:
    if capture.record.operation not in _REPLAYED:
        yield f"A request for {capture.record.operation} is not replayed; the capture has its bytes."
        return
    record, output = _rerun(capture, call)
    yield f"Now: {_outcome(record)}"
    yield from (f"{repair}: {REPAIRS[repair]}" for repair in record.repairs)
    if record.dropped:
        yield f"Dropped from the reply: {', '.join(record.dropped)}"
    if call.provider_in.truncated:
        yield "The capture stops at max_capture_bytes, so the replay sees a cut that the gateway did not."
    elif call is not capture.calls[-1] or capture.client_out.truncated:
        return
    elif capture.record.ending == "abandoned":
        yield "The client left, and the capture stops there."
    elif "continued" in capture.record.repairs or "restarted" in capture.record.repairs:
        yield "The client's answer was put together from several calls, so it cannot be compared."
    elif output == capture.client_out.data:
        yield "The client would get the same bytes as it got."
    else:
        yield "The client would get other bytes than it got; see --output."


def _outcome(record: Record) -> str:
    return f"status {record.status}, {record.ending}" + (f": {record.error}" if record.error else "")
