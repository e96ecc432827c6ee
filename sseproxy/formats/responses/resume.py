"""Continues a Responses stream that was cut."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from sseproxy.core.jsontext import Json, present
from sseproxy.formats.interfaces import plain
from sseproxy.formats.responses.decode import OPENINGS
from sseproxy.formats.responses.render import MIN_OUTPUT_TOKENS
from sseproxy.formats.splicing import CUT_SHORT, Splicer, lowered

_ENDINGS = ("response.completed", "response.incomplete")
# By a part's type: the item's list that it is in, the stem of its own events, and the stem of its text's.
_PARTS = {
    "output_text": ("content", "response.content_part", "response.output_text"),
    "reasoning_text": ("content", "response.content_part", "response.reasoning_text"),
    "summary_text": ("summary", "response.reasoning_summary_part", "response.reasoning_summary_text"),
}


class _OpenPart(Struct):
    part: Json
    pieces: list[str] = []
    text_is_done: bool = False


class ResponsesSplicer(Splicer):
    def __init__(self) -> None:
        super().__init__()
        self._head: Json = {}
        self._number = -1
        self._items: list[Json] = []  # those that the client has whole
        self._item: Json | None = None  # the open one, with its finished parts
        self._part: _OpenPart | None = None
        self._offset: int | None = None  # what is added to the further answer's output indexes

    def read(self, data: Json) -> None:
        kind = data["type"]
        if type(number := data.get("sequence_number")) is int:
            self._number = number
        if kind in OPENINGS:
            response = data.get("response") or {}
            self._head = self._head or {
                name: response[name] for name in ("id", "created_at", "model") if name in response
            }
        elif kind == "response.output_item.added" and not self._item and data["item"]["type"] == "message":
            self._item = data["item"] | {"content": []}
        elif kind == "response.output_item.added" and not self._item and data["item"]["type"] == "reasoning":
            self._item = data["item"] | {"summary": []}
        elif kind == "response.output_item.done":
            self.can_go_on &= bool(self._item)
            self.signed |= data["item"].get("encrypted_content") not in (None, CUT_SHORT)
            self._items.append(data["item"])
            self._item = self._part = None
        elif self._item and kind.endswith("_part.added") and data["part"]["type"] in _PARTS:
            self._part = _OpenPart(data["part"])
        elif self._item and self._part:
            self._read_inside(self._item, self._part, kind, data)
        else:
            self.can_go_on = False

    def splice(self, data: Json) -> list[Json]:
        if data["type"] in OPENINGS:
            events = [] if self._head else [data]
        else:
            events = self._close_open_item(data) if self._offset is None else []
            events += self._moved(data, self._offset or 0)
        numbered = [each | {"sequence_number": self._number + place} for place, each in enumerate(events, 1)]
        self._number += len(events)
        return numbered

    def event_name(self, data: Json) -> str:
        return str(data["type"])

    def _read_inside(self, item: Json, open_part: _OpenPart, kind: str, data: Json) -> None:
        holder, part_stem, text_stem = _PARTS[open_part.part["type"]]
        if kind == f"{text_stem}.delta":
            open_part.pieces.append(data["delta"])
            (self.texts if item["type"] == "message" else self.thoughts).append(data["delta"])
        elif kind == f"{text_stem}.done":
            open_part.text_is_done = True
        elif kind == f"{part_stem}.done":
            item[holder], self._part = [*(item.get(holder) or ()), data["part"]], None
        else:
            self.can_go_on = False

    def _close_open_item(self, first: Json) -> list[Json]:
        """Closes what the cut left open. An open message stays open if a message follows."""
        item, events = self._item, []
        goes_on = item and item["type"] == first.get("item", {}).get("type") == "message"
        if item and self._part and (self._part.text_is_done or not goes_on):
            events, self._part = self._close_part(item, self._part), None
        if item and not goes_on:
            item |= {"status": "completed"} if item["type"] == "message" else {"encrypted_content": CUT_SHORT}
            events.append({"type": "response.output_item.done", "output_index": len(self._items), "item": item})
            self._items.append(item)
            self._item = None
        self._offset = len(self._items)
        return events

    def _close_part(self, item: Json, open_part: _OpenPart) -> list[Json]:
        holder, part_stem, text_stem = _PARTS[open_part.part["type"]]
        earlier, text = item.get(holder) or [], "".join(open_part.pieces)
        place = {"item_id": item.get("id"), "output_index": len(self._items), f"{holder}_index": len(earlier)}
        item[holder] = [*earlier, open_part.part | {"text": text}]
        logprobs = present(logprobs=[] if item["type"] == "message" else None)
        text_done = [] if open_part.text_is_done else [{"type": f"{text_stem}.done", **place, "text": text, **logprobs}]
        return [*text_done, {"type": f"{part_stem}.done", **place, "part": item[holder][-1]}]

    def _moved(self, data: Json, offset: int) -> list[Json]:
        if data["type"] in _ENDINGS:
            return [data | {"response": data["response"] | self._head | {"output": self._items}}]
        data = data | {"output_index": data["output_index"] + offset}
        events = self._merged(data, self._item) if self._item else [data]
        if data["type"] == "response.output_item.done":
            self._items.append(events[0]["item"])
            self._item = self._part = None
        return events

    def _merged(self, data: Json, item: Json) -> list[Json]:
        """Rewrites an event of the further answer's first message as one of the open message."""
        kind, earlier = data["type"], "".join(self._part.pieces) if self._part else ""
        if kind == "response.output_item.added" or (kind == "response.content_part.added" and self._part):
            return []
        if kind == "response.output_item.done":
            content = [*item["content"], *(_with_earlier_text(earlier, part) for part in data["item"]["content"])]
            return [data | {"item": data["item"] | item | {"status": data["item"]["status"], "content": content}}]
        data = _with_earlier_text(earlier, data) | {"item_id": item.get("id"), "content_index": len(item["content"])}
        return [data | {"part": _with_earlier_text(earlier, data["part"])} if "part" in data else data]

    @staticmethod
    def is_constrained(fields: Mapping[str, Any]) -> bool:
        output, choice = (plain(fields.get("text")) or {}).get("format"), plain(fields.get("tool_choice"))
        return output not in (None, {"type": "text"}) or choice not in (None, "auto", "none")

    @staticmethod
    def wants_reasoning(fields: Mapping[str, Any]) -> bool:
        return (plain(fields.get("reasoning")) or {}).get("effort") not in (None, "none")

    @staticmethod
    def extended(fields: Mapping[str, Any], text: str, instruction: str | None, used: int) -> Json:
        given = plain(fields.get("input")) or []
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        items.append({"role": "assistant", "content": text})
        if instruction:
            items.append({"role": "user", "content": instruction})
        limit = lowered(plain(fields.get("max_output_tokens")), used)
        return {"input": items, "max_output_tokens": limit and max(limit, MIN_OUTPUT_TOKENS)}


def _with_earlier_text(earlier: str, holder: Json) -> Json:
    return holder | {"text": earlier + holder["text"]} if "text" in holder else holder
