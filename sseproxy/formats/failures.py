"""Reads a provider's error, whichever vendor's shape it has."""

import re
from contextlib import suppress
from typing import Any

from sseproxy.core.errors import ApiError, CallerError, Overflow, ProviderError
from sseproxy.core.jsontext import Json, as_text, dumps, loads
from sseproxy.formats.interfaces import Wire

MAX_MESSAGE = 4000

_PROVIDERS_OWN = (401, 402, 403, 404, 408, 429)  # any other 4xx is the caller's
_STATUS_BY_NAME = {
    name: status
    for status, names in {
        400: "invalid_request_error invalid_request bad_request badrequesterror invalid_prompt invalid_image "
        "invalid_argument failed_precondition out_of_range content_filter content_policy_violation",
        401: "authentication_error invalid_api_key unauthenticated",
        402: "billing_error",
        403: "permission_error permission_denied",
        404: "not_found_error model_not_found not_found",
        413: "request_too_large",
        429: "rate_limit_error rate_limit_exceeded insufficient_quota too_many_requests resource_exhausted",
        500: "api_error server_error internal_error internal",
        503: "unavailable service_unavailable server_is_overloaded",
        504: "timeout_error deadline_exceeded",
        529: "overloaded_error",
    }.items()
    for name in names.split()
}
_OVERFLOW = re.compile(
    r"context[ _]length[ _]exceeded|maximum context length|exceeds? the (available )?context (window|size)"
    r"|prompt is too long|input is too long|exceed context limit|maximum prompt length"
    r"|exceeds the maximum number of tokens|reduce the length of the messages",
    re.IGNORECASE,
)


def read_failure(wire: Wire, text: bytes, status: int | None = None) -> ApiError:
    """`status` is the HTTP status, or None for an error inside a 200."""
    data = _parse(text)
    inner = (data.get("response") or data) if isinstance(data.get("response"), dict) else data
    choices = inner.get("choices")
    if not inner.get("error") and isinstance(choices, list) and choices and isinstance(choices[0], dict):
        inner = choices[0]
    detail = inner["error"] if isinstance(inner.get("error"), dict) else inner
    message = _message(detail) or _excerpt(text) or f"The provider answered {status} with no message."
    code = next((v for name in ("code", "type") if isinstance(v := detail.get(name), str) and v != "error"), None)
    overflow = status in (None, 400, 413, 422) and bool(_OVERFLOW.search(f"{code} {message[:MAX_MESSAGE]}"))
    param = detail.get("param")
    meant = status or (400 if overflow else _named_status(detail))
    kind = ProviderError if meant >= 500 or meant in _PROVIDERS_OWN else CallerError
    error = (Overflow if overflow else kind)(
        meant,
        message,
        code=code,
        param=param if isinstance(param, str) else None,
        retry_after=_retry_delay(detail),
    )
    if wire.is_error_body(data, error.status):
        error.family, error.raw = wire.family, text if status and text.lstrip()[:1] == b"{" else dumps(data)
    return error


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
    found = next((detail[name] for name in ("message", "error", "detail") if detail.get(name)), "")
    return found if isinstance(found, str) else as_text(found)


def _excerpt(text: bytes) -> str:
    """The words of a body that has no message field, such as a proxy's HTML page."""
    words = re.sub(r"<[^<>]*>", " ", text[: MAX_MESSAGE * 4].decode(errors="replace")).split()
    return f"The provider failed: {' '.join(words)}" if words else ""


def _named_status(detail: Json) -> int:
    names = [str(detail.get(name)).lower() for name in ("code", "status_code", "status", "type")]
    numbers = [int(name) for name in names if re.fullmatch(r"[45][0-9][0-9]", name)]
    return next(iter(numbers + [_STATUS_BY_NAME[name] for name in names if name in _STATUS_BY_NAME]), 502)


def _retry_delay(detail: Json) -> float | None:
    """Google puts its Retry-After in the body."""
    details: Any = detail.get("details")
    found = re.search(r'"retryDelay":"([0-9]{1,9}(\.[0-9]+)?)s"', as_text(details)) if details else None
    return float(found[1]) if found else None
