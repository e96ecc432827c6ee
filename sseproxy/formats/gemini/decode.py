"""Reads a Gemini reply: what each frame means, its neutral blocks and its usage."""

from collections import Counter
from typing import Any

from sseproxy.core.errors import bad_answer
from sseproxy.core.events import Finish
from sseproxy.core.jsontext import Json, as_text, present, without
from sseproxy.core.model import Call, Text, Thinking, WebSource
from sseproxy.core.record import Billing, Tokens
from sseproxy.formats.interfaces import Classifier, Decoder, Signal, count
from sseproxy.formats.outcome import GEMINI, billing_of, breakdown
from sseproxy.formats.sequencer import Sequencer
from sseproxy.formats.sources import source_of

_MEDIA = {"AUDIO": "audio", "IMAGE": "image", "DOCUMENT": "image", "VIDEO": "video"}
_DETAILS = {
    "promptTokensDetails": "input_{}_tokens",
    "toolUsePromptTokensDetails": "input_{}_tokens",
    "cacheTokensDetails": "cache_{}_read_tokens",
    "candidatesTokensDetails": "output_{}_tokens",
}
_TRAFFIC = {"ON_DEMAND_PRIORITY": "priority", "ON_DEMAND_FLEX": "flex"}  # Vertex's names for the tiers
_ONE_FEE_FOR_ALL_QUERIES = ("gemini-1", "gemini-2")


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
        has_output = more = False
        for candidate in filter(None, data.get("candidates") or ()):
            index = candidate.get("index") or 0
            for part in filter(None, (candidate.get("content") or {}).get("parts") or ()):
                has_output = has_output or any(part.values())
                if part.get("functionCall"):
                    self.calling = True
                if index in self._finished and any(part.get(kind) for kind in ("text", "functionCall", "inlineData")):
                    more = self._went_on = True
            if grounding := candidate.get("groundingMetadata"):
                self._queries = max(self._queries, len(grounding.get("webSearchQueries") or ()))
            if reason := finish_reason(candidate):
                self._finished.add(index)
                self._open.discard(index)
                self._finish, has_output = data, True
                self.breakdown = self.breakdown or breakdown(GEMINI, reason)
            elif index not in self._finished:
                self._open.add(index)
        if not has_output:
            return Signal.OPENING
        if self._open or len(self._finished) < self.choices:
            return Signal.OUTPUT
        return Signal.MORE if more else Signal.FINISH


class GeminiDecoder(Decoder):
    def __init__(self, out: Sequencer) -> None:
        super().__init__(out)
        self._native: Json = {"top": {}, "candidate": {}}
        self._queries: dict[str, None] = {}
        self._sources: list[WebSource | None] = []

    def frame(self, data: Json) -> None:
        data = unwrapped(data)
        self.out.start(data.get("responseId"), data.get("modelVersion"))
        if (data.get("promptFeedback") or {}).get("blockReason"):
            self.out.finish.reason = "filtered"
        for position, candidate in enumerate(filter(None, data.get("candidates") or ())):
            if position or candidate.get("index"):
                raise bad_answer("sent several candidates, which cannot be rebuilt as one reply")
            if not self.out.same_format and ("groundingMetadata" in candidate or "citationMetadata" in candidate):
                self._ground(candidate)  # first, since a signature among the parts ends the text that it cites
            for part in filter(None, (candidate.get("content") or {}).get("parts") or ()):
                self._part(part)
            if reason := finish_reason(candidate):
                self.out.stop_for(GEMINI, reason, candidate.get("finishMessage"))
            if self.out.same_format:
                self._native["candidate"] |= without(candidate, "content")
        if self.out.same_format:
            self._native["top"] |= without(data, "candidates")

    def end(self) -> Finish:
        if self._queries or any(self._sources):
            self.out.search("; ".join(self._queries), self._sources)
        self.out.finish.extra = self._native if self.out.same_format else None
        return super().end()

    def _ground(self, candidate: Json) -> None:
        """Chunks are numbered across the frames of a stream."""
        grounding = candidate.get("groundingMetadata") or {}
        self._queries |= dict.fromkeys(filter(None, grounding.get("webSearchQueries") or ()))
        pages = [(chunk or {}).get("web") or {} for chunk in grounding.get("groundingChunks") or ()]
        sources = [source_of(page.get("uri"), page.get("title")) for page in pages]
        if sources[: len(self._sources)] == self._sources:  # some servers give the whole list each time
            self._sources.clear()
        self._sources += sources
        if None in sources:
            self.out.drop("groundingMetadata")
        for support in filter(None, grounding.get("groundingSupports") or ()):
            quote = (support.get("segment") or {}).get("text")
            for index in support.get("groundingChunkIndices") or ():
                if quote and type(index) is int and 0 <= index < len(self._sources):
                    self.out.cite(self._sources[index], quote=quote)
        if candidate.get("citationMetadata"):
            self.out.drop("citationMetadata")

    def _part(self, part: Json) -> None:
        if self.out.same_format and part.keys() - {"text", "thought"}:
            return self.out.native("part", part)
        if part.get("thought") and part.get("text"):
            self.out.write(Thinking, part["text"])
        if signature := part.get("thoughtSignature"):
            self._sign(signature)
        if call := part.get("functionCall"):
            if call.get("willContinue") or call.get("partialArgs"):
                raise bad_answer("streamed a function call in parts, which was not asked for")
            arguments = call.get("args") or {}
            text = arguments if isinstance(arguments, str) else as_text(arguments)
            self.out.whole(Call(id=call.get("id") or "", name=call["name"], text=text))
        elif part.get("text") and not part.get("thought"):
            self.out.write(Text, part["text"])
        elif part.get("text") is None:
            for kind in present(**part).keys() - {"thought", "thoughtSignature", "functionCall", "text"}:
                self.out.drop(kind, visibly=kind in ("inlineData", "fileData") and not part.get("thought"))
        return None

    def _sign(self, signature: str) -> None:
        """A signature stands for the reasoning before its part, so it travels as a block before that part."""
        if isinstance(thought := self.out.latest(Thinking), Thinking):
            thought.signature = signature
            self.out.close(Thinking)
        else:
            self.out.whole(Thinking(signature=signature))


def read_tokens(usage: Json) -> Tokens:
    thoughts = count(usage, "thoughtsTokenCount")
    return Tokens(
        input=count(usage, "promptTokenCount") + count(usage, "toolUsePromptTokenCount"),
        output=count(usage, "candidatesTokenCount") + thoughts,
        cached=count(usage, "cachedContentTokenCount"),
        reasoning=thoughts,
    )


def read_billing(usage: Json, model: Any, queries: int) -> Billing:
    units = Counter(web_searches=min(queries, 1) if str(model).startswith(_ONE_FEE_FOR_ALL_QUERIES) else queries)
    for name, unit in _DETAILS.items():
        for detail in usage[name] if isinstance(usage.get(name), list) else ():
            if isinstance(detail, dict) and (medium := _MEDIA.get(str(detail.get("modality")))):
                units[unit.format(medium)] += count(detail, "tokenCount")
    tier = usage.get("serviceTier") or _TRAFFIC.get(str(usage.get("trafficType")))
    return billing_of(model, dict(units), service_tier=tier)


def unwrapped(data: Json) -> Json:
    """A reply without its Cloud Code envelope, if it has one."""
    return data["response"] if isinstance(data.get("response"), dict) else data


def finish_reason(candidate: Json) -> str | None:
    reason = candidate.get("finishReason")
    return None if reason == "FINISH_REASON_UNSPECIFIED" else reason
