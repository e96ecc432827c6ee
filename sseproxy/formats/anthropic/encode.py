"""Writes a reply for an Anthropic client, and continues one that was cut."""

from collections.abc import Mapping
from typing import Any

from sseproxy.core.errors import ApiError
from sseproxy.core.events import BlockStart, Delta, Event, Finish, Reply, Start
from sseproxy.core.jsontext import Json, as_text, dumps, without
from sseproxy.core.model import Call, Native, Part, Search, Thinking
from sseproxy.core.record import Tokens
from sseproxy.core.signatures import seal
from sseproxy.formats.interfaces import ClientRequest, Wire, Writer, count, plain
from sseproxy.formats.splicing import CUT_SHORT, Splicer, lowered
from sseproxy.framing import sse
from sseproxy.framing.frame import Frame

_REASONS = {"stop": "end_turn", "length": "max_tokens", "tools": "tool_use", "filtered": "refusal"}
_DIRECT = {"type": "direct"}  # the model made the call itself, not code that it ran


class AnthropicWriter(Writer):
    def __init__(self, wire: Wire, asked: ClientRequest) -> None:
        super().__init__(wire, asked)
        self._started = False
        self._index = -1
        self._delta_prefix = b""  # a delta event of the open block, up to its text
        self._searches = 0

    def forward(self, frame: Frame, data: Json | None) -> bytes:
        if data and not self._started:
            self._started = data.get("type") == "message_start"
        return frame.raw

    def event(self, event: Event) -> bytes:
        if isinstance(event, Delta):
            return b"%b%b}}\n\n" % (self._delta_prefix, dumps(event.text))
        if isinstance(event, Start):
            self._started = True
            return _event("message_start", message=self._message(event) | {"usage": _usage(event.tokens)})
        if isinstance(event.part, Search):
            return b"" if isinstance(event, BlockStart) else self._search_events(event.part)
        if isinstance(event, BlockStart):
            return self._open(event.part)
        return self._close(event.part)

    def finish(self, finish: Finish) -> bytes:
        outcome = without(_outcome(finish, self._searches), "id", "type", "role", "model")
        beside = {name: outcome.pop(name) for name in ("usage", "context_management") if name in outcome}
        return _event("message_delta", delta=outcome, **beside) + self.terminator(None)

    def terminator(self, frame: Frame | None) -> bytes:
        return frame.raw if frame else _event("message_stop")

    def error_ending(self, error: ApiError) -> list[bytes]:
        return [b"event: error\ndata: %b\n\n" % self.wire.error_line(error)]

    def keepalive(self) -> bytes:
        return _event("ping") if self._started else b": keep-alive\n"

    def body(self, reply: Reply) -> Json:
        blocks: list[Json] = []
        for part in reply.parts:
            if isinstance(part, Search):
                blocks += self._search_blocks(part)
            elif not isinstance(part, Call) or part.input is not None:
                blocks.append(_block(part))
        return self._message(reply.start) | {"content": blocks} | _outcome(reply.finish, self._searches)

    def _message(self, start: Start) -> Json:
        return {
            "id": start.id or f"msg_{self.asked.id}",
            "type": "message",
            "role": "assistant",
            "model": start.model or self.asked.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "stop_details": None,
            "container": None,
        }

    def _search_blocks(self, search: Search) -> list[Json]:
        self._searches += 1
        use_id, query = f"srvtoolu_{self.asked.id}_{self._searches}", {"query": search.query}
        page = {"type": "web_search_result", "encrypted_content": "", "page_age": None}
        results = [page | {"url": each.url, "title": each.title or each.url} for each in search.sources]
        return [
            {"type": "server_tool_use", "id": use_id, "name": "web_search", "input": query, "caller": _DIRECT},
            {"type": "web_search_tool_result", "tool_use_id": use_id, "content": results, "caller": _DIRECT},
        ]

    def _search_events(self, search: Search) -> bytes:
        events = []
        for block in self._search_blocks(search):
            self._index += 1
            announced = block | {"input": {}} if "input" in block else block
            events.append(_event("content_block_start", index=self._index, content_block=announced))
            if "input" in block:
                events.append(self._delta({"type": "input_json_delta", "partial_json": as_text(block["input"])}))
            events.append(_event("content_block_stop", index=self._index))
        return b"".join(events)

    def _open(self, part: Part) -> bytes:
        self._index += 1
        block = _block(part)
        if isinstance(part, Call):
            block["input"], delta = {}, {"type": "input_json_delta", "partial_json": ""}
        elif isinstance(part, Native):
            return _event("content_block_start", index=self._index, content_block=block)
        elif block["type"] == "thinking":
            block = block | {"thinking": "", "signature": ""}
            delta = {"type": "thinking_delta", "thinking": ""}
        else:
            block |= {"text": ""} if block["type"] == "text" else {}
            delta = {"type": "text_delta", "text": ""}
        self._delta_prefix = self._delta(delta).removesuffix(b'""}}\n\n')
        return _event("content_block_start", index=self._index, content_block=block)

    def _close(self, part: Part) -> bytes:
        signature = _block(part).get("signature") if isinstance(part, Thinking) else None
        signed = self._delta({"type": "signature_delta", "signature": signature}) if signature else b""
        return signed + _event("content_block_stop", index=self._index)

    def _delta(self, delta: Json) -> bytes:
        return _event("content_block_delta", index=self._index, delta=delta)


