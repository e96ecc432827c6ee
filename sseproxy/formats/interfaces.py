"""What every format provides. `Wire`, `Classifier` and `Writer` are all that passthrough needs."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from enum import IntEnum, auto
from hashlib import sha256
from string import ascii_letters, digits
from typing import Any, ClassVar, NoReturn, Protocol

from msgspec import Raw, Struct

from sseproxy.core.errors import ApiError, bad_request
from sseproxy.core.events import Event, Finish, Reply
from sseproxy.core.jsontext import Fields, Json, dumps, loads, split_object
from sseproxy.core.model import Request
from sseproxy.core.profile import Profile, Quirks
from sseproxy.core.record import Billing, Tokens
from sseproxy.formats.sequencer import Sequencer
from sseproxy.formats.splicing import Splicer
from sseproxy.framing.frame import Frame


class Files(Protocol):
    """Those that came with a multipart request."""

    @property
    def size(self) -> int:
        """The bytes of them all."""

    def read(self, start: int, size: int) -> bytes:
        """Some of those bytes."""

    def form(self, fields: Json) -> Any:
        """A request body that holds them and these fields."""


class ClientRequest(Struct, kw_only=True, frozen=True):
    """What a client asked for."""

    id: str = ""
    created: int = 0
    operation: str = "generate"
    model: str = ""
    stream: bool = False
    fields: Fields = {}
    choices: int = 1
    wants_usage: bool = True
    array: bool = False  # stream a JSON array, not events
    raw: bool = False  # the answer is audio or plain text, in the provider's content type
    upload: Files | None = None
    route: dict[str, str] = {}  # the parts of the path that a provider of the same family needs
    query: tuple[tuple[str, str], ...] = ()  # of a request that has no body
    echoed: Json = {}  # fields that a step took out or overrules, and that the reply repeats
    envelope: Fields | None = None  # what was around `fields`


class Signal(IntEnum):
    """What a frame, or the lack of one, means to the gate."""

    OPENING = auto()  # says nothing yet
    OUTPUT = auto()
    FINISH = auto()  # the provider has said why it stopped; usage or a terminator may follow
    MORE = auto()  # output for a choice that had finished
    LAST = auto()  # says why it stopped and ends the stream
    END = auto()  # a terminator that gives no reason
    STRAY = auto()  # another format's terminator
    ERROR = auto()
    CLOSE = auto()  # the provider closed its reply in good order
    BREAK = auto()  # it broke off, fell silent or became unreadable


class Classifier(ABC):
    """Follows one provider's reply: what each frame means, and the usage so far."""

    ends_on_done = False
    ends_on_close: ClassVar[bool] = False

    def __init__(self, choices: int) -> None:
        self.choices = choices
        self.calling = False  # a call of one of the client's tools has begun
        self.tokens: Tokens | None = None
        self.billing: Billing | None = None
        self.repairs: list[str] = []  # what was odd about the reply, by its name in gate/table.py
        self.breakdown: str | None = None  # why a reply that passes through as complete is recorded as failed

    @abstractmethod
    def frame(self, data: Json) -> Signal: ...

    @abstractmethod
    def body(self, data: Json) -> Signal:
        """LAST for a whole answer, ERROR for a failure, END for a body that holds neither."""

    def missing_finish(self) -> Json | None:
        """The frame that a client needs before a terminator that came with no reason."""
        return None


class Decoder(ABC):
    """Turns a provider's reply into neutral blocks."""

    def __init__(self, out: Sequencer) -> None:
        self.out = out

    @abstractmethod
    def frame(self, data: Json) -> None: ...

    def body(self, data: Json) -> None:
        self.frame(data)

    def end(self) -> Finish:
        return self.out.end()


class Writer(ABC):
    """Spells one client's reply. It writes an ending only when the gate asks for one."""

    def __init__(self, wire: Wire, asked: ClientRequest) -> None:
        self.wire, self.asked = wire, asked

    @abstractmethod
    def forward(self, frame: Frame, data: Json | None) -> bytes:
        """A frame of the client's own format."""

    @abstractmethod
    def event(self, event: Event) -> bytes: ...

    @abstractmethod
    def finish(self, finish: Finish) -> bytes:
        """The success ending of a stream that was written from events."""

    @abstractmethod
    def terminator(self, frame: Frame | None) -> bytes:
        """The success ending of a forwarded stream, given the provider's own if it sent one."""

    @abstractmethod
    def error_ending(self, error: ApiError) -> list[bytes]:
        """Each item is one write."""

    @abstractmethod
    def keepalive(self) -> bytes: ...

    @abstractmethod
    def body(self, reply: Reply) -> Json: ...

    def forward_body(self, frame: Frame, data: Json) -> bytes:
        return frame.raw


