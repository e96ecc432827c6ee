"""`sseproxy replay`."""

from collections.abc import Iterator
from pathlib import Path

import click

from sseproxy.exchange import replay as replaying
from sseproxy.exchange.capture import Call, CaptureFile
from sseproxy.gate.repairs import REPAIRS
from sseproxy.record import Record


@click.command()
@click.argument("path", metavar="CAPTURE", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--output", is_flag=True, help="Print only the bytes that the client would get.")
def replay(path: Path, output: bool) -> None:
    """Run a captured request through the gate again, offline."""
    try:
        capture = replaying.load(path)
        if not output:
            click.echo("\n".join(map(_printable, _report(capture))))
        elif capture.calls and capture.calls[-1].status:
            click.echo(replaying.replay(capture, capture.calls[-1])[1], nl=False)
        else:
            raise ValueError("no provider answered")
    except (OSError, ValueError) as error:
        raise click.ClickException(_printable(f"{path} cannot be replayed: {error}")) from None


def _report(capture: CaptureFile) -> Iterator[str]:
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


def _findings(capture: CaptureFile, call: Call) -> Iterator[str]:
    record, output = replaying.replay(capture, call)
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
    elif output == capture.client_out.data:
        yield "The client would get the same bytes as it got."
    else:
        yield "The client would get other bytes than it got; see --output."


def _outcome(record: Record) -> str:
    return f"status {record.status}, {record.ending}" + (f": {record.error}" if record.error else "")


def _printable(text: str) -> str:
    """A capture may come from a stranger, so its control characters are shown, not obeyed."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
