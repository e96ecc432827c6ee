"""An Anthropic reply, into neutral blocks."""

from typing import Any

from sseproxy.core.events import Finish, Reason
from sseproxy.core.jsontext import Json, as_object, as_text, without
from sseproxy.core.model import Call, Part, Text, Thinking
from sseproxy.formats.interfaces import Decoder
from sseproxy.formats.sequencer import Sequencer

_REASONS: dict[str, Reason] = {"max_tokens": "length", "model_context_window_exceeded": "length", "refusal": "filtered"}
_PIECES = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


class AnthropicDecoder(Decoder):
    def __init__(self, out: Sequencer) -> None:
        super().__init__(out)
        self._natives: dict[Any, tuple[Json, list[str]]] = {}  # server-side blocks, gathered until they stop
        self._message: Json = {"usage": {}}

    def frame(self, data: Json) -> None:
        kind = data.get("type")
        if kind == "content_block_delta":
            self._delta(data["index"], data["delta"])
        elif kind == "content_block_start":
            self._open(data["index"], data["content_block"])
        elif kind == "content_block_stop":
            self._close(data["index"])
        elif kind == "message_start":
            self.body(data["message"])
        elif kind == "message_delta":
            self._note(without(data, "type", "delta") | (data.get("delta") or {}))

    def body(self, data: Json) -> None:
        self.out.start(data.get("id"), data.get("model"))
        for index, block in enumerate(data.get("content") or ()):
            self._open(index, block)
            self._close(index)
        self._note(without(data, "content"))

    def end(self) -> Finish:
        for index in list(self._natives):
            self._close(index)
        self.out.finish.reason = _REASONS.get(self._message.get("stop_reason", ""), "stop")
        if self.out.same_format:
            self.out.finish.extra = self._message
        return super().end()

    def _note(self, fields: Json) -> None:
        usage = self._message["usage"]
        usage |= {name: value for name, value in (fields.get("usage") or {}).items() if value or name not in usage}
        self._message |= {name: value for name, value in without(fields, "usage").items() if value is not None}

    def _open(self, index: int, block: Json) -> None:
        kind = block["type"]
        part: Part
        if kind == "text":
            part = Text(text=block.get("text") or "", extra=without(block, "type", "text"))
        elif kind == "thinking":
            part = Thinking(text=block.get("thinking") or "", signature=block.get("signature") or None)
        elif kind == "redacted_thinking":
            part = Thinking(signature=block["data"], redacted=True)
        elif kind == "tool_use":
            text = as_text(block["input"]) if block.get("input") else ""
            extra = without(block, "type", "id", "name", "input")
            part = Call(id=block.get("id") or "", name=block["name"], text=text, extra=extra)
        else:
            self._natives[index] = (block, [])
            return
        if block.get("citations") and not self.out.same_format:
            self.out.drop("citations")
        self.out.open(index, part)

    def _delta(self, index: int, delta: Json) -> None:
        kind = delta["type"]
        if index in self._natives:
            block, pieces = self._natives[index]
            pieces.append(delta.get("partial_json") or "")
            block |= without(delta, "type", "partial_json")
        elif kind in _PIECES:
            self.out.append(index, delta[_PIECES[kind]])
        elif kind == "signature_delta" and isinstance(part := self.out.get(index), Thinking):
            part.signature = (part.signature or "") + delta["signature"]
        elif kind == "citations_delta" and (text := self.out.get(index)) and text.extra is not None:
            text.extra["citations"] = text.extra.get("citations") or []
            text.extra["citations"].append(delta["citation"])
        else:
            self.out.drop(kind.removesuffix("_delta"))

    def _close(self, index: int) -> None:
        if index not in self._natives:
            return self.out.close(index)
        block, pieces = self._natives.pop(index)
        if given := as_object("".join(pieces)):
            block["input"] = given
        return self.out.native(block["type"], block)
