"""Puts a provider's fragments in the order that clients need."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Hashable, Iterable
from typing import Any

from msgspec import Struct

from sseproxy.core.errors import bad_answer
from sseproxy.core.events import BlockEnd, BlockStart, Delta, Event, Finish, Start
from sseproxy.core.jsontext import Json, as_object
from sseproxy.core.model import Call, Citation, Native, Part, Refusal, Search, Text, Thinking, WebSource
from sseproxy.formats.outcome import Flawed, Reasons, meaning, translated

_MARKS = re.compile(r'\\.?|["{}]', re.DOTALL)

MAX_NOTES = 100
MAX_SOURCES = 1000  # and citations

# What a frame of an unexpected shape raises in the code that reads it. From code that writes, these are our own bugs.
MISSHAPEN = (LookupError, TypeError, AttributeError, ValueError, RecursionError)


class Sequencer:
    """Providers interleave blocks, but clients get them one after another. The first in the queue streams live."""

    def __init__(self, call_prefix: str, *, same_format: bool, object_arguments: bool) -> None:
        self._events: list[Event] = []
        self.same_format = same_format
        self.finish = Finish()
        self.calls = 0
        self._call_prefix, self._object_arguments = call_prefix, object_arguments
        self.dropped: list[str] = []
        self.notes_media = True  # in the text, unless that has to be JSON
        self.repairs: list[str] = []
        self.stop_word = ""  # the provider's own reason, in lower case
        self.broken_call: Flawed | None = None  # what is wrong with a call in a reply that claims to be whole
        self.started = self._is_complete = False
        self._cited: list[tuple[WebSource, int, int | None, str]] = []  # for the text that ends next
        self._citations = 0
        self._sources: dict[str, WebSource | None] = {}  # by address; None once a `Search` has shown it
        self._queue: deque[_Block] = deque()
        self._by_key: dict[Hashable, _Block] = {}

    def take(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def start(self, id: Any = None, model: Any = None) -> None:
        if not self.started:
            self.started = True
            self._events.append(Start(id=id if type(id) is str else None, model=model if type(model) is str else None))

    def get(self, key: Hashable) -> Part | None:
        block = self._by_key.get(key)
        return block.part if block else None

    def open(self, key: Hashable, part: Part) -> None:
        """Begin a block. Whatever `text` it has is its first piece."""
        self.start()
        _check_text(part.text)
        part.extra = part.extra if self.same_format else None
        self.finish.refused |= isinstance(part, Refusal)
        if isinstance(part, Call):
            self.calls += 1
            part.id = str(part.id) if part.id else f"{self._call_prefix}{self.calls}"
        self._by_key[key] = block = _Block(part, key, [part.text] if part.text else [])
        self._queue.append(block)
        self._advance()

    def append(self, key: Hashable, text: str) -> None:
        block = self._by_key.get(key)
        if not block:
            raise bad_answer("sent a delta for a block that it had not begun")
        _check_text(text)
        if block.ended:
            self._continue(block.part, key, text)
        elif text:
            self._add(block, text)
            if not block.started and block is self._queue[0]:
                self._advance()

    def write(self, kind: type[Part], text: str) -> None:
        """Add to the latest block if it is of this kind, for formats that have no blocks."""
        if not self._queue or (block := self._queue[-1]).key is not kind or block.closed:
            self.open(kind, kind(text=text))
        elif block.started and text and type(text) is str:
            self._add(block, text)
        else:
            self.append(kind, text)

    def latest(self, kind: type[Part]) -> Part | None:
        """The block that `write` would add to."""
        return self._queue[-1].part if self._queue and self._queue[-1].key is kind else None

    def close(self, key: Hashable) -> None:
        if block := self._by_key.get(key):
            block.closed = True
            self._advance()

    def whole(self, part: Part) -> None:
        self.open(None, part)
        self.close(None)

    def native(self, kind: str, block: Json) -> None:
        if self.same_format:
            self.whole(Native(kind=kind, extra=block))
        else:
            self.drop(kind)

    def drop(self, what: str, *, visibly: bool = False) -> None:
        """Note something that the client's format cannot carry. Generated media is also noted in the text."""
        _check_text(what)
        if what not in self.dropped and len(self.dropped) < MAX_NOTES:
            self.dropped.append(what)
            if visibly and self.notes_media:
                self.write(Text, f"[The model's {what} cannot be shown in this API format.]")

    def search(self, query: Any, sources: Iterable[WebSource | None]) -> None:
        """A web search that the provider ran, and what it found."""
        found = {source.url: source for source in sources if source}
        self._sources |= dict.fromkeys(found)
        self.whole(Search(query=query if isinstance(query, str) else "", sources=tuple(found.values())))

    def found(self, source: WebSource | None) -> None:
        """Notes a source that came without a search. Such sources follow the text as one further search."""
        if source and len(self._sources) < MAX_SOURCES:
            self._sources.setdefault(source.url, source)

    def cite(self, source: WebSource | None, start: Any = 0, end: Any = None, quote: str = "") -> None:
        """Cites `source` for the text that ends next: all of it, a range of it, or the words in `quote`."""
        self.found(source)
        if source and self._citations < MAX_SOURCES:
            _check_text(quote)
            self._citations += 1
            start = start if type(start) is int and start > 0 else 0
            self._cited.append((source, start, max(start, end) if type(end) is int else None, quote))

    def stop_for(self, reasons: Reasons, given: str, detail: Any = None) -> None:
        """The provider's stop reason. A client of the same format gets it as it is, so it is never an error."""
        self.stop_word = given.lower()
        found = meaning(reasons, given) if self.same_format else translated(reasons, given, detail)
        if found == "length" or found == "filtered":  # and a later "stop" does not undo these
            self.finish.reason = found

    def note_broken(self, call_name: Any, problem: str = "with arguments that are not a JSON object") -> Flawed:
        problem = f"called {call_name or 'a tool'} {problem}"
        self.broken_call = self.broken_call or Flawed("bad_call", problem)
        return Flawed("bad_call", problem, is_complete=self._is_complete)

    def end(self) -> Finish:
        """The reply is complete: close what is open."""
        self.start()
        self._is_complete = True
        cut = self.finish.reason in ("length", "filtered")
        may_be_empty = self.finish.reason != "length"
        while self._queue:
            block = self._queue[0]
            if isinstance(call := block.part, Call):
                if not call.name and cut:
                    self._queue.popleft()
                    continue
                if not call.name:
                    raise self.note_broken(None, "without a name")
                if not (self._has_whole_arguments(block, call, may_be_empty) or cut or call.custom):
                    error = self.note_broken(call.name)
                    if self._object_arguments:
                        raise error
            self._begin(block)
            self._end(block)
        if any(self._sources.values()):
            self.search("", list(self._sources.values()))
        if self.finish.reason in ("stop", "tools"):
            self.finish.reason = "tools" if self.calls else "stop"
        return self.finish

    def _continue(self, part: Part, key: Hashable, text: str) -> None:
        if not isinstance(part, Call):
            self.open(key, type(part)(text=text))
        elif text.strip():
            raise self.note_broken(part.name, "and added to its arguments after they were whole")

    def _advance(self) -> None:
        while self._queue:
            block, followed = self._queue[0], len(self._queue) > 1
            if isinstance(block.part, Call) and not block.part.name:
                return
            self._begin(block)
            if not (block.closed or followed):
                return
            if isinstance(block.part, Call) and not self._has_whole_arguments(
                block, block.part, block.closed and followed
            ):
                return
            self._end(block)

    def _has_whole_arguments(self, block: _Block, call: Call, may_be_empty: bool) -> bool:
        """Whether the arguments are a whole object. No arguments at all can also mean a reply that was cut."""
        if may_be_empty and not call.custom and not any(map(str.strip, block.pieces)):
            self._add(block, "{}")
        block.watch = block.watch or ObjectWatch(block.pieces)
        call.input = block.watch.value()
        return call.input is not None

    def _add(self, block: _Block, text: str) -> None:
        block.pieces.append(text)
        if block.started:
            self._events.append(Delta(text))

    def _begin(self, block: _Block) -> None:
        if not block.started:
            block.started = True
            if isinstance(block.part, Call):
                _check_text(block.part.name)
            self._events.append(BlockStart(block.part))
            if block.pieces:
                self._events.append(Delta("".join(block.pieces)))

    def _end(self, block: _Block) -> None:
        block.part.text = "".join(block.pieces)
        block.pieces = []
        block.ended = True
        block.watch = None
        if isinstance(block.part, Thinking):
            _check_text(block.part.signature or "")
            _check_text(block.part.id or "")
        elif isinstance(block.part, Text) and self._cited:
            block.part.citations = self._take_citations(block.part.text)
        self._queue.popleft()
        self._events.append(BlockEnd(block.part))

    def _take_citations(self, text: str) -> tuple[Citation, ...]:
        citations = []
        for source, start, end, quote in self._cited:
            if not quote:
                citations.append(Citation(source, start, len(text) if end is None else end))
            elif (start := text.find(quote)) >= 0:
                citations.append(Citation(source, start, start + len(quote)))
        self._cited.clear()
        return tuple(citations)


