"""An Anthropic reply, into neutral blocks."""

from typing import Any

from sseproxy.core.events import Finish
from sseproxy.core.jsontext import Json, as_object, as_text, without
from sseproxy.core.model import Call, Part, Text, Thinking
from sseproxy.formats.interfaces import Decoder
from sseproxy.formats.reasons import ANTHROPIC
from sseproxy.formats.sequencer import Sequencer
from sseproxy.formats.sources import source_of

_PIECES = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


class AnthropicDecoder(Decoder):
    def __init__(self, out: Sequencer) -> None:
        super().__init__(out)
        self._natives: dict[Any, tuple[Json, list[str]]] = {}  # server-side blocks, gathered until they stop
        self._message: Json = {"usage": {}}
        self._queries: dict[Any, Any] = {}  # by the id of the search

    def frame(self, data: Json) -> None:
        kind = data.get("type")
        if kind == "content_block_delta":
            self._delta(data["index"], data.get("delta") or {})
        elif kind == "content_block_start":
            self._open(data["index"], data["content_block"])
        elif kind == "content_block_stop":
            self._close(data["index"])
        elif kind == "message_start":
            self.body(data.get("message") or {})
        elif kind == "message_delta":
            self._note(without(data, "type", "delta") | (data.get("delta") or {}))

    def body(self, data: Json) -> None:
        self.out.start(data.get("id"), data.get("model"))
        for index, block in enumerate(filter(None, data.get("content") or ())):
            self._open(index, block)
            self._close(index)
        self._note(without(data, "content"))

    def end(self) -> Finish:
        for index in list(self._natives):
            self._close(index)
        if self.out.same_format:
            self.out.finish.extra = self._message
        return super().end()

    def _note(self, fields: Json) -> None:
        usage = self._message["usage"]
        usage |= {name: value for name, value in (fields.get("usage") or {}).items() if value or name not in usage}
        self._message |= {name: value for name, value in without(fields, "usage").items() if value is not None}
        if reason := fields.get("stop_reason"):
            self.out.stop_for(ANTHROPIC, reason)

    def _open(self, index: int, block: Json) -> None:
        kind = block["type"]
        part: Part
        if kind == "text":
            part = Text(text=block.get("text") or "", extra=without(block, "type", "text"))
        elif kind == "thinking":
            part = Thinking(text=block.get("thinking") or "", signature=block.get("signature") or None)
        elif kind == "redacted_thinking":
            part = Thinking(signature=block["data"], redacted=True)
        elif kind == "tool_use":
            text = as_text(block["input"]) if block.get("input") else ""
            extra = without(block, "type", "id", "name", "input")
            part = Call(id=block.get("id") or "", name=block["name"], text=text, extra=extra)
        else:
            self._natives[index] = (block, [])
            return
        self.out.open(index, part)
        if not self.out.same_format:
            for citation in filter(None, block.get("citations") or ()):
                self._cite(citation)

    def _cite(self, citation: Json) -> None:
        if source := source_of(citation.get("url"), citation.get("title")):
            self.out.cite(source)
        else:
            self.out.drop("citations")

    def _delta(self, index: int, delta: Json) -> None:
        if not (kind := delta.get("type")):
            return
        if index in self._natives:
            block, pieces = self._natives[index]
            pieces.append(delta.get("partial_json") or "")
            block |= without(delta, "type", "partial_json")
        elif kind in _PIECES:
            self.out.append(index, "" if (text := delta[_PIECES[kind]]) is None else text)
        elif kind == "signature_delta" and isinstance(part := self.out.get(index), Thinking):
            part.signature = (part.signature or "") + (delta["signature"] or "")
        elif kind == "citations_delta" and (cited := self.out.get(index)) and cited.extra is not None:
            cited.extra["citations"] = cited.extra.get("citations") or []
            cited.extra["citations"].append(delta["citation"])
        elif kind == "citations_delta":
            self._cite(delta["citation"] or {})
        else:
            self.out.drop(kind.removesuffix("_delta"))

    def _close(self, index: int) -> None:
        if index not in self._natives:
            return self.out.close(index)
        block, pieces = self._natives.pop(index)
        if given := as_object("".join(pieces)):
            block["input"] = given
        if self.out.same_format or not self._read_search(block):
            self.out.native(block["type"], block)
        return None

    def _read_search(self, block: Json) -> bool:
        """A search is two blocks: the query, and then what it found."""
        if block["type"] == "server_tool_use" and block.get("name") == "web_search":
            self._queries[block.get("id")] = (block.get("input") or {}).get("query")
        elif block["type"] == "web_search_tool_result" and isinstance(results := block.get("content"), list):
            sources = [source_of(each.get("url"), each.get("title")) for each in filter(None, results)]
            self.out.search(self._queries.get(block.get("tool_use_id")), sources)
        else:
            return False
        return True
