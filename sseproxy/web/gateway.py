"""The WSGI app."""

import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from wsgiref.types import StartResponse, WSGIEnvironment

from msgspec.structs import replace
from werkzeug import Request, Response

from sseproxy.config import Config
from sseproxy.core.errors import CallerError
from sseproxy.core.record import Record
from sseproxy.core.signatures import MARK
from sseproxy.exchange import stages
from sseproxy.exchange.backends import Backends
from sseproxy.exchange.caller import Caller
from sseproxy.exchange.exchange import Exchange
from sseproxy.exchange.local import local_reply
from sseproxy.exchange.observer import OnRecord
from sseproxy.formats import registry
from sseproxy.formats.interfaces import fields_of
from sseproxy.ops import log
from sseproxy.ops.accounting import Accounting
from sseproxy.ops.captures import Capture
from sseproxy.routing.cooldowns import Cooldowns
from sseproxy.server.host import Drain
from sseproxy.upstream import threads
from sseproxy.web import pages
from sseproxy.web.access import Access
from sseproxy.web.body import read_body
from sseproxy.web.responding import respond, watch_client
from sseproxy.web.slots import Slot, Slots

_ENVELOPE = MARK.encode()


class Gateway:
    """A WSGI app that can be mounted under any prefix.

    `on_complete` gets one `Record` for each API request, however it ends, on that request's thread. Unless the
    configuration has [keys], access is left to the program around it.
    """

    _standalone = False

    def __init__(self, config: Config, *, on_complete: Callable[[Record], object] | None = None) -> None:
        self._on_complete = on_complete
        self._cooldowns = Cooldowns()
        self._setup = Backends(config, self._cooldowns), Access(config, self._standalone)
        self._accounting = Accounting(config, self._cooldowns, standalone=self._standalone)
        self._slots = Slots(config.server.max_streams, self._accounting.add_streams)
        self._drain = Drain(config.server.drain_timeout)
        weakref.finalize(self, self._slots.end_all)  # also runs at exit

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        request = Request(environ, populate_request=False)
        backends, access = self._setup  # a reload leaves this request with the configuration that it began with
        path = re.sub("//+", "/", request.path).rstrip("/")
        if request.method == "POST":
            response = self._api(request, path, backends, access)
        else:
            response = pages.respond(request, path, backends.router, access, self._accounting)
        if origin := access.allowed_origin(request):
            pages.allow_origin(response, request, origin)
        return response(environ, start_response)

    def close(self) -> None:
        """End open answers with an error, write what is waiting for the ledger, and free threads and connections."""
        self._slots.end_all()
        self._accounting.close()
        self._setup[0].http.close()
        threads.end_idle()

    def _api(self, request: Request, path: str, backends: Backends, access: Access) -> Response:
        config, secrets = backends.config, backends.keyring.secrets
        client, route = registry.routed(path) or (registry.guessed(path, request.headers.get), None)
        caller = Caller(request.headers.get, self._drain.stop_at)
        exchange = Exchange(client, config.server, caller, [OnRecord(self._finished)], secrets)
        watch_client(exchange, request.environ)
        if config.server.captures:
            exchange.observers.insert(0, Capture(exchange, config.folder / config.server.captures, secrets))

        def answer() -> Iterator[bytes]:
            exchange.key = key = access.key_of(request)
            if not route:
                raise pages.no_route(request)
            _read(request, exchange, route, self._slots.take(exchange))
            if not access.may_use(key, model := backends.router.without_selector(exchange.asked.model)):
                raise CallerError(403, f"This key may not use the model `{model[:500]}`.", param="model")
            if key:
                self._accounting.admit(key)
            yield from stages.answer(exchange, [local_reply] if config.server.local_replies else [], backends)

        return respond(exchange, answer())

    def _finished(self, record: Record) -> None:
        self._accounting.record(record)
        log.report(
            record, self._on_complete, to_stderr=self._standalone, log_format=self._setup[0].config.server.log_format
        )


def _read(request: Request, exchange: Exchange, route: re.Match[str], slot: Slot) -> None:
    body = read_body(request, exchange.server, slot.hold)
    for observer in exchange.observers:
        observer.client_asked(body)
    asked = exchange.client.wire.read(route, request.args if request.query_string else {}, fields_of(body, "body"))
    exchange.accept(replace(asked, has_envelopes=_ENVELOPE in body))
