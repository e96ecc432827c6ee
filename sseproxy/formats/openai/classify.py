"""What each frame of a Chat Completions reply means."""

from typing import Any

from sseproxy.core.jsontext import Json
from sseproxy.formats.interfaces import Classifier, Signal
from sseproxy.formats.openai.usage import read_usage, usage_from_timings
from sseproxy.formats.reading import is_filled
from sseproxy.formats.reasons import CHAT, breakdown, meaning

REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text", "thinking", "thinking_content", "thought")
_OUTPUT_FIELDS = ("content", "tool_calls", "function_call", "refusal", *REASONING_FIELDS)


class ChatClassifier(Classifier):
    ends_on_done = True

    def __init__(self, choices: int) -> None:
        super().__init__(choices)
        self._open: set[int] = set()
        self._finished: set[int] = set()
        self._calling: set[int] = set()
        self._latest: Json = {}

    def frame(self, data: Json) -> Signal:
        if usage := data.get("usage") or (data.get("x_groq") or {}).get("usage"):
            self._count(usage, data)
        choices = data.get("choices")
        if data.get("error") or (choices is None and (data.get("message") or data.get("detail"))):
            return Signal.ERROR
        said = more = False
        for choice in filter(None, choices or ()):
            index, delta = choice.get("index") or 0, choice.get("delta") or choice.get("message") or {}
            if delta.get("tool_calls") or ("function_call" in delta and is_filled(delta["function_call"])):
                self._calling.add(index)
                self.calling = True
            if index not in self._finished:
                self._open.add(index)
            elif any(is_filled(delta.get(name)) for name in _OUTPUT_FIELDS):
                more = True
            if "usage" in choice and not usage:
                self._count(choice["usage"], data)
            if reason := choice.get("finish_reason") and finish_reason(choice):
                if reason == "error":
                    return Signal.ERROR
                self._finish(index, reason, data)
            if reason or delta.get("content") or any(is_filled(v) for name, v in delta.items() if name != "role"):
                said, self._latest = True, data
        if not said and not (self._finished and self._open):
            return Signal.OPENING
        if self._open or len(self._finished) < self.choices:
            return Signal.OUTPUT
        return Signal.MORE if more else Signal.FINISH

    def body(self, data: Json) -> Signal:
        if self.frame(data) is Signal.ERROR:
            return Signal.ERROR
        return Signal.LAST if any(data.get("choices") or ()) else Signal.END

    def missing_finish(self) -> Json | None:
        choices: list[Json] = [
            {"index": index, "delta": {}, "finish_reason": "tool_calls" if index in self._calling else "stop"}
            for index in self._open
        ]
        head: Json = {name: self._latest[name] for name in ("id", "object", "created", "model") if name in self._latest}
        return {**head, "choices": choices} if choices else None

    def _finish(self, index: int, reason: str, data: Json) -> None:
        self._finished.add(index)
        self._open.discard(index)
        if meaning(CHAT, reason):
            self.breakdown = self.breakdown or breakdown(CHAT, reason)
        elif "unknown_finish_reason" not in self.repairs:
            self.repairs.append("unknown_finish_reason")
        if "timings" in data and not self.tokens:
            self._count(usage_from_timings(data["timings"]), data)

    def _count(self, usage: Any, data: Json) -> None:
        """Some servers pad their chunks with a usage of zeros."""
        if isinstance(usage, dict):
            tokens, billing = read_usage(usage, data)
            if tokens.input or tokens.output or billing.usd:
                self.tokens, self.billing = tokens, billing


def finish_reason(choice: Json) -> str | None:
    reason: str | None = choice.get("finish_reason")
    if not reason or reason.lower() in ("null", "none"):
        return None
    # OpenRouter says `stop` for a vendor's reason that it does not know, and gives that one beside it.
    native = choice.get("native_finish_reason")
    hidden = meaning(CHAT, reason) == "stop" and isinstance(native, str) and meaning(CHAT, native) not in ("stop", None)
    return native if hidden else reason
