"""Turns a delivery into a Werkzeug response."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from wsgiref.types import WSGIEnvironment

from werkzeug import Response

from sseproxy.exchange.delivery import Delivery
from sseproxy.web.host import client_socket

CLIENT_LEFT = 499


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
    if not delivery.streaming:
        delivery.headers["content-length"] = str(len(first))
    return _Delivered(delivery, chain((first,), writes, _afterwards(delivery)))


def _afterwards(delivery: Delivery) -> Iterator[bytes]:
    if not delivery.caller.waiter.client:  # such a host may be slow to call close, or never do so
        delivery.finish()
    yield from ()


class _Delivered(Response):
    def __init__(self, delivery: Delivery, writes: Iterator[bytes]) -> None:
        super().__init__(writes, delivery.status, delivery.headers)
        self._delivery, self._writes = delivery, writes
        self.call_on_close(delivery.finish)

    def get_app_iter(self, environ: WSGIEnvironment) -> Iterable[bytes]:
        waiter, timeout = self._delivery.caller.waiter, self._delivery.server.send_timeout
        if not waiter.client:  # for `relay`, this is the first sight of the client's socket
            waiter.attach(client_socket(environ, timeout))
        if self.response is not self._writes or environ["REQUEST_METHOD"] == "HEAD":
            return super().get_app_iter(environ)
        return _Closing(self._writes, self.close)


@dataclass
class _Closing:
    """Werkzeug's own wrappers would cost two calls for each write."""

    writes: Iterator[bytes]
    close: Callable[[], None]

    def __iter__(self) -> Iterator[bytes]:
        return self.writes
