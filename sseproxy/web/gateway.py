"""The gateway, as a WSGI app, as a view and as a library."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any
from wsgiref.types import StartResponse, WSGIEnvironment

from werkzeug import Request, Response

from sseproxy.config import Config
from sseproxy.core.record import Record
from sseproxy.engine.slots import Slots, closed
from sseproxy.formats import registry
from sseproxy.web import direct, routes
from sseproxy.web.access import Identify, User, checked_user
from sseproxy.web.answers import OnAnswer, report_answer
from sseproxy.web.bodies import as_own_request
from sseproxy.web.hooks import OnRequest
from sseproxy.web.responses import error_response, for_framework
from sseproxy.web.setup import Parts, Resources, Setup

if TYPE_CHECKING:
    import httpx2


class Gateway:
    """A WSGI app that can be mounted under any prefix, used as a view, or called by the program itself.

    `identify` says whose request it is, and `on_request` may change or refuse it before it goes. `on_answer` gets each
    whole answer, and `on_complete` each request's one `Record`, however it ends.
    """

    _setup: Setup | None  # None once it is closed

    def __init__(
        self,
        config: Config,
        *,
        identify: Identify | None = None,
        on_request: OnRequest | None = None,
        on_answer: OnAnswer | None = None,
        on_complete: Callable[[Record], object] | None = None,
    ) -> None:
        answer_hook = partial(report_answer, on_answer) if on_answer else None
        parts = Parts(identify=identify, on_request=on_request, answer_hook=answer_hook, on_complete=on_complete)
        self._assemble(config, parts)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        return self._respond(Request(environ, populate_request=False), in_view=False)(environ, start_response)

    def handle(self, request: Request, path: str | None = None) -> Response:
        """The gateway as a view. `path` is its own part of the request's path, by default all of it."""
        own = as_own_request(request, path)
        return for_framework(self._respond(own), own)

    def call(
        self,
        body: Mapping[str, Any],
        *,
        format: str = "openai",
        user: User | None = None,
        key: str | None = None,
        wait: bool = True,
    ) -> direct.Result:
        """Asks a model, and returns once the status is known. A refusal raises `Failed`.

        Without `user`, the call is the program's own. `key` is an Idempotency-Key, under which the answer is kept.
        With `wait=False`, such an answer is only started.
        """
        return direct.call(self._respond, checked_user(user), body, format=format, key=key, wait=wait)

    def transport(self, user: User | None = None) -> "httpx2.BaseTransport":
        """For an SDK's `httpx2.Client`. Its requests are those of `user`, or the program's own."""
        from sseproxy.web.transport import Transport

        return Transport(self._respond, checked_user(user))

    def close(self) -> None:
        """Ends open answers with an error, writes what waits for the ledger, and frees threads and memory."""
        setup, self._setup = self._setup, None
        if setup:
            setup.close()

    def _assemble(self, config: Config, parts: Parts) -> None:
        resources = Resources(config, parts)
        self._setup = Setup(config, parts, resources)
        weakref.finalize(self, _end_open_answers, weakref.ref(resources.slots))  # also runs at exit

    def _respond(self, request: Request, *, in_view: bool = True) -> Response:
        if setup := self._setup:
            return routes.respond(request, setup, in_view=in_view)
        return error_response(registry.guessed(request.path, request.headers.get), closed())


def _end_open_answers(slots: weakref.ref[Slots]) -> None:
    if open_slots := slots():
        open_slots.close()
