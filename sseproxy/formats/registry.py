"""The registry of wire formats."""

import re
from collections.abc import Callable

from sseproxy.formats import anthropic, converse, gemini, openai, responses
from sseproxy.formats.interfaces import Format

FORMATS: dict[str, Format] = {
    each.wire.name: each for each in (openai.FORMAT, responses.FORMAT, anthropic.FORMAT, *gemini.FORMATS)
}
PROVIDER_FORMATS: dict[str, Format] = {**FORMATS, "converse": converse.FORMAT}  # with those that no client speaks
_ROUTED = (*FORMATS.values(), openai.OTHER_ROUTES)


def routed(path: str) -> tuple[Format, re.Match[str]] | None:
    return next(((each, route) for each in _ROUTED if (route := each.wire.route.fullmatch(path))), None)


def guessed(path: str, header: Callable[[str], str | None]) -> Format:
    """Whose client this is, for a path that is no format's own route."""
    for each in FORMATS.values():
        mark, paths = each.wire.client_mark, each.wire.own_paths
        if (mark and header(mark)) or (paths and paths.search(path)):
            return each
    return openai.FORMAT