class Wire(ABC):
    """A format's routes, headers and error shapes, and the few edits that passthrough makes."""

    name: ClassVar[str]
    family: ClassVar[str]  # formats of one family pass through to each other
    paths: ClassVar[Collection[str]]  # its routes, after the version and as Werkzeug spells them
    operations: ClassVar[Mapping[str, str]]  # by path
    client_mark: ClassVar[str | None] = None  # a header that only this format's clients send
    own_paths: ClassVar[re.Pattern[str] | None] = None  # the same for paths that are no route
    passed_headers: ClassVar[tuple[str, ...]] = ()
    history_field: ClassVar[str]
    limit_field: ClassVar[str]
    overflow_mark: ClassVar[str]  # how clients recognise a prompt that does not fit
    embeddings: ClassVar[str | None] = None  # whose spelling of embeddings it has
    context_field: ClassVar[str] = "context_length"  # in a list of models
    count_field: ClassVar[str] = "input_tokens"
    tool_name: ClassVar[re.Pattern[str]] = re.compile(r"[\w-]{1,64}", re.ASCII)
    call_id: ClassVar[re.Pattern[str]]
    keeps_state: ClassVar[bool] = False  # a request may name earlier responses and their items
    takes_forms: ClassVar[bool] = False  # a request may be multipart
    streams_arrays: ClassVar[bool] = False  # a stream may be a JSON array, not events
    unique_call_ids: ClassVar[bool] = True  # in the whole history, not only in one turn
    object_arguments: ClassVar[bool] = False  # a call's arguments must be a JSON object
    signs_per_key: ClassVar[bool] = False  # signed reasoning is valid for one account only

    def operation(self, route: Mapping[str, str]) -> str:
        """`route` has the `path` that matched, its variable parts, and the `version` if one was given."""
        return self.operations[route["path"]]

    def read(self, route: Mapping[str, str], query: Mapping[str, str], fields: Fields) -> ClientRequest:
        operation = self.operation(route)
        stream = value_of(fields, "stream", bool, "true or false") or False
        model = value_of(fields, "model", str, "a string")
        if not model:
            raise bad_request("model", "is required.")
        return ClientRequest(operation=operation, model=model, stream=stream and operation == "generate", fields=fields)

    def spelled_in(self, fields: Fields) -> str | None:
        """For a body that is not this route's own, and so cannot pass through: the format that can read it."""
        return None

    def apply_quirks(self, body: Json, quirks: Quirks) -> list[str]:
        """Edit a passthrough body as the provider's settings say. Returns what was dropped."""
        return []

    def output_limit(self, fields: Fields) -> int:
        """A request's limit on its output, or 0 if it has none."""
        return count({"limit": plain(fields.get(self.limit_field))}, "limit")

    def cap_output(self, body: Json, cap: int | None, quirks: Quirks) -> None:
        """Apply the provider's output settings to a passthrough body."""
        if cap and (value_of(body, self.limit_field, int, "a whole number") or 0) > cap:
            body[self.limit_field] = cap

    @abstractmethod
    def drop_reasoning(self, body: Json, is_foreign: Callable[[Any], bool]) -> bool:
        """Take reasoning whose signature is foreign out of a passthrough body. Says whether there was any."""

    def error_json(self, error: ApiError) -> bytes:
        if error.family == self.family and (not error.overflow or self.overflow_mark.encode() in error.raw):
            return error.raw
        return dumps(self.error_body(error))

    def error_line(self, error: ApiError) -> bytes:
        """The same on one line. In JSON a line break is never more than white space."""
        return b"".join(self.error_json(error).splitlines())

    @abstractmethod
    def error_body(self, error: ApiError) -> Json: ...

    @abstractmethod
    def is_error_body(self, data: Json, status: int) -> bool:
        """Whether `data` already has this format's error shape."""

    @abstractmethod
    def model_entry(self, name: str) -> Json: ...

    @abstractmethod
    def model_list(self, entries: list[Json]) -> Json: ...


def no_clients(*_: Any, **__: Any) -> NoReturn:
    """Stands for the client's side of a format that only providers speak. No route leads to it."""
    raise NotImplementedError


class ProviderWire(Wire):
    """A format that only providers speak, so that every request to it is translated."""

    error_body = model_entry = model_list = no_clients

    def is_error_body(self, data: Json, status: int) -> bool:
        return False


class Destination(Struct, kw_only=True, frozen=True):
    """Whom a translated request is for."""

    model: str
    quirks: Quirks
    issuer: str
    operation: str = "generate"
    profile: Profile = Profile()
    first_choice: bool = True  # this conversation goes here while all is well


@dataclass(frozen=True)
class Format:
    wire: Wire
    classifier: type[Classifier]
    writer: Callable[[Wire, ClientRequest], Writer]
    decoder: type[Decoder]
    parse: Callable[[Json], Request]
    render: Callable[[Request, Destination], Json]
    splicer: type[Splicer] | None = None


def plain(value: Any) -> Any:
    """A body's value, parsed if it still is raw bytes."""
    return loads(value) if isinstance(value, Raw) else value


def value_of(body: Mapping[str, Any], name: str, kind: type, described: str) -> Any:
    value = plain(body.get(name))
    if value is not None and type(value) is not kind:
        raise bad_request(name, f"must be {described}.")
    return value


def count(usage: Mapping[str, Any] | None, name: str) -> int:
    """A token count, or 0 for whatever else a provider put there."""
    value = usage.get(name) if isinstance(usage, dict) else 0
    return int(value) if isinstance(value, int | float) and 0 <= value < 1e12 else 0


def fields_of(text: bytes | Raw, name: str) -> Fields:
    """The top level of a JSON object. A long history is checked, but neither parsed nor copied."""
    try:
        return split_object(text)
    except RecursionError:
        raise bad_request(name, "is nested too deeply.") from None
    except ValueError as error:
        raise bad_request(name, f"must be a JSON object ({error}).") from None


SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_ALPHABET = ascii_letters + digits


def digest(text: str, length: int) -> str:
    hashed = sha256(text.encode(errors="surrogatepass")).digest()
    return "".join(_ALPHABET[byte % len(_ALPHABET)] for byte in hashed[:length])
