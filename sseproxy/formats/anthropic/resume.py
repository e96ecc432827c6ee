"""Going on with an Anthropic stream that was cut."""

from collections.abc import Mapping
from typing import Any

from sseproxy.core.jsontext import Json
from sseproxy.formats.interfaces import count, plain
from sseproxy.formats.splicing import CUT_SHORT, Splicer, lowered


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
            self._index, self._open, self._open_is_signed = data["index"], data["content_block"]["type"], False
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
