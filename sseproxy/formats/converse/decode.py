"""Reads a Converse reply: what each event means, its neutral blocks and its usage."""

from base64 import b64decode, b64encode

from sseproxy.core.jsontext import Json, as_text
from sseproxy.core.model import Call, Text, Thinking
from sseproxy.core.record import Tokens
from sseproxy.formats.interfaces import Classifier, Decoder, Signal, count
from sseproxy.formats.outcome import BEDROCK, billing_of
from sseproxy.formats.sequencer import Sequencer
from sseproxy.formats.sources import source_of

_MEDIA = ("image", "audio", "video", "document")


class ConverseClassifier(Classifier):
    """The answer is complete at `messageStop`. The usage follows in `metadata`, which is the last event."""

    def __init__(self, choices: int) -> None:
        super().__init__(choices)
        self._output_signal = Signal.OUTPUT

    def frame(self, data: Json) -> Signal:
        if "contentBlockDelta" in data:
            return self._output_signal if any(data["contentBlockDelta"]["delta"].values()) else Signal.OPENING
        if "contentBlockStart" in data:
            start = data["contentBlockStart"].get("start") or {}
            self.calling |= is_client_call(start)
            return self._output_signal if start else Signal.OPENING
        if "messageStop" in data and data["messageStop"].get("stopReason"):
            self._output_signal = Signal.MORE
            return Signal.LAST if self.tokens else Signal.FINISH
        if "metadata" in data:
            self._count(data["metadata"])
            return Signal.LAST if self._output_signal is Signal.MORE else Signal.OPENING
        return Signal.ERROR if data.get("error") else Signal.OPENING

    def body(self, data: Json) -> Signal:
        self._count(data)
        if not (data.get("stopReason") and "output" in data):
            return Signal.END
        self.calling = any(map(is_client_call, blocks_of(data)))
        return Signal.LAST

    def _count(self, metadata: Json) -> None:
        if usage := metadata.get("usage"):
            cached, written = count(usage, "cacheReadInputTokens"), count(usage, "cacheWriteInputTokens")
            total = count(usage, "inputTokens") + cached + written
            self.tokens = Tokens(input=total, output=count(usage, "outputTokens"), cached=cached, cache_write=written)
            for_an_hour = sum(
                count(each, "inputTokens") for each in usage.get("cacheDetails") or () if each.get("ttl") == "1h"
            )
            tier = (metadata.get("serviceTier") or {}).get("type")
            self.billing = billing_of(None, {"cache_write_1h_tokens": for_an_hour}, service_tier=tier)


class ConverseDecoder(Decoder):
    """Only a tool call announces its block. Text and reasoning just begin, so blocks are keyed by index and kind."""

    def __init__(self, out: Sequencer) -> None:
        super().__init__(out)
        self._server_calls: set[int] = set()

    def frame(self, data: Json) -> None:
        if event := data.get("contentBlockDelta"):
            self._delta(event.get("contentBlockIndex", 0), event["delta"])
        elif event := data.get("contentBlockStart"):
            self._start(event.get("contentBlockIndex", 0), event.get("start") or {})
        elif "contentBlockStop" in data:
            self._close(data["contentBlockStop"].get("contentBlockIndex", 0))
        elif "messageStart" in data:
            self.out.start()
        elif (event := data.get("messageStop")) and event.get("stopReason"):
            self.out.stop_for(BEDROCK, event["stopReason"])

    def body(self, data: Json) -> None:
        self.out.stop_for(BEDROCK, data["stopReason"])
        for index, block in enumerate(blocks_of(data)):
            self._start(index, block)
            for delta in _as_deltas(block):
                self._delta(index, delta)
            self._close(index)

    def _start(self, index: int, start: Json) -> None:
        if is_client_call(start):
            use = start["toolUse"]
            self.out.open((index, Call), Call(id=use.get("toolUseId") or "", name=use["name"]))
        elif "toolUse" in start:
            self._server_calls.add(index)
            self.out.drop("server_tool_use")

    def _delta(self, index: int, delta: Json) -> None:
        for kind, value in delta.items():
            if not value or index in self._server_calls:
                continue
            if kind == "text":
                self._text(index, value)
            elif kind == "toolUse":
                self.out.append((index, Call), value.get("input") or "")
            elif kind == "reasoningContent":
                self._reasoning(index, value)
            elif kind == "citation":
                self._cite(value)
            else:
                self.out.drop(kind, visibly=kind in _MEDIA)

    def _cite(self, citation: Json) -> None:
        page = (citation.get("location") or {}).get("web") or {}
        if source := source_of(page.get("url"), citation.get("title")):
            self.out.cite(source)
        else:
            self.out.drop("citations")

    def _text(self, index: int, text: str) -> None:
        if not self.out.get((index, Text)):
            self.out.open((index, Text), Text())
        self.out.append((index, Text), text)

    def _reasoning(self, index: int, delta: Json) -> None:
        if not any(delta.values()):
            return
        key, hidden = (index, Thinking), delta.get("redactedContent")
        if not isinstance(thought := self.out.get(key), Thinking):
            self.out.open(key, thought := Thinking(redacted=bool(hidden)))
        if text := delta.get("text"):
            self.out.append(key, text)
        if hidden and thought.signature:  # each piece is base64 of its own
            thought.signature = b64encode(b64decode(thought.signature) + b64decode(hidden)).decode()
        elif signature := hidden or delta.get("signature"):
            thought.signature = (thought.signature or "") + signature

    def _close(self, index: int) -> None:
        for kind in (Thinking, Text, Call):
            self.out.close((index, kind))


def is_client_call(block: Json) -> bool:
    """Nova also reports the calls that it makes and answers itself."""
    return "toolUse" in block and block["toolUse"].get("type") != "server_tool_use"


def blocks_of(body: Json) -> list[Json]:
    return (body["output"].get("message") or {}).get("content") or []


def _as_deltas(block: Json) -> list[Json]:
    """A whole block, as the deltas that would have streamed it."""
    if "toolUse" in block:
        return [{"toolUse": {"input": as_text(block["toolUse"].get("input") or {})}}]
    if reasoning := block.get("reasoningContent"):
        return [{"reasoningContent": reasoning.get("reasoningText") or reasoning}]
    if cited := block.get("citationsContent"):
        return [*(cited.get("content") or ()), *({"citation": each} for each in cited.get("citations") or ())]
    return [block]
