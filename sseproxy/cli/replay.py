"""`sseproxy replay`."""

import json
from pathlib import Path

import click

from sseproxy.exchange import replay as replaying
from sseproxy.exchange.capture import Call, CaptureFile
from sseproxy.gate.repairs import REPAIRS


@click.command()
@click.argument("path", metavar="CAPTURE", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--output", is_flag=True, help="Print only the bytes that the client would get.")
def replay(path: Path, output: bool) -> None:
    """Run a captured request's provider bytes through the gate again, offline."""
    try:
        capture = replaying.load(path)
        if output:
            click.echo(replaying.replay(capture, capture.calls[-1])[1] if capture.calls else b"", nl=False)
            return
        record = capture.record
        _say(
            f"Request {record.id}: {record.client_format} client, {'stream' if record.stream else 'JSON'}, model {record.model}"
        )
        _say(f"When captured: status {record.status}, {record.ending}" + (f": {record.error}" if record.error else ""))
        if not capture.calls:
            _say("No provider was called, so there is nothing to replay.")
        for number, call in enumerate(capture.calls, 1):
            _report(capture, number, call)
    except (OSError, ValueError) as error:
        raise click.ClickException(f"{path} cannot be replayed: {error}") from None


def _report(capture: CaptureFile, number: int, call: Call) -> None:
    click.echo()
    if call.status is None:
        return _say(f"Call {number} ({call.format}): the provider sent no status line.")
    record, output = replaying.replay(capture, call)
    _say(
        f"Call {number} ({call.format}): the provider sent status {call.status} and {len(call.provider_in.data)} bytes"
    )
    if call.provider_in.truncated:
        _say("  The capture stops at max_capture_bytes, so the replay sees a cut that the gateway did not.")
    _say(f"  Today: status {record.status}, {record.ending}" + (f": {record.error}" if record.error else ""))
    for repair in record.repairs:
        _say(f"  {repair}: {REPAIRS[repair]}")
    if record.dropped:
        _say(f"  Dropped from the reply: {', '.join(record.dropped)}")
    if call is capture.calls[-1]:
        same = output == capture.client_out.data
        _say(
            f"  The client would get {'the same' if same else 'other'} bytes{' as' if same else ' than'} it got; see --output."
        )
    return None


def _say(text: str) -> None:
    """A capture may come from a stranger, so its control characters are shown, not obeyed."""
    click.echo(text if text.isprintable() else json.dumps(text)[1:-1])
