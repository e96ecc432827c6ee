"""The registry of wire formats."""

from collections.abc import Callable

from sseproxy.formats import anthropic, converse, gemini, openai, responses
from sseproxy.formats.interfaces import Format

FORMATS: dict[str, Format] = {
    each.wire.name: each for each in (openai.FORMAT, responses.FORMAT, anthropic.FORMAT, *gemini.FORMATS)
}
PROVIDER_FORMATS: dict[str, Format] = {**FORMATS, "converse": converse.FORMAT}  # with those that no client speaks
CLIENT_FORMATS = (*FORMATS.values(), openai.OTHER_ROUTES)  # each has routes


def guessed(path: str, header: Callable[[str], str | None]) -> Format:
    """Whose client this is, for a request that has matched no route."""
    for each in CLIENT_FORMATS:
        if path.endswith(tuple(each.wire.paths)):
            return each
    for each in FORMATS.values():
        mark, paths = each.wire.client_mark, each.wire.own_paths
        if (mark and header(mark)) or (paths and paths.search(path)):
            return each
    return openai.FORMAT
