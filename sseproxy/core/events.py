"""A reply as neutral events. A failure is no event: it is raised, and the gate ends the stream."""

from abc import ABC, abstractmethod
from typing import Literal

from msgspec import Struct

from sseproxy.core.jsontext import Json
from sseproxy.core.model import Part
from sseproxy.core.record import Tokens

Reason = Literal["stop", "length", "tools", "filtered"]


class Start(Struct, kw_only=True, frozen=True):
    id: str | None = None
    model: str | None = None
    tokens: Tokens | None = None


class BlockStart(Struct, frozen=True):
    part: Part  # its text follows in deltas


class Delta(Struct, frozen=True, gc=False):
    text: str


class BlockEnd(Struct, frozen=True):
    part: Part  # now whole


class Finish(Struct, kw_only=True):
    reason: Reason = "stop"
    refused: bool = False  # the reply holds a Refusal
    stop_sequence: str | None = None  # the client's stop sequence that ended the text
    tokens: Tokens | None = None
    extra: Json | None = None  # as on a Part

    @property
    def plain_reason(self) -> Reason:
        """The reason for a format that shows a refusal as text, where nothing else marks it."""
        return "filtered" if self.refused and self.reason == "stop" else self.reason


Event = Start | BlockStart | Delta | BlockEnd


class Editor(ABC):
    """Changes one reply's events on their way to the client. It returns new events and never mutates one."""

    stopped = False  # the editor has ended the answer early, as at a stop sequence
    repair: str | None = None  # what it has mended, by its name in gate/table.py
    is_cut_short = False  # set before `flush`: the reply ended at a limit or a filter

    @abstractmethod
    def edit(self, event: Event) -> list[Event]: ...

    def flush(self) -> list[Event]:
        """Returns the events that are still held back when the reply is complete."""
        return []

    def finish(self, finish: Finish) -> Finish:
        return finish


class Reply(Struct):
    start: Start
    parts: list[Part]
    finish: Finish
