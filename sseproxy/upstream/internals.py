"""All use of the private parts of urllib3 and requests. pyproject.toml bounds their versions."""

import socket
import ssl
from contextlib import suppress
from typing import Any

import requests
from urllib3 import HTTPConnectionPool
from urllib3.response import ContentDecoder as ContentDecoder
from urllib3.response import _get_decoder


def connect(pool: HTTPConnectionPool, timeout: float, tunnel: bool) -> socket.socket:
    """A new socket to the pool's host, through its proxy and its TLS."""
    connection: Any = pool._new_conn()
    connection.timeout = timeout
    try:
        if tunnel:
            pool._prepare_proxy(connection)
        else:
            connection.connect()
    except BaseException:
        connection.close()
        raise
    sock: socket.socket = connection.sock
    return sock


def decompressor(encoding: str) -> ContentDecoder:
    return _get_decoder(encoding)


def loaded_content(response: requests.Response) -> bytes | None:
    """The body, if requests has already read it."""
    return response._content if isinstance(response._content, bytes) else None


def take_socket(response: requests.Response) -> tuple[socket.socket, float | None, bytes] | None:
    """For a response whose body is still unread: its socket, that socket's time-out, and what was read ahead."""
    buffered = getattr(getattr(response.raw, "_fp", None), "fp", None)
    sock = getattr(getattr(buffered, "raw", None), "_sock", None)
    if buffered is None or not isinstance(sock, socket.socket) or response.raw.tell():
        return None
    timeout, ahead = sock.gettimeout(), b""
    sock.setblocking(False)
    with suppress(ssl.SSLWantReadError, ConnectionError):
        ahead = buffered.read1(1 << 20)
    return sock, timeout, ahead
