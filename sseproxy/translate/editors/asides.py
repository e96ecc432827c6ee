"""For a reply to a request that was given an instruction which the client does not know of."""

from msgspec.structs import replace

from sseproxy.core.errors import bad_answer
from sseproxy.core.events import BlockEnd, BlockStart, Editor, Event, Finish
from sseproxy.core.model import Call, Thinking


class Unsigned(Editor):
    """A signature covers the instruction, so the provider would refuse it in the client's next request."""

    def edit(self, event: Event) -> list[Event]:
        if isinstance(event, BlockStart | BlockEnd) and isinstance(event.part, Thinking):
            return [] if event.part.redacted else [type(event)(replace(event.part, signature=None))]
        return [event]


class ForcedCall(Editor):
    """An answer without the call that the client forced is an error."""

    def __init__(self, name: str | None) -> None:
        self._name = name  # None for any tool
        self._called = False

    def edit(self, event: Event) -> list[Event]:
        if isinstance(event, BlockStart) and isinstance(event.part, Call):
            if self._name not in (None, event.part.name):
                raise bad_answer(f"called {event.part.name}, although the request forces {self._name}")
            self._called = True
        return [event]

    def finish(self, finish: Finish) -> Finish:
        if finish.plain_reason == "stop" and not self._called:
            raise bad_answer(f"answered without the call to {self._name or 'a tool'} that the request forces")
        return finish