class AnthropicSplicer(Splicer):
    def __init__(self) -> None:
        super().__init__()
        self._started = False
        self._index = -1  # of the last block that the client has
        self._open: str | None = None  # its type, if it was not stopped
        self._open_is_signed = False
        self._offset: int | None = None  # what is added to the further answer's indexes

    def read(self, data: Json) -> None:
        kind = data.get("type")
        if kind == "message_start":
            self._started, self.can_go_on = True, not data["message"].get("content")
        elif kind == "content_block_start":
            self._index = data["index"]
            self._open = data["content_block"]["type"]
            self._open_is_signed = False
            self.can_go_on &= self._open in ("text", "thinking", "redacted_thinking")
            self._note(data["content_block"])
        elif kind == "content_block_delta":
            self._note(data["delta"])
        elif kind == "content_block_stop":
            self._open = None
        elif kind != "ping":
            self.can_go_on = False

    def splice(self, data: Json) -> list[Json]:
        kind = data["type"]
        if kind in ("message_start", "message_stop"):
            return [data] if kind == "message_start" and not self._started else []
        before = []
        if self._offset is None:
            if self._open == "text" and data.get("content_block", {}).get("type") == "text":
                self._offset = self._index
                return []
            self._offset, before = self._index + 1, self._closing()
        return [*before, data | {"index": data["index"] + self._offset} if "index" in data else data]

    def event_name(self, data: Json) -> str:
        return str(data["type"])

    def _note(self, fields: Json) -> None:
        self.texts.append(fields.get("text") or "")
        self.thoughts.append(fields.get("thinking") or "")
        if fields.get("signature") not in (None, "", CUT_SHORT) or fields.get("data"):
            self.signed = self._open_is_signed = True

    def _closing(self) -> list[Json]:
        events: list[Json] = []
        if self._open == "thinking" and not self._open_is_signed:
            delta = {"type": "signature_delta", "signature": CUT_SHORT}
            events.append({"type": "content_block_delta", "index": self._index, "delta": delta})
        if self._open:
            events.append({"type": "content_block_stop", "index": self._index})
        return events

    @staticmethod
    def is_constrained(fields: Mapping[str, Any]) -> bool:
        output = (plain(fields.get("output_config")) or {}).get("format") or plain(fields.get("output_format"))
        return bool(output) or (plain(fields.get("tool_choice")) or {}).get("type") in ("any", "tool")

    @staticmethod
    def wants_reasoning(fields: Mapping[str, Any]) -> bool:
        return plain(fields.get("thinking")) not in (None, {"type": "disabled"})

    @staticmethod
    def extended(fields: Mapping[str, Any], text: str, instruction: str | None, used: int) -> Json:
        messages = [*plain(fields["messages"]), {"role": "assistant", "content": text}]
        if instruction:
            messages.append({"role": "user", "content": instruction})
        changed = {"messages": messages}
        if limit := lowered(plain(fields.get("max_tokens")), used):
            changed["max_tokens"] = limit
            if count(plain(fields.get("thinking")), "budget_tokens") >= limit:
                return changed | {"thinking": {"type": "disabled"}, "context_management": None}
        return changed


def _event(kind: str, **fields: object) -> bytes:
    return sse.write({"type": kind, **fields}, kind)


def _block(part: Part) -> Json:
    if isinstance(part, Native):
        return part.extra or {}
    if isinstance(part, Call):
        extra = {"caller": _DIRECT} if part.extra is None else part.extra
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": part.input, **extra}
    if isinstance(part, Thinking) and part.redacted and not part.issuer:
        return {"type": "redacted_thinking", "data": part.signature}
    if isinstance(part, Thinking):
        signature = seal(part) if part.issuer else part.signature or ""
        return {"type": "thinking", "thinking": part.text, "signature": signature}
    return {"type": "text", "text": part.text, **({"citations": None} if part.extra is None else part.extra)}


def _outcome(finish: Finish, searches: int) -> Json:
    outcome: Json = {
        "stop_reason": _REASONS[finish.plain_reason],
        "stop_sequence": None,
        "stop_details": None,
        "container": None,
        "usage": _usage(finish.tokens, searches),
    }
    if finish.stop_sequence is not None:
        outcome |= {"stop_reason": "stop_sequence", "stop_sequence": finish.stop_sequence}
    return outcome | {name: value for name, value in (finish.extra or {}).items() if value}


def _usage(tokens: Tokens | None, searches: int = 0) -> Json:
    """Clients need the object even when the provider reported nothing."""
    tokens = tokens or Tokens()
    return {
        "input_tokens": max(tokens.input - tokens.cached - tokens.cache_write, 0),
        "cache_creation_input_tokens": tokens.cache_write,
        "cache_read_input_tokens": tokens.cached,
        "output_tokens": tokens.output,
        "output_tokens_details": {"thinking_tokens": tokens.reasoning} if tokens.reasoning else None,
        "server_tool_use": {"web_search_requests": searches, "web_fetch_requests": 0} if searches else None,
        "cache_creation": None,
        "inference_geo": None,
        "service_tier": None,
    }
