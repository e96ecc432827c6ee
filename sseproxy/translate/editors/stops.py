"""Stop sequences for a provider that has none, or too few."""

from msgspec.structs import replace

from sseproxy.core.errors import bad_request
from sseproxy.core.events import BlockEnd, BlockStart, Delta, Editor, Event, Finish
from sseproxy.core.model import Call, Text

MAX_SEQUENCES = 64
MAX_LENGTH = 256


def check_stops(sequences: list[str], field: str) -> None:
    if len(sequences) > MAX_SEQUENCES or max(map(len, sequences)) > MAX_LENGTH:
        raise bad_request(field, f"may have {MAX_SEQUENCES} sequences of {MAX_LENGTH} characters for this provider.")


class Stops(Editor):
    """Ends the answer before the first sequence in its text. Reasoning and calls are not searched."""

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
            self._block, self._sent = event.part if isinstance(event.part, Text) else None, []
            self._called |= isinstance(event.part, Call)
        return [Delta(held), event] if held else [event]

    def finish(self, finish: Finish) -> Finish:
        if not self.stopped:
            return finish
        return (
            replace(finish, reason="tools")
            if self._called
            else replace(finish, reason="stop", stop_sequence=self._found)
        )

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
