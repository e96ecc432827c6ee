"""A body that has no frames of its own: audio, or plain text."""

import re
from collections.abc import Iterator

from sseproxy.framing.frame import Deframer, Frame, Piece, Shape, joined

_ERROR_OR_PAGE = re.compile(rb'\s*(\{\s*"(error|detail|message)"\s*:|<!doctype html|<html)', re.IGNORECASE)


class RawDeframer(Deframer):
    shape = Shape.BYTES
    _begun = False

    def feed(self, piece: Piece) -> Iterator[Frame]:
        data, is_first, self._begun = joined(piece), not self._begun, True
        if is_first and _ERROR_OR_PAGE.match(data):
            yield Frame(data, data, b"error")
        else:
            yield Frame(data, None, shape=Shape.BYTES)

    def flush(self) -> Iterator[Frame]:
        """Silence has an empty transcript, so no bytes at all are an answer too."""
        if not self._begun:
            yield Frame(b"", None, shape=Shape.BYTES)
