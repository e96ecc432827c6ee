"""Writes a reply for a Chat Completions client, and continues one that was cut."""

from collections.abc import Mapping
from typing import Any

from sseproxy.core.errors import ApiError
from sseproxy.core.events import BlockStart, Delta, Event, Finish, Reply, Start
from sseproxy.core.jsontext import Json, dumps, present, without
from sseproxy.core.model import Call, Citation, Part, Refusal, Search, Text, Thinking
from sseproxy.core.signatures import seal
from sseproxy.formats.interfaces import ClientRequest, Wire, Writer, plain
from sseproxy.formats.sources import Grounding, annotation_fields
from sseproxy.formats.splicing import Splicer, lowered
from sseproxy.framing import sse
from sseproxy.framing.frame import Frame

TERMINATOR = b"data: [DONE]\n\n"
_REASONS = {"stop": "stop", "length": "length", "tools": "tool_calls", "filtered": "content_filter"}

_REASONING = ("reasoning_content", "reasoning", "reasoning_text")
_LIMITS = ("max_tokens", "max_completion_tokens")
_OTHER_OUTPUT = ("refusal", "tool_calls", "function_call", "audio", "images", "annotations", "executed_tools")


class ChatWriter(Writer):
    def __init__(self, wire: Wire, asked: ClientRequest) -> None:
        super().__init__(wire, asked)
        self._head: Json = {}
        self._part = Part()
        self._calls = self._thoughts = 0
        self._chunk_prefix = b""  # a chunk, up to its delta
        self._grounding_parts: list[Part] = []  # texts and searches

    def forward(self, frame: Frame, data: Json | None) -> bytes:
        if not self.asked.wants_usage and data and data.get("usage") and not data.get("choices"):
            return b""  # the gateway asked for this chunk, not the client
        return frame.raw

    def event(self, event: Event) -> bytes:
        if isinstance(event, Delta):
            if isinstance(self._part, Call):
                return self._chunk({"tool_calls": [{"index": self._calls - 1, **_piece(self._part, event.text)}]})
            return self._chunk({_field(self._part): event.text})
        if isinstance(event, Start):
            self._head = self._heading(event, "chat.completion.chunk")
            self._chunk_prefix = b'data: %b,"choices":[{"index":0,"delta":' % dumps(self._head)[:-1]
            return self._chunk({"role": "assistant", "content": ""})
        part = event.part
        if isinstance(event, BlockStart):
            self._part = part
            if isinstance(part, Call):
                self._calls += 1
                return self._chunk({"tool_calls": [{"index": self._calls - 1, **_call(part, "")}]})
        elif isinstance(part, Text | Search):
            self._grounding_parts.append(part)
        elif isinstance(part, Thinking) and part.issuer:
            self._thoughts += 1
            return self._chunk({"reasoning_details": [_detail(part, self._thoughts - 1)]})
        return b""

    def finish(self, finish: Finish) -> bytes:
        native = finish.extra or {}
        head = self._head | without(native.get("top", {}), "usage")
        delta = present(annotations=_annotations(self._grounding_parts) or None) | native.get("message", {})
        chunks = [head | {"choices": [_choice(finish, "delta", delta)]}]
        if self.asked.wants_usage and (usage := _usage(finish)):
            chunks.append(head | {"choices": [], **usage})
        return b"".join(map(sse.write, chunks)) + TERMINATOR

    def terminator(self, frame: Frame | None) -> bytes:
        return frame.raw if frame else TERMINATOR

    def error_ending(self, error: ApiError) -> list[bytes]:
        return [b"data: %b\n\n%b" % (self.wire.error_line(error), TERMINATOR)]

    def keepalive(self) -> bytes:
        return b": keep-alive\n"  # no blank line: older openai-go fails on the empty event

    def body(self, reply: Reply) -> Json:
        native = reply.finish.extra or {}
        message: Json = {
            "role": "assistant",
            "content": None,
            "refusal": None,
            "annotations": _annotations(reply.parts),
        }
        texts: dict[str, list[str]] = {}
        for part in reply.parts:
            if isinstance(part, Call):
                message.setdefault("tool_calls", []).append(_call(part, part.text))
            elif isinstance(part, Text | Refusal | Thinking):
                texts.setdefault(_field(part), []).append(part.text)
        message |= {field: "".join(pieces) for field, pieces in texts.items()}
        if not texts.keys() & {"content", "refusal"} and "tool_calls" not in message:
            message["content"] = ""
        if signed := [part for part in reply.parts if isinstance(part, Thinking) and part.issuer]:
            message["reasoning_details"] = [_detail(part, index) for index, part in enumerate(signed)]
        choice = _choice(reply.finish, "message", message | native.get("message", {}))
        head = self._heading(reply.start, "chat.completion") | native.get("top", {})
        return {**head, "choices": [choice], **_usage(reply.finish)}

    def _heading(self, start: Start, kind: str) -> Json:
        asked = self.asked
        model = start.model or asked.model
        return {"id": start.id or f"chatcmpl-{asked.id}", "object": kind, "created": asked.created, "model": model}

    def _chunk(self, delta: Json) -> bytes:
        return b'%b%b,"finish_reason":null}]}\n\n' % (self._chunk_prefix, dumps(delta))


