"""While every worker is saturated, the master takes the new connections and refuses them.

A saturated worker would be too slow even at that: each system call sends its loop to the back of the queue for the
interpreter's lock. The master has a lock of its own, and nothing else to do.
"""

import selectors
import socket
from collections.abc import Sequence
from time import monotonic

from sseproxy.server.connection import Connection
from sseproxy.server.lobby import Lobby
from sseproxy.server.refusals import SATURATED, Refusals
from sseproxy.server.shares import Shares

TURN = 0.05  # seconds


class Overflow:
    def __init__(self, listeners: Sequence[socket.socket], shares: Shares, room: int) -> None:
        self._listeners, self._shares, self._room = listeners, shares, room
        self._poller = selectors.PollSelector()  # it has no descriptor that a new worker would inherit
        self._lobby, self._refusals = Lobby(self._poller, self._refuse), Refusals(SATURATED)

    def serve(self) -> bool:
        """One turn. Returns False at once if there is nothing to do."""
        self._refusals.report()
        end = monotonic() + TURN
        while self._shares.all_saturated() and monotonic() < end and any(map(self._accept, self._listeners)):
            pass
        if not (self._lobby or self._shares.all_saturated()):
            return False
        for key, _ in self._poller.select(max(end - monotonic(), 0)):
            key.data(key.fileobj)
        self._lobby.sweep()
        return True

    def leave_to_master(self) -> None:
        """In a new worker, whose copies of the sockets would keep them open."""
        self._lobby.close_by(0)
        self._lobby.sweep()

    def _accept(self, listener: socket.socket) -> bool:
        if len(self._lobby) > self._room:
            self._lobby.make_room()
        return self._lobby.accept(listener, None)

    def _refuse(self, conn: Connection) -> None:
        self._lobby.see_out(conn, self._refusals.response_to(conn.received))
