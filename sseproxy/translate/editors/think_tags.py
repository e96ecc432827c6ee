"""Reasoning that a server leaves in the text, as a leading <think>…</think>."""

from enum import Enum, auto

from msgspec.structs import replace

from sseproxy.core.events import BlockEnd, BlockStart, Delta, Editor, Event
from sseproxy.core.model import Text, Thinking

OPEN, CLOSE = "<think>", "</think>"


class _Place(Enum):
    BEFORE_TEXT = auto()
    START = auto()  # of the first text, which may still prove to open with the tag
    THOUGHT = auto()
    GAP = auto()  # white space after the thought
    ANSWER = auto()
    AFTER_TEXT = auto()


class ThinkTags(Editor):
    def __init__(self, issuer: str) -> None:
        self._issuer = issuer
        self._place = _Place.BEFORE_TEXT
        self._text = Text()
        self._held = ""  # it may be the beginning of a tag
        self._pieces: list[str] = []  # of the block that is being written

    def edit(self, event: Event) -> list[Event]:
        if self._place is _Place.BEFORE_TEXT and isinstance(event, BlockStart) and isinstance(event.part, Text):
            self._place, self._text = _Place.START, event.part
            return []
        if self._place in (_Place.BEFORE_TEXT, _Place.AFTER_TEXT):
            return [event]
        if isinstance(event, Delta):
            text, self._held = self._held + event.text, ""
            return self._read(text)
        events = self._end_text()
        self._place = _Place.AFTER_TEXT
        return events

    def _read(self, text: str) -> list[Event]:
        if self._place is _Place.START:
            return self._start(text)
        if self._place is _Place.THOUGHT:
            return self._thought(text)
        if self._place is _Place.GAP:
            return self._answer(text.lstrip()) if text.strip() else []
        return self._write(text)

    def _start(self, text: str) -> list[Event]:
        words = text.lstrip()
        if words.startswith(OPEN):
            self._place, self._pieces = _Place.THOUGHT, []
            return [BlockStart(Thinking(issuer=self._issuer)), *self._thought(words.removeprefix(OPEN))]
        if not OPEN.startswith(words):
            return self._answer(text)
        self._pieces.append(text.removesuffix(words))
        self._held = words
        return []

    def _thought(self, text: str) -> list[Event]:
        thought, closed, rest = text.partition(CLOSE)
        if closed:
            return [*self._write(thought), self._end_thought(), *self._read(rest)]
        if (start := text.rfind("<")) >= 0 and CLOSE.startswith(text[start:]):
            text, self._held = text[:start], text[start:]
        return self._write(text)

    def _end_thought(self) -> Event:
        thought = Thinking(text="".join(self._pieces), issuer=self._issuer)
        self._place, self._pieces = _Place.GAP, []
        return BlockEnd(thought)

    def _answer(self, text: str) -> list[Event]:
        text = "".join(self._pieces) + text
        self._place, self._pieces = _Place.ANSWER, []
        return [BlockStart(replace(self._text, text="")), *self._write(text)]

    def _end_text(self) -> list[Event]:
        if self._place is _Place.THOUGHT:  # the answer was cut, or a call follows at once
            return [*self._write(self._held), self._end_thought()]
        if self._place is _Place.GAP:
            return []
        last = self._answer(self._held) if self._place is _Place.START else []
        return [*last, BlockEnd(replace(self._text, text="".join(self._pieces)))]

    def _write(self, text: str) -> list[Event]:
        self._pieces.append(text)
        return [Delta(text)] if text else []
