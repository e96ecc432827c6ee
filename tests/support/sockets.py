"""Peers that an HTTP library would not play: a client on a bare socket, and servers that do not answer."""

import json
import socket
from contextlib import closing
from http.client import HTTPResponse
from urllib.parse import urlsplit

from tests.support.environment import PATIENCE
from tests.support.questions import question, route


def connect(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=PATIENCE)


def head(*lines, path="/v1/chat/completions"):
    return "\r\n".join([f"POST {path} HTTP/1.1", "Host: localhost", *lines, "", ""]).encode()


def begin(url, format="openai", model="m", *, stream=True):
    """Sends a question and returns the socket, without waiting for the headers."""
    body = json.dumps(question(format, model, stream=stream)).encode()
    client = connect(url)
    client.sendall(head(f"Content-Length: {len(body)}", path=route(format, model, stream=stream)) + body)
    return client


def response_on(client):
    """The status and the body."""
    with closing(HTTPResponse(client)) as response:
        response.begin()
        return response.status, response.read()


def silent_server():
    """The system accepts its connections, so a TLS handshake with it waits for ever."""
    server = socket.create_server(("127.0.0.1", 0))
    server.settimeout(PATIENCE)
    return server


def refusing_port():
    """Bound but not listening, so that no other test's server can take the port."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    return holder


def table_for(sock, scheme="http"):
    return {"format": "openai", "base_url": f"{scheme}://127.0.0.1:{sock.getsockname()[1]}/v1"}
