"""Compaction for providers that have none: the model writes a summary, which the client keeps in a sealed item.

Clients keep that item in their histories, so every later release must open version 1: `sseproxy-summary-1.` and
then URL-safe base64 of a JSON object with a `summary`. It is encoded, not encrypted.
"""

import base64

from msgspec import Raw
from msgspec.structs import replace

from sseproxy.core.errors import bad_answer, bad_request
from sseproxy.core.events import BlockEnd, BlockStart, Editor, Event, Finish, Start
from sseproxy.core.jsontext import dumps, loads, without
from sseproxy.core.model import Native, Part, Text
from sseproxy.formats.interfaces import ClientRequest, plain
from sseproxy.formats.responses.history import as_input, user_message

TRIGGER, SUMMARY = "compaction_trigger", "compaction"  # kinds of item

_MARK, _VERSION = "sseproxy-summary-", "1"
_REQUEST = (
    "This conversation is about to be replaced by a summary. Write that summary now, for a model that will carry on"
    " from it and see nothing else. Give the user's requests and constraints, in their own words where the wording"
    " matters; what has been done, found and decided; the exact names, paths and values that are still needed; and"
    " what remains to do. Call no tool, and answer with the summary alone."
)
_PREFACE = "The conversation so far was replaced by this summary. Carry on from it.\n\n"


def seal(summary: str) -> str:
    return f"{_MARK}{_VERSION}.{base64.urlsafe_b64encode(dumps({'summary': summary})).decode()}"


def opened(item: bytes) -> bytes:
    """A compaction item of ours as a message. A provider's own stays as it is."""
    sealed = loads(item).get("encrypted_content")
    if not (isinstance(sealed, str) and sealed.startswith(_MARK)):
        return item
    version, _, body = sealed.removeprefix(_MARK).partition(".")
    if version != _VERSION:
        raise bad_request("input", f"holds a summary of format {version[:20]}; upgrade sseproxy to read it.")
    try:
        return user_message(_PREFACE + loads(base64.urlsafe_b64decode(body + "=="))["summary"])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise bad_request("input", "holds a compaction item whose summary is damaged.") from None


def summary_request(asked: ClientRequest, items: list[bytes]) -> ClientRequest:
    """The tools stay declared, since providers check earlier calls against them and cache them with the prompt."""
    fields = without(asked.fields, "text", "tool_choice", "max_output_tokens", "background")
    fields |= {"input": as_input([*items, user_message(_REQUEST)]), "store": Raw(b"false")}
    if plain(fields.get("tools")):
        fields["tool_choice"] = Raw(b'"none"')
    if asked.operation == "generate":
        return replace(asked, fields=fields)
    fields = without(fields, "stream")
    return replace(asked, operation="generate", fields=fields, echoed=asked.echoed | {"object": "response.compaction"})


class Compactor(Editor):
    """Makes one compaction item of a whole reply. Until then the client has nothing, so another target can step in."""

    def __init__(self, request_id: str) -> None:
        self._id = f"cmp_{request_id}"
        self._start = Start()
        self._texts: list[str] = []

    def edit(self, event: Event) -> list[Event]:
        if isinstance(event, Start):
            self._start = replace(event, id=None)  # the provider's id would name the request for a summary
        elif isinstance(event, BlockEnd):
            self._texts += _texts(event.part)
        return []

    def flush(self) -> list[Event]:
        item = {"id": self._id, "type": SUMMARY, "encrypted_content": seal("".join(self._texts).strip())}
        part = Native(kind=SUMMARY, extra=item)
        return [self._start, BlockStart(part), BlockEnd(part)]

    def finish(self, finish: Finish) -> Finish:
        """The client throws its history away for this summary, so part of one must not pass."""
        if finish.plain_reason != "stop":
            raise bad_answer(f"did not finish the summary for a compaction (it stopped for: {finish.plain_reason})")
        if not "".join(self._texts).strip():
            raise bad_answer("wrote an empty summary for a compaction")
        return replace(finish, extra=None)


def _texts(part: Part) -> list[str]:
    if isinstance(part, Native) and part.kind == "message":
        return [each.get("text") or "" for each in (part.extra or {}).get("content") or ()]
    return [part.text] if isinstance(part, Text) else []
