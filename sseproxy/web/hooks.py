"""`on_request`: a program's look at each request before it goes."""

from collections.abc import Callable
from functools import cached_property
from wsgiref.types import WSGIEnvironment

from msgspec.structs import replace
from werkzeug.exceptions import HTTPException

from sseproxy.core.errors import CallerError, bad_request
from sseproxy.core.jsontext import Fields, Json, dumps, loads, split_object
from sseproxy.engine import attribution
from sseproxy.engine.exchange import Exchange
from sseproxy.formats.interfaces import ClientRequest


class Refused(CallerError):
    """Raise it in `on_request`. The client gets the status and the message as an error in its own format."""

    def __init__(self, status: int, message: str, *, code: str | None = None, retry_after: float | None = None) -> None:
        if not 400 <= status <= 599:
            raise ValueError(f"a refusal needs a status from 400 to 599, not {status}")
        super().__init__(int(status), str(message), code=code, retry_after=retry_after)


class Incoming:
    """A request that has not yet gone to a provider. `model`, `body`, `tags` and `user` may be changed."""

    def __init__(self, environ: WSGIEnvironment, exchange: Exchange, fields: Fields) -> None:
        self.environ = environ
        self.id = exchange.id
        self.format = exchange.client.wire.name
        self.operation = exchange.asked.operation
        self.key = exchange.key
        self.model = exchange.asked.model
        self.tags = dict(exchange.attribution.tags)
        self.user = exchange.attribution.user
        self._fields = fields
        self._as_parsed: bytes | None = None

    @cached_property
    def body(self) -> Json:
        """Parsed on first use, which a hook that only checks the caller never pays for."""
        try:
            body = {name: loads(value) for name, value in self._fields.items()}
            self._as_parsed = dumps(body)
        except RecursionError:
            raise bad_request("body", "is nested too deeply.") from None
        return body

    def _changed_fields(self) -> Fields | None:
        if "body" not in vars(self) or (text := dumps(self.body)) == self._as_parsed:
            return None
        if not isinstance(self.body, dict):
            raise TypeError(f"incoming.body must be a dict, not {type(self.body).__name__}")
        return split_object(text)


OnRequest = Callable[[Incoming], object]


def vet(
    on_request: OnRequest,
    environ: WSGIEnvironment,
    exchange: Exchange,
    fields: Fields,
    read: Callable[[Fields], ClientRequest],
) -> None:
    """Run the hook, and give the exchange what it changed. `read` is what made `exchange.asked` of `fields`."""
    incoming, before = Incoming(environ, exchange, fields), exchange.asked
    try:
        on_request(incoming)
    except Refused:
        _attribute(exchange, incoming)  # its record says whose request it was
        raise
    except HTTPException as error:  # from Flask's `abort`
        _attribute(exchange, incoming)
        raise Refused(error.code or 500, error.description or error.name) from None
    if not isinstance(incoming.model, str):
        raise TypeError(f"incoming.model must be a string, not {type(incoming.model).__name__}")
    asked = before
    if (changed := incoming._changed_fields()) is not None:
        asked = read(changed)
        if incoming.user == exchange.attribution.user:
            incoming.user = attribution.user_of(asked.fields) or incoming.user
    _attribute(exchange, incoming)
    if incoming.model != before.model:
        asked = replace(asked, model=incoming.model)
    if asked is not before:
        exchange.accept(asked)


def _attribute(exchange: Exchange, incoming: Incoming) -> None:
    """A program's ids are often numbers."""
    tags = {str(name): str(value) for name, value in incoming.tags.items() if value is not None}
    user = None if incoming.user is None else attribution.as_id(str(incoming.user))
    exchange.attribution = replace(exchange.attribution, tags=attribution.checked(tags), user=user)
