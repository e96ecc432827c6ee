"""The parser of providers' HTTP responses."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sseproxy.upstream.http1 import ResponseParser

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
pieces = st.lists(st.binary(min_size=1, max_size=40) | st.sampled_from([b"\r\n", b"0\r\n\r\n", b"1\r\nx"]), max_size=6)
sizes = st.sampled_from([b"%x", b"%X", b"%04x", b"%x;name=value"])


def parse(*reads):
    parser = ResponseParser()
    return b"".join(parser.feed(read) for read in reads if read), parser


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(pieces, sizes, st.sampled_from([b"", b"Trailer: 1\r\n"]), st.data())
def test_chunks_give_the_body_however_they_are_read_or_cut(pieces, size, trailer, data):
    writes = [CHUNKED, *(size % len(piece) + b"\r\n%b\r\n" % piece for piece in pieces), b"0\r\n%b\r\n" % trailer]
    sent, whole = b"".join(writes), b"".join(pieces)
    body, parser = parse(*writes)
    assert (body, parser.done, parser.reusable) == (whole, True, True)

    cut = data.draw(st.just(len(sent)) | st.integers(0, len(sent)))
    places = sorted(data.draw(st.lists(st.integers(0, cut))))
    body, parser = parse(*(sent[start:end] for start, end in pairwise([0, *places, cut])))
    assert body == parse(sent[:cut])[0]
    assert whole.startswith(body)
    assert (parser.done, parser.garbled) == (cut == len(sent), False)


def test_a_cut_inside_a_chunk_keeps_what_came():
    assert parse(CHUNKED + b"ff\r\ndata: 1\n\ndata")[0] == b"data: 1\n\ndata"


def test_a_length_ends_the_body():
    body, parser = parse(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 404 No\r\nContent-Length: 3\r\n\r\na", b"bc")
    assert (parser.status, body, parser.done, parser.reusable) == (404, b"abc", True, True)


@pytest.mark.parametrize(
    "sent",
    [
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\nab",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nConnection: close\r\n\r\na",
        b"HTTP/1.0 200 OK\r\nContent-Length: 1\r\n\r\na",
        CHUNKED + b"1\r\na\r\n0\r\n\r\nmore",
    ],
)
def test_a_connection_in_doubt_is_not_used_again(sent):
    body, parser = parse(sent)
    assert (body, parser.done, parser.reusable) == (b"a", True, False)


@pytest.mark.parametrize("sent", [b"SSH-2.0\r\n", b"HTTP/1.1 200 OK\r\n" + b"x" * 70000, CHUNKED + b"zz\r\nab\r\n"])
def test_what_is_not_http_is_noticed(sent):
    assert parse(sent)[1].garbled
