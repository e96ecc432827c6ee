"""Some servers number their calls from the start in each reply. Clients find a call by its id in the whole history."""

from string import digits

from msgspec.structs import replace

from sseproxy.core.events import BlockEnd, BlockStart, Editor, Event
from sseproxy.core.model import Call


class FreshCallIds(Editor):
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
        """Only its number changes, since Kimi needs the form `functions.NAME:N` back."""
        stem, number = call_id.rstrip(digits), len(self._taken)
        while call_id in self._taken:
            call_id, number = f"{stem}{number}", number + 1
        return call_id
