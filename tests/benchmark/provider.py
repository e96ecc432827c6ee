"""A provider of every format that costs little CPU: one thread, raw sockets and answers encoded once.

python -m tests.benchmark.provider PORT TLS_PORT PEM_FILE
"""

import gc
import heapq
import re
import selectors
import socket
import ssl
import sys
import time
from functools import lru_cache
from itertools import count

from tests.benchmark.call import unchunk
from tests.benchmark.script import BLANK, MARK, Script, stamp
from tests.support import answers

PATHS = {b"/chat/completions": "openai", b"/responses": "responses", b"/messages": "anthropic", b"/models/": "gemini"}
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def reply(head, body):
    """Yields each write, or a time to wait for."""
    format = next((format for path, format in PATHS.items() if path in head), None)
    script = Script.found_in(body)
    if not format or not script or body.count(MARK.encode()) != script.marks:
        yield json_response("400 Bad Request", answers.error_body("openai", 400, "The request did not arrive whole"))
    elif script.must_stream or b":streamGenerateContent" in head or re.search(rb'"stream":\s*true', body):
        due = time.monotonic()
        for number, write in enumerate(stream_writes(format, script, b"include_usage" in body)):
            if number and script.gap:
                yield due + number * script.gap
            yield write.replace(BLANK.encode(), stamp(), 1) if script.stamped else write
    else:
        yield json_write(format, script)


def json_response(status, body):
    return f"HTTP/1.1 {status}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body


@lru_cache(8)
def json_write(format, script):
    return json_response("200 OK", answers.body(format, script.answer))


@lru_cache(8)
def stream_writes(format, script, usage):
    """Each frame is an HTTP chunk of its own, as providers send them."""
    opening, output, finish, terminator = (
        [b"%x\r\n%b\r\n" % (len(frame), frame) for frame in frames]
        for frames in answers.stream(format, script.answer, usage=usage)
    )
    writes = [*output[: script.events], b"".join([*output[script.events :], *finish, *terminator, b"0\r\n\r\n"])]
    writes[0] = b"".join([STREAM_HEAD, *opening, writes[0]])
    return writes if script.gap or script.stamped else [b"".join(writes)]


class Connection:
    def __init__(self, server, sock):
        self._server, self._sock = server, sock
        self._received, self._unsent = bytearray(), b""
        self._reply, self._blocked = iter(()), False

    def ready(self, events):
        if events & selectors.EVENT_WRITE:
            return self.write()
        try:
            data = self._sock.recv(1 << 18)  # the first ones do the TLS handshake
        except NOT_YET:
            return None
        except OSError:
            data = b""
        if not data:
            return self._close()
        self._received += data
        if request := self._take_request():
            self._reply = reply(*request)
            self.write()
        return None

    def write(self):
        try:
            while step := self._unsent or next(self._reply, None):
                if isinstance(step, float):
                    self._server.wake(step, self)
                    break
                self._unsent = memoryview(step)
                self._unsent = self._unsent[self._sock.send(self._unsent) :]
        except NOT_YET:
            pass
        except OSError:
            return self._close()
        if self._blocked != bool(self._unsent):
            self._blocked = not self._blocked
            events = selectors.EVENT_WRITE if self._blocked else selectors.EVENT_READ
            self._server.selector.modify(self._sock, events, self.ready)
        return None

    def _take_request(self):
        start = self._received.find(b"\r\n\r\n") + 4
        head = bytes(self._received[:start])
        if not head.endswith(b"\r\n\r\n"):
            return None
        length = re.search(rb"(?i)\ncontent-length: *(\d+)", head)
        if length and len(self._received) < start + int(length[1]):
            return None
        if re.search(rb"(?i)\ntransfer-encoding: *chunked", head):
            body = unchunk(self._received[start:]).body if self._received.endswith(b"\r\n0\r\n\r\n") else None
        else:
            body = self._received[start:]
        if body is None:
            return None
        self._received = bytearray()
        return head, body

    def _close(self):
        self._server.selector.unregister(self._sock)
        self._sock.close()
        self._reply, self._unsent, self._blocked = iter(()), b"", False


class Server:
    def __init__(self):
        self.selector = selectors.DefaultSelector()
        self._timers, self._order = [], count()

    def listen(self, port, tls=None):
        listener = socket.create_server(("127.0.0.1", port), backlog=4096)

        def accept(_):
            sock, _ = listener.accept()
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setblocking(False)
            if tls:
                sock = tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
            self.selector.register(sock, selectors.EVENT_READ, Connection(self, sock).ready)

        self.selector.register(listener, selectors.EVENT_READ, accept)
        return listener.getsockname()[1]

    def wake(self, due, connection):
        heapq.heappush(self._timers, (due, next(self._order), connection))

    def run(self):
        while True:
            for key, events in self.selector.select(self._timers[0][0] - time.monotonic() if self._timers else None):
                key.data(events)
            now = time.monotonic()
            while self._timers and self._timers[0][0] <= now:
                heapq.heappop(self._timers)[2].write()


def main(port, tls_port, pem_file):
    gc.freeze()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(pem_file)
    server = Server()
    server.listen(int(tls_port), tls)
    print(f"http://127.0.0.1:{server.listen(int(port))}")
    server.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
