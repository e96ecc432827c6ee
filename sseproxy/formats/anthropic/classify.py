"""What each frame of an Anthropic reply means."""

from sseproxy.core.jsontext import Json
from sseproxy.formats.anthropic.usage import read_usage
from sseproxy.formats.interfaces import Classifier, Signal
from sseproxy.formats.reasons import ANTHROPIC, breakdown


class AnthropicClassifier(Classifier):
    def __init__(self, choices: int) -> None:
        super().__init__(choices)
        self._usage: Json = {}
        self._model: str | None = None
        self._finished = False

    def frame(self, data: Json) -> Signal:
        kind = data.get("type")
        if kind == "error" or data.get("error"):
            return Signal.ERROR
        if kind == "content_block_delta":
            return Signal.MORE if self._finished else Signal.OUTPUT
        if kind == "content_block_start":
            block = data["content_block"]
            self._note_block(block)
            if block.get("type") == "text" and not block.get("text"):
                return Signal.OPENING
            return Signal.MORE if self._finished else Signal.OUTPUT
        if kind == "message_start":
            message = data.get("message") or {}
            self._note_message(message)
            return Signal.OUTPUT if message.get("content") else Signal.OPENING
        if kind == "ping":
            return Signal.OPENING
        if kind == "message_stop":
            return Signal.END
        if kind == "message_delta":
            self._count(data.get("usage"))
            if reason := (data.get("delta") or {}).get("stop_reason"):
                self._finished, self.breakdown = True, breakdown(ANTHROPIC, reason)
        return Signal.FINISH if self._finished else Signal.OUTPUT

    def body(self, data: Json) -> Signal:
        if data.get("type") == "error" or data.get("error"):
            self._count(data.get("usage"))
            return Signal.ERROR
        if not isinstance(data.get("content"), list):
            return Signal.END
        self._note_message(data)
        return Signal.LAST

    def _note_message(self, message: Json) -> None:
        self._model = message.get("model")
        self._count(message.get("usage"))
        for block in filter(None, message.get("content") or ()):
            self._note_block(block)
        if reason := message.get("stop_reason"):
            self.breakdown = breakdown(ANTHROPIC, reason)

    def _note_block(self, block: Json) -> None:
        if block.get("type") == "tool_use":
            self.calling = True

    def _count(self, usage: Json | None) -> None:
        """Counts are cumulative, and a later frame may leave out or zero an earlier one."""
        if usage and isinstance(usage, dict):
            self._usage |= {name: value for name, value in usage.items() if value}
            self.tokens, self.billing = read_usage(self._usage, self._model)
