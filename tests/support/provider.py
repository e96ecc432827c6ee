"""A scripted provider on real loopback sockets, for tests in which timing or the connection is the point.

It speaks every format, chosen by the path. Replies are scripted per model name; a model with no script gets
`answers.TEXT`, as a stream if it asked for one.

    with Provider() as provider:                                  # or the `provider` fixture
        frames = answers.stream("openai")
        provider.script("m", Reply(*frames.cut, RESET))           # for every call
        provider.script("m", refusal("openai", 429), answering(answers.CALLS))   # in turn; the last repeats
        provider.script("m", lambda call: Reply(...))             # decided per call
        tables = {"providers": {"p": provider.table("openai", api_key_env="KEY")}}
        ...
        call = provider.wait_for_call()                           # or provider.calls[0]
        call.json, call.headers["authorization"], call.path, call.stream
        wait_for(lambda: call.hung_up_at)

The steps of a `Reply`:

    bytes            one write
    a number         a pause, in seconds
    threading.Event  a pause until the test sets it, which proves order without a clock
    HANG             silence until the peer hangs up
    DROP             close the connection without ending the HTTP body
    RESET            the same with a TCP reset

After the last step the body ends properly, and a chunked connection stays open for the next call.
For TLS, pass `Provider(ca=trustme.CA())`.
"""

import json
import re
import select
import socket
import socketserver
import ssl
import struct
import threading
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from functools import cached_property
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote

from tests.support import answers
from tests.support.environment import wait_for

SSE, JSON = "text/event-stream", "application/json"
HANG, DROP, RESET = float("inf"), "drop", "reset"


class Reply:
    """`before` is a step taken before the status line. Without `chunked`, closing ends the body."""

    def __init__(self, *steps, status=200, content_type=SSE, headers=None, before=0, chunked=True, gzip=False):
        self.steps, self.status, self.before, self.chunked, self.gzip = steps, status, before, chunked, gzip
        self.headers = {"content-type": content_type, **(headers or {})}


def refusal(format, status, message="Something broke", **options):
    return Reply(answers.error_body(format, status, message), status=status, content_type=JSON, **options)


def answering(answer, **options):
    """A faultless reply, in the format and mode that each call asks for."""

    def reply(call):
        if not call.stream:
            return Reply(answers.body(call.format, answer), content_type=JSON, **options)
        usage = call.json.get("stream_options", {}).get("include_usage", False)
        return Reply(*answers.stream(call.format, answer, usage=usage).whole, **options)

    return reply


@dataclass
class Call:
    path: str  # with the query
    headers: Message
    body: bytes
    peer_port: int  # equal for calls that shared a connection
    hung_up_at: float | None = None  # time.monotonic(), if the peer left before the reply was over

    @cached_property
    def json(self):
        return json.loads(self.body)

    @property
    def format(self):
        marks = {
            "/chat/completions": "openai",
            "/v1internal:": "cloudcode",
            "/publishers/": "vertex",
            "/models/": "gemini",
            "/responses": "responses",
            "/messages": "anthropic",
        }
        return next((format for mark, format in marks.items() if mark in self.path), "openai")

    @property
    def model(self):
        in_path = re.search(r"/models/(.+):\w+", self.path)
        return unquote(in_path[1]) if in_path else self.json.get("model")

    @property
    def stream(self):
        return ":streamGenerateContent" in self.path or self.json.get("stream") is True


class LoopbackServer(socketserver.ThreadingTCPServer):
    """Serves on a free port for the length of a `with` block; over TLS if it is given a trustme `ca`."""

    daemon_threads = True

    def __init__(self, handler, ca=None):
        super().__init__(("127.0.0.1", 0), handler)
        if ca:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            ca.issue_cert("127.0.0.1").configure_cert(context)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Provider(LoopbackServer):
    request_queue_size = 1024

    def __init__(self, ca=None):
        super().__init__(_Handler, ca)
        self.calls = []
        self.connections = set()
        self.url = f"{'https' if ca else 'http'}://127.0.0.1:{self.server_address[1]}"
        self._scripts = {}
        self._lock = threading.Lock()

    def __exit__(self, *_):
        super().__exit__()
        self.close_connections()

    def table(self, format, **settings):
        """The [providers.NAME] table that points here."""
        suffix = "/v1" if format in ("openai", "responses") else ""
        return {"format": format, "base_url": self.url + suffix, **settings}

    def script(self, model, *replies):
        self._scripts[model] = list(replies)

    def wait_for_call(self, number=1):
        wait_for(lambda: len(self.calls) >= number, f"call {number} to the provider")
        return self.calls[number - 1]

    def close_connections(self):
        """Closes every open connection, as a provider does with idle ones."""
        for connection in self.connections.copy():
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)  # below TLS, which its own thread is using

    def reply_to(self, call):
        with self._lock:
            self.calls.append(call)
            replies = self._scripts.get(call.model, [answering(answers.TEXT)])
            reply = replies.pop(0) if len(replies) > 1 else replies[0]
        return reply(call) if callable(reply) else reply


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        with suppress(OSError):  # the peer left between calls, or refused the certificate
            super().handle()
        self.server.connections.discard(self.connection)

    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if len(body) < int(self.headers["content-length"]):
            raise ConnectionAbortedError  # the call was cancelled while it was being sent
        call = Call(self.path, self.headers, body, self.client_address[1])
        reply = self.server.reply_to(call)
        self.close_connection = True
        try:
            self._play(reply)
        except OSError:
            call.hung_up_at = time.monotonic()

    def _play(self, reply):
        if not self._take(reply.before, self.wfile.write):
            return
        self._send_head(reply)
        packer = zlib.compressobj(wbits=31)

        def send(data):
            if data:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data) if reply.chunked else data)

        def write(data):
            send(packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH) if reply.gzip else data)

        self.close_connection = True
        if all(self._take(step, write) for step in reply.steps):
            if reply.gzip:
                send(packer.flush())
            if reply.chunked:
                self.wfile.write(b"0\r\n\r\n")
                self.close_connection = False

    def _send_head(self, reply):
        self.send_response(reply.status)
        framing = {"transfer-encoding": "chunked"} if reply.chunked else {"connection": "close"}
        for name, value in (reply.headers | framing | ({"content-encoding": "gzip"} if reply.gzip else {})).items():
            self.send_header(name, value)
        self.end_headers()

    def _take(self, step, write):
        """Returns whether the reply goes on."""
        if isinstance(step, bytes):
            write(step)
        elif step == RESET:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
        elif isinstance(step, threading.Event):
            while not step.is_set():
                self._watch_peer(0.005)
        elif step != DROP:
            end = time.monotonic() + step
            while (left := end - time.monotonic()) > 0:
                self._watch_peer(min(left, 1))
        return step not in (DROP, RESET)

    def _watch_peer(self, seconds):
        # A peer that waits for its reply has nothing to say, so a readable socket means that it left.
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        if poller.poll(seconds * 1000):
            raise ConnectionAbortedError
