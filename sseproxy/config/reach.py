"""Whether a pattern can match anything that a configuration serves."""

import re
from collections.abc import Iterable, Iterator

from sseproxy.config.loading import Config
from sseproxy.config.tables import nearest
from sseproxy.core.patterns import matches

_WILDCARD = re.compile(r"[*?]|\[.+?\]")


def unmatched(patterns: Iterable[str] | None, config: Config) -> Iterator[str]:
    """A complaint about each that matches no model name which a client could ask for."""
    if len(config.providers) < 2 and not config.models:
        return
    names = [*config.models, *(f"{provider}/*" for provider in config.providers)]
    for pattern in patterns or ():
        if not any(overlap(pattern.removeprefix("models/"), name) for name in names):
            yield f"{pattern!r} matches no model; {nearest(pattern, names)}"


def overlap(first: str, second: str) -> bool:
    """Whether some name could match both. Where both have wildcards, only their fixed ends are compared."""
    one, other = _WILDCARD.split(first), _WILDCARD.split(second)
    if len(one) == 1 or len(other) == 1 or first == second:
        return matches(first, [second]) or matches(second, [first])
    starts = one[0].startswith(other[0]) or other[0].startswith(one[0])
    return starts and (one[-1].endswith(other[-1]) or other[-1].endswith(one[-1]))
