"""A body that has no frames of its own: audio, or plain text."""

from collections.abc import Iterator

from sseproxy.core.jsontext import as_object
from sseproxy.framing.frame import Deframer, Frame, Piece, Shape, joined


class RawDeframer(Deframer):
    shape = Shape.BYTES
    _begun = False

    def feed(self, piece: Piece) -> Iterator[Frame]:
        data, is_first, self._begun = joined(piece), not self._begun, True
        if is_first and data.startswith(b"{") and (as_object(data) or {}).get("error"):
            yield Frame(data, data, b"error")
        else:
            yield Frame(data, None, shape=Shape.BYTES)

    def flush(self) -> Iterator[Frame]:
        """Silence has an empty transcript, so no bytes at all are an answer too."""
        if not self._begun:
            yield Frame(b"", None, shape=Shape.BYTES)
