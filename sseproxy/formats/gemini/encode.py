"""Writes a reply for a Gemini client, as events or as a streamed JSON array, and continues one that was cut."""

from collections.abc import Mapping
from typing import Any

from sseproxy.core.errors import ApiError
from sseproxy.core.events import BlockStart, Delta, Event, Finish, Reply, Start
from sseproxy.core.jsontext import Json, dumps, present
from sseproxy.core.model import Call, Native, Part, Search, Text, Thinking
from sseproxy.core.signatures import seal
from sseproxy.formats.gemini.decode import unwrapped
from sseproxy.formats.gemini.wire import GeminiWire, camel_case
from sseproxy.formats.interfaces import ClientRequest, Wire, Writer, plain
from sseproxy.formats.sources import Grounding
from sseproxy.formats.splicing import CUT_SHORT, Splicer, lowered
from sseproxy.framing.frame import Frame, Shape

_REASONS = {"stop": "STOP", "tools": "STOP", "length": "MAX_TOKENS", "filtered": "SAFETY"}


class GeminiWriter(Writer):
    def __init__(self, wire: Wire, asked: ClientRequest) -> None:
        super().__init__(wire, asked)
        self._enveloped = isinstance(wire, GeminiWire) and wire.enveloped
        self._shape = Shape.ELEMENT if asked.array else Shape.EVENT
        self._begun = False  # the array has its opening bracket
        self._head: Json = {}
        self._part = Part()
        self._thoughts: list[Thinking] = []  # their envelope goes on the next part
        self._grounding_parts: list[Part] = []  # texts and searches

    def forward(self, frame: Frame, data: Json | None) -> bytes:
        """Google's SDKs crash on a comment, so none gets through."""
        as_it_came = frame.shape is self._shape and not frame.commented
        if data is None:
            return frame.raw if as_it_came and not frame.raw.strip() else b""
        if as_it_came and bool(data.get("response")) == self._enveloped:
            self._begun = True
            return frame.raw
        return self._frame(dumps(self._wrapped(unwrapped(data))))

    def forward_body(self, frame: Frame, data: Json) -> bytes:
        if self.asked.operation != "generate" or bool(data.get("response")) == self._enveloped:
            return frame.raw
        return dumps(self._wrapped(unwrapped(data)))

    def event(self, event: Event) -> bytes:
        if isinstance(event, Delta):
            parts = [] if isinstance(self._part, Call) else self._text(self._part, event.text)
        elif isinstance(event, Start):
            self._head = self._heading(event)
            return b""
        elif isinstance(event, BlockStart):
            self._part = event.part
            return b""
        else:
            parts = self._ended(event.part)
        return self._frame(dumps(self._wrapped(self._chunk(parts)))) if parts else b""

    def finish(self, finish: Finish) -> bytes:
        return self._frame(dumps(self._last([], finish))) + self.terminator(None)

    def terminator(self, frame: Frame | None) -> bytes:
        if not self.asked.array:
            return b""
        return frame.raw if frame and frame.shape is Shape.BRACKET else b"]"

    def error_ending(self, error: ApiError) -> list[bytes]:
        """Google's SDKs raise only on an error that comes bare, in a read of its own."""
        line = self.wire.error_line(error)
        return [self._frame(line) + b"]"] if self.asked.array else [self._frame(line), line + b"\n"]

    def keepalive(self) -> bytes:
        return b"\n"

    def body(self, reply: Reply) -> Json:
        self._head = self._heading(reply.start)
        parts: list[Json] = []
        for part in reply.parts:
            parts += self._text(part, part.text) if part.text and not isinstance(part, Call) else []
            parts += self._ended(part)
        return self._last(parts, reply.finish)

    def _heading(self, start: Start) -> Json:
        return {"modelVersion": start.model or self.asked.model, "responseId": start.id or self.asked.id}

    def _text(self, part: Part, text: str) -> list[Json]:
        return [{"text": text, "thought": True} if isinstance(part, Thinking) else self._signed({"text": text})]

    def _ended(self, part: Part) -> list[Json]:
        if isinstance(part, Text | Search):
            self._grounding_parts.append(part)
        elif isinstance(part, Thinking) and part.issuer:
            self._thoughts.append(part)
        elif isinstance(part, Call) and part.input is not None:
            return [self._signed({"functionCall": {"id": part.id, "name": part.name, "args": part.input}})]
        return [part.extra] if isinstance(part, Native) and part.extra else []

    def _signed(self, part: Json) -> Json:
        if self._thoughts:
            part["thoughtSignature"] = seal(*self._thoughts)
            self._thoughts = []
        return part

    def _chunk(self, parts: list[Json]) -> Json:
        return {"candidates": [{"content": {"role": "model", "parts": parts}, "index": 0}], **self._head}

    def _last(self, parts: list[Json], finish: Finish) -> Json:
        if self._thoughts or not parts:
            parts.append(self._signed({"text": ""}))
        native = finish.extra or {}
        chunk = self._chunk(parts)
        outcome = present(
            finishReason=_REASONS[finish.plain_reason], groundingMetadata=_grounding(self._grounding_parts)
        )
        chunk["candidates"][0] |= outcome | native.get("candidate", {})
        if tokens := finish.tokens:
            chunk["usageMetadata"] = present(
                promptTokenCount=tokens.input,
                candidatesTokenCount=max(tokens.output - tokens.reasoning, 0),
                totalTokenCount=tokens.input + tokens.output,
                cachedContentTokenCount=tokens.cached or None,
                thoughtsTokenCount=min(tokens.reasoning, tokens.output) or None,
            )
        if native and not native["candidate"] and finish.reason == "filtered":
            del chunk["candidates"]  # the prompt itself was blocked
        return self._wrapped(chunk | native.get("top", {}))

    def _wrapped(self, chunk: Json) -> Json:
        return {"response": chunk} if self._enveloped else chunk

    def _frame(self, line: bytes) -> bytes:
        if not self.asked.array:
            return b"data: %b\n\n" % line
        lead = b",\r\n" if self._begun else b"["
        self._begun = True
        return b"%b%b\n" % (lead, line)


