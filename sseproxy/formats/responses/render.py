"""Renders the neutral request for a Responses provider."""

from sseproxy.core.jsontext import Json, present
from sseproxy.core.model import Call, Media, Message, Part, Request, Result, Text, Thinking, WebSearch, text_of
from sseproxy.formats.interfaces import Destination
from sseproxy.formats.openai.render import by_role, function, json_reminder, json_schema
from sseproxy.formats.reading import check_address, untranslatable

MIN_OUTPUT_TOKENS = 16  # OpenAI takes no less


def render(request: Request, to: Destination) -> Json:
    search = request.take_search("allowed_domains", "location")
    request.drop_unsigned_thoughts()
    items: list[Json] = [{"role": "system", "content": line} for line in json_reminder(request, [])]
    for message in request.messages:
        items += _user(message) if message.role == "user" else _assistant(message)
    forced = request.forced_tool
    body = present(
        instructions="\n\n".join(request.system) or None,
        input=items,
        # Left out, `strict` means true here, and the model would fill every optional property.
        tools=[{"type": "function", "strict": False} | function(tool) for tool in request.tools] or None,
        tool_choice={"type": "function", "name": forced} if forced else request.tool_choice,
        parallel_tool_calls=request.parallel_calls,
    )
    if search:
        body["tools"] = [*body.get("tools", ()), _search_tool(search)]
        if search.forced:
            body["tool_choice"] = (
                {"type": "allowed_tools", "mode": "required", "tools": [{"type": "web_search"}]}
                if request.tools
                else "required"
            )
    if to.operation == "count":
        return body
    if output := request.json_output:
        wanted = {"type": "json_schema", **json_schema(request, output)} if output.schema else {"type": "json_object"}
        body["text"] = {"format": wanted}
    if request.max_tokens:
        body["max_output_tokens"] = max(request.max_tokens, MIN_OUTPUT_TOKENS)
        if request.max_tokens < MIN_OUTPUT_TOKENS:
            request.dropped.append(f"output limit below {MIN_OUTPUT_TOKENS}")
    if (level := request.as_effort()) or request.budget:
        body["reasoning"] = present(effort=level, summary=None if level == "none" else "auto")
    extras = {"reasoning.encrypted_content": to.profile.reasons, "web_search_call.action.sources": search}
    body |= present(include=[name for name, wanted in extras.items() if wanted] or None)
    body |= present(prompt_cache_key=request.cache_key)
    return body | {"store": False} | request.take_sampling("temperature", "top_p")


def _search_tool(search: WebSearch) -> Json:
    filters = {"allowed_domains": search.allowed_domains} if search.allowed_domains else None
    return present(type="web_search", filters=filters, user_location=search.location)


def _user(message: Message) -> list[Json]:
    items: list[Json] = [
        {"type": "function_call_output", "call_id": part.id, "output": _output(part)}
        for part in message.parts
        if isinstance(part, Result)
    ]
    for role, parts in by_role([part for part in message.parts if not isinstance(part, Result)]):
        items.append({"type": "message", "role": role, "content": list(map(_part, parts))})
    return items


def _output(result: Result) -> str | list[Json]:
    if any(isinstance(part, Media) for part in result.parts):
        heading = [_part(Text(text="Error:"))] if result.is_error else []
        return heading + list(map(_part, result.parts))
    return result.flagged(text_of(result.parts))


def _part(part: Part) -> Json:
    if not isinstance(part, Media):
        return {"type": "input_text", "text": part.text}
    check_address(part)
    if part.is_image:
        return {"type": "input_image", "image_url": part.link, "detail": part.detail or "auto"}
    if not part.is_pdf:
        raise untranslatable(part.field, part.mime)
    if part.url:
        return {"type": "input_file", "file_url": part.url}
    return {"type": "input_file", "filename": part.name or "document.pdf", "file_data": part.link}


def _assistant(message: Message) -> list[Json]:
    """Other formats cannot keep a message's `phase`, but its place tells: what is said beside a call is commentary."""
    phase = "commentary" if any(isinstance(part, Call) for part in message.parts) else "final_answer"
    items: list[Json] = []
    for part in message.parts:
        if isinstance(part, Call):
            arguments = part.text or "{}"
            items.append({"type": "function_call", "call_id": part.id, "name": part.name, "arguments": arguments})
        elif not isinstance(part, Thinking):
            content = [{"type": "output_text", "text": part.text, "annotations": []}]
            items.append(
                {
                    "type": "message",
                    "role": "assistant",
                    "content": content,
                    "phase": (isinstance(part, Text) and part.phase) or phase,
                }
            )
        else:
            summary = [{"type": "summary_text", "text": part.text}] if part.text else []
            items.append(present(type="reasoning", id=part.id, summary=summary, encrypted_content=part.signature))
    while items and items[-1]["type"] == "reasoning":  # it is refused without the item that it led to
        items.pop()
    return items
