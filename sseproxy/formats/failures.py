"""Reads a provider's error, whichever vendor's shape it has, and decides whose fault it is.

A status often misleads or is missing, and every server has its own sentences. So the patterns here look for the parts
of a meaning, in any order.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sseproxy.core.errors import ApiError, CallerError, Overflow, ProviderError
from sseproxy.core.jsontext import Json, as_text, dumps, loads, without
from sseproxy.formats.interfaces import Wire

MAX_READ = 1000  # characters

_QUOTED = re.compile(r"(?<!\w)(['\"`]).*?\1(?!\w)")
_QUOTED_NAME = re.compile(r"(['\"`])[\w.\[\]]+\1")

_EXCESS = re.compile(
    r"exceed|too (long|large|big|many)|(long|larg|great|bigg)er than|more than|overflow|over the|beyond|reduce|shorten"
    r"|must (be|have) (<|less|at most)|should be \[|>|(not|n't) fit|\bfull\b|\breached|maximum \w+ length|only support"
)
_WINDOW = re.compile(r"context (length|window|size|limit|overflow)|(max\w*|available|model'?s?) context|\bn ctx")
_PROMPT = r"\b(prompt|input|messages?|conversation|history|context)"
_LONG_PROMPT = re.compile(
    rf"{_PROMPT}s? ((is|was|are) )?too (long|large|big)|\b(prompt|input|sequence|model|seq) len"
    rf"|\bprompt (size|exceeds)|length of (the |your )?{_PROMPT}|too many tokens|token limit"
)
_ABOUT_THE_PROMPT = re.compile(_PROMPT)
_ABOUT_THE_REQUEST = re.compile(rf"{_PROMPT}|request|total|model")
_OUTPUT_LIMIT = re.compile(r"(max( new| output| completion)?|budget|output|completion) ?tokens?|thinking ?budget")
_NO_OVERFLOW = re.compile(
    r"\bper (min|sec|hour|day|month)|\b[tr]p[mdh]\b|rate ?limit|quota|throttl|please wait|try again (in|later)"
    r"|\b(daily|monthly|weekly)\b|credit|balance|string too long|array too long|cache control"
)

_TROUBLE = r"invalid|incorrect|not valid|wrong|expired|revoked|disabled|deactivated|suspended|blocked|leaked|not found"
_KEY = r"(api ?key|access (key|token)|(security|bearer|auth\w*) token|credentials?)"
_DEAD_KEY = re.compile(
    rf"{_KEY}\b[^.]{{0,40}}\b({_TROUBLE}|missing)|({_TROUBLE}|missing|no)( \w+){{0,2}} {_KEY}"
    r"|(account|organi[sz]ation|workspace) (\w+ ){0,3}(disabled|deactivated|suspended|terminated)"
    r"|authentication (failed|fails)|user location is not supported"
)
_NO_MONEY = re.compile(
    r"(balance|credits?|funds)\b[^.]{0,30}\b(too low|insufficient|exhausted|depleted|not enough|used up)"
    r"|(insufficient|not enough|out of|no|depleted|exhausted|used all|purchase|add)( \w+){0,3} (balance|credits?|funds)"
    r"|(insufficient|exceeded your( current)?) quota|(spend(ing)?|billing( hard)?|usage) (limit|cap)"
    r"|budget (has been |is )?exceeded|arrearage|overdue|payment required|(enable|activate) billing"
    r"|billing (\w+ ){0,2}(not active|not enabled|disabled)|余额不足"
)
_NO_MODEL = re.compile(
    r"model (identifier is invalid|not found|decommissioned)|on demand throughput isn.t supported|not a valid model id"
)
_UNKNOWN_MODEL = re.compile(
    r"(invalid|unknown|unsupported) model( id| name)?($|[:.]| ['\"`])|the supported api model names|model not exist"
    r"|the (requested )?model \S+ does not exist"
)
BROKEN_OUTPUT = ("tool_use_failed", "json_validate_failed", "output_parse_failed")  # Groq's 400 for its model's fault
# These errors repeat the caller's own words, or speak of a server that the caller named.
_ABOUT_THE_CALLERS_INPUT = re.compile(
    r"extra inputs|(unknown|unrecogni[sz]ed|unexpected|unsupported) (\w+ )?(field|param|arg|name|key|prop|value)"
    r"|invalid (value|type)|supported values|expected|header"
    r"|\bmcp\b|\burl\b|download|fetch|schema|\b(tools?|messages|contents)\b"
)

_POLICY = re.compile(
    r"(content|usage|safety|bio|cyber|misalignment)( \w+)? (polic|guideline)|content filter|policy violation"
    r"|\bflagged|moderation blocked|data inspection failed|inappropriate content"
)
_ABOUT_ACCESS = re.compile(r"account|\baccess\b|api key|unavailable|timed? ?out")

MAX_MESSAGE = 4000
MAX_NESTING = 4

_MESSAGE_FIELDS = ("message", "Message", "error", "detail", "msg")
_MARKUP = re.compile(r"<(script|style)\b.*?(</\1>|$)|<[^<>]*>", re.DOTALL | re.IGNORECASE)
_PROVIDER_FAULTS = (401, 402, 403, 404, 408, 429)  # any other 4xx is the caller's
_STATUS_BY_NAME = {
    name: status
    for status, names in {
        400: "invalid_request_error invalid_request bad_request badrequesterror invalid_prompt invalid_image "
        "invalid_argument failed_precondition out_of_range invalid_image_format invalid_base64_image "
        "invalid_image_url invalid_image_mode image_too_large image_too_small image_parse_error image_file_too_large "
        "unsupported_image_media_type empty_image_file failed_to_download_image image_file_not_found invalid_value",
        401: "authentication_error invalid_api_key unauthenticated",
        402: "billing_error",
        403: "permission_error permission_denied data_residency_mismatch",
        404: "not_found_error model_not_found not_found",
        413: "request_too_large",
        429: "rate_limit_error rate_limit_exceeded insufficient_quota too_many_requests resource_exhausted",
        500: "api_error server_error internal_error internal",
        503: "unavailable service_unavailable server_is_overloaded",
        504: "timeout_error deadline_exceeded vector_store_timeout",
        529: "overloaded_error",
    }.items()
    for name in names.split()
}


def read_failure(wire: Wire, text: bytes, status: int | None = None) -> ApiError:
    """`status` is the HTTP status, or None for an error inside a 200."""
    data = _parse(text)
    details = list(_details(data))
    outer = details[0]
    messages = list(dict.fromkeys(filter(None, map(_message, details))))
    message = ": ".join(messages) or _excerpt(text) or f"The provider answered {status or 200} with no message."
    codes = [code for detail in details for code in _codes(detail)]
    kind, client_status = _blame(status or _named_status(details), " ".join(codes), message)
    param = outer.get("param")
    names = [outer.get("code"), outer.get("type")]
    error = kind(
        client_status,
        message,
        code=next((name for name in names if isinstance(name, str) and name != "error"), None),
        param=param if isinstance(param, str) else None,
        retry_after=_retry_delay(outer),
    )
    error.body = as_text(data) if data else message
    if wire.is_error_body(data, error.status):
        is_json_body = status and text.lstrip().startswith(b"{")
        error.family = wire.family
        error.raw = text if is_json_body else dumps(data)
    return error


def _blame(status: int, code: str, message: str) -> tuple[type[ApiError], int]:
    """Whose fault it is, and the status for the client."""
    if status not in _PROVIDER_FAULTS and is_overflow(code, message):
        return Overflow, 400
    if (status == 403 or status >= 500) and is_policy_refusal(code, message):
        return CallerError, status if status == 403 else 400
    if status == 424 and "mcp" not in message.lower():  # Bedrock's model failed; at OpenAI, the caller's MCP server did
        return ProviderError, 502
    if any(name in BROKEN_OUTPUT for name in code.split()):
        return ProviderError, status
    if status >= 500 or status in _PROVIDER_FAULTS or is_about_the_target(code, message):
        return ProviderError, status
    return CallerError, status


def is_overflow(code: str, message: str) -> bool:
    """The prompt does not fit the context. A rate in tokens, a cap on output and one long field are something else."""
    if "context length exceeded" in _normalized(f"{code} {message}"):
        return True
    text = _normalized(f"{code} {_QUOTED_NAME.sub('', message[:MAX_READ])}")
    if not _EXCESS.search(text) or _NO_OVERFLOW.search(_normalized(f"{code} {message}")):
        return False
    text = _OUTPUT_LIMIT.sub("", text.replace("invalid request error", ""))
    if _WINDOW.search(text):
        return True
    if _OUTPUT_LIMIT.search(_normalized(message)) and not _ABOUT_THE_PROMPT.search(text):
        return False
    return bool(_LONG_PROMPT.search(text) or ("token" in text and _ABOUT_THE_REQUEST.search(text)))


def is_about_the_target(code: str, message: str) -> bool:
    """A dead key, an empty account or a model that this provider lacks.

    Such an error cools the target for everyone, so nothing counts that the caller could have put into the message.
    """
    if "invalid_model" in code.split() or _UNKNOWN_MODEL.match(_normalized(message)):
        return True
    if _ABOUT_THE_CALLERS_INPUT.search(_normalized(message)):
        message = ""
    text = _normalized(f"{code}. {_QUOTED.sub('', message[:MAX_READ])}")
    return bool(_DEAD_KEY.search(text) or _NO_MONEY.search(text) or _NO_MODEL.search(text))


def is_policy_refusal(code: str, message: str) -> bool:
    text = _normalized(f"{code} {message}")
    return bool(_POLICY.search(text)) and not _ABOUT_ACCESS.search(text)


def _normalized(text: str) -> str:
    return text[:MAX_READ].lower().replace("_", " ").replace("-", " ")


def _details(data: Json) -> Iterator[Json]:
    """The error's own object, and then those of the servers behind it."""
    for _ in range(MAX_NESTING):
        if isinstance(data.get("response"), dict):
            data = data["response"] or data
        choices = data.get("choices")
        if not data.get("error") and isinstance(choices, list) and choices and isinstance(choices[0], dict):
            data = choices[0]
        detail = data["error"] if isinstance(data.get("error"), dict) else data
        metadata = detail.get("metadata")
        nested = metadata.get("raw") if isinstance(metadata, dict) else None
        nested = nested or detail.get("originalMessage") or detail.get("innererror")
        if not nested and _message(wrapped := _embedded_error(_message(detail))):
            detail, nested = without(detail, *_MESSAGE_FIELDS), wrapped
        yield detail
        if not nested:
            return
        data = nested if isinstance(nested, dict) else _embedded_error(str(nested)) or {"message": str(nested)}


