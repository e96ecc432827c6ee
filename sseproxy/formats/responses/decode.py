"""Reads a Responses reply: what each frame means, and its neutral blocks."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from sseproxy.core.errors import bad_answer
from sseproxy.core.jsontext import Json, as_object, as_text
from sseproxy.core.model import Call, Part, Refusal, Text, Thinking
from sseproxy.formats.interfaces import Classifier, Decoder, Signal
from sseproxy.formats.openai.classify import read_usage
from sseproxy.formats.outcome import INCOMPLETE, meaning
from sseproxy.formats.responses.encode import check_item
from sseproxy.formats.sequencer import Sequencer
from sseproxy.formats.sources import cite_annotation, source_of

OPENINGS = frozenset(("response.created", "response.queued", "response.in_progress", "ping", "keepalive"))
_CLIENT_CALLS = frozenset(
    ("function_call", "custom_tool_call", "computer_call", "local_shell_call", "shell_call", "apply_patch_call")
)
ENDINGS = frozenset(("response.completed", "response.incomplete", "response.failed"))

_DELTAS: dict[str, type[Part]] = {
    "response.output_text.delta": Text,
    "response.refusal.delta": Refusal,
    "response.reasoning_summary_text.delta": Thinking,
    "response.reasoning_text.delta": Thinking,
    "response.reasoning.delta": Thinking,
    "response.reasoning_summary.delta": Thinking,
    "response.function_call_arguments.delta": Call,
    "response.custom_tool_call_input.delta": Call,
}
_CALLS = ("function_call", "custom_tool_call")


class ResponsesClassifier(Classifier):
    def frame(self, data: Json) -> Signal:
        kind = data.get("type")
        if kind == "error" or data.get("error"):
            return Signal.ERROR
        if data.get("delta") is not None:
            return Signal.OUTPUT
        if kind in ENDINGS:
            failed = self.body(data.get("response") or {}) is Signal.ERROR or kind == "response.failed"
            return Signal.ERROR if failed else Signal.LAST
        if item := data.get("item") or {}:
            self._note_item(item)
        if kind == "response.output_item.added":
            empty = item.get("type") == "message" and not item.get("content")
        else:
            empty = kind == "response.content_part.added" and _is_empty_text(data.get("part") or {})
        return Signal.OPENING if empty or kind in OPENINGS else Signal.OUTPUT

    def body(self, data: Json) -> Signal:
        items: list[Json] = list(filter(None, data.get("output") or ()))
        if isinstance(usage := data.get("usage"), dict) and usage:
            self.tokens, self.billing = read_usage(
                usage,
                data,
                web_searches=sum(map(is_web_search, items)),
                storage_searches=sum(item.get("type") == "file_search_call" for item in items),
            )
        if data.get("error") or data.get("status") == "failed":
            return Signal.ERROR
        if data.get("status") == "cancelled":
            self.breakdown = bad_answer("cancelled the response").message
        for item in items:
            self._note_item(item)
        return Signal.LAST if "output" in data else Signal.END

    def _note_item(self, item: Json) -> None:
        if item.get("type") in _CLIENT_CALLS or item.get("execution") == "client":
            self.calling = True


class ResponsesDecoder(Decoder):
    """Items are known by their place in `output`, since some servers change their ids from event to event."""

    def __init__(self, out: Sequencer) -> None:
        super().__init__(out)
        self._places: dict[Any, Any] = {}
        self._streamed: Counter[tuple[Any, type[Part]]] = Counter()  # characters
        self._done: dict[Any, Json] = {}
        self._phase: str | None = None  # of the latest message

    def frame(self, data: Json) -> None:
        kind, place = data.get("type", ""), data.get("output_index")
        if place is None:
            item_id = data.get("item_id") or (data.get("item") or {}).get("id")
            place = self._places.setdefault(item_id, len(self._places))
        elif data.get("item_id"):
            self._places[data["item_id"]] = place
        if kind in _DELTAS:
            self._add(place, _DELTAS[kind], "" if data["delta"] is None else data["delta"])
        elif kind == "response.output_item.added" and data["item"]:
            self._open(place, data["item"])
        elif kind == "response.output_item.done" and data["item"]:
            self._complete(place, data["item"])
        elif kind == "response.function_call_arguments.done":
            self._add_rest(place, Call, _arguments(data))
        elif kind == "response.reasoning_summary_part.added" and data.get("summary_index"):
            self._add(place, Thinking, "\n\n")
        elif kind == "response.created":
            self._places.clear()
            response = data.get("response") or {}
            self.out.start(response.get("id"), response.get("model"))
        elif kind in ENDINGS:
            response = data.get("response") or {}
            streamed = dict(self._places)  # these items may share an id, or have none
            for index, item in enumerate(filter(None, response.get("output") or ())):
                self._complete(streamed.get(item.get("id") or "", index), item)
            self._conclude(response | {"status": "incomplete"} if kind == "response.incomplete" else response)

    def body(self, data: Json) -> None:
        if data.get("status") not in (None, "completed", "incomplete", "cancelled"):
            raise bad_answer(f"sent a response that is {data['status']}, not finished")
        self.out.start(data.get("id"), data.get("model"))
        for place, item in enumerate(filter(None, data["output"] or ())):
            if self.out.same_format:
                self._keep(item, finished=data.get("status") != "incomplete")
            else:
                self._complete(place, item)
        self._conclude(data)

    def _keep(self, item: Json, finished: bool) -> None:
        check_item(item)
        if finished and item["type"] == "function_call" and as_object(_arguments(item) or "{}") is None:
            self.out.note_broken(item.get("name"))
        self.out.native(item["type"], item)

    def _conclude(self, response: Json) -> None:
        if response.get("status") == "cancelled":
            raise bad_answer("cancelled the response")
        if response.get("status") == "incomplete":
            reason = (response.get("incomplete_details") or {}).get("reason") or ""
            filtered = meaning(INCOMPLETE, reason) == "filtered"
            self.out.finish.reason = "filtered" if filtered else "length"
        if self.out.same_format:
            self.out.finish.extra = response | {"output": response.get("output") or list(self._done.values())}

    def _open(self, place: Any, item: Json) -> None:
        self._places[item.get("id")] = place
        if item["type"] == "message":
            self._phase = item["phase"] if isinstance(item.get("phase"), str) else None
        if self.out.get(place):
            return
        if item["type"] in _CALLS:
            custom = item["type"] == "custom_tool_call"
            call = Call(id=item.get("call_id") or "", name=item.get("name") or "", custom=custom)
            call.namespace = item["namespace"] if isinstance(item.get("namespace"), str) else None
            self.out.open(place, call)
        elif item["type"] == "reasoning":
            self.out.open(place, Thinking())

    def _add(self, place: Any, kind: type[Part], text: str) -> None:
        self._streamed[place, kind] += len(text)
        if kind is Call or (kind is Thinking and self.out.get(place)):
            self.out.append(place, text)
        elif text:
            self.out.write(kind, text)
            if self._phase and isinstance(part := self.out.latest(Text), Text):
                part.phase = self._phase

    def _add_rest(self, place: Any, kind: type[Part], whole: str) -> None:
        """Some servers send no deltas, or not all of them."""
        self._add(place, kind, whole[self._streamed[place, kind] :])

    def _complete(self, place: Any, item: Json) -> None:
        if place in self._done:
            return
        self._done[place] = item
        self._open(place, item)
        kind, part, content = item["type"], self.out.get(place), list(filter(None, item.get("content") or ()))
        if kind == "message":
            self._add_rest(place, Text, "".join(each.get("text") or "" for each in content))
            self._end_text(content)
            self._add_rest(place, Refusal, "".join(each.get("refusal") or "" for each in content))
        elif isinstance(part, Call):
            part.name = part.name or item["name"]
            self._add_rest(place, Call, _arguments(item))
        elif isinstance(part, Thinking):
            summary: list[Json] = list(filter(None, item.get("summary") or ()))
            # Only the finished item has the whole of `encrypted_content`.
            part.signature, part.id = item.get("encrypted_content"), item.get("id")
            self._add_rest(place, Thinking, "\n\n".join(each.get("text") or "" for each in summary or content))
        elif is_web_search(item) and item.get("status") != "failed":
            self._search(item.get("action") or {})
        elif not self.out.same_format:
            self.out.drop(kind, visibly=kind == "image_generation_call")
        self.out.close(place)

    def _end_text(self, content: list[Json]) -> None:
        """Each message is a text of its own, with its phase and its citations."""
        for each in content:
            for annotation in filter(None, each.get("annotations") or ()):
                if annotation.get("url") or not self.out.same_format:
                    cite_annotation(self.out, annotation)
        if self._phase and isinstance(text := self.out.latest(Text), Text):
            text.phase = self._phase
        self.out.close(Text)

    def _search(self, action: Json) -> None:
        query = action.get("query") or "; ".join(filter(None, action.get("queries") or ()))
        pages: Iterable[Json] = filter(None, action.get("sources") or ())
        self.out.search(query, [source_of(page.get("url"), page.get("title")) for page in pages])


def is_web_search(item: Json) -> bool:
    """The same kind of item also stands for opening a page and for looking in one."""
    return item.get("type") == "web_search_call" and (item.get("action") or {}).get("type") in ("search", None)


def _is_empty_text(part: Json) -> bool:
    return not (part.get("text") or part.get("refusal"))


def _arguments(call: Json) -> str:
    """Some servers give them as an object."""
    given = call.get("arguments") or call.get("input") or ""
    return given if isinstance(given, str) else as_text(given)
