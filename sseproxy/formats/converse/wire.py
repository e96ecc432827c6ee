"""The ids that Converse accepts, and how reasoning that it refused is taken out."""

import re
from collections.abc import Callable
from typing import Any

from sseproxy.core.jsontext import Json
from sseproxy.formats.interfaces import ProviderWire


class ConverseWire(ProviderWire):
    name = family = "converse"
    history_field = "messages"
    count_field = "inputTokens"
    call_id = re.compile(r"[\w.:-]{1,64}", re.ASCII)
    object_arguments = True

    def drop_reasoning(self, body: Json, is_foreign: Callable[[Any], bool]) -> bool:
        found = False
        for message in body.get("messages", ()):
            blocks = message["content"]
            kept = [block for block in blocks if not is_foreign(_signature(block))]
            if len(kept) < len(blocks):
                found, message["content"] = True, kept or [{"text": "(No answer.)"}]  # turns must still alternate
        if found:  # Claude would demand that the turn under way begins with reasoning
            body.get("additionalModelRequestFields", {}).pop("thinking", None)
        return found


def _signature(block: Json) -> Any:
    reasoning = block.get("reasoningContent", {})
    return reasoning.get("redactedContent") or reasoning.get("reasoningText", {}).get("signature")
