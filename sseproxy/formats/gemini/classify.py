"""What each frame of a Gemini reply means."""

from sseproxy.core.jsontext import Json
from sseproxy.formats.gemini.usage import read_billing, read_tokens
from sseproxy.formats.interfaces import Classifier, Signal
from sseproxy.formats.reasons import GEMINI, breakdown


class GeminiClassifier(Classifier):
    ends_on_close = True

    def __init__(self, choices: int) -> None:
        super().__init__(choices)
        self._open: set[int] = set()
        self._finished: set[int] = set()
        self._usage: Json = {}
        self._queries = 0
        self._finish: Json | None = None  # the chunk that ended the answer, which some servers send twice
        self._went_on = False

    def frame(self, data: Json) -> Signal:
        if data.get("error") or (data := unwrapped(data)).get("error"):
            return Signal.ERROR
        if data == self._finish and not self._went_on:
            return Signal.STRAY
        signal = self._candidates(data)
        usage = data.get("usageMetadata")
        if isinstance(usage, dict) and (usage.get("promptTokenCount") or usage.get("candidatesTokenCount")):
            self._usage, self.tokens = usage, read_tokens(usage)
        if self._usage and (self._finished or not self.billing):  # every chunk has usage, and this is the slow part
            self.billing = read_billing(self._usage, data.get("modelVersion"), self._queries)
        blocked = "promptFeedback" in data and (data["promptFeedback"] or {}).get("blockReason")
        return Signal.FINISH if blocked else signal

    def body(self, data: Json) -> Signal:
        signal = self.frame(data)
        if signal is Signal.ERROR:
            return signal
        return Signal.END if signal is Signal.OPENING else Signal.LAST

    def _candidates(self, data: Json) -> Signal:
        said = more = False
        for candidate in filter(None, data.get("candidates") or ()):
            index = candidate.get("index") or 0
            for part in filter(None, (candidate.get("content") or {}).get("parts") or ()):
                said = said or any(part.values())
                if part.get("functionCall"):
                    self.calling = True
                if index in self._finished and any(part.get(kind) for kind in ("text", "functionCall", "inlineData")):
                    more = self._went_on = True
            if grounding := candidate.get("groundingMetadata"):
                self._queries = max(self._queries, len(grounding.get("webSearchQueries") or ()))
            if reason := finish_reason(candidate):
                self._finished.add(index)
                self._open.discard(index)
                self._finish, said = data, True
                self.breakdown = self.breakdown or breakdown(GEMINI, reason)
            elif index not in self._finished:
                self._open.add(index)
        if not said:
            return Signal.OPENING
        if self._open or len(self._finished) < self.choices:
            return Signal.OUTPUT
        return Signal.MORE if more else Signal.FINISH


def unwrapped(data: Json) -> Json:
    """A reply without its Cloud Code envelope, if it has one."""
    return data["response"] if isinstance(data.get("response"), dict) else data


def finish_reason(candidate: Json) -> str | None:
    reason = candidate.get("finishReason")
    return None if reason == "FINISH_REASON_UNSPECIFIED" else reason
