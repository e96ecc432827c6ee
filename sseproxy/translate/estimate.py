"""Rough token counts. They answer a client's count or are charged to a budget, and are never reported as usage."""

import re
from math import ceil, inf

from sseproxy.core.jsontext import as_text
from sseproxy.core.model import Call, Media, Part, Request, Result
from sseproxy.translate.history import unpacked

BYTES_PER_TOKEN = 4
PER_MESSAGE = 4
PER_ATTACHMENT = 1500  # about one large image or one page

_STEP = 8192  # bytes between the places where a file is looked for; a smaller one may count as text
_FILE_FIELD = re.compile(rb'"(?:data|url|image_url|file_data|bytes|result)"\s*:\s*\Z')
_DATA_URL = re.compile(rb'data:[^",]{0,100},')

# Bytes of base64 for each token, by how the file begins. Any other file may be text, and counts as that.
_FILE_KINDS = (
    (re.compile(rb"iVBORw0KGg|\\?/9j|R0lGOD|UklGR.{7}RUJQ"), inf),  # PNG, JPEG, GIF and WebP
    (re.compile(rb"JVBERi"), 50),  # PDF
    (re.compile(rb"UklGR|SUQz|\\?/[\\/]|T2dnUw|ZkxhQ|Rk9STQ|GkXf|AAAA.GZ0eX"), 500),  # audio and video
)


def estimate(request: Request) -> int:
    """Counts a request's tokens, for a provider that has no counter."""
    tools = [as_text([tool.name, tool.description, tool.schema]) for tool in request.tools]
    output = [as_text(request.json_output.schema)] if request.json_output else []
    fixed = sum(map(_text, [*request.system, *tools, *output]))
    return fixed + sum(PER_MESSAGE + sum(map(_part, message.parts)) for message in request.messages)


def prompt_tokens(body: bytes) -> int:
    """Counts a JSON body's tokens by its size. Base64 is a file only in a field for files, and elsewhere text."""
    text_bytes, file_tokens = len(body), 0
    done, place = 0, _STEP
    while place < len(body) and (end := body.find(b'"', place)) > 0:
        start = body.rfind(b'"', done, place) + 1
        if start and (rate := _file_rate(body, start)):
            text_bytes -= end - start
            file_tokens += max(int((end - start) / rate), PER_ATTACHMENT)
        done, place = end, end + _STEP
    return text_bytes // BYTES_PER_TOKEN + file_tokens


def _file_rate(body: bytes, start: int) -> float | None:
    """Bytes for each token, if the JSON string that starts here is a file."""
    if not _FILE_FIELD.search(body, max(start - 64, 0), start - 1):
        return None
    if prefix := _DATA_URL.match(body, start):
        start = prefix.end()
    return next((rate for beginning, rate in _FILE_KINDS if beginning.match(body, start)), None)


def _part(part: Part) -> int:
    if isinstance(part, Media):
        return PER_ATTACHMENT
    if isinstance(part, Result):
        return PER_MESSAGE + sum(_part(each) for packed in part.parts for each in unpacked(packed))
    return _text(part.text) + (_text(part.name) if isinstance(part, Call) else 0)


def _text(text: str) -> int:
    return ceil(len(text.encode(errors="surrogatepass")) / BYTES_PER_TOKEN)