class GeminiSplicer(Splicer):
    def __init__(self) -> None:
        super().__init__()
        self._head: Json = {}
        self._has_called = False

    def read(self, data: Json) -> None:
        data = unwrapped(data)
        self._head = present(responseId=data.get("responseId"), modelVersion=data.get("modelVersion")) | self._head
        for candidate in data.get("candidates") or ():
            self.can_go_on &= candidate.get("finishReason") in (None, "FINISH_REASON_UNSPECIFIED")
            for part in (candidate.get("content") or {}).get("parts") or ():
                self.can_go_on &= part.keys() <= {"text", "thought", "thoughtSignature"}
                self.signed |= bool(part.get("thoughtSignature"))
                (self.thoughts if part.get("thought") else self.texts).append(part.get("text") or "")

    def splice(self, data: Json) -> list[Json]:
        data = unwrapped(data)
        parts = [part for candidate in data.get("candidates") or () for part in candidate["content"]["parts"]]
        if not self._has_called and (call := next((part for part in parts if "functionCall" in part), None)):
            self._has_called = True
            call.setdefault("thoughtSignature", CUT_SHORT)  # Gemini demands a signature on the first call
        return [data | self._head]

    @staticmethod
    def is_constrained(fields: Mapping[str, Any]) -> bool:
        config, calling = _section(fields, "generationConfig"), _section(fields, "toolConfig")
        is_json = config.get("responseMimeType") not in (None, "text/plain") or config.get("responseFormat")
        return bool(is_json) or str((calling.get("functionCallingConfig") or {}).get("mode")).upper() == "ANY"

    @staticmethod
    def wants_reasoning(fields: Mapping[str, Any]) -> bool:
        return bool(_section(fields, "generationConfig").get("thinkingConfig"))

    @staticmethod
    def extended(fields: Mapping[str, Any], text: str, instruction: str | None, used: int) -> Json:
        turns = plain(fields["contents"])
        contents = [{"role": "user"} | turn for turn in (turns if isinstance(turns, list) else [turns])]
        contents.append({"role": "model", "parts": [{"text": text}]})
        if instruction:
            contents.append({"role": "user", "parts": [{"text": instruction}]})
        if limit := (config := _section(fields, "generationConfig")).get("maxOutputTokens"):
            config = config | {"maxOutputTokens": lowered(limit, used)}
        return {"contents": contents, "generation_config": None, "generationConfig": config or None}


def _grounding(parts: list[Part]) -> Json | None:
    grounding = Grounding(parts)
    if not (grounding.sources or grounding.queries):
        return None
    numbers = {url: number for number, url in enumerate(grounding.sources)}
    supports = []
    for citation in grounding.citations:
        if quote := grounding.text[citation.start : citation.end]:
            start = _byte_length(grounding.text[: citation.start])
            segment = {"startIndex": start, "endIndex": start + _byte_length(quote), "text": quote}
            supports.append({"segment": segment, "groundingChunkIndices": [numbers[citation.source.url]]})
    chunks = [{"web": {"uri": each.url, "title": each.title or each.url}} for each in grounding.sources.values()]
    return {"webSearchQueries": grounding.queries, "groundingChunks": chunks, "groundingSupports": supports}


def _byte_length(text: str) -> int:
    """Gemini counts in bytes."""
    return len(text.encode(errors="surrogatepass"))


def _section(fields: Mapping[str, Any], name: str) -> Json:
    """A table of the request, however its client spelled the names."""
    snake_case = name.replace("Config", "_config")
    return dict(camel_case(plain(fields.get(name) or fields.get(snake_case)) or {}))
