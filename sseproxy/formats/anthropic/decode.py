"""Reads an Anthropic reply: what each frame means, its neutral blocks and its usage."""

from typing import Any

from sseproxy.core.events import Finish
from sseproxy.core.jsontext import Json, as_object, as_text, without
from sseproxy.core.model import Call, Part, Text, Thinking
from sseproxy.core.record import Billing, Tokens
from sseproxy.formats.interfaces import Classifier, Decoder, Signal, count
from sseproxy.formats.outcome import ANTHROPIC, billing_of, breakdown
from sseproxy.formats.sequencer import Sequencer
from sseproxy.formats.sources import source_of

MAX_SIDE_CALLS = 100

_DELTA_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


class AnthropicClassifier(Classifier):
    def __init__(self, choices: int) -> None:
        super().__init__(choices)
        self._usage: Json = {}
        self._model: str | None = None
        self._finished = False

    def frame(self, data: Json) -> Signal:
        kind = data.get("type")
        if kind == "error" or data.get("error"):
            return Signal.ERROR
        if kind == "content_block_delta":
            return Signal.MORE if self._finished else Signal.OUTPUT
        if kind == "content_block_start":
            block = data["content_block"]
            self._note_block(block)
            if block.get("type") == "text" and not block.get("text"):
                return Signal.OPENING
            return Signal.MORE if self._finished else Signal.OUTPUT
        if kind == "message_start":
            message = data.get("message") or {}
            self._note_message(message)
            return Signal.OUTPUT if message.get("content") else Signal.OPENING
        if kind == "ping":
            return Signal.OPENING
        if kind == "message_stop":
            return Signal.END
        if kind == "message_delta":
            self._count(data.get("usage"))
            if reason := (data.get("delta") or {}).get("stop_reason"):
                self._finished, self.breakdown = True, breakdown(ANTHROPIC, reason)
        return Signal.FINISH if self._finished else Signal.OUTPUT

    def body(self, data: Json) -> Signal:
        if data.get("type") == "error" or data.get("error"):
            self._count(data.get("usage"))
            return Signal.ERROR
        if not isinstance(data.get("content"), list):
            return Signal.END
        self._note_message(data)
        return Signal.LAST

    def _note_message(self, message: Json) -> None:
        self._model = message.get("model")
        self._count(message.get("usage"))
        for block in filter(None, message.get("content") or ()):
            self._note_block(block)
        if reason := message.get("stop_reason"):
            self.breakdown = breakdown(ANTHROPIC, reason)

    def _note_block(self, block: Json) -> None:
        if block.get("type") == "tool_use":
            self.calling = True

    def _count(self, usage: Json | None) -> None:
        """Counts are cumulative, and a later frame may leave out or zero an earlier one."""
        if usage and isinstance(usage, dict):
            self._usage |= {name: value for name, value in usage.items() if value}
            self.tokens, self.billing = read_usage(self._usage, self._model)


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
        if _iterations(usage := self._message["usage"], "compaction"):
            self.out.finish.tokens = _tokens(_answering(usage))
        return super().end()

    def _note(self, fields: Json) -> None:
        usage = self._message["usage"]
        given = fields.get("usage") or {}
        starts_anew = bool(_iterations(given, "compaction"))  # the earlier counts were the compaction's
        usage |= {name: value for name, value in given.items() if value or starts_anew or name not in usage}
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
        elif kind in _DELTA_FIELDS:
            self.out.append(index, "" if (text := delta[_DELTA_FIELDS[kind]]) is None else text)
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


def read_usage(usage: Json, model: Any) -> tuple[Tokens, Billing]:
    """Adds in compactions and an advisor's calls, which are billed but left out of the top-level counts."""
    own = [*_answering(usage), *_iterations(usage, "compaction")]
    for fallback in _iterations(usage, "fallback_message"):
        model = fallback.get("model")
    searches = count(usage.get("server_tool_use"), "web_search_requests")
    units: dict[str, float] = {"cache_write_1h_tokens": _written_for_an_hour(own), "web_searches": searches}
    billing = billing_of(model, units, service_tier=usage.get("service_tier"), speed=usage.get("speed"))
    billing.side_calls = [_side_call(each) for each in _iterations(usage, "advisor_message")[:MAX_SIDE_CALLS]]
    return _tokens(own), billing


def _answering(usage: Json) -> list[Json]:
    """The counts of the answer itself. After a compaction, a stream's top level may still hold the compaction's."""
    if not _iterations(usage, "compaction"):
        return [usage]
    return _iterations(usage, "fallback_message") or _iterations(usage, "message") or [usage]


def _iterations(usage: Json, kind: str) -> list[Json]:
    listed = usage["iterations"] if isinstance(usage.get("iterations"), list) else ()
    return [each for each in listed if isinstance(each, dict) and each.get("type") == kind]


def _tokens(usages: list[Json]) -> Tokens:
    tokens = Tokens()
    for usage in usages:
        cached, written = count(usage, "cache_read_input_tokens"), count(usage, "cache_creation_input_tokens")
        tokens.input += count(usage, "input_tokens") + cached + written
        tokens.output += count(usage, "output_tokens")
        tokens.cached += cached
        tokens.cache_write += written
        tokens.reasoning += count(usage.get("output_tokens_details"), "thinking_tokens")
    return tokens


def _written_for_an_hour(usages: list[Json]) -> int:
    return sum(count(usage.get("cache_creation"), "ephemeral_1h_input_tokens") for usage in usages)


def _side_call(usage: Json) -> Billing:
    tokens = _tokens([usage])
    units: dict[str, float] = {
        "input_tokens": tokens.input,
        "output_tokens": tokens.output,
        "cache_read_tokens": tokens.cached,
        "cache_write_tokens": tokens.cache_write,
        "cache_write_1h_tokens": _written_for_an_hour([usage]),
    }
    return billing_of(usage.get("model"), units)
