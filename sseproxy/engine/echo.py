"""Edits a further attempt's reply so that it follows on exactly from what the client has, without its echo."""

import re
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from sseproxy.core.errors import CallerError, ProviderError
from sseproxy.core.events import BlockEnd, BlockStart, Delta, Editor, Event, Finish
from sseproxy.core.model import Call, Refusal, Text, Thinking
from sseproxy.core.record import Tokens
from sseproxy.translate.estimate import BYTES_PER_TOKEN

MIN_ECHO = 16  # characters; a shorter likeness may well be chance
MAX_PARTIAL_ECHO = 1 << 14  # a longer repeat is found only if it is of the whole text, which keeps the search linear
OPENING_TAG, CLOSING_TAG = "<last_words>", "</last_words>"
# Repeating a few words carries the model over the seam, even inside a word. The repeat is then trimmed.
_INSTRUCTIONS = (
    "Your reply was cut off. ",
    "Write the rest of it, in the same language and style, with no comment on the cut. ",
    "Begin by repeating its last words exactly as they stand between these tags, without the tags, "
    "and carry straight on.\n",
)


class Departed(ProviderError):
    """It says nothing about the target's health."""

    def __init__(self) -> None:
        super().__init__(502, "The model did not go on from where the answer broke off.")


def hidden_message(last_words: str) -> str:
    return "".join(_INSTRUCTIONS) + OPENING_TAG + last_words + CLOSING_TAG


def echo_length(said: str, heard: str, *, asked_for: str, is_all: bool) -> int | None:
    """How many characters of `heard` repeat the end of `said`, or None while more text could change that.

    `asked_for` is the repeat that the model was asked to make, if any. `is_all` says that no more text will come.
    """
    length = _bare_echo(said, heard, asked_for, is_all)
    if length != 0 or not asked_for:
        return length
    # The model may put white space before its repeat, or copy the tags around it.
    rest = heard.lstrip()
    if OPENING_TAG.startswith(rest):
        return 0 if is_all else None
    is_tagged = rest.startswith(OPENING_TAG)
    rest = rest.removeprefix(OPENING_TAG)
    if rest == heard or not (length := _bare_echo(said, rest, asked_for, is_all)):
        return length
    after = rest[length:]
    if is_tagged and not is_all and len(after) < len(CLOSING_TAG) and CLOSING_TAG.startswith(after):
        return None
    return len(heard) - len(after.removeprefix(CLOSING_TAG) if is_tagged else after)


