"""Turns an exchange into a Werkzeug response."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Self
from wsgiref.types import WSGIEnvironment

from werkzeug import Response
from werkzeug.datastructures import Headers

from sseproxy.engine.exchange import CLIENT_LEFT, Answer, Exchange
from sseproxy.server.host import client_socket, has_left, reset_unless_whole


def watch_client(exchange: Exchange, environ: WSGIEnvironment) -> None:
    if not exchange.caller.has_left and (sock := client_socket(environ, exchange.server.send_timeout)):
        exchange.caller.has_left = partial(has_left, sock)


def respond(exchange: Exchange, answer: Answer) -> Response:
    """Blocks until the first bytes are due, since only then is the status known."""
    writes = exchange.writes(answer)
    try:
        first = next(writes, None)
    except BaseException:
        exchange.finish()
        raise
    if first is None:
        exchange.finish()
        return Response(status=CLIENT_LEFT)
    if not exchange.streaming:
        exchange.headers["content-length"] = str(len(first))
    return _ExchangeResponse(exchange, chain((first,), writes, _afterwards(exchange)))


def _afterwards(exchange: Exchange) -> Iterator[bytes]:
    if not exchange.caller.has_left:  # a server that hides the socket may be slow to call close, or never do so
        exchange.finish()
    yield from ()


class _ExchangeResponse(Response):
    def __init__(self, exchange: Exchange, writes: Iterator[bytes]) -> None:
        super().__init__(writes, exchange.status, exchange.headers)
        self._exchange, self._writes = exchange, writes
        self.call_on_close(exchange.finish)

    def get_wsgi_headers(self, environ: WSGIEnvironment) -> Headers:
        """Werkzeug's corrections are for bodies and headers that only a view could have put here."""
        return self.headers if self.response is self._writes else super().get_wsgi_headers(environ)

    def get_app_iter(self, environ: WSGIEnvironment) -> Iterable[bytes]:
        watch_client(self._exchange, environ)  # for `relay`, this is the first sight of the client's socket
        if self.response is not self._writes or environ["REQUEST_METHOD"] == "HEAD":
            return super().get_app_iter(environ)
        return ClosingBody(reset_unless_whole(environ, self._writes), self.close)


class ClosingBody(chain[bytes]):
    """Closes when it is told to, or when it is dropped: Flask and Werkzeug's server do not always tell.

    As a `chain` it is its own iterator, so it lives while it is read, and adds no Python call to each write.
    """

    close: Callable[[], object]

    def __new__(cls, writes: Iterable[bytes], close: Callable[[], None]) -> Self:
        body = super().__new__(cls, writes)
        body.close = finalizer = weakref.finalize(body, close)
        finalizer.atexit = False  # the gateway ends open answers then
        return body
