"""A Converse reply, into neutral blocks."""

from base64 import b64decode, b64encode

from sseproxy.core.errors import bad_answer
from sseproxy.core.events import Reason
from sseproxy.core.jsontext import Json, as_text
from sseproxy.core.model import Call, Text, Thinking
from sseproxy.formats.converse.classify import blocks_of, is_clients_call
from sseproxy.formats.interfaces import Decoder
from sseproxy.formats.sequencer import Sequencer

_REASONS: dict[str, Reason] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "guardrail_intervened": "filtered",
    "content_filtered": "filtered",
}
_MEDIA = ("image", "audio", "video", "document")


class ConverseDecoder(Decoder):
    """Only a tool call announces its block. Text and reasoning just begin, so blocks are keyed by index and kind."""

    def __init__(self, out: Sequencer) -> None:
        super().__init__(out)
        self._servers_calls: set[int] = set()

    def frame(self, data: Json) -> None:
        if event := data.get("contentBlockDelta"):
            self._delta(event.get("contentBlockIndex", 0), event["delta"])
        elif event := data.get("contentBlockStart"):
            self._start(event.get("contentBlockIndex", 0), event.get("start") or {})
        elif "contentBlockStop" in data:
            self._close(data["contentBlockStop"].get("contentBlockIndex", 0))
        elif "messageStart" in data:
            self.out.start()
        elif (event := data.get("messageStop")) and event.get("stopReason"):
            self._stop(event)

    def body(self, data: Json) -> None:
        self._stop(data)
        for index, block in enumerate(blocks_of(data)):
            self._start(index, block)
            self._delta(index, _as_delta(block))
            self._close(index)

    def _start(self, index: int, start: Json) -> None:
        if is_clients_call(start):
            use = start["toolUse"]
            self.out.open((index, Call), Call(id=use.get("toolUseId") or "", name=use["name"]))
        elif "toolUse" in start:
            self._servers_calls.add(index)
            self.out.drop("server_tool_use")

    def _delta(self, index: int, delta: Json) -> None:
        for kind, value in delta.items():
            if not value or index in self._servers_calls:
                continue
            if kind == "text":
                self._text(index, value)
            elif kind == "toolUse":
                self.out.append((index, Call), value.get("input") or "")
            elif kind == "reasoningContent":
                self._reasoning(index, value)
            else:
                self.out.drop("citations" if kind == "citation" else kind, visibly=kind in _MEDIA)

    def _text(self, index: int, text: str) -> None:
        if not self.out.get((index, Text)):
            self.out.open((index, Text), Text())
        self.out.append((index, Text), text)

    def _reasoning(self, index: int, delta: Json) -> None:
        if not any(delta.values()):
            return
        key, hidden = (index, Thinking), delta.get("redactedContent")
        if not isinstance(thought := self.out.get(key), Thinking):
            self.out.open(key, thought := Thinking(redacted=bool(hidden)))
        if text := delta.get("text"):
            self.out.append(key, text)
        if hidden and thought.signature:  # each piece is base64 of its own
            thought.signature = b64encode(b64decode(thought.signature) + b64decode(hidden)).decode()
        elif signature := hidden or delta.get("signature"):
            thought.signature = (thought.signature or "") + signature

    def _close(self, index: int) -> None:
        for kind in (Thinking, Text, Call):
            self.out.close((index, kind))

    def _stop(self, event: Json) -> None:
        if (reason := event["stopReason"]) not in _REASONS:
            raise bad_answer(f"stopped without a whole answer ({reason})")
        self.out.finish.reason = _REASONS[reason]


def _as_delta(block: Json) -> Json:
    """A whole block, as the one delta that would have streamed it."""
    if "toolUse" in block:
        return {"toolUse": {"input": as_text(block["toolUse"].get("input") or {})}}
    if reasoning := block.get("reasoningContent"):
        return {"reasoningContent": reasoning.get("reasoningText") or reasoning}
    if cited := block.get("citationsContent"):
        text = "".join(each.get("text") or "" for each in cited.get("content") or ())
        return {"text": text, "citation": cited.get("citations")}
    return block
