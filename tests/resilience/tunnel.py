"""An HTTP proxy on loopback. It reaches the one provider that it is given, whatever it is asked for."""

import select
import socket
import socketserver
import ssl
import threading
from contextlib import suppress
from http.client import parse_headers


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, provider, *, status=200, ca=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.provider, self.status = provider, status
        self.requests = []  # the request line and headers that began each connection
        self.address = f"127.0.0.1:{self.server_address[1]}"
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