class ChatSplicer(Splicer):
    def __init__(self) -> None:
        super().__init__()
        self._head: Json = {}
        self._has_role = False

    def read(self, data: Json) -> None:
        if data.get("id") and not self._head:
            self._head = {name: data[name] for name in ("id", "created", "model") if name in data}
        for choice in data.get("choices") or ():
            delta = choice.get("delta") or {}
            content = delta.get("content") or ""
            if choice.get("finish_reason") or not isinstance(content, str) or any(map(delta.get, _OTHER_OUTPUT)):
                self.can_go_on = False
                return
            self.texts.append(content)
            self.thoughts += [delta[name] for name in _REASONING if isinstance(delta.get(name), str)][:1]
            self.signed |= any(
                each.get("data") or each.get("signature") for each in delta.get("reasoning_details") or ()
            )
            self._has_role |= bool(delta.get("role"))

    def splice(self, data: Json) -> list[Json]:
        deltas = [choice["delta"] for choice in data["choices"]]
        if self._has_role and any(delta.get("role") and not any(without(delta, "role").values()) for delta in deltas):
            return []
        for note in (each["url_citation"] for delta in deltas for each in delta.get("annotations") or ()):
            note |= {name: note[name] + sum(map(len, self.texts)) for name in ("start_index", "end_index")}
        return [data | self._head]

    @staticmethod
    def is_constrained(fields: Mapping[str, Any]) -> bool:
        output, choice = plain(fields.get("response_format")), plain(fields.get("tool_choice"))
        return output not in (None, {"type": "text"}) or choice not in (None, "auto", "none")

    @staticmethod
    def wants_reasoning(fields: Mapping[str, Any]) -> bool:
        return any(
            plain(fields.get(name)) not in (None, "none") for name in ("reasoning_effort", "reasoning", "thinking")
        )

    @staticmethod
    def extended(fields: Mapping[str, Any], text: str, instruction: str | None, used: int) -> Json:
        *earlier, last = plain(fields["messages"])
        if last["role"] == "assistant" and isinstance(last.get("content"), str):  # the client's own prefill
            messages = [*earlier, last | {"content": last["content"] + text}]
        else:
            messages = [*earlier, last, {"role": "assistant", "content": text}]
        changed: Json = {name: lowered(plain(fields[name]), used) for name in _LIMITS if name in fields}
        if instruction:
            messages[-1:] = without(messages[-1], "prefix", "partial"), {"role": "user", "content": instruction}
            changed |= {"continue_final_message": None, "add_generation_prompt": None}
        return changed | {"messages": messages}


def _field(part: Part) -> str:
    if isinstance(part, Thinking):
        return str((part.extra or {}).get("field", "reasoning_content"))
    return "refusal" if isinstance(part, Refusal) else "content"


def _piece(call: Call, text: str, **name: str) -> Json:
    return {"custom": {**name, "input": text}} if call.custom else {"function": {**name, "arguments": text}}


def _call(call: Call, text: str) -> Json:
    kind = "custom" if call.custom else "function"
    return {"id": call.id, "type": kind, **_piece(call, text, name=call.name), **(call.extra or {})}


def _detail(thought: Thinking, index: int) -> Json:
    """OpenRouter's field for opaque reasoning, which clients that know it send back."""
    return {"type": "reasoning.encrypted", "data": seal(thought), "format": "unknown", "index": index}


def _choice(finish: Finish, key: str, message: Json) -> Json:
    native = (finish.extra or {}).get("choice", {})
    return {"index": 0, key: message, "logprobs": None, "finish_reason": _REASONS[finish.reason], **native}


def _annotations(parts: list[Part]) -> list[Json]:
    """Gives a source that the text does not cite an empty range, since the format has no other place for it."""
    grounding = Grounding(parts)
    cited = {citation.source.url for citation in grounding.citations}
    others = [Citation(source, 0, 0) for url, source in grounding.sources.items() if url not in cited]
    return [{"type": "url_citation", "url_citation": annotation_fields(each)} for each in grounding.citations + others]


def _usage(finish: Finish) -> Json:
    if native := (finish.extra or {}).get("top", {}).get("usage"):
        return {"usage": native}
    if not (tokens := finish.tokens):
        return {}
    usage = {
        "prompt_tokens": tokens.input,
        "completion_tokens": tokens.output,
        "total_tokens": tokens.input + tokens.output,
        "prompt_tokens_details": {"cached_tokens": tokens.cached, "cache_write_tokens": tokens.cache_write},
        "completion_tokens_details": {"reasoning_tokens": tokens.reasoning},
    }
    return {"usage": usage}
