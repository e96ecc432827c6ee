"""A small HTTP client that follows no redirect, uses no proxy and keeps the bytes as they came.

    response = ask(gateway.url, "anthropic", "p/m", stream=True, key="a key")   # takes what `question` takes
    response.status, response.headers["content-type"]
    response.read_until(b"Hello")    # returns as soon as that has arrived
    response.close()                 # the client leaves
    response.body, response.json     # wait for the end
    response.read()                  # the whole body through `reader`

    send(gateway.url + "/v1/models", headers={...})   # GET; with a body (bytes or JSON), POST

Both return when the headers have come.
"""

import json
from functools import cached_property
from http.client import HTTPConnection
from urllib.parse import urlsplit

from tests.support import reader
from tests.support.environment import PATIENCE
from tests.support.questions import key_headers, question, route


class Response:
    def __init__(self, connection, format):
        self._connection, self._format = connection, format
        self._response = connection.getresponse()
        self._received = b""
        self.status, self.headers = self._response.status, self._response.headers

    def read_until(self, marker):
        while marker not in self._received:
            self.read_some()
        return self._received

    def read_some(self):
        """Waits for more, and returns all that has come."""
        more = self._response.read1()
        assert more, f"the body ended too soon: {self._received!r}"
        self._received += more
        return self._received

    @cached_property
    def body(self):
        try:
            return self._received + self._response.read()
        finally:
            self.close()

    @property
    def json(self):
        return json.loads(self.body)

    def read(self):
        return reader.read(self._format, self.body, self.headers["content-type"])

    def close(self):
        self._response.close()
        self._connection.close()


def send(url, body=None, *, headers=None, method=None, format=None):
    address = urlsplit(url)
    connection = HTTPConnection(address.netloc, timeout=PATIENCE)
    if body is not None:
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"content-type": "application/json", **(headers or {})}
    path = address._replace(scheme="", netloc="").geturl()
    try:
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
        return Response(connection, format)
    except BaseException:
        connection.close()
        raise


def ask(url, format, model="m", *, key=None, headers=None, array=False, **fields):
    path = route(format, model, stream=array or fields.get("stream") is True, array=array)
    version = {"anthropic-version": "2023-06-01"} if format == "anthropic" else {}
    headers = version | (key_headers(format, key) if key else {}) | (headers or {})
    return send(url + path, question(format, model, **fields), headers=headers, format=format)
