"""The seam for whatever follows a request without changing it: ledger, metrics, log, captures."""

from collections.abc import Callable, Iterable

from sseproxy.core.record import Record
from sseproxy.engine.outbound import Outbound
from sseproxy.framing.frame import Piece
from sseproxy.routing.router import Target
from sseproxy.upstream.reader import ResponseReader


class Observer:
    """Its methods are called on the request's thread, in this order."""

    def client_asked(self, body: bytes) -> None:
        pass

    def provider_asked(self, call: Outbound, reader: ResponseReader) -> None:
        pass

    def request_dropped(self) -> None:
        """The client has output and no other target will be asked, so the exchange has let go of the request."""

    def answered(self, ending: bytes, target: Target | None) -> None:
        """The answer is whole, and the client is about to get `ending`: a stream's last events, or a JSON body."""

    def settled(self) -> None:
        """The client has all that it will get. The provider's last bytes may still be awaited."""

    def finished(self, record: Record) -> None:
        """Called exactly once."""


class Tap(Observer):
    """An observer that also sees every byte, which costs time at each event."""

    def provider_said(self, piece: Piece) -> None:
        pass

    def client_told(self, data: bytes) -> None:
        pass


def taps_among(observers: Iterable[Observer]) -> list[Tap]:
    return [each for each in observers if isinstance(each, Tap)]


class OnRecord(Observer):
    def __init__(self, take: Callable[[Record], None]) -> None:
        self._take = take

    def finished(self, record: Record) -> None:
        self._take(record)
