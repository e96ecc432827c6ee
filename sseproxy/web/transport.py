"""The gateway as an httpx2 transport, so that the vendors' SDKs can use it with no server."""

import threading
import weakref
from collections.abc import Iterator

from sseproxy.web.access import GivenOwner
from sseproxy.web.direct import Connection, Respond

try:
    import httpx2
except ModuleNotFoundError:
    raise ModuleNotFoundError("gateway.transport needs a further package; run pip install httpx2") from None


class Transport(httpx2.BaseTransport):
    """It answers every request itself, whatever host the URL names."""

    def __init__(self, respond: Respond, owner: GivenOwner) -> None:
        self._respond, self._owner = respond, owner
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._lock = threading.Lock()

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        connection = Connection(request.extensions.get("timeout", {}).get("read"))
        with self._lock:
            self._connections.add(connection)
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in request.headers.raw}
        target = request.url.raw_path.decode("ascii")
        connection.send(self._respond, self._owner, request.method, target, headers, request.read())
        if connection.was_cut_off:
            connection.close()
            raise _cut_off(connection)
        response = connection.response
        answer_headers = [(name.encode(), value.encode("latin-1")) for name, value in response.headers]
        return httpx2.Response(response.status_code, headers=answer_headers, stream=_Body(connection))

    def close(self) -> None:
        """Stops the calls that are still open. The gateway stays open."""
        with self._lock:
            connections = list(self._connections)
        for connection in connections:
            connection.close()


class _Body(httpx2.SyncByteStream):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        weakref.finalize(self, connection.close).atexit = False  # the gateway ends open answers then

    def __iter__(self) -> Iterator[bytes]:
        connection = self._connection
        try:
            yield from connection
        except ConnectionResetError:  # as audio that breaks off ends
            raise httpx2.ReadError("The answer broke off.") from None
        if (reply := connection.reply) and reply.record and reply.record.ending == "abandoned":
            raise _cut_off(connection)

    def close(self) -> None:
        self._connection.close()


def _cut_off(connection: Connection) -> httpx2.TransportError:
    if connection.timed_out:
        return httpx2.ReadTimeout("The gateway sent nothing within the read time-out.")
    return httpx2.ReadError("The call was closed before its answer was complete.")
