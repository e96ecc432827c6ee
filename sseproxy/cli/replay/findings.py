"""What `sseproxy replay` says about a capture."""

from collections.abc import Iterator

from sseproxy.cli.replay.rerun import replay
from sseproxy.core.record import Record
from sseproxy.gate.repairs import REPAIRS
from sseproxy.ops.captures import CapturedCall, CaptureFile

REPLAYED = ("generate", "count", "embed")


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
    if capture.record.operation not in REPLAYED:
        yield f"A request for {capture.record.operation} is not replayed; the capture has its bytes."
        return
    record, output = replay(capture, call)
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
