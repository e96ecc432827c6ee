"""The requests that are under way."""

from msgspec import Struct


class OpenRequest(Struct, kw_only=True, frozen=True):
    id: str
    started_at: float
    key: str | None
    team: str | None
    user: str | None
    model: str | None  # as the client asked for it
    operation: str
    target: str | None  # "provider/model"; None while no provider is being asked
    has_output: bool
    silent_seconds: float  # since the target was asked, or since the last of its output
