"""OpenAI's routes beside chat and embeddings. They only pass through, and end as chat does."""

import re
from collections.abc import Mapping

from msgspec import Raw
from msgspec.structs import replace

from sseproxy.core.jsontext import Fields, Json, without
from sseproxy.core.record import Billing, Tokens
from sseproxy.formats.interfaces import ClientRequest, Signal, Wire, count, plain, value_of
from sseproxy.formats.openai.classify import ChatClassifier, read_usage
from sseproxy.formats.openai.wire import ChatWire

PATHS = {  # by operation
    "complete": "/completions",
    "rerank": "/rerank",
    "moderate": "/moderations",
    "image": "/images/generations",
    "image_edit": "/images/edits",
    "speech": "/audio/speech",
    "transcribe": "/audio/transcriptions",
    "translate_audio": "/audio/translations",
}
_NEVER_STREAMED = ("rerank", "moderate")
_TEXT_FORMATS = ("text", "srt", "vtt")
_USUAL_MODERATOR = Raw(b'"omni-moderation-latest"')  # OpenAI's own default


class OtherRoutesWire(ChatWire):
    operations = {path: name for name, path in PATHS.items()}
    paths = tuple(operations)
    history_field = "prompt"
    takes_forms = True

    def read(self, route: Mapping[str, str], query: Mapping[str, str], fields: Fields) -> ClientRequest:
        if self.operation(route) == "moderate":
            fields = {"model": _USUAL_MODERATOR} | fields
        asked = Wire.read(self, route, query, fields)
        stream = plain(fields.get("stream")) is True and asked.operation not in _NEVER_STREAMED
        if asked.operation == "speech":
            return replace(asked, stream=True, raw=plain(fields.get("stream_format")) != "sse")
        options = value_of(fields, "stream_options", dict, "an object") or {}
        return replace(
            asked,
            stream=stream,
            raw=not stream and plain(fields.get("response_format")) in _TEXT_FORMATS,
            wants_usage=asked.operation != "complete" or options.get("include_usage") is True,
            choices=_expected_answers(asked.operation, fields),
        )


class CompletionClassifier(ChatClassifier):
    """A completion's chunks are chat's, with `text` in place of a delta."""

    def frame(self, data: Json) -> Signal:
        if not data.get("choices"):
            return super().frame(data)
        choices = [choice | {"delta": {"content": choice.get("text")}} for choice in data["choices"]]
        return super().frame(data | {"choices": choices})

    def missing_finish(self) -> Json | None:
        chunk = super().missing_finish()
        return chunk and chunk | {"choices": [without(choice, "delta") | {"text": ""} for choice in chunk["choices"]]}


class MediaClassifier(ChatClassifier):
    """Images, audio and results. A stream is complete on its `.done` or `.completed` events, not on a bare [DONE]."""

    ends_on_done = False
    ends_on_close = True

    def __init__(self, choices: int) -> None:
        super().__init__(choices)
        self._whole_results = 0

    def frame(self, data: Json) -> Signal:
        if "choices" in data:  # vLLM streams a transcript in chat's chunks
            self.ends_on_done = True
            return super().frame(data)
        self._note_usage(data)
        if data.get("error") or data.get("type") == "error":
            return Signal.ERROR
        self._whole_results += data.get("type", "").endswith((".done", ".completed"))
        self.ends_on_done = self._whole_results >= self.choices
        return Signal.FINISH if self.ends_on_done else Signal.OUTPUT

    def body(self, data: Json) -> Signal:
        self._note_usage(data)
        is_error = data.get("error") or not data.keys() - {"message", "detail", "code", "type", "object", "param"}
        return Signal.ERROR if is_error else Signal.LAST

    def _note_usage(self, data: Json) -> None:
        if not isinstance(usage := data.get("usage"), dict):
            return
        if seconds := count(usage, "seconds"):
            self.billing = Billing(units={"audio_seconds": seconds, "input_audio_seconds": seconds})
        elif usage.keys() == {"total_tokens"}:  # rerankers
            self.tokens = Tokens(input=count(usage, "total_tokens"))
        else:
            self.tokens, self.billing = read_usage(usage, data)


def as_events(operation: str, body: Json) -> list[Json]:
    """A whole answer as a stream, for a provider that ignored `stream`."""
    if operation in ("image", "image_edit"):
        kind = "image_generation.completed" if operation == "image" else "image_edit.completed"
        shared = without(body, "data", "created") | {"created_at": body.get("created")}
        return [{"type": kind, **shared, **image} for image in body["data"]]
    if operation == "complete":
        return [body]
    return [{"type": "transcript.text.delta", "delta": body["text"]}, {**body, "type": "transcript.text.done"}]


def _expected_answers(operation: str, fields: Fields) -> int:
    each = plain(fields.get("n"))
    if isinstance(each, str) and re.fullmatch("[0-9]{1,4}", each):  # from a form
        each = int(each)
    each = each if type(each) is int and each > 0 else 1
    match plain(fields.get("prompt")):
        case [str() | list(), *others] if operation == "complete":  # a list of numbers is one prompt's tokens
            return each * (1 + len(others))
    return each
