"""A reply for an Anthropic client."""

from sseproxy.core.errors import ApiError
from sseproxy.core.events import BlockStart, Delta, Event, Finish, Reply, Start
from sseproxy.core.jsontext import Json, dumps, without
from sseproxy.core.model import Call, Native, Part, Thinking
from sseproxy.core.record import Tokens
from sseproxy.core.signatures import seal
from sseproxy.formats.interfaces import ClientRequest, Wire, Writer
from sseproxy.framing import sse
from sseproxy.framing.frame import Frame

_REASONS = {"stop": "end_turn", "length": "max_tokens", "tools": "tool_use", "filtered": "refusal"}


class AnthropicWriter(Writer):
    def __init__(self, wire: Wire, asked: ClientRequest) -> None:
        super().__init__(wire, asked)
        self._started = False
        self._index = -1
        self._lead = b""  # a delta event of the open block, up to its text

    def forward(self, frame: Frame, data: Json | None) -> bytes:
        if data and not self._started:
            self._started = data.get("type") == "message_start"
        return frame.raw

    def event(self, event: Event) -> bytes:
        if isinstance(event, Delta):
            return b"%b%b}}\n\n" % (self._lead, dumps(event.text))
        if isinstance(event, Start):
            self._started = True
            return _event("message_start", message=self._message(event) | {"usage": _usage(event.tokens)})
        if isinstance(event, BlockStart):
            return self._open(event.part)
        return self._close(event.part)

    def finish(self, finish: Finish) -> bytes:
        outcome = without(_outcome(finish), "id", "type", "role", "model")
        beside = {name: outcome.pop(name) for name in ("usage", "context_management") if name in outcome}
        return _event("message_delta", delta=outcome, **beside) + self.terminator(None)

    def terminator(self, frame: Frame | None) -> bytes:
        return frame.raw if frame else _event("message_stop")

    def error_ending(self, error: ApiError) -> list[bytes]:
        return [b"event: error\ndata: %b\n\n" % self.wire.error_line(error)]

    def keepalive(self) -> bytes:
        return _event("ping") if self._started else b": keep-alive\n"

    def body(self, reply: Reply) -> Json:
        whole = [part for part in reply.parts if not isinstance(part, Call) or part.input is not None]
        return self._message(reply.start) | {"content": list(map(_block, whole))} | _outcome(reply.finish)

    def _message(self, start: Start) -> Json:
        return {
            "id": start.id or f"msg_{self.asked.id}",
            "type": "message",
            "role": "assistant",
            "model": start.model or self.asked.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def _open(self, part: Part) -> bytes:
        self._index += 1
        block = _block(part)
        if isinstance(part, Call):
            block["input"], delta = {}, {"type": "input_json_delta", "partial_json": ""}
        elif block["type"] == "thinking":
            block, delta = (block | {"thinking": "", "signature": ""}, {"type": "thinking_delta", "thinking": ""})
        else:
            block |= {"text": ""} if block["type"] == "text" else {}
            delta = {"type": "text_delta", "text": ""}
        self._lead = self._delta(delta).removesuffix(b'""}}\n\n')
        return _event("content_block_start", index=self._index, content_block=block)

    def _close(self, part: Part) -> bytes:
        signature = _block(part).get("signature") if isinstance(part, Thinking) else None
        signed = self._delta({"type": "signature_delta", "signature": signature}) if signature else b""
        return signed + _event("content_block_stop", index=self._index)

    def _delta(self, delta: Json) -> bytes:
        return _event("content_block_delta", index=self._index, delta=delta)


def _event(kind: str, **fields: object) -> bytes:
    return sse.write({"type": kind, **fields}, kind)


def _block(part: Part) -> Json:
    extra = part.extra or {}
    if isinstance(part, Native):
        return extra
    if isinstance(part, Call):
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": part.input, **extra}
    if isinstance(part, Thinking) and part.redacted and not part.issuer:
        return {"type": "redacted_thinking", "data": part.signature}
    if isinstance(part, Thinking):
        signature = seal(part) if part.issuer else part.signature or ""
        return {"type": "thinking", "thinking": part.text, "signature": signature}
    return {"type": "text", "text": part.text, **extra}


def _outcome(finish: Finish) -> Json:
    outcome: Json = {
        "stop_reason": _REASONS[finish.plain_reason],
        "stop_sequence": None,
        "usage": _usage(finish.tokens),
    }
    if finish.stop_sequence is not None:
        outcome |= {"stop_reason": "stop_sequence", "stop_sequence": finish.stop_sequence}
    return outcome | {name: value for name, value in (finish.extra or {}).items() if value}


def _usage(tokens: Tokens | None) -> Json:
    """Clients need the object even when the provider reported nothing."""
    tokens = tokens or Tokens()
    return {
        "input_tokens": max(tokens.input - tokens.cached - tokens.cache_write, 0),
        "cache_creation_input_tokens": tokens.cache_write,
        "cache_read_input_tokens": tokens.cached,
        "output_tokens": tokens.output,
    } | ({"output_tokens_details": {"thinking_tokens": tokens.reasoning}} if tokens.reasoning else {})
