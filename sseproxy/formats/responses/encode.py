"""Writes a reply for a Responses client: the response, its output items and their events."""

from __future__ import annotations

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from sseproxy.core.errors import ApiError
from sseproxy.core.events import BlockStart, Delta, Event, Finish, Reply, Start
from sseproxy.core.jsontext import Json, present, without
from sseproxy.core.model import Call, Native, Part, Search, Text, Thinking
from sseproxy.core.signatures import seal
from sseproxy.formats.interfaces import ClientRequest, Wire, Writer, plain
from sseproxy.formats.sources import annotation_fields, citations_of
from sseproxy.framing import sse
from sseproxy.framing.frame import Frame

MAX_SHORT = 4096  # bytes; a response goes out with every keep-alive
_NUMBER = (int, float)
_ECHOED_FIELDS: dict[str, tuple[type | tuple[type, ...], Any]] = {  # the type of each, and OpenAI's default
    "background": (bool, False),
    "frequency_penalty": (_NUMBER, 0),
    "instructions": (str, None),
    "max_output_tokens": (int, None),
    "max_tool_calls": (int, None),
    "metadata": (dict, {}),
    "parallel_tool_calls": (bool, True),
    "presence_penalty": (_NUMBER, 0),
    "previous_response_id": (str, None),
    "prompt_cache_key": (str, None),
    "reasoning": (dict, {}),
    "safety_identifier": (str, None),
    "store": (bool, True),
    "temperature": (_NUMBER, 1),
    "text": (dict, {}),
    "tool_choice": ((str, dict), "auto"),
    "tools": (list, []),
    "top_logprobs": (int, 0),
    "top_p": (_NUMBER, 1),
    "truncation": (str, "disabled"),
}

# By the type of what holds the text: its field, the stem of its events, and the stem of its part's events.
_STREAMED = {
    "output_text": ("text", "output_text", "content_part"),
    "refusal": ("refusal", "refusal", "content_part"),
    "summary_text": ("text", "reasoning_summary_text", "reasoning_summary_part"),
    "function_call": ("arguments", "function_call_arguments", None),
    "custom_tool_call": ("input", "custom_tool_call_input", None),
}
_PART_LISTS = {"message": "content", "reasoning": "summary"}
_INCOMPLETE = {"length": "max_output_tokens", "filtered": "content_filter"}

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


class Channel(Struct):
    """One text of an output item, and the events that stream it."""

    holder: Json
    place: Json
    field: str
    stem: str
    part_stem: str | None

    @property
    def text(self) -> str:
        return self.holder.get(self.field) or ""

    def opening(self) -> list[tuple[str, Json]]:
        blank: Json = {self.field: "", "annotations": []} if "annotations" in self.holder else {self.field: ""}
        added = self.place | {"part": self.holder | blank}
        return [(f"{self.part_stem}.added", added)] if self.part_stem else []

    def deltas(self) -> tuple[str, Json]:
        return f"{self.stem}.delta", self.place | ({"logprobs": []} if self.stem == "output_text" else {})

    def closing(self) -> list[tuple[str, Json]]:
        done = self.deltas()[1] | present(name=self.holder.get("name")) | {self.field: self.text}
        part_done = [(f"{self.part_stem}.done", self.place | {"part": self.holder})] if self.part_stem else []
        annotations = [
            (f"{self.stem}.annotation.added", self.place | {"annotation_index": index, "annotation": annotation})
            for index, annotation in enumerate(self.holder.get("annotations") or ())
        ]
        return [*annotations, (f"{self.stem}.done", done), *part_done]


def channels(item: Json, index: int) -> list[Channel]:
    place = {"item_id": item.get("id"), "output_index": index}
    holders = [(item, place)]
    if parts := _PART_LISTS.get(item["type"]):
        holders = [(part, place | {f"{parts}_index": at}) for at, part in enumerate(item.get(parts) or ())]
    return [Channel(holder, at, *_STREAMED[holder["type"]]) for holder, at in holders if holder["type"] in _STREAMED]


