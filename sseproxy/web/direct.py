"""Calls from the program itself. They take a request's way through the gateway, with no socket between."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from io import BytesIO
from itertools import chain
from math import inf
from time import monotonic
from typing import Any, Self
from urllib.parse import quote, unquote
from wsgiref.types import WSGIEnvironment

from werkzeug import Request, Response
from werkzeug.exceptions import HTTPException

from sseproxy.core.errors import ApiError, GatewayError, ProviderError, bad_request
from sseproxy.core.events import Reason
from sseproxy.core.jsontext import as_object, dumps
from sseproxy.core.record import Record
from sseproxy.engine.call import Caller
from sseproxy.engine.reply import CLIENT_LEFT, Reply
from sseproxy.formats.failures import read_failure
from sseproxy.formats.interfaces import Format
from sseproxy.formats.registry import FORMATS
from sseproxy.server.host import reset_unless_whole
from sseproxy.web.access import GIVEN_OWNER, GivenOwner
from sseproxy.web.answers import AnswerReader, ToolCall
from sseproxy.web.responses import HAS_LEFT, ClosingBody, ReplyResponse, error_response, watch_client

Respond = Callable[[Request], Response]

_PATHS = {
    "openai": "/v1/chat/completions",
    "responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "gemini": "/v1beta/models/{model}:{verb}",
}


class Failed(HTTPException):
    """A call was refused, or its answer broke off. Uncaught in a view, it is that HTTP error in the call's format."""

    def __init__(self, status: int, message: str, response: Response | None = None) -> None:
        super().__init__(message, response)
        self.args = (status, message)  # so that a job queue can pickle it
        self.status = self.code = status
        self.message = message
        self.retry_after = response.headers.get("retry-after", type=float) if response else None


