"""Output items, and the events in which each one's text is streamed."""

from msgspec import Struct

from sseproxy.core.events import Finish
from sseproxy.core.jsontext import Json, present, without
from sseproxy.core.model import Call, Native, Part, Search, Text, Thinking
from sseproxy.core.signatures import seal
from sseproxy.formats.openai.annotations import annotation_fields
from sseproxy.formats.sources import citations_of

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


class Channel(Struct):
    """One text of an item."""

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
    """The item as it is announced."""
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
        call = present(id=f"fc_{serial}", type=kind, call_id=part.id, name=part.name, namespace=part.namespace)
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
