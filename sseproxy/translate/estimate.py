"""Rough token counts. They answer a client's count or are charged to a budget, and are never reported as usage."""

import re
from math import ceil

from sseproxy.core.jsontext import as_text
from sseproxy.core.model import Call, Media, Part, Request, Result
from sseproxy.core.record import Tokens
from sseproxy.translate.history import unpacked

BYTES_PER_TOKEN = 4
PER_MESSAGE = 4
PER_ATTACHMENT = 1500  # about one large image or one page

EVENT_FRAMING = 200  # bytes of a streamed event that are not its text
DEFAULT_OUTPUT_TOKENS = 4096  # tokens, for a request that sets no limit
_SAMPLE = 16384
_BASE64 = re.compile(rb"[\w+/-]{256}")


def estimate(request: Request) -> int:
    """Counts a request's tokens, for a provider that has no counter."""
    tools = [as_text([tool.name, tool.description, tool.schema]) for tool in request.tools]
    output = [as_text(request.json_output.schema)] if request.json_output else []
    fixed = sum(map(_text, [*request.system, *tools, *output]))
    return fixed + sum(PER_MESSAGE + sum(map(_part, message.parts)) for message in request.messages)


def prompt_tokens(body: bytes | memoryview) -> int:
    """Counts a body's tokens by its size. Base64 is found by sampling, and counts as attachments."""
    is_media = [_is_base64(body, place) for place in range(0, len(body), _SAMPLE)]
    attachments = sum(here and not before for before, here in zip([False, *is_media], is_media, strict=False))
    return max(len(body) - _SAMPLE * sum(is_media), 0) // BYTES_PER_TOKEN + PER_ATTACHMENT * attachments


def estimated(reported: Tokens | None, prompt: int, events: int, size: int) -> Tokens:
    """Estimates a call that the provider may bill but has not fully reported.

    `events` counts the events that held output, and `size` their bytes. Each holds at least one token.
    """
    reported = reported or Tokens()
    output = max(reported.output, events, (size - events * EVENT_FRAMING) // BYTES_PER_TOKEN)
    return Tokens(
        input=reported.input or prompt, output=output, cached=reported.cached, cache_write=reported.cache_write
    )


def _part(part: Part) -> int:
    if isinstance(part, Media):
        return PER_ATTACHMENT
    if isinstance(part, Result):
        return PER_MESSAGE + sum(_part(each) for packed in part.parts for each in unpacked(packed))
    return _text(part.text) + (_text(part.name) if isinstance(part, Call) else 0)


def _text(text: str) -> int:
    return ceil(len(text.encode(errors="surrogatepass")) / BYTES_PER_TOKEN)


def _is_base64(body: bytes | memoryview, place: int) -> bool:
    """Words that are joined with hyphens fit its alphabet too, but use far less of it."""
    sample = _BASE64.match(body, place)
    return bool(sample and len(set(sample[0])) >= 56)
