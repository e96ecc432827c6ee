"""What each frame of a Chat Completions reply means, and its usage."""

from sseproxy.core.jsontext import Json
from sseproxy.core.record import Tokens
from sseproxy.formats.interfaces import Classifier, Signal, count
from sseproxy.formats.reading import is_filled


class ChatClassifier(Classifier):
    ends_on_done = True

    def __init__(self, choices: int) -> None:
        super().__init__(choices)
        self._open: set[int] = set()
        self._finished: set[int] = set()
        self._calling: set[int] = set()
        self._latest: Json = {}

    def frame(self, data: Json) -> Signal:
        if usage := data.get("usage") or ("x_groq" in data and data["x_groq"].get("usage")):
            self.tokens = _tokens(usage)
        choices = data.get("choices")
        if data.get("error") or (choices is None and ("message" in data or "detail" in data)):
            return Signal.ERROR
        said = False
        for choice in choices or ():
            index, delta = choice.get("index") or 0, choice.get("delta") or choice.get("message") or {}
            if delta.get("tool_calls"):
                self._calling.add(index)
                self.calling = True
            elif "function_call" in delta and is_filled(delta["function_call"]):
                self.calling = True
            if reason := choice.get("finish_reason"):
                if reason == "error":
                    return Signal.ERROR
                self._finished.add(index)
                self._open.discard(index)
            elif index not in self._finished:
                self._open.add(index)
            if reason or delta.get("content") or any(is_filled(v) for name, v in delta.items() if name != "role"):
                said, self._latest = True, data
        if not said and not (self._finished and self._open):
            return Signal.OPENING
        return Signal.OUTPUT if self._open or len(self._finished) < self.choices else Signal.FINISH

    def body(self, data: Json) -> Signal:
        if self.frame(data) is Signal.ERROR:
            return Signal.ERROR
        return Signal.LAST if data.get("choices") else Signal.END

    def missing_finish(self) -> Json | None:
        choices: list[Json] = [
            {"index": index, "delta": {}, "finish_reason": "tool_calls" if index in self._calling else "stop"}
            for index in self._open
        ]
        head: Json = {name: self._latest[name] for name in ("id", "object", "created", "model") if name in self._latest}
        return {**head, "choices": choices} if choices else None


def _tokens(usage: Json) -> Tokens:
    details = usage.get("prompt_tokens_details")
    tokens = Tokens(
        input=count(usage, "prompt_tokens"),
        output=count(usage, "completion_tokens"),
        cached=count(details, "cached_tokens") or count(usage, "prompt_cache_hit_tokens"),
        cache_write=count(details, "cache_write_tokens"),
        reasoning=count(usage.get("completion_tokens_details"), "reasoning_tokens"),
    )
    if count(usage, "total_tokens") == tokens.input + tokens.output + tokens.reasoning:
        tokens.output += tokens.reasoning  # xAI counts reasoning beside the completion, not in it
    return tokens
