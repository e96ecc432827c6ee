"""Editors that give a translated reply what the client asked for and the provider could not do itself."""

from enum import Enum, auto
from string import digits

from msgspec.structs import replace

from sseproxy.core.errors import bad_request
from sseproxy.core.events import BlockEnd, BlockStart, Delta, Editor, Event, Finish
from sseproxy.core.model import Call, Text, Thinking

MAX_STOPS = 64
MAX_STOP_LENGTH = 256

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


class Unsigned(Editor):
    """Removes signatures from the reply to a request that was given an added instruction.

    A signature covers that instruction, so the provider would refuse it in the client's next request.
    """

    def edit(self, event: Event) -> list[Event]:
        if isinstance(event, BlockStart | BlockEnd) and isinstance(event.part, Thinking):
            return [] if event.part.redacted else [type(event)(replace(event.part, signature=None))]
        return [event]


class FreshCallIds(Editor):
    """Keeps call ids unique in the whole history. Some servers number calls from the start in each reply."""

    def __init__(self, past: set[str]) -> None:
        self._taken = set(past)
        self._current = ""

    def edit(self, event: Event) -> list[Event]:
        if not (isinstance(event, BlockStart | BlockEnd) and isinstance(call := event.part, Call)):
            return [event]
        if isinstance(event, BlockStart):
            self._current = self._fresh(call.id)
            self._taken.add(self._current)
        return [type(event)(replace(call, id=self._current))]

    def _fresh(self, call_id: str) -> str:
        """Changes only the id's number, since Kimi needs the form `functions.NAME:N` back."""
        stem, number = call_id.rstrip(digits), len(self._taken)
        while call_id in self._taken:
            call_id, number = f"{stem}{number}", number + 1
        return call_id


def check_stops(sequences: list[str], field: str) -> None:
    if len(sequences) > MAX_STOPS or max(map(len, sequences)) > MAX_STOP_LENGTH:
        raise bad_request(field, f"may have {MAX_STOPS} sequences of {MAX_STOP_LENGTH} characters for this provider.")


class Stops(Editor):
    """Ends the answer at the first stop sequence, for a provider that cannot. Only text is searched."""

    def __init__(self, sequences: list[str]) -> None:
        self._sequences = sequences
        self._beginnings = {each[:length] for each in sequences for length in range(1, len(each))}
        self._longest = max(map(len, sequences))
        self._block: Text | None = None
        self._sent: list[str] = []
        self._held = ""  # it may be the beginning of a sequence
        self._found: str | None = None
        self._called = False

    def edit(self, event: Event) -> list[Event]:
        if self.stopped:
            return []
        if isinstance(event, Delta) and self._block:
            return self._searched(self._block, self._held + event.text)
        held, self._held = self._held, ""
        if isinstance(event, BlockStart):
            self._block = event.part if isinstance(event.part, Text) else None
            self._sent = []
            self._called |= isinstance(event.part, Call)
        return [Delta(held), event] if held else [event]

    def finish(self, finish: Finish) -> Finish:
        if not self.stopped:
            return finish
        if self._called:
            return replace(finish, reason="tools")
        return replace(finish, reason="stop", stop_sequence=self._found)

    def _searched(self, block: Text, text: str) -> list[Event]:
        found = [(start + len(each), start, each) for each in self._sequences if (start := text.find(each)) >= 0]
        if not found:
            starts = range(max(len(text) - self._longest, 0), len(text))
            start = next((start for start in starts if text[start:] in self._beginnings), len(text))
            self._held = text[start:]
            return self._send(text[:start])
        _, start, self._found = min(found)  # the one that is complete first, however the text was cut into deltas
        self.stopped = True
        last, whole = self._send(text[:start]), "".join(self._sent)
        citations = tuple(each for each in block.citations if each.end <= len(whole))
        return [*last, BlockEnd(replace(block, text=whole, citations=citations))]

    def _send(self, text: str) -> list[Event]:
        self._sent.append(text)
        return [Delta(text)] if text else []


class _Place(Enum):
    BEFORE_TEXT = auto()
    START = auto()  # of the first text, which may still prove to open with the tag
    THOUGHT = auto()
    GAP = auto()  # white space after the thought
    ANSWER = auto()
    AFTER_TEXT = auto()


class ThinkTags(Editor):
    """Turns a leading <think>…</think> in the text into reasoning."""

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
        if words.startswith(THINK_OPEN):
            self._place, self._pieces = _Place.THOUGHT, []
            return [BlockStart(Thinking(issuer=self._issuer)), *self._thought(words.removeprefix(THINK_OPEN))]
        if not THINK_OPEN.startswith(words):
            return self._answer(text)
        self._pieces.append(text.removesuffix(words))
        self._held = words
        return []

    def _thought(self, text: str) -> list[Event]:
        thought, closed, rest = text.partition(THINK_CLOSE)
        if closed:
            return [*self._write(thought), self._end_thought(), *self._read(rest)]
        if (start := text.rfind("<")) >= 0 and THINK_CLOSE.startswith(text[start:]):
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
