"""Renders the neutral request for an Anthropic provider."""

from sseproxy.core.jsontext import Json, present
from sseproxy.core.model import JSON_ONLY, Call, Media, Message, Part, Request, Result, Thinking, Tool, WebSearch
from sseproxy.formats.anthropic.wire import MIN_BUDGET, can_think
from sseproxy.formats.interfaces import Destination
from sseproxy.formats.reading import arguments_of, untranslatable
from sseproxy.formats.schemas import in_subset, without_top_union

MAX_TEMPERATURE = 1.0
MAX_STOPS = 8191


def render(request: Request, to: Destination) -> Json:
    request.drop_unsigned_thoughts()
    request.drop_strict_and_detail()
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
        body.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": in_subset(output.schema)}
    body |= _sampling(request, "thinking" in body)
    if to.quirks.cache_marks:
        _mark_for_cache(body)
    return body


def _default_limit(request: Request, to: Destination) -> int:
    limit = to.quirks.default_output_tokens + max(request.as_budget() or 0, 0)
    return min(limit, to.profile.max_output_tokens or limit)


def _thinking(request: Request, to: Destination, body: Json) -> Json:
    if request.tool_choice == "required" and to.profile.forced_tools == "without_thinking":
        return {"thinking": {"type": "disabled"}}
    if not (budget := request.as_budget()):
        return {}
    if can_think(body):
        if to.profile.thinking == "adaptive":
            effort = "low" if request.as_effort() == "minimal" else request.as_effort()
            thinking = {"type": "adaptive", "display": "summarized"}  # or the reasoning comes back without its text
            return present(thinking=thinking, output_config=effort and {"effort": effort})
        if (limit := body["max_tokens"]) > MIN_BUDGET:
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


def _mark_for_cache(body: Json) -> None:
    """Mark the fixed prefix, and the last two user turns: the earlier reads what the last request wrote."""
    turns = [message["content"] for message in body["messages"] if message["role"] == "user"]
    for blocks in (body.get("system") or body.get("tools"), *turns[-2:]):
        if blocks:
            blocks[-1]["cache_control"] = {"type": "ephemeral"}


def _tool(tool: Tool) -> Json:
    schema = without_top_union(tool.schema or {"properties": {}}) | {"type": "object"}
    return present(name=tool.name, description=tool.description, input_schema=schema)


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
    inline = {"type": "base64", "media_type": part.mime, "data": part.data}
    source = {"type": "url", "url": part.url} if part.url else inline
    return {"type": "image" if part.is_image else "document", "source": source}
