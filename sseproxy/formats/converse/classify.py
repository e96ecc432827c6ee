"""What each event of a Converse reply means, and its usage."""

from sseproxy.core.jsontext import Json
from sseproxy.core.record import Tokens
from sseproxy.formats.billing import billing_of
from sseproxy.formats.interfaces import Classifier, Signal, count


class ConverseClassifier(Classifier):
    """The answer is complete at `messageStop`. The usage follows in `metadata`, which is the last event."""

    def __init__(self, choices: int) -> None:
        super().__init__(choices)
        self._said = Signal.OUTPUT

    def frame(self, data: Json) -> Signal:
        if "contentBlockDelta" in data:
            return self._said if any(data["contentBlockDelta"]["delta"].values()) else Signal.OPENING
        if "contentBlockStart" in data:
            start = data["contentBlockStart"].get("start") or {}
            self.calling |= is_clients_call(start)
            return self._said if start else Signal.OPENING
        if "messageStop" in data and data["messageStop"].get("stopReason"):
            self._said = Signal.MORE
            return Signal.LAST if self.tokens else Signal.FINISH
        if "metadata" in data:
            self._count(data["metadata"])
            return Signal.LAST if self._said is Signal.MORE else Signal.OPENING
        return Signal.ERROR if data.get("error") else Signal.OPENING

    def body(self, data: Json) -> Signal:
        self._count(data)
        if not (data.get("stopReason") and "output" in data):
            return Signal.END
        self.calling = any(map(is_clients_call, blocks_of(data)))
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


def is_clients_call(block: Json) -> bool:
    """Nova also reports the calls that it makes and answers itself."""
    return "toolUse" in block and block["toolUse"].get("type") != "server_tool_use"


def blocks_of(body: Json) -> list[Json]:
    return (body["output"].get("message") or {}).get("content") or []
