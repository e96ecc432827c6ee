"""The step that answers coding agents' warm-up and title requests without a provider.

Each is recognised by its shape together with something that only the agent writes, never by the user's words alone.
"""

from textwrap import shorten

from sseproxy.core import events
from sseproxy.core.errors import ApiError
from sseproxy.core.jsontext import as_object, as_text, dumps
from sseproxy.core.model import Instruction, Request, Text
from sseproxy.engine.answer import from_reader
from sseproxy.engine.call import Call
from sseproxy.engine.engine import Next
from sseproxy.engine.outbound import reply_plan
from sseproxy.engine.reply import Reply
from sseproxy.formats.interfaces import ClientRequest, Format, plain
from sseproxy.operations.conversations import GENERATE
from sseproxy.translate.bodies import neutral
from sseproxy.upstream.reader import reader_holding

MAX_TITLE = 36  # characters; Codex allows no more


def reply_locally(call: Call, next: Next) -> Reply:
    asked, client = call.asked, call.client
    if not (call.operation is GENERATE and (body := _body(asked, client))):
        return next(call)
    reply = from_reader(reader_holding(body), reply_plan(asked, client, client, call.server, asked_stream=False), call)
    reply.is_local = True
    return reply


def _body(asked: ClientRequest, client: Format) -> bytes | None:
    """A whole body in the client's format, if the request is one of the known ones."""
    try:
        if plain(asked.fields.get("tools")):  # spares parsing an agent's history
            return None
        request = neutral(asked, client)
        text = _answer(asked, request) if _only_user_text(request) else None
    except (ApiError, RecursionError):
        return None
    if not text:
        return None
    return dumps(
        client.writer(client.wire, asked).body(events.Reply(events.Start(), [Text(text=text)], events.Finish()))
    )


def _only_user_text(request: Request) -> bool:
    kinds = {(message.role, type(part)) for message in request.messages for part in message.parts}
    return kinds - {("user", Instruction)} == {("user", Text)}


def _answer(asked: ClientRequest, request: Request) -> str | None:
    parts = list(request.all_parts())
    system = [text for text in request.system if text] + [part.text for part in parts if isinstance(part, Instruction)]
    texts = [part.text for part in parts if not isinstance(part, Instruction)]
    if not (output := request.json_output):
        if _is_warm_up(system, texts, request.max_tokens):
            return "OK"
        return _title(_opencode(system, texts) or _gemini_cli(system, texts))
    if (output.schema or {}).get("required") != ["title"]:
        return None
    title = _title(_claude_code(system, texts[-1]) or _codex(asked, texts[-1]))
    return title and as_text({"title": title})


def _is_warm_up(system: list[str], texts: list[str], max_tokens: int | None) -> bool:
    """Claude Code's one-token "Hi" is not one: it asks whether a model exists, which only a provider knows."""
    if texts == ["quota"]:
        return max_tokens == 1
    return texts == ["Warmup"] and any("specialist for Claude Code" in text for text in system)


def _title(words: str) -> str:
    line = words.strip().partition("\n")[0][: 10 * MAX_TITLE].strip('" ')
    return shorten(line, MAX_TITLE, placeholder="") or line[:MAX_TITLE]  # some scripts have no spaces


# Each of these returns the user's words from that agent's title request, and "" for any other request.


def _claude_code(system: list[str], prompt: str) -> str:
    if not any(text.startswith("You are naming a coding session") for text in system):
        return ""
    return prompt.partition("<session>")[2].partition("</session>")[0]


def _codex(asked: ClientRequest, prompt: str) -> str:
    match plain(asked.fields.get("client_metadata")):
        case {"x-codex-turn-metadata": str(turn)} if (as_object(turn) or {}).get("thread_source") == "thread_title":
            return prompt.partition("\nUser prompt:\n")[2]
    return ""


def _gemini_cli(system: list[str], texts: list[str]) -> str:
    opening, *turns = texts[0].split("\nUser: ")
    framed = opening.startswith("Summarize the user's primary intent") and texts[0].endswith("(max 80 chars):")
    if system or len(texts) > 1 or not framed:
        return ""
    return next((turn for turn in turns if not turn.startswith("<session_context>")), "")


def _opencode(system: list[str], texts: list[str]) -> str:
    told = any(text.startswith("You are a title generator. You output ONLY a thread title") for text in system)
    return "\n".join(texts[1:]) if told and texts[0] == "Generate a title for this conversation:\n" else ""
