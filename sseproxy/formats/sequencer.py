"""Puts a provider's fragments in the order that clients need."""

from collections import deque
from collections.abc import Hashable

from msgspec import Struct

from sseproxy.core.errors import bad_answer
from sseproxy.core.events import BlockEnd, BlockStart, Delta, Event, Finish, Start
from sseproxy.core.jsontext import Json, as_object
from sseproxy.core.model import Call, Native, Part, Refusal, Text

MAX_NOTES = 100


class _Block(Struct):
    part: Part
    key: Hashable
    pieces: list[str] = []
    started: bool = False
    closed: bool = False  # the provider said that it is over
    ended: bool = False  # the client was told so


class Sequencer:
    """Providers interleave blocks; clients get them one after another. The first in line is live."""

    def __init__(self, call_prefix: str, *, same_format: bool, object_arguments: bool) -> None:
        self._events: list[Event] = []
        self.same_format = same_format
        self.finish = Finish()
        self.calls = 0
        self._call_prefix, self._object_arguments = call_prefix, object_arguments
        self.dropped: list[str] = []
        self.started = False
        self._line: deque[_Block] = deque()
        self._by_key: dict[Hashable, _Block] = {}

    def take(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def start(self, id: str | None = None, model: str | None = None) -> None:
        if not self.started:
            self.started = True
            self._events.append(Start(id=id, model=model))

    def get(self, key: Hashable) -> Part | None:
        block = self._by_key.get(key)
        return block.part if block else None

    def open(self, key: Hashable, part: Part) -> None:
        """Begin a block. Whatever `text` it has is its first piece."""
        self.start()
        part.extra = part.extra if self.same_format else None
        self.finish.refused |= isinstance(part, Refusal)
        if isinstance(part, Call):
            self.calls += 1
            part.id = part.id or f"{self._call_prefix}{self.calls}"
        self._by_key[key] = block = _Block(part, key, [part.text] if part.text else [])
        self._line.append(block)
        self._advance()

    def append(self, key: Hashable, text: str) -> None:
        block = self._by_key.get(key)
        if not block:
            raise bad_answer("sent a delta for a block that it had not begun")
        if not isinstance(text, str):
            raise TypeError("a delta is text")
        if block.ended:
            self._continue(block.part, key, text)
        elif text:
            self._add(block, text)
            if not block.started and block is self._line[0]:
                self._advance()

    def write(self, kind: type[Part], text: str) -> None:
        """Add to the latest block if it is of this kind, for formats that have no blocks."""
        if not self._line or (block := self._line[-1]).key is not kind or block.closed:
            self.open(kind, kind(text=text))
        elif block.started and text and type(text) is str:
            self._add(block, text)
        else:
            self.append(kind, text)

    def latest(self, kind: type[Part]) -> Part | None:
        """The block that `write` would add to."""
        return self._line[-1].part if self._line and self._line[-1].key is kind else None

    def is_whole(self, key: Hashable) -> bool:
        """Whether a call's arguments are a complete object by now."""
        block = self._by_key.get(key)
        return bool(block and (block.ended or as_object("".join(block.pieces)) is not None))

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
        if not isinstance(what, str):
            raise TypeError("a kind is text")
        if what not in self.dropped and len(self.dropped) < MAX_NOTES:
            self.dropped.append(what)
            if visibly:
                self.write(Text, f"[The model's {what} cannot be shown in this API format.]")

    def end(self) -> Finish:
        """The reply is complete: close what is open."""
        self.start()
        cut = self.finish.reason == "length"
        while self._line:
            block = self._line[0]
            if isinstance(call := block.part, Call):
                if not call.name and cut:
                    self._line.popleft()
                    continue
                if not call.name:
                    raise bad_answer("sent a tool call without a name")
                if not self._settle(block, call, not cut) and self._object_arguments and not cut:
                    raise bad_answer(f"called {call.name} with arguments that are not a JSON object")
            self._begin(block)
            self._end(block)
        if self.finish.reason in ("stop", "tools"):
            self.finish.reason = "tools" if self.calls else "stop"
        return self.finish

    def _continue(self, part: Part, key: Hashable, text: str) -> None:
        if not isinstance(part, Call):
            self.open(key, type(part)(text=text))
        elif text.strip():
            raise bad_answer(f"added to the arguments of {part.name} after they were whole")

    def _advance(self) -> None:
        while self._line:
            block, followed = self._line[0], len(self._line) > 1
            if isinstance(block.part, Call) and not block.part.name:
                return
            self._begin(block)
            if not (block.closed or followed):
                return
            if isinstance(block.part, Call) and not self._settle(block, block.part, block.closed and followed):
                return
            self._end(block)

    def _settle(self, block: _Block, call: Call, may_be_empty: bool) -> bool:
        """Whether the arguments are a whole object. No arguments at all can also mean a reply that was cut."""
        text = "".join(block.pieces)
        if may_be_empty and not text.strip():
            self._add(block, "{}")
            text = "{}"
        call.input = as_object(text) if text.rstrip().endswith("}") else None
        return call.input is not None

    def _add(self, block: _Block, text: str) -> None:
        block.pieces.append(text)
        if block.started:
            self._events.append(Delta(text))

    def _begin(self, block: _Block) -> None:
        if not block.started:
            block.started = True
            self._events.append(BlockStart(block.part))
            if block.pieces:
                self._events.append(Delta("".join(block.pieces)))

    def _end(self, block: _Block) -> None:
        block.part.text, block.pieces, block.ended = "".join(block.pieces), [], True
        self._line.popleft()
        self._events.append(BlockEnd(block.part))
