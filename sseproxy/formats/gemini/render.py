"""Renders the neutral request for a provider of the Gemini family."""

from sseproxy.core.jsontext import Json, present
from sseproxy.core.model import Call, Media, Message, Part, Request, Result, Thinking, Tool, text_of
from sseproxy.core.profile import SAMPLING
from sseproxy.formats.gemini.wire import camel_case, vouch_for_first_call
from sseproxy.formats.interfaces import Destination
from sseproxy.formats.reading import WEB, arguments_of, check_address

MAX_STOPS = 5
_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}


def render(request: Request, to: Destination, *, call_ids: bool, search_options: tuple[str, ...]) -> Json:
    search = request.take_search(*search_options)
    if search and request.tools:  # the search is forced, and most models take only one kind
        request.tools = []
        request.dropped.append("tools beside a forced web search")
    if search and search.forced:
        request.system.append("Search the web before you answer.")
        request.dropped.append("forced tool, sent as an instruction")
    if request.parallel_calls is False:
        request.dropped.append("parallel_tool_calls")
    request.drop_unsigned_thoughts()
    request.drop_detail()
    nested_media = to.profile.media_in_results
    contents = [
        _user(message, call_ids, nested_media) if message.role == "user" else _model(message, call_ids)
        for message in request.messages
    ]
    body = present(
        systemInstruction={"parts": [{"text": text} for text in request.system]} if request.system else None,
        contents=[content for content in contents if content["parts"]],
        tools=[{"functionDeclarations": list(map(_declaration, request.tools))}] if request.tools else None,
    )
    if search:
        body["tools"] = [{"googleSearch": present(excludeDomains=search.blocked_domains or None)}]
    if to.operation == "count":
        return body
    if request.tool_choice in (None, "auto") and any(tool.strict for tool in request.tools):
        body["toolConfig"] = {"functionCallingConfig": {"mode": "VALIDATED"}}  # "ANY" keeps to the schemas too
    elif request.tool_choice:
        names = [request.forced_tool] if request.forced_tool else None
        calling = present(mode=_MODES[request.tool_choice], allowedFunctionNames=names)
        body["toolConfig"] = {"functionCallingConfig": calling}
    return body | present(generationConfig=_generation(request, to) or None)


def _generation(request: Request, to: Destination) -> Json:
    config = present(maxOutputTokens=request.max_tokens, stopSequences=request.take_stops(MAX_STOPS))
    config |= camel_case(request.take_sampling(*SAMPLING))
    if output := request.json_output:
        config |= present(responseMimeType="application/json", responseJsonSchema=output.described_schema())
    return config | present(thinkingConfig=_thinking(request, to))


def _thinking(request: Request, to: Destination) -> Json | None:
    if (budget := request.as_budget()) is None:
        return None
    if to.profile.thinking == "level":
        effort = request.as_effort()
        return present(thinkingLevel=effort and effort.upper(), includeThoughts=True)
    if budget > (most := to.profile.max_thinking_tokens):
        budget = most
        request.dropped.append(f"reasoning budget, sent as {most}")
    return {"thinkingBudget": budget, "includeThoughts": budget != 0}


def _declaration(tool: Tool) -> Json:
    schema = {"type": "object"} | tool.schema if tool.schema else None
    return present(name=tool.name, description=tool.description, parametersJsonSchema=schema)


def _user(message: Message, call_ids: bool, nested_media: bool) -> Json:
    responses: list[Json] = []
    parts: list[Json] = []
    for part in message.parts:
        if not isinstance(part, Result):
            parts.append(_part(part))
            continue
        media = [each for each in part.parts if isinstance(each, Media)]
        nested = [_part(each) for each in media if nested_media and each.data]
        parts += [_part(each) for each in media if not (nested_media and each.data)]
        response = {"error" if part.is_error else "output": text_of(part.parts)}
        answer = present(id=part.id if call_ids else None, name=part.name, response=response, parts=nested or None)
        responses.append({"functionResponse": answer})
    return {"role": "user", "parts": responses + parts}


def _model(message: Message, call_ids: bool) -> Json:
    """A signature returns on the part that follows its block, which is where Gemini had put it."""
    parts: list[Json] = []
    signed: Json = {}
    for part in message.parts:
        if isinstance(part, Thinking):
            parts += [{"text": "", **signed}] if signed else []
            signed = {"thoughtSignature": part.signature}
            continue
        if isinstance(part, Call):
            call = present(id=part.id if call_ids else None, name=part.name, args=arguments_of(part))
            parts.append({"functionCall": call, **signed})
        else:
            parts.append(_part(part) | signed)
        signed = {}
    if signed and parts:
        parts.append({"text": "", **signed})
    vouch_for_first_call(parts)
    return {"role": "model", "parts": parts}


def _part(part: Part) -> Json:
    if not isinstance(part, Media):
        return {"text": part.text}
    if part.url:
        check_address(part, (*WEB, "gs://"))
        return {"fileData": {"mimeType": part.mime, "fileUri": part.url}}
    return {"inlineData": {"mimeType": part.mime, "data": part.data}}
