"""The WSGI app."""

import weakref
from collections.abc import Callable, Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from werkzeug import Request, Response

from sseproxy.config import Config
from sseproxy.core.record import Record
from sseproxy.engine.slots import Slots, closed
from sseproxy.formats import registry
from sseproxy.web import routes
from sseproxy.web.access import Identify
from sseproxy.web.bodies import as_own_request
from sseproxy.web.hooks import OnRequest
from sseproxy.web.responses import error_response, for_framework
from sseproxy.web.setup import Parts, Resources, Setup


class Gateway:
    """A WSGI app that can be mounted under any prefix, or called from a view.

    `identify` says whose request it is, `on_request` may change or refuse it before it goes, and `on_complete` gets its
    one `Record`, however it ends. All run on that request's thread.
    """

    _setup: Setup | None  # None once it is closed

    def __init__(
        self,
        config: Config,
        *,
        identify: Identify | None = None,
        on_request: OnRequest | None = None,
        on_complete: Callable[[Record], object] | None = None,
    ) -> None:
        self._assemble(config, Parts(identify=identify, on_request=on_request, on_complete=on_complete))

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        return self._respond(Request(environ, populate_request=False), in_view=False)(environ, start_response)

    def handle(self, request: Request, path: str | None = None) -> Response:
        """The gateway as a view. `path` is its own part of the request's path, by default all of it."""
        own = as_own_request(request, path)
        return for_framework(self._respond(own, in_view=True), own)

    def close(self) -> None:
        """Ends open answers with an error, writes what waits for the ledger, and frees threads and memory."""
        setup, self._setup = self._setup, None
        if setup:
            setup.close()

    def _assemble(self, config: Config, parts: Parts) -> None:
        resources = Resources(config, parts)
        self._setup = Setup(config, parts, resources)
        weakref.finalize(self, _end_open_answers, weakref.ref(resources.slots))  # also runs at exit

    def _respond(self, request: Request, *, in_view: bool) -> Response:
        if setup := self._setup:
            return routes.respond(request, setup, in_view=in_view)
        return error_response(registry.guessed(request.path, request.headers.get), closed())


def _end_open_answers(slots: weakref.ref[Slots]) -> None:
    if open_slots := slots():
        open_slots.close()
