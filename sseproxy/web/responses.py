"""Werkzeug responses: for a `Reply`, and for the gateway's own JSON."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from math import ceil
from typing import Self
from wsgiref.types import WSGIEnvironment

from werkzeug import Request, Response
from werkzeug.datastructures import Headers

from sseproxy.core.errors import ApiError
from sseproxy.core.jsontext import Json, dumps
from sseproxy.engine.call import Caller
from sseproxy.engine.reply import CLIENT_LEFT, Reply
from sseproxy.formats.interfaces import Format
from sseproxy.server.host import client_socket, has_left, reset_unless_whole

HAS_LEFT = "sseproxy.has_left"  # in the environment of a call from the program itself, which has no socket to watch


def as_response(reply: Reply) -> Response:
    return Response(status=CLIENT_LEFT) if reply.status is None else ReplyResponse(reply)


def json_response(body: Json, headers: dict[str, str] | None = None) -> Response:
    return Response(dumps(body), headers=headers, content_type="application/json")


def error_response(client: Format, error: ApiError) -> Response:
    headers = {} if error.retry_after is None else {"retry-after": str(ceil(error.retry_after))}
    return Response(client.wire.error_json(error), error.status, headers, content_type="application/json")


def for_framework(response: Response, request: Request) -> Response:
    """Flask changes a response's class, and never closes one that `after_request` replaces or fails on."""
    if response.is_sequence:
        return response
    body = ClosingBody(response.get_app_iter(request.environ), response.close)
    return Response(body, response.status, response.headers)


def watch_client(caller: Caller, environ: WSGIEnvironment, send_timeout: float) -> None:
    caller.has_left = caller.has_left or environ.get(HAS_LEFT)
    if not caller.has_left and (sock := client_socket(environ, send_timeout)):
        caller.has_left = partial(has_left, sock)


class ReplyResponse(Response):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply.writes, reply.status, reply.headers)
        self.reply, self._call, self._writes = reply, reply.call, reply.writes
        self.call_on_close(reply.close)

    def get_wsgi_headers(self, environ: WSGIEnvironment) -> Headers:
        """Werkzeug's corrections are for bodies and headers that only a view could have put here."""
        return self.headers if self.response is self._writes else super().get_wsgi_headers(environ)

    def get_app_iter(self, environ: WSGIEnvironment) -> Iterable[bytes]:
        # For `relay`, this is the first sight of the client's socket.
        watch_client(self._call.caller, environ, self._call.server.send_timeout)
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
