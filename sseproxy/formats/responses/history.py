"""The items of a Responses conversation, and the summary that takes their place after a compaction.

Items keep their bytes, since most are only passed on. Clients keep summaries in their histories, so every later
release must open version 1: `sseproxy-summary-1.` and then URL-safe base64 of a JSON object with a `summary`.
"""

import base64
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from sseproxy.core.errors import CallerError, bad_answer, bad_request
from sseproxy.core.events import BlockEnd, BlockStart, Editor, Event, Finish, Start
from sseproxy.core.jsontext import Json, as_object, dumps, loads, without
from sseproxy.core.model import Native, Part, Text
from sseproxy.formats.interfaces import ClientRequest, plain
from sseproxy.framing.sse import EventDeframer

_STAND_ALONE = ("message", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output")


class Head(Struct, gc=False):
    """What says which kind of item this is."""

    type: str | None = None
    id: Any = None
    role: str | None = None

    @property
    def kind(self) -> str:
        return self.type or ("message" if self.role else "item_reference")

    @property
    def reference(self) -> str | None:
        return self.id if self.kind == "item_reference" and isinstance(self.id, str) else None


_decode_heads = msgspec.json.Decoder(str | list[Head] | None).decode
_decode_items = msgspec.json.Decoder(str | list[Raw] | None).decode


def heads_of(history: Raw | None) -> list[Head]:
    """One for each of `items_of`. Raises a `ValueError` for an input of another shape."""
    try:
        found = _decode_heads(history or b"null")
    except ValueError:
        found = msgspec.convert(loads(history or b"null"), str | list[Head] | None)
    return [Head(role="user")] if isinstance(found, str) else found or []


def items_of(history: Raw | None) -> list[bytes]:
    try:
        found = _decode_items(history or b"null")
    except ValueError:
        found = loads(history or b"null")
    if isinstance(found, str):
        return [user_message(found)]
    return [bytes(item) if isinstance(item, Raw) else dumps(item) for item in found or ()]


def as_input(items: list[bytes]) -> Raw:
    return Raw(b"[%b]" % b",".join(items))


def user_message(text: str) -> bytes:
    return dumps({"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]})


def without_id(item: bytes) -> bytes:
    """A provider that keeps state would look the id up, and not find it."""
    data = loads(item)
    return dumps(without(data, "id")) if data.get("type", "message") in _STAND_ALONE else item


def as_listed(item: bytes, spare_id: str) -> Json:
    """An item as `input_items` gives it: with a type and an id, and a message's text in parts."""
    data: Json = loads(item)
    data |= {"type": data.get("type") or "message", "id": data.get("id") or spare_id}
    if data["type"] != "message":
        return data
    if isinstance(text := data.get("content"), str):
        said = {"type": "output_text", "text": text, "annotations": []}
        data["content"] = [said if data.get("role") == "assistant" else {"type": "input_text", "text": text}]
    return {"status": "completed"} | data


def final_response(ending: bytes, streamed: bool) -> Json | None:
    """The response in a success ending, if it has an id."""
    if streamed:
        last = [frame.data for frame in EventDeframer(len(ending)).feed(ending) if frame.data][-1:]
        response = (as_object(last[0]) or {}).get("response") if last else None
    else:
        response = as_object(ending)
    return response if isinstance(response, dict) and isinstance(response.get("id"), str) else None


def output_of(response: Json) -> list[Json]:
    output = response.get("output")
    return [item for item in output if isinstance(item, dict)] if isinstance(output, list) else []


def unknown_response(id: str, why: str) -> CallerError:
    message = f"Previous response with id '{id[:200]}' not found. {why}"
    return CallerError(400, message, code="previous_response_not_found", param="previous_response_id")


def unknown_item(id: str, why: str) -> CallerError:
    return CallerError(404, f"Item with id '{id[:200]}' not found. {why}", param="input")


def page_of(items: list[Json], order: str, after: str | None, limit: str) -> Json:
    if order not in ("asc", "desc"):
        raise bad_request("order", "must be asc or desc.")
    if limit not in map(str, range(1, 101)):
        raise bad_request("limit", "must be a whole number from 1 to 100.")
    items = items if order == "asc" else items[::-1]
    if after is not None:
        places = {item["id"]: place for place, item in enumerate(items)}  # the last of two, so that paging ends
        if after not in places:
            raise bad_request("after", f"names '{after[:200]}', which is no input item of this response.")
        items = items[places[after] + 1 :]
    data = items[: int(limit)]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(items) > len(data)}


TRIGGER, SUMMARY = "compaction_trigger", "compaction"  # kinds of item

_MARK, _VERSION = "sseproxy-summary-", "1"
_REQUEST = (
    "This conversation is about to be replaced by a summary. Write that summary now, for a model that will carry on"
    " from it and see nothing else. Give the user's requests and constraints, in their own words where the wording"
    " matters; what has been done, found and decided; the exact names, paths and values that are still needed; and"
    " what remains to do. Call no tool, and answer with the summary alone."
)
_PREFACE = "The conversation so far was replaced by this summary. Carry on from it.\n\n"


def seal(summary: str) -> str:
    return f"{_MARK}{_VERSION}.{base64.urlsafe_b64encode(dumps({'summary': summary})).decode()}"


def opened(item: bytes) -> bytes:
    """A compaction item of ours as a message. A provider's own stays as it is."""
    sealed = loads(item).get("encrypted_content")
    if not (isinstance(sealed, str) and sealed.startswith(_MARK)):
        return item
    version, _, body = sealed.removeprefix(_MARK).partition(".")
    if version != _VERSION:
        raise bad_request("input", f"holds a summary of format {version[:20]}; upgrade sseproxy to read it.")
    try:
        return user_message(_PREFACE + loads(base64.urlsafe_b64decode(body + "=="))["summary"])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise bad_request("input", "holds a compaction item whose summary is damaged.") from None


def summary_request(asked: ClientRequest, items: list[bytes]) -> ClientRequest:
    """The tools stay declared, since providers check earlier calls against them and cache them with the prompt."""
    fields = without(asked.fields, "text", "tool_choice", "max_output_tokens", "background")
    fields |= {"input": as_input([*items, user_message(_REQUEST)]), "store": Raw(b"false")}
    if plain(fields.get("tools")):
        fields["tool_choice"] = Raw(b'"none"')
    if asked.operation == "generate":
        return replace(asked, fields=fields)
    fields = without(fields, "stream")
    return replace(asked, operation="generate", fields=fields, echoed=asked.echoed | {"object": "response.compaction"})


class Compactor(Editor):
    """Makes one compaction item of a whole reply. Until then the client has nothing, so another target can step in."""

    def __init__(self, request_id: str) -> None:
        self._id = f"cmp_{request_id}"
        self._start = Start()
        self._texts: list[str] = []

    def edit(self, event: Event) -> list[Event]:
        if isinstance(event, Start):
            self._start = replace(event, id=None)  # the provider's id would name the request for a summary
        elif isinstance(event, BlockEnd):
            self._texts += _texts(event.part)
        return []

    def flush(self) -> list[Event]:
        item = {"id": self._id, "type": SUMMARY, "encrypted_content": seal("".join(self._texts).strip())}
        part = Native(kind=SUMMARY, extra=item)
        return [self._start, BlockStart(part), BlockEnd(part)]

    def finish(self, finish: Finish) -> Finish:
        """The client throws its history away for this summary, so part of one must not pass."""
        if finish.plain_reason != "stop":
            raise bad_answer(f"did not finish the summary for a compaction (it stopped for: {finish.plain_reason})")
        if not "".join(self._texts).strip():
            raise bad_answer("wrote an empty summary for a compaction")
        return replace(finish, extra=None)


def _texts(part: Part) -> list[str]:
    if isinstance(part, Native) and part.kind == "message":
        return [each.get("text") or "" for each in (part.extra or {}).get("content") or ()]
    return [part.text] if isinstance(part, Text) else []
