"""Finds how much of a continuation only repeats the text before it."""

from itertools import takewhile

from sseproxy.core.errors import ProviderError

MIN_ECHO = 16  # characters; a shorter likeness may well be chance
MAX_PARTIAL_ECHO = 1 << 14  # a longer repeat is found only if it is of the whole text, which keeps the search linear
OPENING_TAG, CLOSING_TAG = "<last_words>", "</last_words>"


class Departed(ProviderError):
    """It says nothing about the target's health."""

    def __init__(self) -> None:
        super().__init__(502, "The model did not go on from where the answer broke off.")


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
