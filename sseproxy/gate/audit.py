"""Checks the tool calls of a reply that passes through. The client gets the provider's bytes whatever is found."""

from contextlib import suppress

from sseproxy.core.errors import ApiError, bad_answer
from sseproxy.core.jsontext import Json
from sseproxy.formats.sequencer import MISSHAPEN, Sequencer
from sseproxy.framing.frame import Frame, Shape
from sseproxy.gate.plan import ReplyPlan


class CallAudit:
    """Reads from the first call on, so that a reply without one costs nothing."""

    def __init__(self, plan: ReplyPlan) -> None:
        self._sequencer = Sequencer("", same_format=False, object_arguments=False)
        self._decoder = plan.upstream.decoder(self._sequencer)
        self._room = plan.max_folded_bytes
        self._following = True

    def read(self, frame: Frame, data: Json) -> None:
        self._room -= len(frame.raw)
        self._following = self._following and self._room >= 0
        if self._following:
            try:
                (self._decoder.body if frame.shape is Shape.BODY else self._decoder.frame)(data)
            except (ApiError, *MISSHAPEN):  # a reply that cannot be rebuilt may still be sound
                self._following = False
            self._sequencer.take()

    def fault(self) -> str | None:
        """Once the reply is complete: what is wrong with its calls."""
        if self._following:
            with suppress(ApiError, *MISSHAPEN):
                self._decoder.end()
        if self._sequencer.repairs:
            return bad_answer("repeated a tool call's arguments, so that their pieces do not join").message
        return self._sequencer.broken_call
