"""Gives a conversation and its tools the shape that every provider demands."""

import re
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any

from sseproxy.core.errors import ApiError, CallerError, bad_request
from sseproxy.core.jsontext import as_text, check_size, loads
from sseproxy.core.model import Call, Media, Message, Part, Request, Result, Text, Thinking, Tool, qualified
from sseproxy.formats.reading import attached, check_address, inline, linked

_DATA_URL = re.compile(r"data:(image/[\w.+-]+|application/pdf);base64,[\w+/=-]+", re.ASCII)
_WHERE = "a tool result"

PAST_PICTURES = "past pictures"
NO_RESULT = "No result was given for this call."


def tidy(request: Request, issuer: str) -> None:
    request.system = [text for text in request.system if text.strip()]
    turns = _alternating_turns(request, issuer)
    if all(isinstance(part, Thinking) for turn in turns for part in turn.parts):
        if not request.system:
            raise CallerError(400, "The request has no message with any content.")
        turns = [Message("user", [Text(text=text) for text in request.system])]
        request.system = []
    if turns[-1].role == "assistant" and any(isinstance(part, Call) for part in turns[-1].parts):
        turns.append(Message("user", []))
    calls: list[Call] = []
    for turn in turns:
        if not calls and turn.is_plain():
            continue
        if turn.role == "user":
            turn.parts = _with_results(calls, turn.parts)
        calls = [part for part in turn.parts if isinstance(part, Call)]
    request.messages = turns
    if request.offered:
        request.tools = [tool for tool in request.tools if _is_offered(request, tool)]
        request.hosted = [tool for tool in request.hosted if request.offered.get(tool.name, True)]
    request.stop = [sequence for sequence in request.stop if sequence]
    _settle_hosted(request)
    _settle_tools(request)


def refuse_unserved_search(request: Request) -> None:
    """Raises if the request still has its web search after rendering, so that no format took it."""
    if request.web_search:
        tool = request.hosted[0]
        raise bad_request(tool.field, f"({tool.kind}) needs a web search, which the provider's format does not have.")


def replace_pictures(request: Request) -> None:
    """For a model that takes none. A note stands for each, but one that the user has just attached is refused."""
    last_turn = next((message.parts for message in reversed(request.messages) if message.role == "user"), [])
    for part in last_turn:
        if isinstance(part, Media) and part.is_image:
            raise bad_request(part.field, "is a picture, and the model takes none.")
    for message in request.messages:
        for parts in (message.parts, *(part.parts for part in message.parts if isinstance(part, Result))):
            for place, part in enumerate(parts):
                if isinstance(part, Media) and part.is_image:
                    parts[place] = _placeholder(part)
                    request.dropped.append(PAST_PICTURES)


def unpacked(part: Part) -> list[Part]:
    """Finds media that a client packed into a tool result's text, where a model would read base64 as words.

    The text must be one data URL, or a JSON list of some format's parts. Any other text stays whole.
    """
    if _DATA_URL.fullmatch(part.text):
        return [linked(part.text, "", _WHERE)]
    if part.text.startswith("[") and ("base64" in part.text or '"mimeType"' in part.text):
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError, ApiError):
            check_size(part.text.encode(errors="replace"))
            parts = list(map(_unpacked_part, loads(part.text)))
            if any(isinstance(each, Media) for each in parts):
                return parts
    return [part]


def _unpacked_part(item: Any) -> Part:
    kind = item["type"]
    if kind in ("input_image", "image_url"):
        url = item["image_url"]
        part = linked(url if isinstance(url, str) else url["url"], "image/jpeg", _WHERE)
        if isinstance(part, Media):
            check_address(part)  # a tool's text must not make the provider read the operator's buckets
        return part
    if kind == "input_file":
        return attached(item["file_data"], _WHERE, item.get("filename"))
    if kind in ("image", "document"):
        source = item.get("source", item)
        return inline(source.get("media_type") or source["mimeType"], source["data"], _WHERE)
    return Text(text=item["text"] if isinstance(item.get("text"), str) else as_text(item))


