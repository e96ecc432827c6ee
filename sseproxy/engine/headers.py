"""Which headers cross the gateway. Only those named here do, so never a cookie, a key or a hop-by-hop header."""

import re
import time
from collections.abc import Callable, Iterable, Mapping
from email.utils import mktime_tz, parsedate_tz
from urllib.parse import quote

from sseproxy.core.version import __version__
from sseproxy.formats.interfaces import ClientRequest
from sseproxy.providers.endpoints import Endpoint
from sseproxy.routing.router import Target

_FIXED = {"content-type": "application/json", "accept-encoding": "identity", "user-agent": f"sseproxy/{__version__}"}
_TO_CLIENT = re.compile(
    r"(x-|apim-)?request-id|retry-after(-ms)?|x-should-retry|openai-processing-ms|(anthropic-|x-)?ratelimit[a-z0-9-]*"
)
_AUDIO_OR_TEXT = re.compile(r"(audio/[\w.-]+|text/(plain|vtt|srt)|application/(json|ogg|x-subrip))(;[ -~]*)?", re.ASCII)
_PLAIN = re.compile(r"[ -~]+")


def to_provider(
    endpoint: Endpoint, secrets: Mapping[str, str], client_header: Callable[[str], str | None], same_family: bool
) -> dict[str, str]:
    provider, headers = endpoint.provider, {**_FIXED, **endpoint.default_headers}
    for name in ("x-request-id", *(endpoint.format.wire.passed_headers if same_family else ())):
        if _PLAIN.fullmatch(value := client_header(name) or ""):
            headers[name] = value
    headers |= {name.lower(): value for name, value in provider.headers.items()}
    return headers | {name.lower(): secrets[variable] for name, variable in provider.headers_env.items()}


def of_answer(asked: ClientRequest) -> dict[str, str]:
    if not asked.stream:
        return {"content-type": "application/json"}
    content_type = "application/json" if asked.array else "text/event-stream; charset=utf-8"
    return {"content-type": content_type, "cache-control": "no-cache", "x-accel-buffering": "no"}


def to_client(
    headers: Mapping[str, str], target: Target | None, is_raw: bool, secrets_now: Callable[[], Iterable[str]]
) -> dict[str, str]:
    """Those that come from the provider's. Audio and plain text keep their type, unless a browser might run it."""
    passed = {name: value for name, value in headers.items() if _TO_CLIENT.fullmatch(name) and _PLAIN.fullmatch(value)}
    secrets = secrets_now() if passed else ()
    passed = {name: value for name, value in passed.items() if not any(secret in value for secret in secrets)}
    if is_raw:
        given = headers.get("content-type", "")
        passed["content-type"] = given if _AUDIO_OR_TEXT.fullmatch(given) else "application/octet-stream"
    if target:
        passed["x-sseproxy-target"] = quote(f"{target.name}/{target.model}", safe="/:@+=[]")
    return passed


def retry_after(headers: Mapping[str, str]) -> float | None:
    value = headers.get("retry-after", "")
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", value):
        return float(value)
    try:
        return max(mktime_tz(date) - time.time(), 0) if (date := parsedate_tz(value)) else None
    except (ValueError, OverflowError):
        return None


def request_id(headers: Mapping[str, str]) -> str | None:
    """The provider's own id for a call."""
    for name in ("x-request-id", "request-id", "x-amzn-requestid", "apim-request-id"):
        if name in headers and _PLAIN.fullmatch(headers[name]):
            return headers[name][:200]
    return None
