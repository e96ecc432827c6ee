"""What each frame of a Responses reply means."""

from sseproxy.core.errors import bad_answer
from sseproxy.core.jsontext import Json
from sseproxy.formats.interfaces import Classifier, Signal
from sseproxy.formats.openai.usage import read_usage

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
        if data.get("delta") is not None:
            return Signal.OUTPUT
        if kind in ENDINGS:
            failed = self.body(data.get("response") or {}) is Signal.ERROR or kind == "response.failed"
            return Signal.ERROR if failed else Signal.LAST
        if item := data.get("item") or {}:
            self._note_item(item)
        if kind == "response.output_item.added":
            empty = item.get("type") == "message" and not item.get("content")
        else:
            empty = kind == "response.content_part.added" and _is_empty_text(data.get("part") or {})
        return Signal.OPENING if empty or kind in _OPENING else Signal.OUTPUT

    def body(self, data: Json) -> Signal:
        items: list[Json] = list(filter(None, data.get("output") or ()))
        if isinstance(usage := data.get("usage"), dict) and usage:
            self.tokens, self.billing = read_usage(
                usage,
                data,
                web_searches=sum(map(is_web_search, items)),
                storage_searches=sum(item.get("type") == "file_search_call" for item in items),
            )
        if data.get("error") or data.get("status") == "failed":
            return Signal.ERROR
        if data.get("status") == "cancelled":
            self.breakdown = bad_answer("cancelled the response").message
        for item in items:
            self._note_item(item)
        return Signal.LAST if "output" in data else Signal.END

    def _note_item(self, item: Json) -> None:
        if item.get("type") in _CLIENT_CALLS or item.get("execution") == "client":
            self.calling = True


def is_web_search(item: Json) -> bool:
    """The same kind of item also stands for opening a page and for looking in one."""
    return item.get("type") == "web_search_call" and (item.get("action") or {}).get("type") in ("search", None)


def _is_empty_text(part: Json) -> bool:
    return not (part.get("text") or part.get("refusal"))
