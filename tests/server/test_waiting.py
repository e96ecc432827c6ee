"""Connections that wait without a thread."""

import random
import selectors
import socket
import sys
from contextlib import ExitStack

import pytest

from sseproxy.server import waiting
from sseproxy.server.waiting import (
    HEAD_SECONDS,
    IDLE_SECONDS,
    MAX_HEAD_BYTES,
    MIN_ANONYMOUS,
    UPLOAD_SECONDS,
    Connection,
    WaitingConnections,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="gunicorn needs POSIX")

HEAD = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"


class Rig(ExitStack):
    def __init__(self):
        super().__init__()
        self.poller, self.heads, self.now = self.enter_context(selectors.DefaultSelector()), [], 1000.0
        self.waiting = WaitingConnections(self.poller, lambda conn: self.heads.append(conn.received))

    def client(self, **state):
        ours, theirs = map(self.enter_context, socket.socketpair())
        self.waiting.keep_alive(Connection(ours, None, None, **state))
        theirs.setblocking(False)
        return theirs

    def send(self, client, data, after=0):
        self.now += after
        client.sendall(data)
        while ready := self.poller.select(0):
            for key, _ in ready:
                key.data(key.fileobj)
        self.waiting.sweep()


@pytest.fixture
def rig(monkeypatch):
    with Rig() as rig:
        monkeypatch.setattr(waiting, "monotonic", lambda: rig.now)
        yield rig


def is_closed(client):
    try:
        return not client.recv(1)
    except BlockingIOError:
        return False


def test_a_head_is_handed_over_as_its_last_byte_arrives_however_it_is_split(rig):
    for seed in range(50):
        choose, client = random.Random(seed), rig.client(to_discard=seed)
        rest = b"\r\n" * (seed // 2) + b"x" * (seed % 2) + HEAD
        while rest:
            assert len(rig.heads) == seed
            size = choose.randint(1, 6)
            rig.send(client, rest[:size])
            rest = rest[size:]
    assert rig.heads == [HEAD] * 50 and not rig.waiting


def test_a_request_that_came_with_the_last_one_needs_no_further_byte(rig):
    rig.client(received=b"abc" + HEAD, to_discard=3)
    assert rig.heads == [HEAD]


@pytest.mark.parametrize(("state", "seconds"), [({}, HEAD_SECONDS), ({"to_discard": 1000}, UPLOAD_SECONDS)])
def test_dripping_does_not_put_off_the_deadline(rig, state, seconds):
    client = rig.client(**state)
    rig.send(client, b"G")
    for _ in range(int(seconds)):
        assert not is_closed(client)
        rig.send(client, b"E", after=1)
    assert is_closed(client) and not rig.waiting


def test_an_idle_connection_is_kept_longer_than_a_begun_head(rig):
    client = rig.client()
    rig.send(client, b"", after=IDLE_SECONDS - 1)
    assert not is_closed(client)
    rig.send(client, b"", after=1)
    assert is_closed(client)


def test_a_head_may_be_64_kib_and_a_longer_one_gets_a_431(rig):
    fits, too_long = rig.client(), rig.client()
    rig.send(fits, HEAD.rjust(MAX_HEAD_BYTES, b"x") + b"body")
    rig.send(too_long, HEAD.rjust(MAX_HEAD_BYTES + 1, b"x"))
    assert len(rig.heads) == 1 and too_long.recv(1000).startswith(b"HTTP/1.1 431 ")


def test_the_oldest_with_no_key_gives_way_first_but_newcomers_have_their_chance(rig):
    known, strangers = rig.client(authenticated=True), [rig.client() for _ in range(MIN_ANONYMOUS + 1)]
    rig.waiting.evict_one()
    assert [each for each in (known, *strangers) if is_closed(each)] == [strangers[0]]
    rig.waiting.evict_one()
    assert [each for each in (known, *strangers) if is_closed(each)] == [known, strangers[0]]
