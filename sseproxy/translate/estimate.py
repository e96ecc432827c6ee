"""A token count for providers that have no counter. It is an answer to the client, never reported usage.

Rough token counts for a call that a provider may bill but has not reported. They are charged to budgets only.
"""

import re
from math import ceil

from sseproxy.core.jsontext import as_text
from sseproxy.core.model import Call, Media, Part, Request, Result
from sseproxy.core.record import Tokens
from sseproxy.translate.history import unpacked

BYTES_PER_TOKEN = 4
PER_MESSAGE = 4
PER_ATTACHMENT = 1500  # about one large image or one page


def estimate(request: Request) -> int:
    tools = [as_text([tool.name, tool.description, tool.schema]) for tool in request.tools]
    output = [as_text(request.json_output.schema)] if request.json_output else []
    fixed = sum(map(_text, [*request.system, *tools, *output]))
    return fixed + sum(PER_MESSAGE + sum(map(_part, message.parts)) for message in request.messages)


def _part(part: Part) -> int:
    if isinstance(part, Media):
        return PER_ATTACHMENT
    if isinstance(part, Result):
        return PER_MESSAGE + sum(_part(each) for packed in part.parts for each in unpacked(packed))
    return _text(part.text) + (_text(part.name) if isinstance(part, Call) else 0)


def _text(text: str) -> int:
    return ceil(len(text.encode(errors="surrogatepass")) / BYTES_PER_TOKEN)


EVENT_FRAMING = 200  # bytes of a streamed event that are not its text
USUAL_OUTPUT = 4096  # tokens, for a request that sets no limit
_SAMPLE = 16384
_BASE64 = re.compile(rb"[\w+/-]{256}")


def prompt_tokens(body: bytes | memoryview) -> int:
    """Base64 would count for far too much, so it is found by looking at samples."""
    is_media = [_is_base64(body, place) for place in range(0, len(body), _SAMPLE)]
    attachments = sum(here and not before for before, here in zip([False, *is_media], is_media, strict=False))
    return max(len(body) - _SAMPLE * sum(is_media), 0) // BYTES_PER_TOKEN + PER_ATTACHMENT * attachments


def _is_base64(body: bytes | memoryview, place: int) -> bool:
    """Words that are joined with hyphens fit its alphabet too, but use far less of it."""
    sample = _BASE64.match(body, place)
    return bool(sample and len(set(sample[0])) >= 56)


def estimated(reported: Tokens | None, prompt: int, events: int, size: int) -> Tokens:
    """`events` are those that held output, and `size` their bytes. Each holds at least a token."""
    reported = reported or Tokens()
    output = max(reported.output, events, (size - events * EVENT_FRAMING) // BYTES_PER_TOKEN)
    return Tokens(
        input=reported.input or prompt, output=output, cached=reported.cached, cache_write=reported.cache_write
    )
