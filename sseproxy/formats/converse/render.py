"""The neutral request, for Bedrock's Converse."""

from sseproxy.core.jsontext import Json, as_text, present
from sseproxy.core.model import JSON_ONLY, Request, Tool
from sseproxy.core.profile import nearest_effort
from sseproxy.formats.anthropic.render import render as for_claude
from sseproxy.formats.converse.families import Family, family_of
from sseproxy.formats.converse.messages import MessageWriter
from sseproxy.formats.interfaces import Destination
from sseproxy.formats.schemas import without_top_union

MAX_TEMPERATURE = 1.0
MAX_STOPS = 4  # the service takes more, but not every model does

_EFFORTS = ("low", "medium", "high")
_CACHE_POINT = {"cachePoint": {"type": "default"}}


def render(request: Request, to: Destination) -> Json:
    request.drop_unsigned_thoughts()
    request.drop_strict_and_detail()
    family, tools = family_of(to.model), _tool_config(request)
    system, output = list(request.system), request.json_output
    if output and not output.schema:
        system.append(JSON_ONLY)
        request.dropped.append("JSON mode, sent as system text")
    body = present(
        system=[{"text": text} for text in system] or None,
        messages=MessageWriter(family, has_tools=bool(tools)).messages(request.messages),
        toolConfig=tools,
    )
    if to.operation == "count":
        return body
    settings, own = _claudes_settings(request, to) if family.is_claude else _settings(request, family)
    body |= present(inferenceConfig=settings or None, additionalModelRequestFields=own or None)
    if output and output.schema:
        structure = {"jsonSchema": {"name": output.name, "schema": as_text(output.schema)}}
        body["outputConfig"] = {"textFormat": {"type": "json_schema", "structure": structure}}
    if to.profile.cache_marks or (to.quirks.cache_marks and family.caches):
        _add_cache_points(body, anywhere=family.is_claude)
    return body


def _settings(request: Request, family: Family) -> tuple[Json, Json]:
    """Those that Converse knows, and those that it hands to the model."""
    if request.sampling.get("temperature", 0) > MAX_TEMPERATURE:
        request.sampling["temperature"] = MAX_TEMPERATURE
        request.dropped.append("temperature above 1")
    knobs = request.take_sampling("temperature", "top_p", *(["top_k"] if family.takes_top_k else []))
    own = {"inferenceConfig": {"topK": knobs["top_k"]}} if "top_k" in knobs else {}
    settings = _inference_config(
        request.max_tokens, knobs, None if family.refuses_stops else request.take_stops(MAX_STOPS)
    )
    return settings, own | _reasoning(request, family, is_limited=bool(settings.keys() - {"stopSequences"}))


def _claudes_settings(request: Request, to: Destination) -> tuple[Json, Json]:
    """Claude's rules for thinking, sampling and limits are the same as in its own format."""
    search, native = request.web_search, for_claude(request, to)
    request.web_search = search  # Converse has none, so it is still to be refused
    effort = native.get("output_config", {}).get("effort")
    own = present(
        thinking=native.get("thinking"), top_k=native.get("top_k"), output_config=effort and {"effort": effort}
    )
    return _inference_config(native["max_tokens"], native, native.get("stop_sequences")), own


def _inference_config(limit: int | None, knobs: Json, stops: list[str] | None) -> Json:
    return present(maxTokens=limit, temperature=knobs.get("temperature"), topP=knobs.get("top_p"), stopSequences=stops)


def _reasoning(request: Request, family: Family, is_limited: bool) -> Json:
    effort = request.as_effort()
    if effort and family.reasoning == "reasoning":
        return {"reasoning": {"effort": effort}}
    if not effort or effort == "none":
        return {}
    if family.reasoning == "reasoning_effort":
        return {"reasoning_effort": nearest_effort(effort, _EFFORTS)}
    if family.reasoning == "reasoningConfig":  # at "high", Nova refuses a limit and any sampling
        allowed = nearest_effort(effort, _EFFORTS[:-1] if is_limited else _EFFORTS)
        if allowed != effort:
            request.dropped.append(f"reasoning effort, sent as {allowed}")
        return {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": allowed}}
    request.dropped.append("reasoning effort")
    return {}


def _tool_config(request: Request) -> Json | None:
    """Converse cannot forbid calls, so tools that may not be called are left out."""
    if not request.tools or request.tool_choice == "none":
        return None
    if request.parallel_calls is False:
        request.dropped.append("parallel_tool_calls")
    config: Json = {"tools": list(map(_tool, request.tools))}
    if request.tool_choice == "required":  # "auto" is the default, and some models refuse any choice
        config["toolChoice"] = {"tool": {"name": request.forced_tool}} if request.forced_tool else {"any": {}}
    return config


def _tool(tool: Tool) -> Json:
    schema = without_top_union(tool.schema or {"properties": {}}) | {"type": "object"}
    return {"toolSpec": present(name=tool.name, description=tool.description or None, inputSchema={"json": schema})}


def _add_cache_points(body: Json, anywhere: bool) -> None:
    """After the fixed prefix and the last two user turns. Nova takes one only after text."""
    turns = [message["content"] for message in body["messages"] if message["role"] == "user"]
    for blocks in (body.get("system") or body.get("toolConfig", {}).get("tools"), *turns[-2:]):
        if blocks and (anywhere or "text" in blocks[-1]):
            blocks.append(_CACHE_POINT)
