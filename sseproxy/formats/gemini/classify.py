"""What each frame of a Gemini reply means, and its usage."""

from sseproxy.core.jsontext import Json
from sseproxy.core.record import Tokens
from sseproxy.formats.interfaces import Classifier, Signal, count


class GeminiClassifier(Classifier):
    ends_on_close = True

    def __init__(self, choices: int) -> None:
        super().__init__(choices)
        self._open: set[int] = set()
        self._finished: set[int] = set()
        self._usage: Json = {}
        self._finish: Json | None = None

    def frame(self, data: Json) -> Signal:
        if data.get("error") or (data := unwrapped(data)).get("error"):
            return Signal.ERROR
        if (usage := data.get("usageMetadata")) and usage != self._usage:
            self._count(usage)
        if "promptFeedback" in data and (data["promptFeedback"] or {}).get("blockReason"):
            return Signal.FINISH
        if data == self._finish:
            return Signal.STRAY
        said = False
        for candidate in data.get("candidates") or ():
            index = candidate.get("index") or 0
            if finish_reason(candidate):
                self._finished.add(index)
                self._open.discard(index)
                self._finish = data
            elif index not in self._finished:
                self._open.add(index)
            parts = (candidate.get("content") or {}).get("parts") or ()
            for part in parts:
                if part.get("functionCall"):
                    self.calling = True
            said = said or self._finish is data or any(any(part.values()) for part in parts)
        if not said:
            return Signal.OPENING
        return Signal.OUTPUT if self._open or len(self._finished) < self.choices else Signal.FINISH

    def body(self, data: Json) -> Signal:
        signal = self.frame(data)
        if signal is Signal.ERROR:
            return signal
        return Signal.END if signal is Signal.OPENING else Signal.LAST

    def _count(self, usage: Json) -> None:
        self._usage = usage
        if "promptTokenCount" in usage or "candidatesTokenCount" in usage:
            thoughts = count(usage, "thoughtsTokenCount")
            self.tokens = Tokens(
                input=count(usage, "promptTokenCount") + count(usage, "toolUsePromptTokenCount"),
                output=count(usage, "candidatesTokenCount") + thoughts,
                cached=count(usage, "cachedContentTokenCount"),
                reasoning=thoughts,
            )


def unwrapped(data: Json) -> Json:
    """A reply without its Cloud Code envelope, if it has one."""
    return data["response"] if isinstance(data.get("response"), dict) else data


def finish_reason(candidate: Json) -> str | None:
    reason = candidate.get("finishReason")
    return None if reason == "FINISH_REASON_UNSPECIFIED" else reason
