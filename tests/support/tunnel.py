"""An HTTP proxy on loopback. It reaches the one provider that it is given, whatever it is asked for."""

import select
import socket
import socketserver
from contextlib import suppress
from http.client import parse_headers

from tests.support.provider import LoopbackServer


class Proxy(LoopbackServer):
    def __init__(self, provider, *, status=200, ca=None):
        super().__init__(_Handler, ca)
        self.provider, self.status = provider, status
        self.requests = []  # the request line and headers that began each connection
        self.address = f"127.0.0.1:{self.server_address[1]}"


class _Handler(socketserver.StreamRequestHandler):
    rbufsize = 0  # what follows the head belongs to the provider

    def handle(self):
        with suppress(OSError):
            line, headers = self.rfile.readline().decode(), parse_headers(self.rfile)
            self.server.requests.append((line.rpartition(" ")[0], headers))
            if line.startswith("CONNECT"):
                self.wfile.write(b"HTTP/1.1 %d Scripted\r\n\r\n" % self.server.status)
            with socket.create_connection(self.server.provider.server_address) as provider:
                if not line.startswith("CONNECT"):
                    provider.sendall("".join([line, *(f"{n}: {v}\r\n" for n, v in headers.items()), "\r\n"]).encode())
                self._relay({self.connection: provider, provider: self.connection})

    def _relay(self, peers):
        while True:
            for source in select.select(list(peers), [], [])[0]:
                if not (data := source.recv(1 << 16)):
                    return
                peers[source].sendall(data)
