"""A response that runs in the background, as its client sees it."""

from msgspec.structs import replace

from sseproxy.core.errors import ApiError
from sseproxy.core.events import Editor, Event, Start
from sseproxy.core.jsontext import Json, as_object
from sseproxy.formats.interfaces import ClientRequest, Wire
from sseproxy.formats.responses.encode import ResponsesWriter
from sseproxy.framing.sse import EventDeframer


class GivenId(Editor):
    """The client has the response's id before any provider has answered."""

    def __init__(self, response_id: str) -> None:
        self._id = response_id

    def edit(self, event: Event) -> list[Event]:
        return [replace(event, id=self._id) if isinstance(event, Start) else event]


def responses_in(events: bytes) -> list[Json]:
    """Each state of the response that these events show."""
    frames = EventDeframer(len(events)).feed(events)
    found = ((as_object(frame.data) or {}).get("response") for frame in frames if frame.data)
    return [each for each in found if isinstance(each, dict)]


def is_pending(response: Json) -> bool:
    return response.get("status") in ("queued", "in_progress")


def snapshot(wire: Wire, asked: ClientRequest, events: bytes, error: ApiError | None) -> Json:
    """The response as its latest event has it. `error` is what ended it, if anything did."""
    latest = responses_in(events)[-1:]
    if latest and not is_pending(latest[0]):
        return latest[0]
    [failed] = responses_in(b"".join(ResponsesWriter(wire, asked).error_ending(error or ApiError(500, ""))))
    response = (latest[0] if latest else failed | {"status": "queued"}) | {"background": True, "error": None}
    return response | {"status": "failed", "error": failed["error"]} if error else response
