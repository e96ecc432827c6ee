"""A token count for providers that have no counter. It is an answer to the client, never reported usage."""

from math import ceil

from sseproxy.core.jsontext import as_text
from sseproxy.core.model import Call, Media, Part, Request, Result
from sseproxy.translate.packed import unpacked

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
