"""A request as the engine takes it: whose it is, what it asks for, and the connection that it came on."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import inf
from wsgiref.types import WSGIEnvironment

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sseproxy.config.schema import ClientKey, Server, Team
from sseproxy.core.errors import ApiError
from sseproxy.core.events import Editor
from sseproxy.core.jsontext import Fields
from sseproxy.engine.attribution import Attribution
from sseproxy.formats.interfaces import ClientRequest, Format
from sseproxy.monitoring.captures import Capture
from sseproxy.operations.operation import Operation
from sseproxy.operations.registry import OPERATIONS
from sseproxy.routing.router import Route


class Owner(Struct, frozen=True, kw_only=True):
    """Whom a request belongs to, with its limits, its budgets and all that is stored for it."""

    name: str | None = None  # a key's, or "user:NAME"; None where callers are not told apart
    settings: ClientKey = ClientKey(key_env="")
    user: str | None = None  # the name that `identify` gave
    team_limits: Team | None = None  # of the team that its settings name
    is_alone: bool = False  # the gateway has no other owner, so whatever a provider holds is this one's
    is_anonymous: bool = False  # it stands for many callers, so nothing may be stored for it


class ClientLeft(Exception):
    pass


@dataclass
class Caller:
    """The client's end of a request, as far as the WSGI server reveals it."""

    environ: WSGIEnvironment = field(default_factory=dict)
    keys: tuple[str, ...] = ()  # those that it showed, which must reach no record or capture
    stop_at: Callable[[], float] = lambda: inf  # when a server that is shutting down wants the answer ended
    has_left: Callable[[], bool] | None = None  # None where the server hides the client's socket
    note_read: Callable[[], None] | None = None  # tells the server that a read from a provider has been passed on

    def header(self, name: str) -> str | None:
        return self.environ.get("HTTP_" + name.upper().replace("-", "_"))

    @property
    def idempotency_key(self) -> str | None:
        """WSGI hands over a header's bytes as Latin-1. Most clients mean UTF-8, and a browser does not."""
        if not (header := self.header("idempotency-key")):
            return None
        try:
            return header.encode("latin-1").decode()
        except UnicodeError:
            return header


class Call(Struct, frozen=True, kw_only=True):
    """A step that changes a call passes on a new one."""

    id: str = msgspec.field(default_factory=lambda: secrets.token_hex(12))
    started_at: float = msgspec.field(default_factory=lambda: time.time())
    began: float = msgspec.field(default_factory=time.monotonic)
    client: Format
    server: Server
    caller: Caller = msgspec.field(default_factory=Caller)
    owner: Owner = Owner()
    attribution: Attribution = Attribution()
    refusal: ApiError | None = None  # what is wrong with the request's head: its key, its route or its tags
    secrets: Callable[[], tuple[str, ...]] = tuple  # the providers' keys at this moment

    # The body stays on the socket until its owner has passed the limits and has a slot.
    receive: Callable[[Call], Call] | None = None
    body: Fields = {}  # as the client spelled it
    path: Mapping[str, str] = {}  # the route, and its parts that vary
    read: Callable[[Fields], ClientRequest] | None = None  # says what such a body asks for
    asked: ClientRequest = ClientRequest()

    # The steps add these.
    capture: Capture | None = None
    hold: Callable[[int], None] = lambda size: None  # counts bytes of the body against the slot, or refuses them
    hold_reply: Callable[[int], None] | None = None  # is told how much of a provider's reply is in memory, and may wait
    restored_ids: frozenset[str] = frozenset()  # of the input items that came from the store
    editors: tuple[Callable[[], Editor], ...] = ()  # with any, the reply is rebuilt
    names_state: bool = False  # it names an id that some provider may hold
    route: Route | None = None
    answer_of: str | None = None  # the request that began the kept answer which this one reads or takes over
    already_sent: bytes = b""  # of that answer, by a worker that is gone

    @property
    def operation(self) -> Operation:
        return OPERATIONS[self.asked.operation]

    def asking(self, asked: ClientRequest) -> Call:
        return replace(self, asked=replace(asked, id=self.id, created=int(self.started_at)))

    def with_body(self, body: Fields) -> Call:
        """The call as if its client had sent this body. A request that has no body stays as it is."""
        if not self.read:
            return self
        asked = replace(self.read(body), echoed=self.asked.echoed)
        return replace(self, body=body).asking(asked)
