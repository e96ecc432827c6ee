"""What each frame of a Responses reply means, and its usage."""

from sseproxy.core.jsontext import Json
from sseproxy.core.record import Tokens
from sseproxy.formats.interfaces import Classifier, Signal, count

_OPENING = frozenset(("response.created", "response.queued", "response.in_progress", "ping", "keepalive"))
_CLIENT_CALLS = frozenset(
    ("function_call", "custom_tool_call", "computer_call", "local_shell_call", "shell_call", "apply_patch_call")
)
ENDINGS = frozenset(("response.completed", "response.incomplete", "response.failed"))


class ResponsesClassifier(Classifier):
    def frame(self, data: Json) -> Signal:
        kind = data.get("type")
        if kind == "error" or data.get("error"):
            return Signal.ERROR
        if "delta" in data:
            return Signal.OUTPUT
        if kind in ENDINGS:
            failed = self.body(data.get("response") or {}) is Signal.ERROR or kind == "response.failed"
            return Signal.ERROR if failed else Signal.LAST
        if item := data.get("item"):
            self._note_item(item)
        if kind == "response.output_item.added":
            empty = data["item"].get("type") == "message" and not data["item"].get("content")
        else:
            empty = kind == "response.content_part.added" and _is_empty_text(data["part"])
        return Signal.OPENING if empty or kind in _OPENING else Signal.OUTPUT

    def body(self, data: Json) -> Signal:
        if usage := data.get("usage"):
            details = usage.get("input_tokens_details")
            self.tokens = Tokens(
                input=count(usage, "input_tokens") or count(usage, "prompt_tokens"),  # the latter for embeddings
                output=count(usage, "output_tokens"),
                cached=count(details, "cached_tokens"),
                cache_write=count(details, "cache_write_tokens"),
                reasoning=count(usage.get("output_tokens_details"), "reasoning_tokens"),
            )
        if data.get("error") or data.get("status") == "failed":
            return Signal.ERROR
        for item in data.get("output") or ():
            self._note_item(item)
        return Signal.LAST if "output" in data else Signal.END

    def _note_item(self, item: Json) -> None:
        if item.get("type") in _CLIENT_CALLS or item.get("execution") == "client":
            self.calling = True


def _is_empty_text(part: Json) -> bool:
    return not (part.get("text") or part.get("refusal"))
