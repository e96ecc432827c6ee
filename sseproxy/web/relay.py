"""The gate alone, for a view that makes its own call."""

from collections.abc import Callable

from msgspec.structs import replace
from werkzeug import Response

from sseproxy.config.schema import Server
from sseproxy.core.errors import bad_request
from sseproxy.core.record import Record
from sseproxy.engine.attempts import from_reply
from sseproxy.engine.caller import Caller
from sseproxy.engine.exchange import Answer, Exchange
from sseproxy.engine.observer import OnRecord
from sseproxy.engine.outbound import reply_plan
from sseproxy.formats.interfaces import ClientRequest
from sseproxy.formats.registry import FORMATS
from sseproxy.monitoring import log
from sseproxy.server.host import Drain
from sseproxy.upstream.reader import Response as Upstream
from sseproxy.upstream.reader import keys_sent, read_timeout, reader_of
from sseproxy.web.responding import respond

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
    if timeout := read_timeout(upstream):  # the call's own ends a silence; opening frames are no silence to it
        server = replace(server, idle_timeout=timeout, first_output_timeout=max(timeout, server.first_output_timeout))
    caller = Caller(stop_at=Drain(server.drain_timeout).stop_at)
    exchange = Exchange(client, server, caller, [OnRecord(lambda done: log.report(done, on_complete))], lambda: keys)
    # In passthrough a usage chunk is there because the view asked for it; in translation nobody did.
    exchange.accept(ClientRequest(stream=stream is True, wants_usage=client is provider))

    def answer() -> Answer:
        if stream is not None and not isinstance(stream, bool):
            upstream.close()
            raise bad_request("stream", "must be true or false.")
        plan = reply_plan(exchange.asked, client, provider, server, asked_stream=stream is True, issuer=format)
        yield from from_reply(exchange, reader_of(upstream), plan)

    return respond(exchange, answer())
