"""The neutral request, for a provider of the Gemini family."""

from sseproxy.core.errors import bad_request
from sseproxy.core.jsontext import Json, present
from sseproxy.core.model import EFFORT_BUDGETS, Call, Media, Message, Part, Request, Result, Thinking, Tool, text_of
from sseproxy.core.patterns import matches
from sseproxy.formats.gemini.dialect import camel_case
from sseproxy.formats.gemini.wire import vouch_for_first_call
from sseproxy.formats.interfaces import Destination
from sseproxy.formats.reading import SAMPLING, arguments_of

MAX_STOPS = 5
_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
_TEXT_ONLY_RESULTS = ("*gemini-[12]*",)  # their results' media goes in parts beside the response


def render(request: Request, to: Destination, *, call_ids: bool) -> Json:
    if len(request.stop) > MAX_STOPS:
        raise bad_request(request.stop_field, f"has more than the {MAX_STOPS} sequences that the provider takes.")
    if request.parallel_calls is False:
        request.dropped.append("parallel_tool_calls")
    request.drop_unsigned_thoughts()
    request.drop_strict_and_detail()
    nested_media = not matches(to.model, _TEXT_ONLY_RESULTS)
    contents = [
        _user(message, call_ids, nested_media) if message.role == "user" else _model(message, call_ids)
        for message in request.messages
    ]
    body = present(
        systemInstruction={"parts": [{"text": text} for text in request.system]} if request.system else None,
        contents=[content for content in contents if content["parts"]],
        tools=[{"functionDeclarations": list(map(_declaration, request.tools))}] if request.tools else None,
    )
    if to.operation == "count":
        return body
    if request.tool_choice:
        names = [request.forced_tool] if request.forced_tool else None
        calling = present(mode=_MODES[request.tool_choice], allowedFunctionNames=names)
        body["toolConfig"] = {"functionCallingConfig": calling}
    return body | present(generationConfig=_generation(request, to) or None)


def _generation(request: Request, to: Destination) -> Json:
    config = present(maxOutputTokens=request.max_tokens, stopSequences=request.stop or None)
    config |= camel_case(request.take_sampling(*SAMPLING))
    if output := request.json_output:
        config |= present(responseMimeType="application/json", responseJsonSchema=output.schema)
    budget = request.as_budget()
    if budget is not None and matches(to.model, to.quirks.no_reasoning_models):
        request.dropped.append("reasoning effort")
    elif budget is not None:
        budget = min(budget, EFFORT_BUDGETS["high"])  # the most that every thinking model takes
        config["thinkingConfig"] = {"thinkingBudget": budget, "includeThoughts": budget != 0}
    return config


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
        return {"fileData": {"mimeType": part.mime, "fileUri": part.url}}
    return {"inlineData": {"mimeType": part.mime, "data": part.data}}
