"""A Gemini reply, into neutral blocks."""

from sseproxy.core.errors import bad_answer
from sseproxy.core.events import Finish
from sseproxy.core.jsontext import Json, as_text, present, without
from sseproxy.core.model import Call, Source, Text, Thinking
from sseproxy.formats.gemini.classify import finish_reason, unwrapped
from sseproxy.formats.interfaces import Decoder
from sseproxy.formats.reasons import GEMINI
from sseproxy.formats.sequencer import Sequencer
from sseproxy.formats.sources import source_of


class GeminiDecoder(Decoder):
    def __init__(self, out: Sequencer) -> None:
        super().__init__(out)
        self._native: Json = {"top": {}, "candidate": {}}
        self._queries: dict[str, None] = {}
        self._sources: list[Source | None] = []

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
