"""The items of a Responses conversation. They keep their bytes, since most are only passed on."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from sseproxy.core.errors import CallerError, bad_request
from sseproxy.core.jsontext import Json, as_object, dumps, loads, without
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
