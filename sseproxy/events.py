"""A reply as neutral events. A failure is no event: it is raised, and the gate ends the stream."""

from typing import Literal

from msgspec import Struct

from sseproxy.jsontext import Json
from sseproxy.model import Part
from sseproxy.record import Tokens

Reason = Literal["stop", "length", "tools", "filtered"]


class Start(Struct, kw_only=True):
    id: str | None = None
    model: str | None = None
    tokens: Tokens | None = None


class BlockStart(Struct):
    part: Part  # its text follows in deltas


class Delta(Struct, gc=False):
    text: str


class BlockEnd(Struct):
    part: Part  # now whole


class Finish(Struct, kw_only=True):
    reason: Reason = "stop"
    refused: bool = False  # the reply holds a Refusal
    tokens: Tokens | None = None
    extra: Json | None = None  # as on a Part

    @property
    def plain_reason(self) -> Reason:
        """For formats that show a refusal as text, so that only the reason can tell it from an answer."""
        return "filtered" if self.refused and self.reason == "stop" else self.reason


Event = Start | BlockStart | Delta | BlockEnd


class Reply(Struct):
    start: Start
    parts: list[Part]
    finish: Finish
