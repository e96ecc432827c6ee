"""A body is read without blocking, wherever its bytes stop."""

import socket
from contextlib import contextmanager
from http.client import HTTPException

import pytest

from sseproxy.upstream.sockets import MAX_FRAMING, READ_SIZE, SocketResponse

CHUNKED = b"transfer-encoding: chunked"
TEXT = b"one" + b"x" * 26


@contextmanager
def replying(header, first=b""):
    ours, provider = socket.socketpair()
    with ours, provider, SocketResponse(ours) as response:
        provider.sendall(b"HTTP/1.1 200 OK\r\n%b\r\n\r\n%b" % (header, first))
        response.read_head(None)
        yield provider, response


def arrived(response):
    """The body so far, and whether it has ended."""
    body = b""
    while response.is_readable(0):
        if not (data := response.read1(READ_SIZE)):
            return body, True
        body += data
    return body, False


@pytest.mark.parametrize(
    ("header", "wire"),
    [
        (CHUNKED, b"3\r\none\r\n01a;name=value\r\n%b\r\n0\r\ntrailer: 1\r\n\r\n" % TEXT[3:]),
        (b"content-length: 29", TEXT),
    ],
)
def test_a_body_may_stop_at_any_two_bytes_and_ends_only_with_its_last(header, wire):
    for first in range(len(wire)):
        for second in range(first, len(wire)):
            with replying(header, wire[:first]) as (provider, response):
                seen = [arrived(response)]
                for part in (wire[first:second], wire[second:]):
                    provider.sendall(part)
                    seen.append(arrived(response))
            assert b"".join(body for body, _ in seen) == TEXT
            assert [has_ended for _, has_ended in seen] == [False, False, True]


@pytest.mark.parametrize(
    "rest", [b"", b"\r", b"\r\n", b"\r\n5", b"\r\n5\r\n", b"\r\nzz\r\n", b"\r\n%b\r\n" % (b"f" * 40)]
)
def test_a_cut_is_an_error_after_what_came_before_it_and_the_connection_is_not_pooled(rest):
    with replying(CHUNKED, b"3\r\none" + rest) as (provider, response):
        provider.close()
        assert response.is_readable(1) and response.read1(READ_SIZE) == b"one" and not response.isclosed()
        with pytest.raises(HTTPException):
            arrived(response)


def test_trailers_without_end_are_refused():
    with replying(CHUNKED, b"0\r\n" + b"a: b\r\n" * (MAX_FRAMING // 5)) as (_, response), pytest.raises(HTTPException):
        arrived(response)
