"""The demo's provider. It gives one scripted answer, with the fault that the model's name asks for."""

import json

from werkzeug import Request, Response

from sseproxy.core.jsontext import Json
from sseproxy.formats.interfaces import Format
from sseproxy.testing import FakeProvider, Turn

PIECES = ("This answer", " is scripted.")
DONE = b"data: [DONE]\n\n"

FAULTS = {
    "missing-done": "leaves out the closing [DONE] or message_stop",
    "extra-done": "adds a [DONE], whatever the format and even to JSON",
    "cut": "stops in the middle of the answer",
    "cut-once": "stops in the middle too, but gives the rest when the gateway asks",
    "empty": "says nothing and calls that an answer, so the gateway asks a fallback",
}

_TERMINATORS = (b"data: [DONE]", b"event: message_stop")  # the other formats end on a frame of the answer itself


class FaultyProvider(FakeProvider):
    def _turn_for(self, body: Json) -> Turn:
        model = body.get("model")
        is_first_try = body.get("stream") is True and PIECES[0] not in json.dumps(body)
        if model == "cut" or (model == "cut-once" and is_first_try):
            return Turn(PIECES[:1], is_cut=True)
        return Turn() if model == "empty" else Turn(PIECES)

    def _new_id(self) -> str:
        """The demo asks twice, and shows each difference as the gateway's work."""
        return "scripted"

    def _answer(self, request: Request, format: Format, body: Json) -> Response:
        response = super()._answer(request, format, body)
        if body.get("model") == "missing-done":
            response.data = _without_terminator(response.data)
        elif body.get("model") == "extra-done":
            gap = b"" if body.get("stream") is True else b"\n\n"
            response.data += gap + DONE  # in one write, or the gateway may have closed before it comes
            response.content_type = "text/event-stream"
        return response


def _without_terminator(answer: bytes) -> bytes:
    before, gap, last = answer.rstrip().rpartition(b"\n\n")
    return before + gap if last.startswith(_TERMINATORS) else answer
