"""The gate alone, for a view that makes its own call."""

from collections.abc import Callable, Iterator

from werkzeug import Response

from sseproxy import exchange, log
from sseproxy.config.schema import Server
from sseproxy.errors import bad_request
from sseproxy.exchange.caller import Caller
from sseproxy.exchange.delivery import Delivery
from sseproxy.formats import FORMATS
from sseproxy.formats.base import Ask
from sseproxy.record import Record
from sseproxy.upstream import Reply, RequestsResponse, keys_sent
from sseproxy.web.host import Drain
from sseproxy.web.responding import respond

_DEFAULTS = Server()


def relay(
    upstream: RequestsResponse,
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
    drain = Drain(_DEFAULTS.drain_timeout)
    drain.attach()
    delivery = Delivery(client, _DEFAULTS, Caller(stop_at=drain.stop_at), lambda done: log.report(done, on_complete))
    # In passthrough a usage chunk is there because the view asked for it; in translation nobody did.
    delivery.accept(Ask(stream=stream is True, wants_usage=client is provider))

    def answer() -> Iterator[bytes]:
        if stream is not None and not isinstance(stream, bool):
            upstream.close()
            raise bad_request("stream", "must be true or false.")
        leg = delivery.leg(provider, asked_stream=stream is True)
        leg.issuer, leg.secrets = format, keys_sent(upstream)
        yield from exchange.relayed(delivery, Reply.of(upstream), leg)

    return respond(delivery, answer())