def _embedded_error(message: str) -> Json:
    """The error that a proxy has put, as JSON text, in place of a message."""
    if not message.lstrip().startswith(("{", "[")):
        return {}
    found = _parse(message.encode(errors="replace"))
    return found if any(found.get(name) for name in _MESSAGE_FIELDS) else {}


def _codes(detail: Json) -> list[str]:
    """Google has its exact reason among the `details`."""
    more = detail["details"] if isinstance(detail.get("details"), list) else ()
    codes = [detail.get("code"), detail.get("type"), *(each.get("reason") for each in more if isinstance(each, dict))]
    return [code for code in codes if isinstance(code, str)]


def _parse(text: bytes) -> Json:
    with suppress(ValueError, RecursionError):
        if framed := re.search(rb"(?m)^data: ?(\{.*)", text):  # an error that was sent as an event
            text = framed[1]
        value = loads(text.rstrip().removesuffix(b"data: [DONE]"))
        value = value[0] if isinstance(value, list) and value else value
        if isinstance(value, dict):
            return value
    return {}


def _message(detail: Json) -> str:
    found = next((detail[name] for name in _MESSAGE_FIELDS if detail.get(name)), "")
    return found if isinstance(found, str) else as_text(found)


def _excerpt(text: bytes) -> str:
    """The words of a body that has no message field, such as a proxy's HTML page."""
    words = " ".join(_MARKUP.sub(" ", text[: MAX_MESSAGE * 4].decode(errors="replace")).split())
    if "\0" in words:
        return "The provider failed, with a body that is not text."
    return f"The provider failed: {words}" if words else ""


def _named_status(details: list[Json]) -> int:
    names = [str(detail.get(name)).lower() for detail in details for name in ("code", "status_code", "status", "type")]
    numbers = [int(name) for name in names if re.fullmatch(r"[45][0-9][0-9]", name)]
    return next(iter(numbers + [_STATUS_BY_NAME[name] for name in names if name in _STATUS_BY_NAME]), 502)


def _retry_delay(detail: Json) -> float | None:
    """Google puts its Retry-After in the body."""
    details: Any = detail.get("details")
    found = re.search(r'"retryDelay":"([0-9]{1,9}(\.[0-9]+)?)s"', as_text(details)) if details else None
    return float(found[1]) if found else None
