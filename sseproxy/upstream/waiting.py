"""Waits for the provider's socket while watching the client's."""

import select
import socket

_READ, _WRITE = getattr(select, "POLLIN", 1), getattr(select, "POLLOUT", 4)
_PEER_CLOSED = getattr(select, "POLLRDHUP", None)  # Linux


class ClientLeft(Exception):
    pass


class Waiter:
    """`client` is None where the WSGI server does not expose its socket."""

    def __init__(self, client: socket.socket | None = None) -> None:
        self.client: socket.socket | None = None
        self._poll = select.poll() if hasattr(select, "poll") else _SelectPoll()
        self._client_fd = self._provider_fd = -1
        self.attach(client)

    def attach(self, client: socket.socket | None) -> None:
        if client and not self.client:
            self.client, self._client_fd = client, client.fileno()
            self._poll.register(self._client_fd, _PEER_CLOSED or _READ)

    def watch(self, provider: socket.socket | None, writing: bool = False) -> None:
        if self._provider_fd >= 0:
            self._poll.unregister(self._provider_fd)
        self._provider_fd = provider.fileno() if provider else -1
        if provider:
            self._poll.register(self._provider_fd, _READ | _WRITE * writing)

    def wait(self, timeout: float) -> bool:
        """Whether the provider's socket is ready."""
        ready = False
        for fd, _ in self._poll.poll(timeout * 1000 if timeout > 0 else 0):
            if fd != self._client_fd:
                ready = True
            elif _PEER_CLOSED or not self._client_spoke():
                raise ClientLeft
            else:
                self._poll.unregister(fd)  # its next request is waiting, and would wake us for ever
        return ready

    def _client_spoke(self) -> bool:
        try:
            return bool(self.client and socket.socket.recv(self.client, 1, socket.MSG_PEEK))
        except OSError:
            return False


class _SelectPoll:
    """As much of `select.poll` as the waiter needs, for Windows."""

    def __init__(self) -> None:
        self._masks: dict[int, int] = {}

    def register(self, fd: int, mask: int) -> None:
        self._masks[fd] = mask

    def unregister(self, fd: int) -> None:
        del self._masks[fd]

    def poll(self, milliseconds: float) -> list[tuple[int, int]]:
        writing = [fd for fd, mask in self._masks.items() if mask & _WRITE]
        ready = select.select(list(self._masks), writing, [], milliseconds / 1000) if self._masks else ()
        return [(fd, 0) for fds in ready for fd in fds]
