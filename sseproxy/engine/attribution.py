"""Whom a request is to be charged to, in its caller's own words."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec import Struct

from sseproxy.core.errors import CallerError
from sseproxy.core.jsontext import Fields, loads

TAGS_HEADER = "x-sseproxy-tags"
MAX_TAGS = 16
MAX_TAG_NAME = 64
MAX_TEXT = 256  # characters of a tag's value or an id

_TAG_NAME = re.compile(rf"[\w.:/-]{{1,{MAX_TAG_NAME}}}")
_USER_FIELDS = ("user", "safety_identifier", "metadata")  # the last one holds it as `user_id`


class Attribution(Struct, kw_only=True, frozen=True):
    tags: dict[str, str] = {}
    user: str | None = None  # the end user's id, from the body
    caller_request_id: str | None = None


def request_id_of(header: Callable[[str], str | None]) -> str | None:
    return as_id(_text(header("x-request-id")))


def tags_of(header: Callable[[str], str | None]) -> dict[str, str]:
    """A tag that cannot be recorded as it was sent is refused, since its cost would go to the wrong account."""
    tags: dict[str, str] = {}
    for pair in filter(str.strip, _text(header(TAGS_HEADER)).split(",")):
        name, equals, value = map(str.strip, pair.partition("="))
        if not equals:
            raise _bad_tags(f"{name[:MAX_TAG_NAME]!r} has no value; write name=value,name=value")
        if tags.setdefault(name, value) != value:
            raise _bad_tags(f"{name[:MAX_TAG_NAME]!r} has two values")
    return checked(tags) if tags else tags


def checked(tags: Mapping[str, str]) -> dict[str, str]:
    """An empty value is no tag, so that a script may send `team=$TEAM` with that variable unset."""
    if len(tags) > MAX_TAGS:
        raise _bad_tags(f"there may be at most {MAX_TAGS}")
    for name, value in tags.items():
        if not _TAG_NAME.fullmatch(name):
            raise _bad_tags(
                f"the name {name[:MAX_TAG_NAME]!r} must be 1 to {MAX_TAG_NAME} letters, digits or . : / _ -"
            )
        if len(value) > MAX_TEXT or not value.isprintable():
            raise _bad_tags(f"the value of {name!r} must be at most {MAX_TEXT} printable characters")
    return {name: value for name, value in tags.items() if value}


def user_of(fields: Fields) -> str | None:
    """Whether a field has the right type is for the provider to say."""
    for name in _USER_FIELDS:
        if name in fields:
            with suppress(ValueError, RecursionError, AttributeError):
                value = loads(fields[name])
                value = value.get("user_id") if name == "metadata" else value
                if type(value) in (str, int) and (user := as_id(str(value))):
                    return user
    return None


def as_id(text: str) -> str | None:
    """An id was not written for the gateway, so an odd one is trimmed and never refused."""
    text = text.strip()[:MAX_TEXT]
    if not text.isprintable():
        text = "".join(each if each.isprintable() else "\ufffd" for each in text)
    return text or None


def _text(header: str | None) -> str:
    """WSGI hands over a header's bytes as Latin-1."""
    return header.encode("latin-1", "replace").decode(errors="replace") if header else ""


def _bad_tags(problem: str) -> CallerError:
    return CallerError(400, f"The tags ({TAGS_HEADER}) are not valid: {problem}.", param=TAGS_HEADER)
