"""Renders the neutral request for an Anthropic provider."""

from sseproxy.core.jsontext import Json, present
from sseproxy.core.model import JSON_ONLY, Call, Media, Message, Part, Request, Result, Thinking, Tool, WebSearch
from sseproxy.formats.anthropic.wire import MIN_BUDGET, can_think
from sseproxy.formats.interfaces import Destination
from sseproxy.formats.reading import arguments_of, check_address, untranslatable
from sseproxy.formats.schemas import constrain_output, constrain_tool, without_top_union

MAX_TEMPERATURE = 1.0
MAX_STOPS = 8191
MAX_STRICT_TOOLS = 20
MAX_CACHE_MARKS = 4

_OFF = {"type": "disabled"}


def render(request: Request, to: Destination) -> Json:
    request.drop_unsigned_thoughts()
    request.drop_detail()
    constrain_output(request)
    if len(strict := [tool for tool in request.tools if tool.strict]) > MAX_STRICT_TOOLS:
        request.drop_strict()
    else:
        for tool in strict:
            constrain_tool(request, tool)
    search = request.take_search("allowed_domains", "blocked_domains", "location", "max_uses")
    system, output = list(request.system), request.json_output
    if output and not output.schema:
        system.append(JSON_ONLY)
        request.dropped.append("JSON mode, sent as system text")
    body = present(
        system=[{"type": "text", "text": text} for text in system] or None,
        messages=[_message(message) for message in request.messages if message.parts],
        tools=list(map(_tool, request.tools)) or None,
        tool_choice=_tool_choice(request),
    )
    if search:
        body["tools"] = [*body.get("tools", ()), _search_tool(search)]
        if search.forced:
            body["tool_choice"] = {"type": "tool", "name": "web_search"}
    last = body["messages"][-1]
    if last["role"] == "assistant" and last["content"][-1]["type"] == "text":
        last["content"][-1]["text"] = last["content"][-1]["text"].rstrip()  # a prefill may not end on space
    if to.operation == "count":
        return body
    body["max_tokens"] = request.max_tokens or _default_limit(request, to)
    if not any(map(str.isspace, request.stop)):  # which Claude refuses
        body |= present(stop_sequences=request.take_stops(MAX_STOPS))
    body |= _thinking(request, to, body)
    if output and output.schema:
        body.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": output.schema}
    body |= _sampling(request, body.get("thinking", _OFF) != _OFF)
    if request.carry("cache_control"):
        _carry_marks(request, body)
    elif to.quirks.cache_marks:
        _mark_for_cache(body)
    return body


def _default_limit(request: Request, to: Destination) -> int:
    limit = to.quirks.default_output_tokens + max(request.as_budget() or 0, 0)
    return min(limit, to.profile.max_output_tokens or limit)


def _thinking(request: Request, to: Destination, body: Json) -> Json:
    must_not_think = request.tool_choice == "required" and to.profile.forced_tools == "without_thinking"
    if must_not_think or request.effort == "none":
        return {"thinking": _OFF}
    if not (budget := request.as_budget()):
        return {}
    if to.profile.thinking == "adaptive":
        effort = "low" if request.as_effort() == "minimal" else request.as_effort()
        setting = present(output_config=effort and {"effort": effort})
        if can_think(body):  # without `display`, the reasoning comes back without its text
            return {"thinking": {"type": "adaptive", "display": "summarized"}} | setting
        request.dropped.append("thinking")
        return setting
    if can_think(body) and (limit := body["max_tokens"]) > MIN_BUDGET:
        if budget >= limit:
            request.dropped.append("thinking budget above the limit")
        budget = budget if 0 < budget < limit else limit // 2
        return {"thinking": {"type": "enabled", "budget_tokens": max(budget, MIN_BUDGET)}}
    request.dropped.append("reasoning effort")
    return {}


def _sampling(request: Request, thinking: bool) -> Json:
    """Claude takes no knob while it thinks, and only one of `temperature` and `top_p`."""
    if thinking:
        return request.take_sampling()
    if "temperature" not in request.sampling:
        return request.take_sampling("top_p", "top_k")
    if request.sampling["temperature"] > MAX_TEMPERATURE:
        request.sampling["temperature"] = MAX_TEMPERATURE
        request.dropped.append("temperature above 1")
    return request.take_sampling("temperature", "top_k")


def _carry_marks(request: Request, body: Json) -> None:
    """Puts the client's own marks where it had them."""
    parts = [part for message in request.messages for part in message.parts]
    places = [
        *zip(body.get("tools", ()), [tool.cache for tool in request.tools], strict=False),
        *((block, request.system_cache.get(block["text"])) for block in body.get("system", ())),
        *zip([block for turn in body["messages"] for block in turn["content"]], [p.cache for p in parts], strict=True),
    ]
    marked = [(block, mark) for block, mark in places if mark]
    if not 0 < len(marked) <= MAX_CACHE_MARKS:
        request.dropped.append("cache_control")
    for block, mark in marked[-MAX_CACHE_MARKS:]:
        block["cache_control"] = mark


def _mark_for_cache(body: Json) -> None:
    """Mark the fixed prefix, and the last two user turns: the earlier reads what the last request wrote."""
    turns = [message["content"] for message in body["messages"] if message["role"] == "user"]
    for blocks in (body.get("system") or body.get("tools"), *turns[-2:]):
        if blocks:
            blocks[-1]["cache_control"] = {"type": "ephemeral"}


def _tool(tool: Tool) -> Json:
    schema = without_top_union(tool.schema or {"properties": {}}) | {"type": "object"}
    return present(name=tool.name, description=tool.description, input_schema=schema, strict=tool.strict or None)


def _search_tool(search: WebSearch) -> Json:
    return present(
        type="web_search_20250305",
        name="web_search",
        allowed_domains=search.allowed_domains or None,
        blocked_domains=search.blocked_domains or None,
        user_location=search.location,
        max_uses=search.max_uses,
    )


def _tool_choice(request: Request) -> Json | None:
    if request.tool_choice == "none":
        return {"type": "none"}
    one_call = {"disable_parallel_tool_use": True} if request.parallel_calls is False else {}
    if request.forced_tool:
        return {"type": "tool", "name": request.forced_tool, **one_call}
    if request.tool_choice or one_call:
        return {"type": "any" if request.tool_choice == "required" else "auto", **one_call}
    return None


def _message(message: Message) -> Json:
    return {"role": message.role, "content": list(map(_block, message.parts))}


def _block(part: Part) -> Json:
    if isinstance(part, Call):
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments_of(part)}
    if isinstance(part, Result):
        content = list(map(_block, part.parts)) or None
        return present(type="tool_result", tool_use_id=part.id, content=content, is_error=part.is_error or None)
    if isinstance(part, Thinking) and part.redacted:
        return {"type": "redacted_thinking", "data": part.signature}
    if isinstance(part, Thinking):
        return {"type": "thinking", "thinking": part.text, "signature": part.signature}
    if not isinstance(part, Media):
        return {"type": "text", "text": part.text}
    if not (part.is_image or part.is_pdf):
        raise untranslatable(part.field, part.mime)
    check_address(part)
    inline = {"type": "base64", "media_type": part.mime, "data": part.data}
    source = {"type": "url", "url": part.url} if part.url else inline
    return {"type": "image" if part.is_image else "document", "source": source}