def whole_characters(text: str) -> str:
    """Some providers split a surrogate pair over two deltas."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


def _bare_echo(said: str, heard: str, asked_for: str, is_all: bool) -> int | None:
    if asked_for and heard.startswith(asked_for) and not _agree(said, heard):
        return len(asked_for)  # in text that repeats itself, a longer likeness would swallow new text
    length = _overlap(said, heard, is_all)
    if length == 0 and (words := said.rstrip()) != said:  # the model may end its repeat with other white space
        length = _overlap(words, heard, is_all)
        if length:
            spaces = leading_spaces(said[len(words) :], heard[length:], is_all)
            return None if spaces is None else length + spaces
    if length == 0 and len(heard) >= MIN_ECHO and said.startswith(heard[:MIN_ECHO]):
        raise Departed
    return length


def leading_spaces(sent: str, heard: str, is_all: bool) -> int | None:
    """How much of the white space that was `sent` starts `heard`, or None while more may follow."""
    alike = takewhile(lambda pair: pair[0] == pair[1], zip(sent, heard, strict=False))
    length = len(list(alike))
    return None if length == len(heard) < len(sent) and not is_all else length


def _overlap(said: str, heard: str, is_all: bool) -> int | None:
    last_start = max(len(said) - MIN_ECHO, 0)
    if not is_all and 0 <= (start := said.find(heard)) <= last_start and start + len(heard) < len(said):
        return None
    if heard.startswith(said):
        return len(said)
    opening, start = heard[:MIN_ECHO], max(len(said) - min(len(heard), MAX_PARTIAL_ECHO), 0)
    while 0 <= (start := said.find(opening, start)) <= last_start:
        if heard.startswith(said[start:]):
            return len(said) - start
        start += 1
    return 0


def _agree(one: str, other: str) -> bool:
    return one.startswith(other) or other.startswith(one)


class Before(Struct, frozen=True, kw_only=True):
    """What came before the seam."""

    text: str
    asked_for: str  # the end of `text`, if the model was asked to repeat that
    may_be_whole: bool  # `text` ends as an answer may
    withheld: str  # the white space at the end of `text`, if the model was not shown it
    keeps_reasoning: bool
    first_tokens: Tokens | None  # as the first attempt reported them
    output_tokens: int  # of all that the client has


class Continuation(Editor):
    """Trims the echo, keeps the hidden message from the client, and fails an attempt that adds nothing."""

    def __init__(self, before: Before) -> None:
        self._seam, self._may_end = _Seam(before), before.may_be_whole
        quote = OPENING_TAG + before.asked_for + CLOSING_TAG
        pieces = (quote, OPENING_TAG, CLOSING_TAG, *_INSTRUCTIONS, *map(str.strip, _INSTRUCTIONS))
        hidden = [each for each in pieces if before.asked_for and each not in before.text]
        self._hidden = re.compile("|".join(map(re.escape, hidden)) or "(?!)")
        self._beginnings = {each[:length] for each in hidden for length in range(1, len(each))}
        self._longest = max(map(len, hidden), default=0)
        self._held = ""  # it may be the beginning of something hidden
        self._sent: list[str] | None = None  # of the text block that is open

    def edit(self, event: Event) -> list[Event]:
        return [cleaned for each in self._seam.edit(event) for cleaned in self._cleaned(each)]

    def flush(self) -> list[Event]:
        return [cleaned for each in self._seam.flush() for cleaned in self._cleaned(each)]

    def finish(self, finish: Finish) -> Finish:
        if finish.reason == "stop" and not (self._may_end or finish.stop_sequence):
            raise Departed
        return self._seam.finish(finish)

    def _cleaned(self, event: Event) -> list[Event]:
        if isinstance(event, BlockStart):
            self._sent = [] if isinstance(event.part, Text) else None
            self._may_end |= isinstance(event.part, Call)
        elif self._sent is not None and isinstance(event, Delta):
            return self._send(self._sent, self._held + event.text, is_all=False)
        elif self._sent is not None and isinstance(event, BlockEnd):
            last, text = self._send(self._sent, self._held, is_all=True), "".join(self._sent)
            return [*last, event if text == event.part.text else BlockEnd(Text(text=text))]
        return [event]

    def _send(self, sent: list[str], text: str, is_all: bool) -> list[Event]:
        starts = () if is_all else range(max(len(text) - self._longest, 0), len(text))
        end = next((start for start in starts if text[start:] in self._beginnings), len(text))
        end = next((found.start() for found in self._hidden.finditer(text) if found.start() < end < found.end()), end)
        text, self._held = self._hidden.sub("", text[:end]), text[end:]
        sent.append(text)
        self._may_end |= bool(text.strip())
        return [Delta(text)] if text else []


class _Seam(Editor):
    def __init__(self, before: Before) -> None:
        self._before = before
        self._heard: list[str] | None = [] if before.text else None  # held while it may be an echo
        self._heard_size = self._next_look = 0
        self._echo_tokens = 0
        self._kept: list[str] | None = None  # the text of the block that the seam is in, while that is open
        self._in_text = self._dropping = self._ended_in_echo = False

    def edit(self, event: Event) -> list[Event]:
        if isinstance(event, BlockStart):
            if isinstance(event.part, Refusal):
                raise CallerError(400, "The model refused to go on.")
            self._in_text = isinstance(event.part, Text)
            self._dropping = isinstance(event.part, Thinking) and not self._before.keeps_reasoning
        elif not isinstance(event, Delta | BlockEnd):
            return [event]
        if self._dropping:
            return []
        if self._heard is not None and self._in_text:
            return self._listen(self._heard, event.text) if isinstance(event, Delta) else []
        if self._heard is not None:
            return [*self.flush(), event]
        if self._kept is not None and isinstance(event, Delta):
            self._kept.append(event.text)
        elif self._kept is not None:
            return self._close()
        return [event]

    def flush(self) -> list[Event]:
        events = self._look(self._heard, is_all=True) if self._heard is not None else []
        return events + self._close()

    def finish(self, finish: Finish) -> Finish:
        """Agents size their context by the input, so it is the first attempt's and not a sum."""
        before, tokens = self._before, finish.tokens
        if self._ended_in_echo and finish.reason == "stop":
            raise Departed
        if not tokens:
            return finish
        output = before.output_tokens + max(tokens.output - self._echo_tokens, 0)
        first = before.first_tokens if before.first_tokens and before.first_tokens.input else tokens
        return replace(finish, tokens=replace(first, output=output, reasoning=min(tokens.reasoning, output)))

    def _listen(self, heard: list[str], text: str) -> list[Event]:
        heard.append(text)
        self._heard_size += len(text)
        if self._heard_size < self._next_look:
            return []
        self._next_look = self._heard_size * 9 // 8  # a look at every delta of a long echo would be quadratic
        return self._look(heard, is_all=False)

    def _look(self, pieces: list[str], is_all: bool) -> list[Event]:
        before, heard = self._before, whole_characters("".join(pieces))
        if is_all and MIN_ECHO // 4 <= len(heard) < len(before.asked_for) and before.asked_for.startswith(heard):
            self._heard, self._ended_in_echo = None, True
            return []
        length = echo_length(before.text, heard, asked_for=before.asked_for, is_all=is_all) if heard else 0
        if length == 0:
            length = leading_spaces(before.withheld, heard, is_all)
        if length is None or not (heard or is_all):
            return []
        self._heard, self._echo_tokens = None, length // BYTES_PER_TOKEN
        if is_all and length == len(heard):
            return []
        self._kept = [heard[length:]]
        return [BlockStart(Text()), Delta(heard[length:])] if length < len(heard) else [BlockStart(Text())]

    def _close(self) -> list[Event]:
        kept, self._kept = self._kept, None
        return [] if kept is None else [BlockEnd(Text(text="".join(kept)))]