class Connection:
    """Stands in for the socket of one request. Any thread may close it."""

    def __init__(self, timeout: float | None = None, mount: str = "") -> None:
        """`mount` is where the gateway's routes are served, for the addresses that it gives out."""
        self.timed_out = False
        self.was_cut_off = False  # by a time-out, a close, or the view's client
        self.is_handed_on = False  # a view has returned the answer as its response
        self.view_client = Caller()  # who gets that response
        self._mount = mount
        self._timeout = inf if timeout is None else timeout
        self._deadline = monotonic() + self._timeout
        self._is_closing = self._is_closed = False
        self._lock = threading.RLock()  # a hook may close the connection from within a read
        self._writes: Iterator[bytes] = iter(())
        self.response = Response()
        self._respond: Respond | None = None  # holds the gateway, which would end this answer if it were dropped
        self.reply: Reply | None = None  # None for a route that does not use the engine

    def send(
        self, respond: Respond, owner: GivenOwner, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> None:
        """Returns once the status is known. `target` is the path and the query, as in a request's first line."""
        path, _, query = target.partition("?")
        environ: WSGIEnvironment = {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in headers.items()}
        environ |= {
            "REQUEST_METHOD": method,
            "SCRIPT_NAME": unquote(self._mount, "latin-1"),
            "PATH_INFO": unquote(path, "latin-1"),
            "QUERY_STRING": query,
            "CONTENT_TYPE": environ.pop("HTTP_CONTENT_TYPE", "application/json"),
            "CONTENT_LENGTH": str(len(body)),
            "SERVER_NAME": "gateway",
            "SERVER_PORT": "80",
            "wsgi.url_scheme": "http",
            "wsgi.input": BytesIO(body),
            GIVEN_OWNER: owner,
            HAS_LEFT: self._has_left,
        }
        environ.pop("HTTP_TRANSFER_ENCODING", None)
        with self._lock:
            self._respond = respond
            self.response = respond(Request(environ, populate_request=False))
            self.reply = self.response.reply if isinstance(self.response, ReplyResponse) else None
            self._writes = iter(self.response.iter_encoded())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        with self._lock:
            self._deadline = monotonic() + self._timeout
            try:
                return next(self._writes)
            except BaseException as error:
                self._release()
                # A reset is meant for a server, so it goes on only to a view's client.
                if self.was_cut_off and isinstance(error, ConnectionResetError) and not self.is_handed_on:
                    raise StopIteration from None
                raise

    def close(self) -> None:
        """A read on another thread notices within a moment, and this waits for that."""
        self._is_closing = True
        with self._lock:
            if self.reply and self.reply.ending is not None:
                next(self._writes, None)  # an SDK stops reading at the ending, which must count as delivered
            self._release()

    def _release(self) -> None:
        if not self._is_closed:
            self._is_closed, self._writes = True, iter(())
            self.response.close()
            self._respond = None

    def _has_left(self) -> bool:
        self.timed_out = self.timed_out or monotonic() > self._deadline
        view_client_left = self.view_client.has_left and self.view_client.has_left()
        self.was_cut_off = bool(self.timed_out or self._is_closing or view_client_left)
        return self.was_cut_off


class Result:
    """What `gateway.call` returns. Closing or dropping it before its end stops the provider."""

    def __init__(self, connection: Connection, reply: Reply, view: Request | None) -> None:
        self._connection, self._reply, self._view = connection, reply, view
        self._reader = AnswerReader(reply.call.client, reply.call.asked)
        self._writes: list[bytes] = []  # that have been taken from the connection
        self._writes_read = 0  # how many of those the reader has had
        self._pieces: list[str] = []
        self._failure: ApiError | None = None
        self._has_ended = False
        weakref.finalize(self, connection.close).atexit = False  # the gateway ends open answers then
        if not reply.is_stream:
            self._writes.extend(connection)  # so that a call whose result nobody reads is recorded at once

    @property
    def text(self) -> str:
        return "".join(self.pieces())

    @property
    def calls(self) -> list[ToolCall]:
        return self._whole().calls

    @property
    def reason(self) -> Reason:
        """Why the model stopped."""
        return self._whole().reason

    @property
    def json(self) -> dict[str, Any]:
        """The answer's body. A stream is folded into one."""
        try:
            self._check_ending()
            data = b"".join(self._writes)
            if not self._reply.is_stream:
                return as_object(data) or {}
            reader = AnswerReader(self._reply.call.client, self._reply.call.asked, native=True)
            reader.read_whole(data)
            return reader.folded()
        except ApiError as error:
            raise _failed(self._reply.call.client, error) from None

    @property
    def record(self) -> Record:
        """It waits for the end, and does not raise if the answer broke off."""
        if not self._reply.record:
            self._check_not_handed_on()
            self._writes.extend(self._connection)
        assert self._reply.record
        return self._reply.record

    def pieces(self) -> Iterator[str]:
        """The text from its start, as it comes."""
        given = 0
        while given < len(self._pieces) or not self._has_ended:
            if given < len(self._pieces):
                yield self._pieces[given]
                given += 1
            else:
                self._read_more()
        if self._failure:
            raise _failed(self._reply.call.client, self._failure)

    def response(self) -> Response:
        """The answer as a client of its format gets it, for a view to return."""
        self._check_not_handed_on()
        reply = self._reply
        if not reply.is_stream:
            return Response(self._writes, reply.status, reply.headers)
        if reply.record and reply.record.ending == "abandoned":
            raise _failed(reply.call.client, _stopped())
        self._connection.is_handed_on = True
        writes: Iterator[bytes] = chain(self._writes, self._connection)
        if self._view:
            watch_client(self._connection.view_client, self._view.environ, reply.call.server.send_timeout)
            writes = reset_unless_whole(self._view.environ, writes)
        return Response(ClosingBody(writes, self.close), reply.status, reply.headers)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _whole(self) -> AnswerReader:
        for _ in self.pieces():
            pass
        return self._reader

    def _read_more(self) -> None:
        self._check_not_handed_on()
        if self._writes_read == len(self._writes):
            with suppress(StopIteration):
                self._writes.append(next(self._connection))
        try:
            if self._writes_read < len(self._writes):
                data = self._writes[self._writes_read]
                self._writes_read += 1
                self._pieces += self._reader.feed(data)
            else:
                self._check_ending()
                self._pieces += self._reader.end()
                self._has_ended = True
        except ApiError as error:
            self._has_ended = True
            self._failure = self._reply.error or error.with_traceback(None)  # a traceback would keep this result alive
            self.close()

    def _check_ending(self) -> None:
        record = self.record
        if self._reply.status == 202:
            raise RuntimeError("a call with wait=False has no answer to read; call again with the same key")
        if record.ending == "abandoned":
            raise _stopped()
        if record.ending == "failed":  # bytes that passed through may not show the failure
            raise self._reply.error or ProviderError(502, record.error or "The answer is broken.")

    def _check_not_handed_on(self) -> None:
        if self._connection.is_handed_on:
            raise RuntimeError("response() has taken this answer; use on_answer or on_complete to see it too")


def call(
    respond: Respond,
    owner: GivenOwner,
    body: Mapping[str, Any],
    *,
    format: str,
    key: str | None,
    wait: bool,
    view: Request | None = None,
    mount: str = "",
) -> Result:
    """`view` is the request that the program is answering, and `mount` its prefix for the API, if those are known."""
    if format not in _PATHS:
        raise ValueError(f"{format!r} is not a format; use one of {', '.join(_PATHS)}")
    if not isinstance(body, Mapping):
        raise TypeError(f"the body must be a dict, not {type(body).__name__}")
    if key == "" or (key is None and not wait):
        raise ValueError("a key must not be empty, and wait=False needs a key, under which the answer is read later")
    headers = {} if key is None else {"idempotency-key": str(key).encode().decode("latin-1")}  # as WSGI has it
    if not wait:
        headers["prefer"] = "respond-async, handling=strict"
    client, fields = FORMATS[format], dict(body)
    target = _target(client, fields)

    connection = Connection(mount=mount)
    connection.send(respond, owner, "POST", target, headers, dumps(fields))
    response = connection.response
    if not wait and response.status_code == 200:  # not a 202, so the store failed just after it took the key
        connection.close()
        raise _failed(client, GatewayError(503, "The answer cannot be kept. Its store is failing."))
    if connection.reply and response.status_code < 300:
        return Result(connection, connection.reply, view)
    data = b"".join(connection)
    error = (connection.reply and connection.reply.error) or read_failure(client.wire, data, response.status_code)
    raise Failed(response.status_code, error.message, Response(data, response.status, response.headers))


def _target(client: Format, fields: dict[str, Any]) -> str:
    """Where a format has the model and the stream mode in its path, they are taken out of `fields`."""
    path = _PATHS[client.wire.name]
    if "{model}" not in path:
        return path
    model, stream = fields.pop("model", None), fields.pop("stream", None)
    if not (model and isinstance(model, str)):
        raise _failed(client, bad_request("model", "is required, as a string."))
    if not isinstance(stream, bool | None):
        raise _failed(client, bad_request("stream", "must be true or false."))
    return path.format(model=quote(model), verb="streamGenerateContent?alt=sse" if stream else "generateContent")


def _failed(client: Format, error: ApiError) -> Failed:
    return Failed(error.status, error.message, error_response(client, error))


def _stopped() -> GatewayError:
    return GatewayError(CLIENT_LEFT, "The call was closed before its answer was complete.")
