"""A reply for a Responses client."""

from msgspec.structs import replace

from sseproxy.core.errors import ApiError
from sseproxy.core.events import BlockStart, Delta, Event, Finish, Reply, Start
from sseproxy.core.jsontext import Json, present
from sseproxy.core.model import Part
from sseproxy.formats.interfaces import ClientRequest, Wire, Writer
from sseproxy.formats.responses.echo import echo
from sseproxy.formats.responses.items import Channel, channels, emptied, item_of, outcome
from sseproxy.framing import sse
from sseproxy.framing.frame import Frame

_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponsesWriter(Writer):
    def __init__(self, wire: Wire, asked: ClientRequest) -> None:
        super().__init__(wire, asked)
        self._response: Json = {
            "id": f"resp_{asked.id}",
            "object": "response",
            "created_at": asked.created,
            "completed_at": None,
            "model": asked.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }
        self._started = self._forwarding = False
        self._echo: Json = {}
        self._number = -1
        self._output: list[Json] = []
        self._deltas: tuple[str, Json] | None = None  # the name and place of the open channel's deltas
        self._part = Part()

    def forward(self, frame: Frame, data: Json | None) -> bytes:
        if data:
            if type(number := data.get("sequence_number")) is int:
                self._number = number
            if not self._started and isinstance(response := data.get("response"), dict):
                self._started = self._forwarding = True
                self._response |= {name: response[name] for name in ("id", "created_at", "model") if name in response}
        return frame.raw

    def event(self, event: Event) -> bytes:
        if isinstance(event, Delta):
            if self._deltas:
                return self._event(self._deltas[0], **self._deltas[1], delta=event.text)
            item = self._item(replace(self._part, text=event.text), len(self._output))
            return self._open(channels(item, len(self._output))[0])
        if isinstance(event, Start):
            self._started = True
            self._echo = echo(self.asked, whole=True)  # the request is let go at the first output
            self._response |= echo(self.asked, whole=False) | present(id=event.id, model=event.model)
            return self._event("created", response=self._response) + self.keepalive()
        item = self._item(event.part, len(self._output))
        if isinstance(event, BlockStart):
            self._part = event.part
            return self._event("output_item.added", output_index=len(self._output), item=emptied(item))
        events = []
        for channel in channels(item, len(self._output)):
            if not self._deltas:
                events.append(self._open(channel))
            events += [self._event(kind, **fields) for kind, fields in channel.closing()]
            self._deltas = None
        events.append(self._event("output_item.done", output_index=len(self._output), item=item))
        self._output.append(item)
        return b"".join(events)

    def finish(self, finish: Finish) -> bytes:
        response = self._finished(finish, self._output)
        return self._event("incomplete" if response["status"] == "incomplete" else "completed", response=response)

    def terminator(self, frame: Frame | None) -> bytes:
        return frame.raw if frame else b""

    def error_ending(self, error: ApiError) -> list[bytes]:
        detail = self.wire.error_body(error)["error"]
        detail["code"] = detail["code"] or _ERROR_CODES.get(error.status, "server_error")
        cause = {"code": detail["code"], "message": detail["message"]}
        response = self._so_far() | {"status": "failed", "output": self._output, "error": cause}
        return [self._event("failed", response=response, error=detail)]  # SDKs raise only on a top-level `error`

    def keepalive(self) -> bytes:
        """Codex's idle timer ignores comments, so a real event goes out as soon as one may."""
        if self._forwarding:  # unnumbered, so that the provider's numbers stand
            return sse.write({"type": "response.in_progress", "response": self._so_far()}, "response.in_progress")
        return self._event("in_progress", response=self._response) if self._started else b": keep-alive\n"

    def body(self, reply: Reply) -> Json:
        output = [self._item(part, index) for index, part in enumerate(reply.parts)]
        self._response |= present(id=reply.start.id, model=reply.start.model)
        return self._finished(reply.finish, output)

    def _so_far(self) -> Json:
        return echo(self.asked, whole=False) | self._response

    def _finished(self, finish: Finish, output: list[Json]) -> Json:
        return self._response | (self._echo or echo(self.asked, whole=True)) | outcome(finish, output)

    def _item(self, part: Part, index: int) -> Json:
        return item_of(part, f"{self.asked.id}_{index}")

    def _open(self, channel: Channel) -> bytes:
        """Begin a channel with the text that it has so far."""
        self._deltas = channel.deltas()
        opening = b"".join(self._event(kind, **fields) for kind, fields in channel.opening())
        return opening + (self.event(Delta(channel.text)) if channel.text else b"")

    def _event(self, kind: str, **fields: object) -> bytes:
        self._number += 1
        kind = f"response.{kind}"
        return sse.write({"type": kind, "sequence_number": self._number, **fields}, kind)
