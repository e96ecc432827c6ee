"""The client's side of an answer. It outlives attempts, and it alone writes an ending.

`HeldStream` and `LiveStream` keep enough of the answer for a further attempt to take over after a cut.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from sseproxy.core.errors import ApiError
from sseproxy.core.jsontext import Json, as_object
from sseproxy.formats.interfaces import Classifier, ClientRequest, Format, Writer
from sseproxy.formats.splicing import Splicer
from sseproxy.framing import sse
from sseproxy.framing.bodies import ArrayDeframer
from sseproxy.framing.frame import Frame


class ClientStream:
    """Buffers the client's bytes, and releases them when the client may have them. It serves JSON bodies too."""

    may_resume = False  # a further attempt could take over after output

    def __init__(self, client: Format, asked: ClientRequest) -> None:
        self.client, self.asked = client, asked
        self.writer = self._new_writer()
        self.begun = False  # the client has bytes of an answer, if only its opening
        self.has_output = False  # the client has output, so no other answer can take this one's place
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
        """Takes bytes that hold no output. They wait for some, so that another target can take over."""
        if self.begun:
            self._release(data)
        else:
            self._held += data

    def output(self, data: bytes) -> None:
        if data or self._held:
            self._release(data)
        self.has_output = self.begun

    def finish(self, data: bytes) -> None:
        """Takes output that says why the answer stopped."""
        self.output(data)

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
        """Returns the released bytes, as one write."""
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


class HeldStream(ClientStream):
    """Gives out nothing but keep-alives until an attempt is whole. Past `limit` it is an ordinary stream."""

    def __init__(self, client: Format, asked: ClientRequest, limit: int) -> None:
        super().__init__(client, asked)
        self.may_resume = True
        self._limit = limit

    def output(self, data: bytes) -> None:
        self.may_resume = self.may_resume and len(self._held) + len(data) <= self._limit
        if self.may_resume:
            self._held += data
            self.has_output = True
        else:
            super().output(data)

    def opening(self, data: bytes) -> None:
        if self.has_output:
            self.output(data)
        else:
            super().opening(data)

    def keepalive(self, final: bool) -> bytes:
        return super().keepalive(final=False)


class LiveStream(ClientStream):
    """Gives out text as it comes and keeps a copy. From a tool call or a stop reason on, it holds all until the end."""

    def __init__(self, client: Format, asked: ClientRequest, limit: int) -> None:
        super().__init__(client, asked)
        self.may_resume = True
        self._limit = limit
        self._sent = bytearray()
        self._splicer: Splicer | None = None
        self._splices = 0
        self._classifier: Classifier | None = None
        self._spliced_writer = self.writer  # gives spliced events the client's framing

    def said(self) -> Splicer:
        """Returns a splicer that has read all that was sent. Only an answer that was cut pays for this."""
        assert self.client.splicer
        splicer = self.client.splicer()
        for _, data in self._sent_events():
            splicer.read(data)
        return splicer

    def new_attempt(self, classifier: Classifier | None) -> None:
        super().new_attempt(classifier)
        self._classifier = classifier
        if self.begun:
            self._splicer, self._spliced_writer = self.said(), self._replayed_writer()
            self._splices += 1  # so that the ids which this writer makes up differ from earlier ones
            asked = replace(self.asked, id=f"{self.asked.id}r{self._splices}", array=False)
            self.writer = self.client.writer(self.client.wire, asked)

    def opening(self, data: bytes) -> None:
        """Holds these bytes even in mid-answer, so that a cut leaves the client no empty block."""
        self._held += self._spliced(data)
        if len(self._held) > self._limit or (self.begun and not self.may_resume):
            self._release(b"")

    def output(self, data: bytes) -> None:
        self._add(data, holds=bool(self._classifier and self._classifier.calling))

    def finish(self, data: bytes) -> None:
        """Holds the stop reason, since the answer may yet prove flawed, and nothing can follow that reason."""
        self._add(data, holds=True)

    def _add(self, data: bytes, holds: bool) -> None:
        if self._splicer:
            data = self._spliced(data)
        if len(self._sent) + len(self._held) + len(data) > self._limit:
            self.may_resume, self._sent = False, bytearray()
        if self.may_resume and holds:
            self._held += data
        elif data or self._held:
            self._release(data)
        self.has_output = True

    def end(self, ending: bytes) -> None:
        if self._splicer:
            ending = self._spliced(ending) + self._spliced_writer.terminator(None)
        super().end(ending)

    def keepalive(self, final: bool) -> bytes:
        if final and not self.has_output:
            self._release(b"")
        writer_is_ahead = self._splicer or self._held
        keepalive = self._seen_writer().keepalive()
        if self.may_resume and self.begun and not writer_is_ahead:
            self._sent += keepalive  # it may have used up a sequence number
        return self.take() + keepalive

    def _release(self, data: bytes) -> None:
        if self.may_resume:
            self._sent += self._held
            self._sent += data
        super()._release(data)

    def _seen_writer(self) -> Writer:
        if self.may_resume and (self._splicer or self._held):
            return self._replayed_writer()
        return self._spliced_writer if self._splicer else super()._seen_writer()

    def _replayed_writer(self) -> Writer:
        """Returns a writer in the state that the client has seen. The attempt's may be ahead."""
        writer = self._new_writer()
        for frame, data in self._sent_events():
            writer.forward(frame, data)
        return writer

    def _spliced(self, written: bytes) -> bytes:
        if not (splicer := self._splicer):
            return written
        spliced = []
        for _, data in _events(sse.EventDeframer(len(written)).feed(written)):
            for event in splicer.splice(data):
                raw = sse.write(event, splicer.event_name(event))
                spliced.append(self._spliced_writer.forward(Frame(raw, raw), event))
        return b"".join(spliced)

    def _sent_events(self) -> Iterator[tuple[Frame, Json]]:
        deframer = ArrayDeframer if self.asked.array else sse.EventDeframer
        return _events(deframer(len(self._sent)).feed(bytes(self._sent)))


def _events(frames: Iterator[Frame]) -> Iterator[tuple[Frame, Json]]:
    return ((frame, data) for frame in frames if frame.data and (data := as_object(frame.data)) is not None)
