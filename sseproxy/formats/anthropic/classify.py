"""What each frame of an Anthropic reply means, and its usage."""

from sseproxy.core.jsontext import Json
from sseproxy.core.record import Tokens
from sseproxy.formats.interfaces import Classifier, Signal, count

_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")


class AnthropicClassifier(Classifier):
    def __init__(self, choices: int) -> None:
        super().__init__(choices)
        self._usage = dict.fromkeys(_COUNTS, 0)
        self._said = Signal.OUTPUT

    def frame(self, data: Json) -> Signal:
        kind = data.get("type")
        if kind == "error" or data.get("error"):
            return Signal.ERROR
        if kind == "content_block_delta":
            return self._said
        if kind == "message_start":
            self._count(data["message"].get("usage"))
            self._note_blocks(data["message"].get("content") or [])
            return Signal.OUTPUT if data["message"].get("content") else Signal.OPENING
        if kind == "content_block_start":
            self._note_blocks([data["content_block"]])
        if kind == "ping" or (kind == "content_block_start" and _is_empty_text(data["content_block"])):
            return Signal.OPENING
        if kind == "message_delta":
            self._count(data.get("usage"))
            if (data.get("delta") or {}).get("stop_reason"):
                self._said = Signal.FINISH
        return Signal.END if kind == "message_stop" else self._said

    def body(self, data: Json) -> Signal:
        self._count(data.get("usage"))
        if data.get("type") == "error" or data.get("error"):
            return Signal.ERROR
        if not isinstance(data.get("content"), list):
            return Signal.END
        self._note_blocks(data["content"])
        return Signal.LAST

    def _note_blocks(self, blocks: list[Json]) -> None:
        if any(block.get("type") == "tool_use" for block in blocks):
            self.calling = True

    def _count(self, usage: Json | None) -> None:
        """Counts are cumulative, and a later frame may leave out or zero an earlier one."""
        if usage:
            self._usage |= {name: count(usage, name) for name in _COUNTS if count(usage, name)}
            fresh, cached, written, output = self._usage.values()
            reasoning = count(usage.get("output_tokens_details"), "thinking_tokens")
            total = fresh + cached + written
            self.tokens = Tokens(input=total, output=output, cached=cached, cache_write=written, reasoning=reasoning)


def _is_empty_text(block: Json) -> bool:
    return block.get("type") == "text" and not block.get("text")
