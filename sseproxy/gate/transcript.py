"""What one attempt has said, gathered for the judge, and the watch for an answer that goes round in circles."""

import re
from collections.abc import Callable, Sequence

from sseproxy.core.events import BlockEnd, BlockStart, Delta, Event, Finish
from sseproxy.core.model import Call, Native, Part, Search, Text, Thinking
from sseproxy.core.record import Tokens
from sseproxy.formats.outcome import Flawed
from sseproxy.translate.demands import Demands

WINDOWS = (1 << 13, 1 << 14, 1 << 15, 1 << 16, 1 << 17)  # characters; a loop must fill one of them
MIN_REPEATS = 8
_STEP = WINDOWS[0] // 4
_FENCE = "```"
_NO_PROSE = re.compile(r"^(?:\s{2}|\s?(?:[-*+•>#]|\d+[.)])\s)|[|{}\[\]<>=\t]|;$")


class Transcript:
    """`on_complete` is called before the ending is written, and raises `Flawed` to keep it from the client."""

    def __init__(self, demands: Demands, on_complete: Callable[["Transcript"], None], *, stop_loops: bool) -> None:
        self.demands, self.on_complete = demands, on_complete
        self.needs_text = stop_loops or not demands.is_plain  # if not, it is enough to know that there is some
        self.is_blank = True  # no output so far
        self.has_answer = False  # more than reasoning and white space
        self.has_unknown_output = False
        self.parts: list[Part] = []
        self.dropped: Sequence[str] = ()  # what the client's format cannot carry, such as media
        self.finish: Finish | None = None  # None unless the reply is complete and could be read
        self.stop_word = ""  # the provider's own reason, in lower case
        self.tokens: Tokens | None = None
        self.flaw: Flawed | None = None  # what its reading has shown, and in the end the verdict
        self._loops = LoopWatch() if stop_loops else None
        self._open: Part | None = None

    @property
    def texts(self) -> list[str]:
        return [part.text for part in self.parts if isinstance(part, Text) and part.text.strip()]

    @property
    def calls(self) -> list[Call]:
        return [part for part in self.parts if isinstance(part, Call)]

    @property
    def has_other_output(self) -> bool:
        """Such as media, or a tool that the provider ran."""
        is_unknown = self.has_unknown_output and not any(part.text for part in self.parts)
        return is_unknown or bool(self.dropped) or any(isinstance(part, Search | Native) for part in self.parts)

    @property
    def has_had_effect(self) -> bool:
        """The provider may have done something that asking again would repeat."""
        return self.has_other_output or self.demands.writes_state

    def detach(self) -> bool:
        """Says whether the rest of the answer can be judged without the request's body."""
        return self.demands.detach(may_be_empty=not self.has_answer)

    def hear(self, events: list[Event]) -> None:
        """Takes the events as the provider gave them."""
        if self.has_answer and not self._loops:
            return
        for event in events:
            if isinstance(event, BlockStart):
                self._open = event.part
                self.is_blank = self.is_blank and isinstance(event.part, Text)
                self.has_answer = self.has_answer or not isinstance(event.part, Text | Thinking)
            elif isinstance(event, Delta):
                self.is_blank = False
                self.has_answer = self.has_answer or (isinstance(self._open, Text) and not event.text.isspace())
                if self._loops and not isinstance(self._open, Call) and self._loops.finds_loop(event.text):
                    raise Flawed("loop", "kept repeating itself, so the gateway stopped the answer (stop_loops)")

    def keep(self, events: list[Event]) -> None:
        """Takes the events as the client gets them."""
        for event in events:
            if type(event) is BlockEnd:
                self.parts.append(event.part)

    def stays_blank(self, only_closes: bool) -> bool:
        """For a frame that gave no event. Unless it only closes something, it is output of an unknown kind."""
        self.is_blank = only_closes and not self.dropped
        self.has_unknown_output = not self.is_blank
        return self.is_blank


class LoopWatch:
    """Finds prose that repeats exactly. It looks at fixed places, so how the text is split makes no difference.

    Each window is looked at whenever a quarter of it is new, which keeps the work linear.
    """

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._waiting = self._seen = 0  # characters
        self._recent = ""
        self._fences = 0
        self._open_fence = ""  # the marks at the end, while they are too few for a fence

    def finds_loop(self, text: str) -> bool:
        self._pieces.append(text)
        self._waiting += len(text)
        if self._waiting < _STEP:
            return False
        text = "".join(self._pieces).replace("~", "`")
        self._waiting = len(text) % _STEP
        end = len(text) - self._waiting
        self._pieces = [text[end:]]
        return any(self._step(text[start : start + _STEP]) for start in range(0, end, _STEP))

    def _step(self, text: str) -> bool:
        self._seen += len(text)
        self._recent = (self._recent + text)[-WINDOWS[-1] :]
        text = self._open_fence + text
        self._fences += text.count(_FENCE)
        self._open_fence = "`" * ((len(text) - len(text.rstrip("`"))) % len(_FENCE))
        due = [size for size in WINDOWS if self._seen >= size and self._seen % (size // 4) == 0]
        return any(self._is_loop(self._recent[-size:]) for size in due)

    def _is_loop(self, window: str) -> bool:
        period = window.find(window[: len(window) // 2], 1)
        if not (0 < period <= len(window) // MIN_REPEATS and window.endswith(window[:-period])):
            return False
        starts_in_code = (self._fences - window.count(_FENCE)) % 2
        lines = "\n".join(window.split(_FENCE)[starts_in_code::2]).split("\n")
        return any(map(_is_prose, lines[1:-1] or lines))  # the first and the last may be parts of lines


def _is_prose(line: str) -> bool:
    """Words, as opposed to code, data, a table's row or a list's item."""
    letters = sum(map(str.isalpha, line))
    has_words = " " in line or not line.isascii()
    return has_words and letters > 0.6 * len(line) and not _NO_PROSE.search(line)