def check_item(item: Json) -> None:
    """Raises if a provider's own item is of a shape that cannot be streamed."""
    for channel in channels(item, 0):
        channel.closing()
        if not isinstance(channel.text, str):
            raise TypeError("not text")


def emptied(item: Json) -> Json:
    """Returns the item without its text, as `output_item.added` announces it."""
    if parts := _PART_LISTS.get(item["type"]):
        item = item | {parts: []}
    elif item["type"] in _STREAMED:
        item = item | {_STREAMED[item["type"]][0]: ""}
    item = without(item, "encrypted_content") if item["type"] == "reasoning" else item
    return item | {"status": "in_progress"} if "status" in item else item


def item_of(part: Part, serial: str) -> Json:
    if isinstance(part, Native):
        return part.extra or {}
    if isinstance(part, Thinking):
        summary = [{"type": "summary_text", "text": part.text}] if part.text else []
        signature = seal(part) if part.issuer else part.signature
        return present(id=f"rs_{serial}", type="reasoning", summary=summary, encrypted_content=signature)
    if isinstance(part, Search):
        sources = [{"type": "url", "url": source.url} for source in part.sources]
        action = {"type": "search", "query": part.query, "sources": sources}
        return {"id": f"ws_{serial}", "type": "web_search_call", "status": "completed", "action": action}
    if isinstance(part, Call):
        kind, field = ("custom_tool_call", "input") if part.custom else ("function_call", "arguments")
        status = "incomplete" if part.input is None and not part.custom else "completed"
        id = f"ctc_{serial}" if part.custom else f"fc_{serial}"
        call = present(id=id, type=kind, call_id=part.id, name=part.name, namespace=part.namespace)
        return call | {field: part.text, "status": status}
    message = {"id": f"msg_{serial}", "type": "message", "role": "assistant", "status": "completed"}
    if not isinstance(part, Text):
        return message | {"content": [{"type": "refusal", "refusal": part.text}]}
    annotations = [{"type": "url_citation", **annotation_fields(each)} for each in citations_of(part)]
    content = {"type": "output_text", "text": part.text, "annotations": annotations, "logprobs": []}
    return message | present(content=[content], phase=part.phase)


def outcome(finish: Finish, output: list[Json]) -> Json:
    """The fields of the response that are known only at the end."""
    fields: Json = {"status": "completed", "output": output}
    if finish.reason in _INCOMPLETE:
        fields |= {"status": "incomplete", "incomplete_details": {"reason": _INCOMPLETE[finish.reason]}}
    if tokens := finish.tokens:
        fields["usage"] = {
            "input_tokens": tokens.input,
            "input_tokens_details": {"cached_tokens": tokens.cached, "cache_write_tokens": tokens.cache_write},
            "output_tokens": tokens.output,
            "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
            "total_tokens": tokens.input + tokens.output,
        }
    native = finish.extra or {}
    return fields | native | {"output": native.get("output") or output}


def echo(asked: ClientRequest, *, whole: bool) -> Json:
    """Returns the fields in which a response repeats its request. Typed clients need every one of them.

    Only a finished response is given the long ones, such as an agent's instructions and tools.
    """
    fields = {name: default for name, (_, default) in _ECHOED_FIELDS.items()}
    for name in _ECHOED_FIELDS.keys() & asked.fields.keys():
        if whole or len(asked.fields[name]) <= MAX_SHORT:
            value = _parsed(asked.fields[name])
            fields[name] = value if isinstance(value, _ECHOED_FIELDS[name][0]) else fields[name]
    fields["reasoning"] = {"effort": None, "summary": None} | fields["reasoning"]
    fields["text"] = {"format": {"type": "text"}} | fields["text"]
    fields["tools"] = [_tool(tool) for tool in fields["tools"] if isinstance(tool, dict)]
    return fields | {"service_tier": "default"} | asked.echoed


def _tool(tool: Json) -> Json:
    optional = dict.fromkeys(("description", "parameters", "strict") if tool.get("type") == "function" else ())
    return optional | tool


def _parsed(value: Any) -> Any:
    """Returns None for a bad value. The translation never checked this field, and it must not spoil the answer."""
    try:
        return plain(value)
    except (ApiError, ValueError, RecursionError):
        return None
