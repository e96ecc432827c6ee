"""A program's own functions in a request's way: `on_request` before it goes, and `on_complete` after it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

from msgspec.structs import replace
from werkzeug.exceptions import HTTPException

from sseproxy.core.errors import CallerError, bad_request
from sseproxy.core.jsontext import Fields, Json, dumps, loads, split_object
from sseproxy.core.record import Record
from sseproxy.engine import attribution
from sseproxy.engine.call import Call
from sseproxy.engine.engine import Next, Sink
from sseproxy.engine.reply import Reply, refusal

log = logging.getLogger("sseproxy")


class Refused(CallerError):
    """Raise it in a hook. The client gets the status and the message as an error in its own format."""

    def __init__(self, status: int, message: str, *, code: str | None = None, retry_after: float | None = None) -> None:
        if not 400 <= status <= 599:
            raise ValueError(f"a refusal needs a status from 400 to 599, not {status}")
        super().__init__(int(status), str(message), code=code, retry_after=retry_after)


class Incoming:
    """A request that has not yet gone to a provider. `model`, `body`, `tags` and `user` may be changed."""

    def __init__(self, call: Call) -> None:
        self.environ = call.caller.environ
        self.id = call.id
        self.format = call.client.wire.name
        self.operation = call.asked.operation
        self.key = call.owner.name
        self.model = call.asked.model
        self.tags = dict(call.attribution.tags)
        self.user = call.attribution.user
        self._fields = dict(call.body)  # the call lets go of its own at the first output
        self._as_parsed: bytes | None = None

    @cached_property
    def body(self) -> Json:
        """It is parsed on first use, which a hook that only checks the caller never pays for."""
        try:
            body = {name: loads(value) for name, value in self._fields.items()}
            self._as_parsed = dumps(body)
        except RecursionError:
            raise bad_request("body", "is nested too deeply.") from None
        return body

    def _changed_body(self) -> Fields | None:
        if "body" not in vars(self) or (text := dumps(self.body)) == self._as_parsed:
            return None
        if not isinstance(self.body, dict):
            raise TypeError(f"incoming.body must be a dict, not {type(self.body).__name__}")
        return split_object(text)


OnRequest = Callable[[Incoming], object]


def run_hook(on_request: OnRequest, call: Call, next: Next) -> Reply:
    """The step that shows the call to `on_request`, and passes on what that changed."""
    incoming, before = Incoming(call), call
    try:
        with aborts_as_refusals():
            on_request(incoming)
    except Refused as refused:
        return refusal(_attributed(call, incoming), refused)  # its record says whose request it was
    if not isinstance(incoming.model, str):
        raise TypeError(f"incoming.model must be a string, not {type(incoming.model).__name__}")

    if (body := incoming._changed_body()) is not None:
        call = call.with_body(body)
        if incoming.user == before.attribution.user and not call.owner.user:
            incoming.user = attribution.user_of(call.asked.fields) or incoming.user
    if incoming.model != before.asked.model:
        call = call.asking(replace(call.asked, model=incoming.model))
    return next(_attributed(call, incoming))


@contextmanager
def aborts_as_refusals() -> Iterator[None]:
    """Flask's `abort` raises these."""
    try:
        yield
    except HTTPException as error:
        raise Refused(error.code or 500, error.description or error.name) from None


def as_sink(on_complete: Sink) -> Sink:
    def sink(record: Record) -> None:
        try:
            on_complete(record)
        except Exception:
            log.exception("on_complete failed for request %s", record.id)

    return sink


def _attributed(call: Call, incoming: Incoming) -> Call:
    """A program's ids are often numbers."""
    tags = {str(name): str(value) for name, value in incoming.tags.items() if value is not None}
    user = None if incoming.user is None else attribution.as_id(str(incoming.user))
    return replace(call, attribution=replace(call.attribution, tags=attribution.checked(tags), user=user))
