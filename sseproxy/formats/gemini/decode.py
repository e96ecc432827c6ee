"""A Gemini reply, into neutral blocks."""

from sseproxy.core.errors import bad_answer
from sseproxy.core.events import Finish
from sseproxy.core.jsontext import Json, as_text, without
from sseproxy.core.model import Call, Text, Thinking
from sseproxy.formats.gemini.classify import finish_reason, unwrapped
from sseproxy.formats.interfaces import Decoder
from sseproxy.formats.sequencer import Sequencer

_FILTERED = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "LANGUAGE", "MODEL_ARMOR")
_BROKEN = ("MALFORMED_", "UNEXPECTED_TOOL_CALL", "TOO_MANY_TOOL_CALLS", "MISSING_THOUGHT_SIGNATURE")
_SOURCES = ("groundingMetadata", "citationMetadata")


class GeminiDecoder(Decoder):
    def __init__(self, out: Sequencer) -> None:
        super().__init__(out)
        self._native: Json = {"top": {}, "candidate": {}}

    def frame(self, data: Json) -> None:
        data = unwrapped(data)
        self.out.start(data.get("responseId"), data.get("modelVersion"))
        if (data.get("promptFeedback") or {}).get("blockReason"):
            self.out.finish.reason = "filtered"
        for position, candidate in enumerate(data.get("candidates") or ()):
            if position or candidate.get("index"):
                raise bad_answer("sent several candidates, which cannot be rebuilt as one reply")
            for part in (candidate.get("content") or {}).get("parts") or ():
                self._part(part)
            if self.out.same_format:
                self._native["candidate"] |= without(candidate, "content")
            else:
                self._candidate(candidate)
        if self.out.same_format:
            self._native["top"] |= without(data, "candidates")

    def end(self) -> Finish:
        self.out.finish.extra = self._native if self.out.same_format else None
        return super().end()

    def _candidate(self, candidate: Json) -> None:
        for name in _SOURCES:
            if candidate.get(name):
                self.out.drop(name)
        if not (reason := finish_reason(candidate)):
            return
        if reason.startswith(_BROKEN):
            raise bad_answer(f"stopped with {reason}: {candidate.get('finishMessage') or 'no details'}".rstrip("."))
        filtered = reason.removeprefix("IMAGE_") in _FILTERED
        self.out.finish.reason = "length" if reason == "MAX_TOKENS" else "filtered" if filtered else "stop"

    def _part(self, part: Json) -> None:
        if self.out.same_format and part.keys() - {"text", "thought"}:
            return self.out.native("part", part)
        if part.get("thought") and part.get("text"):
            self.out.write(Thinking, part["text"])
        if signature := part.get("thoughtSignature"):
            self._sign(signature)
        if call := part.get("functionCall"):
            if call.get("willContinue") or "partialArgs" in call:
                raise bad_answer("streamed a function call in parts, which was not asked for")
            self.out.whole(Call(id=call.get("id") or "", name=call["name"], text=as_text(call.get("args") or {})))
        elif part.get("text") and not part.get("thought"):
            self.out.write(Text, part["text"])
        elif "text" not in part:
            for kind in part.keys() - {"thought", "thoughtSignature", "functionCall"}:
                self.out.drop(kind, visibly=kind in ("inlineData", "fileData") and not part.get("thought"))
        return None

    def _sign(self, signature: str) -> None:
        """A signature stands for the reasoning before its part, so it travels as a block before that part."""
        if isinstance(thought := self.out.latest(Thinking), Thinking):
            thought.signature = signature
            self.out.close(Thinking)
        else:
            self.out.whole(Thinking(signature=signature))
