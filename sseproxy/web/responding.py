"""Turns a delivery into a Werkzeug response."""

from collections.abc import Iterable, Iterator
from wsgiref.types import WSGIEnvironment

from werkzeug import Response

from sseproxy.exchange.delivery import Delivery
from sseproxy.web.host import client_socket

CLIENT_LEFT = 499


class _Delivered(Response):
    delivery: Delivery

    def get_app_iter(self, environ: WSGIEnvironment) -> Iterable[bytes]:
        """For `relay`, this is the first sight of the client's socket."""
        if not (waiter := self.delivery.caller.waiter).client:
            waiter.attach(client_socket(environ, self.delivery.server.send_timeout))
        return super().get_app_iter(environ)


def respond(delivery: Delivery, answer: Iterator[bytes]) -> Response:
    """Blocks until the first bytes are due, since only then is the status known."""
    writes = delivery.writes(answer)
    try:
        first = next(writes, None)
    except BaseException:
        delivery.finish()
        raise
    if first is None:
        delivery.finish()
        return Response(status=CLIENT_LEFT)

    def body() -> Iterator[bytes]:
        yield first
        yield from writes
        if not delivery.caller.waiter.client:  # such a host may be slow to call close, or never do so
            delivery.finish()

    if not delivery.streaming:
        delivery.headers["content-length"] = str(len(first))
    response = _Delivered(body(), delivery.status, delivery.headers)
    response.delivery = delivery
    response.call_on_close(delivery.finish)
    return response
