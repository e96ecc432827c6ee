"""The gate alone, for a view that makes its own call."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace
from werkzeug import Response

from sseproxy.config.schema import Server
from sseproxy.core.errors import bad_request
from sseproxy.core.jsontext import Fields, split_object
from sseproxy.core.record import Record
from sseproxy.engine.admission import check_head
from sseproxy.engine.answer import from_reader
from sseproxy.engine.call import Call, Caller
from sseproxy.engine.engine import Engine, Sink, report
from sseproxy.engine.judge import judged
from sseproxy.engine.outbound import reply_plan
from sseproxy.formats.interfaces import ClientRequest
from sseproxy.formats.registry import FORMATS
from sseproxy.monitoring.log import to_logger
from sseproxy.server.host import Drain
from sseproxy.translate.demands import Demands
from sseproxy.upstream.reader import Response as Upstream
from sseproxy.upstream.reader import keys_sent, read_timeout, reader_of
from sseproxy.web.hooks import as_sink
from sseproxy.web.responses import as_response

_DEFAULTS = Server()


def relay(
    upstream: Upstream,
    format: str,
    *,
    to: str | None = None,
    stream: bool | None = False,
    on_complete: Callable[[Record], object] | None = None,
) -> Response:
    """Pass a provider's reply through the gate, and close it when the client has its ending.

    `upstream` comes from `requests.post(..., stream=True)` and speaks `format`; its time-out bounds each silence.
    `to` is the client's format, by default the same. `stream` is what the client asked for: only True streams.
    """
    for name in (format, to or format):
        if name not in FORMATS:
            upstream.close()
            raise ValueError(f"{name!r} is not a format; use one of {', '.join(FORMATS)}")
    client, provider = FORMATS[to or format], FORMATS[format]
    server, keys = _DEFAULTS, keys_sent(upstream)
    if timeout := read_timeout(upstream):
        # That time-out starts again with each opening frame, so the wait for output may be longer.
        server = replace(server, idle_timeout=timeout, first_output_timeout=max(timeout, server.first_output_timeout))
    caller = Caller(stop_at=Drain(server.drain_timeout).stop_at)
    call = Call(client=client, server=server, caller=caller, secrets=lambda: keys)
    # In passthrough a usage chunk is there because the view asked for it; in translation nobody did.
    call = call.asking(ClientRequest(stream=stream is True, wants_usage=client is provider))
    if stream is not None and not isinstance(stream, bool):
        upstream.close()
        call = replace(call, refusal=bad_request("stream", "must be true or false."))

    plan = reply_plan(call.asked, client, provider, server, asked_stream=stream is True, issuer=format)
    plan = judged(plan, Demands(_request_behind(upstream), provider))
    sinks: list[Sink] = [partial(to_logger, server.log_format)]
    if on_complete:
        sinks.append(as_sink(on_complete))
    engine = Engine([partial(report, sinks), check_head], partial(from_reader, reader_of(upstream), plan))
    return as_response(engine.open(call))


def _request_behind(upstream: Upstream) -> Fields:
    """Empty if the view did not send its request as one JSON text."""
    body = upstream.request.body if upstream.request else None
    with suppress(ValueError, RecursionError):
        if isinstance(body, str | bytes):
            return split_object(body.encode() if isinstance(body, str) else body)
    return {}
