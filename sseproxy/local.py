"""Answers coding agents' housekeeping requests without a provider."""

from sseproxy.errors import ApiError
from sseproxy.events import Finish, Reply, Start
from sseproxy.formats.base import Ask, Format
from sseproxy.jsontext import as_text, dumps
from sseproxy.model import Request, Text, text_of
from sseproxy.translate import neutral

TITLE_WORDS = 6


def reply(ask: Ask, client: Format) -> bytes | None:
    """A whole body in the client's format, if the request is one of the known ones."""
    if ask.operation != "generate":
        return None
    try:
        text = _answer(neutral(ask, client))
    except (ApiError, RecursionError):
        return None
    if text is None:
        return None
    return dumps(client.writer(client.wire, ask).body(Reply(Start(), [Text(text=text)], Finish())))


def _answer(request: Request) -> str | None:
    if len(request.messages) != 1:
        return None
    prompt, system = text_of(request.messages[0].parts), "\n".join(request.system)
    if prompt == "quota" and request.max_tokens == 1:
        return "OK"
    if "Claude Code" in system and not request.tools and "Generate a concise" in system and "title" in system:
        return as_text({"title": " ".join(prompt.split()[:TITLE_WORDS])})
    return None
