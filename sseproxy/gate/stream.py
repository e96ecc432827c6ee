"""The client's side of an answer. It outlives attempts, and it alone writes an ending."""

from sseproxy.core.errors import ApiError
from sseproxy.formats.interfaces import Classifier, ClientRequest, Format, Writer


class ClientStream:
    """Takes the bytes that the client is to get, and gives them out when it may have them. A JSON body is one too."""

    may_resume = False  # a further attempt could take over after output

    def __init__(self, client: Format, asked: ClientRequest) -> None:
        self.client, self.asked = client, asked
        self.writer = self._new_writer()
        self.begun = False  # the client has bytes of an answer, if only its opening
        self.has_output = False  # it has more than that, so no other answer can take this one's place
        self.ending: bytes | None = None  # the last write of a whole answer
        self._held = bytearray()
        self._due: list[bytes] = []

    @property
    def held_bytes(self) -> int:
        return len(self._held)

    def new_attempt(self, classifier: Classifier | None) -> None:
        """Forget what an earlier attempt wrote and the client has not seen."""
        self._held.clear()
        if not self.begun:
            self.writer = self._new_writer()

    def opening(self, data: bytes) -> None:
        """Bytes that say nothing. They wait for output, so that another target can still take over."""
        if self.begun:
            self._release(data)
        else:
            self._held += data

    def output(self, data: bytes) -> None:
        if data or self._held:
            self._release(data)
        self.has_output = self.begun

    def end(self, ending: bytes) -> None:
        self._release(ending)
        self.has_output = True
        self.ending = ending

    def fail(self, error: ApiError) -> list[bytes]:
        """The error ending, for a client that has a 200. Each item is one write."""
        if self.ending is not None:
            return [self.take()]
        return [each for each in (self.take(), *self._seen_writer().error_ending(error)) if each]

    def keepalive(self, final: bool) -> bytes:
        """`final` says that no other target could take over, so that the opening may go too."""
        if final:
            self._release(b"")
        return self.take() + self._seen_writer().keepalive()

    def take(self) -> bytes:
        """What is due, as one write."""
        due, self._due = b"".join(self._due), []
        return due

    def _release(self, data: bytes) -> None:
        if self._held:
            data, self._held = bytes(self._held) + data, bytearray()
        if data:
            self.begun = True
            self._due.append(data)

    def _seen_writer(self) -> Writer:
        """A writer's state counts only if the client has seen what it wrote."""
        return self.writer if self.begun else self._new_writer()

    def _new_writer(self) -> Writer:
        return self.client.writer(self.client.wire, self.asked)
