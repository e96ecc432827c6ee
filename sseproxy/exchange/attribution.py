"""Whom a request is to be charged to, in its caller's own words."""

from msgspec import Struct


class Attribution(Struct, kw_only=True, frozen=True):
    tags: dict[str, str] = {}
    user: str | None = None  # the end user's id, from the body
    caller_request_id: str | None = None