def _settle_hosted(request: Request) -> None:
    """Keeps the web search if the answer depends on it, and drops hosted tools that stand beside functions.

    Any other hosted tool that the answer depends on is refused, since a model without it would invent the results.
    """
    forced = [tool for tool in request.hosted if tool.forced]
    alone = not request.tools and request.tool_choice != "none" and not request.allowed_tools
    needed = forced or (request.hosted if alone else [])
    kept = next((tool for tool in needed if tool.search), None)
    if needed and not kept:
        raise bad_request(needed[0].field, f"({needed[0].kind}) is run by its vendor, and the answer depends on it.")
    request.dropped += [f"{tool.field}: {tool.kind}" for tool in request.hosted if tool is not kept]
    request.hosted = [kept] if kept else []
    if kept and kept.search:
        request.web_search = kept.search
        request.web_search.forced = request.tool_choice == "required"
        request.tool_choice, request.allowed_tools = None, []


def _alternating_turns(request: Request, issuer: str) -> list[Message]:
    """Returns turns that alternate, with no empty text and no reasoning that another provider signed."""
    turns: list[Message] = []
    gap: list[str] = []  # a client that keeps each streamed piece as a part has white space in parts of its own
    for message in request.messages:
        if not gap and turns and turns[-1].role != message.role and message.is_plain() and _has_words(message.parts[0]):
            turns.append(message)
            continue
        for part in message.parts:
            role = message.role
            if isinstance(part, Text):
                if not _has_words(part):
                    gap.append(part.text)
                    continue
                if gap and turns and turns[-1].role == role and isinstance(turns[-1].parts[-1], Text):
                    part.text = "".join(gap) + part.text
            elif isinstance(part, Thinking):
                if part.issuer != issuer and (part.signature or part.issuer):
                    request.dropped.append("reasoning from another provider")
                    continue
                role = "assistant"
            elif isinstance(part, Media):
                part = part if role == "user" else _placeholder(part)
            else:
                role = "assistant" if isinstance(part, Call) else "user"
            if not turns or turns[-1].role != role:
                turns.append(Message(role, [part]))
            else:
                turns[-1].parts.append(part)
            gap.clear()
    return turns


def _has_words(part: Part) -> bool:
    return bool(part.text) and not part.text.isspace()


def _with_results(calls: list[Call], parts: list[Part]) -> list[Part]:
    """One result for each call, first and in the calls' order. A result without a call stays as text."""
    results = [Result(id=call.id, name=call.name, parts=[Text(text=NO_RESULT)]) for call in calls]
    waiting: defaultdict[str | None, deque[Result]] = defaultdict(deque)
    for result in results:
        waiting[result.id].append(result)
    rest: list[Part] = []
    for part in parts:
        if not isinstance(part, Result):
            rest.append(part)
        elif waiting[part.id]:
            result = waiting[part.id].popleft()
            result.parts, result.is_error, result.cache = _result_parts(part), part.is_error, part.cache
        else:
            rest += [Text(text=f"Result of {part.name or 'a tool call'}:"), *_result_parts(part)]
    return [*results, *rest]


def _result_parts(result: Result) -> list[Part]:
    parts: list[Part] = []
    for packed in result.parts:
        for part in unpacked(packed):
            if isinstance(part, Text) and _has_words(part):
                parts.append(part)
            elif isinstance(part, Media):
                parts.append(part if part.is_image or (part.is_pdf and part.data) else _placeholder(part))
    return parts


def _placeholder(media: Media) -> Text:
    return Text(text=f"[An attachment ({media.url or media.mime}) could not be passed on.]")


def _is_offered(request: Request, tool: Tool) -> bool:
    return all(request.offered.get(qualified(tool.namespace, name), True) for name in (tool.name, ""))


def _settle_tools(request: Request) -> None:
    tools = {qualified(tool.namespace, tool.name): tool for tool in request.tools}
    if request.allowed_tools and not request.forced_tool:
        tools = {name: tools[name] for name in request.allowed_tools if name in tools}
    if request.tool_choice == "required" and (not tools or (request.forced_tool and request.forced_tool not in tools)):
        raise bad_request(request.tool_choice_field, "forces a tool that is not a declared function.")
    request.tools = list(tools.values())
    if not tools:
        request.tool_choice = request.parallel_calls = None