class ObjectWatch:
    """Tells when the pieces of a call's arguments have become a JSON object. It reads each piece once."""

    def __init__(self, pieces: list[str]) -> None:
        self._pieces = pieces  # its owner adds to it
        self._read = self._depth = 0
        self._in_string = self._escaping = self._closed = False
        self._value: Json | None = None

    def value(self) -> Json | None:
        while self._read < len(self._pieces):
            piece = self._pieces[self._read]
            self._read += 1
            if self._closed:
                self._value = None if piece.strip() else self._value
            elif self._closes(piece):
                self._closed, self._value = True, as_object("".join(self._pieces[: self._read]))
        return self._value

    def _closes(self, piece: str) -> bool:
        marks = _MARKS.finditer(piece, 1 if self._escaping else 0)
        self._escaping = self._escaping and not piece
        for found in marks:
            mark = found[0]
            if mark == '"':
                self._in_string = not self._in_string
            elif mark == "\\":  # the piece's last character
                self._escaping = True
            elif mark in "{}" and not self._in_string:
                self._depth += 1 if mark == "{" else -1
                if self._depth <= 0:
                    return True
        return False


class _Block(Struct):
    part: Part
    key: Hashable
    pieces: list[str] = []
    watch: ObjectWatch | None = None
    started: bool = False
    closed: bool = False  # the provider said that it is over
    ended: bool = False  # the client was told so


def _check_text(value: Any) -> None:
    """Writers trust what they are given, so a provider's value of another type must fail here."""
    if not isinstance(value, str):
        raise TypeError("not text")
