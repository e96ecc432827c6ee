"""The fields in which a response repeats its request. Typed clients need every one of them."""

from typing import Any

from sseproxy.core.errors import ApiError
from sseproxy.core.jsontext import Json
from sseproxy.formats.interfaces import ClientRequest, plain

MAX_SHORT = 4096  # bytes; a response goes out with every keep-alive
_NUMBER = (int, float)
_FIELDS: dict[str, tuple[type | tuple[type, ...], Any]] = {  # the type of each, and OpenAI's default
    "background": (bool, False),
    "frequency_penalty": (_NUMBER, 0),
    "instructions": (str, None),
    "max_output_tokens": (int, None),
    "max_tool_calls": (int, None),
    "metadata": (dict, {}),
    "parallel_tool_calls": (bool, True),
    "presence_penalty": (_NUMBER, 0),
    "previous_response_id": (str, None),
    "prompt_cache_key": (str, None),
    "reasoning": (dict, {}),
    "safety_identifier": (str, None),
    "store": (bool, True),
    "temperature": (_NUMBER, 1),
    "text": (dict, {}),
    "tool_choice": ((str, dict), "auto"),
    "tools": (list, []),
    "top_logprobs": (int, 0),
    "top_p": (_NUMBER, 1),
    "truncation": (str, "disabled"),
}


def echo(asked: ClientRequest, *, whole: bool) -> Json:
    """Only a finished response is given the long ones, such as an agent's instructions and tools."""
    fields = {name: default for name, (_, default) in _FIELDS.items()}
    for name in _FIELDS.keys() & asked.fields.keys():
        if whole or len(asked.fields[name]) <= MAX_SHORT:
            value = _parsed(asked.fields[name])
            fields[name] = value if isinstance(value, _FIELDS[name][0]) else fields[name]
    fields["reasoning"] = {"effort": None, "summary": None} | fields["reasoning"]
    fields["text"] = {"format": {"type": "text"}} | fields["text"]
    fields["tools"] = [_tool(tool) for tool in fields["tools"] if isinstance(tool, dict)]
    return fields | {"service_tier": "default"} | asked.echoed


def _tool(tool: Json) -> Json:
    optional = dict.fromkeys(("description", "parameters", "strict") if tool.get("type") == "function" else ())
    return optional | tool


def _parsed(value: Any) -> Any:
    """A field that the translation never read has not been checked, and is no reason to spoil the answer."""
    try:
        return plain(value)
    except (ApiError, ValueError, RecursionError):
        return None
