"""A Responses reply, into neutral blocks."""

from collections import Counter
from typing import Any

from sseproxy.core.errors import bad_answer
from sseproxy.core.jsontext import Json
from sseproxy.core.model import Call, Part, Refusal, Text, Thinking
from sseproxy.formats.interfaces import Decoder
from sseproxy.formats.responses.classify import ENDINGS
from sseproxy.formats.sequencer import Sequencer

_DELTAS: dict[str, type[Part]] = {
    "response.output_text.delta": Text,
    "response.refusal.delta": Refusal,
    "response.reasoning_summary_text.delta": Thinking,
    "response.reasoning_text.delta": Thinking,
    "response.function_call_arguments.delta": Call,
    "response.custom_tool_call_input.delta": Call,
}
_CALLS = ("function_call", "custom_tool_call")


class ResponsesDecoder(Decoder):
    """Items are known by their place in `output`, since some servers change their ids from event to event."""

    def __init__(self, out: Sequencer) -> None:
        super().__init__(out)
        self._places: dict[Any, Any] = {}
        self._streamed: Counter[tuple[Any, type[Part]]] = Counter()  # characters
        self._done: dict[Any, Json] = {}

    def frame(self, data: Json) -> None:
        kind, place = data.get("type", ""), data.get("output_index")
        if place is None:
            item_id = data.get("item_id") or (data.get("item") or {}).get("id")
            place = self._places.setdefault(item_id, len(self._places))
        elif "item_id" in data:
            self._places[data["item_id"]] = place
        if kind in _DELTAS:
            self._add(place, _DELTAS[kind], data["delta"])
        elif kind == "response.output_item.added":
            self._open(place, data["item"])
        elif kind == "response.output_item.done":
            self._complete(place, data["item"])
        elif kind == "response.function_call_arguments.done":
            self._add_rest(place, Call, data["arguments"])
        elif kind == "response.reasoning_summary_part.added" and data.get("summary_index"):
            self._add(place, Thinking, "\n\n")
        elif kind == "response.created":
            self._places.clear()
            self.out.start(data["response"].get("id"), data["response"].get("model"))
        elif kind in ENDINGS:
            response = data.get("response") or {}
            streamed = dict(self._places)  # these items may share an id, or have none
            for index, item in enumerate(response.get("output") or ()):
                self._complete(streamed.get(item.get("id") or "", index), item)
            self._conclude(response | {"status": "incomplete"} if kind == "response.incomplete" else response)

    def body(self, data: Json) -> None:
        if data.get("status") not in (None, "completed", "incomplete"):
            raise bad_answer(f"sent a response that is {data['status']}, not finished")
        self.out.start(data.get("id"), data.get("model"))
        for place, item in enumerate(data["output"] or ()):
            if self.out.same_format:
                self.out.native(item["type"], item)
            else:
                self._complete(place, item)
        self._conclude(data)

    def _conclude(self, response: Json) -> None:
        if response.get("status") == "incomplete":
            filtered = (response.get("incomplete_details") or {}).get("reason") == "content_filter"
            self.out.finish.reason = "filtered" if filtered else "length"
        if self.out.same_format:
            self.out.finish.extra = response | {"output": response.get("output") or list(self._done.values())}

    def _open(self, place: Any, item: Json) -> None:
        self._places[item.get("id")] = place
        if self.out.get(place):
            return
        if item["type"] in _CALLS:
            custom = item["type"] == "custom_tool_call"
            self.out.open(place, Call(id=item.get("call_id") or "", name=item.get("name") or "", custom=custom))
        elif item["type"] == "reasoning":
            self.out.open(place, Thinking())

    def _add(self, place: Any, kind: type[Part], text: str) -> None:
        self._streamed[place, kind] += len(text)
        if kind is Call or (kind is Thinking and self.out.get(place)):
            self.out.append(place, text)
        elif text:
            self.out.write(kind, text)

    def _add_rest(self, place: Any, kind: type[Part], whole: str) -> None:
        """Some servers send no deltas, or not all of them."""
        self._add(place, kind, whole[self._streamed[place, kind] :])

    def _complete(self, place: Any, item: Json) -> None:
        if place in self._done:
            return
        self._done[place] = item
        self._open(place, item)
        kind, part, content = item["type"], self.out.get(place), item.get("content") or ()
        if kind == "message":
            self._add_rest(place, Text, "".join(each.get("text") or "" for each in content))
            self._add_rest(place, Refusal, "".join(each.get("refusal") or "" for each in content))
            if any(each.get("annotations") for each in content) and not self.out.same_format:
                self.out.drop("annotations")
        elif isinstance(part, Call):
            part.name = part.name or item["name"]
            self._add_rest(place, Call, item.get("arguments") or item.get("input") or "")
        elif isinstance(part, Thinking):
            # Only the finished item has the whole of `encrypted_content`.
            part.signature, part.id = item.get("encrypted_content"), item.get("id")
            self._add_rest(place, Thinking, "\n\n".join(each["text"] for each in item.get("summary") or content))
        elif not self.out.same_format:
            self.out.drop(kind, visibly=kind == "image_generation_call")
        self.out.close(place)
