"""The WSGI app."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from wsgiref.types import StartResponse, WSGIEnvironment

from msgspec.structs import replace
from werkzeug import Request, Response

from sseproxy.accounting.recorder import Recorder, has_budget
from sseproxy.config import Config
from sseproxy.core.record import Record
from sseproxy.engine import stages
from sseproxy.engine.attribution import Attribution, request_id_of, tags_of
from sseproxy.engine.backends import Backends
from sseproxy.engine.caller import Caller
from sseproxy.engine.exchange import Answer, Exchange
from sseproxy.engine.local import local_reply
from sseproxy.engine.observer import OnRecord
from sseproxy.engine.stage import StoredResponses
from sseproxy.formats import registry
from sseproxy.monitoring import log
from sseproxy.monitoring.captures import Capture
from sseproxy.monitoring.traces import Tracer
from sseproxy.routing.cooldowns import Cooldowns
from sseproxy.server.folder import shared_folder
from sseproxy.server.host import Drain
from sseproxy.upstream import threads
from sseproxy.web import budgets, intake, pages, paths, views
from sseproxy.web.access import Access
from sseproxy.web.hooks import Incoming, vet
from sseproxy.web.responding import respond, watch_client
from sseproxy.web.slots import Slots


class Gateway:
    """A WSGI app that can be mounted under any prefix.

    `on_request` may change or refuse each API request before it goes, and `on_complete` gets its one `Record`, however
    it ends. Both run on that request's thread. Unless there are keys, access is left to the program around it.
    """

    _standalone = False

    def __init__(
        self,
        config: Config,
        *,
        on_request: Callable[[Incoming], object] | None = None,
        on_complete: Callable[[Record], object] | None = None,
    ) -> None:
        self._on_request, self._on_complete = on_request, on_complete
        self._cooldowns = Cooldowns()
        self._setup = Backends(config, self._cooldowns), Access(config, self._standalone)
        self._accounting = Recorder(config, self._cooldowns, shared_folder if self._standalone else lambda: None)
        self._stored = StoredResponses(config)
        self._tracer = Tracer(config)
        self._slots = Slots(config.server.max_streams, self._accounting.add_streams)
        self._drain = Drain(config.server.drain_timeout)
        weakref.finalize(self, self._slots.end_all)  # also runs at exit

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        return self._respond(Request(environ, populate_request=False))(environ, start_response)

    def handle(self, request: Request, path: str | None = None) -> Response:
        """The gateway as a view. `path` is its own part of the request's path, by default all of it."""
        own = views.forwarded(request, path)
        return views.for_framework(self._respond(own), own)

    def close(self) -> None:
        """End open answers with an error, write what is waiting for the ledger, and free threads and connections."""
        backends, access = self._setup
        self._slots.end_all()
        self._accounting.close()
        self._stored.close()
        self._tracer.close()
        backends.http.close()
        access.keys.close()
        threads.end_idle()

    def _respond(self, request: Request) -> Response:
        backends, access = self._setup  # a reload leaves this request with the configuration that it began with
        path, model_in_path = paths.usual(request.path)
        if request.method == "POST":
            response = self._api(request, path, model_in_path, backends, access)
        else:
            response = pages.respond(request, path, backends, access, self._accounting, self._stored)
        if origin := access.allowed_origin(request):
            pages.allow_origin(response, request, origin)
        return response

    def _api(
        self, request: Request, path: str, model_in_path: str | None, backends: Backends, access: Access
    ) -> Response:
        config, secrets = backends.config, backends.keyring.secrets
        client, route = registry.routed(path) or (registry.guessed(path, request.headers.get), None)
        caller = Caller(request.headers.get, self._drain.stop_at)
        finished = partial(self._finished, caller.header)
        exchange = Exchange(client, config.server, caller, [OnRecord(finished)], secrets)
        watch_client(exchange, request.environ)
        if config.server.captures:
            exchange.observers.insert(0, Capture(exchange, config.folder / config.server.captures, secrets))

        def answer() -> Answer:
            exchange.attribution = Attribution(caller_request_id=request_id_of(caller.header))
            exchange.key = key = access.key_of(request)
            if not route:
                raise pages.no_route(request)
            exchange.attribution = replace(exchange.attribution, tags=tags_of(caller.header))
            if key:  # before the body, so that a key which is past its limit holds nothing
                caller.keys = access.valid_keys(request)
                self._admit(exchange, key, access)
            fields, read = intake.read_request(request, exchange, route, model_in_path, self._slots.take(exchange))
            if key:
                intake.check_model(exchange, key, access, backends.router)
            if self._on_request:
                vet(self._on_request, request.environ, exchange, fields, read)
            del fields  # they may be large, and the stream long
            yield from stages.answer(exchange, self._stages(backends), backends)

        return respond(exchange, answer())

    def _admit(self, exchange: Exchange, key: str, access: Access) -> None:
        self._accounting.admit(key, limits := access.settings(key))
        if has_budget(limits):
            exchange.reserve = partial(budgets.reserve, self._accounting, key, limits)

    def _stages(self, backends: Backends) -> list[stages.Stage]:
        stored = partial(self._stored.stage, backends)
        return [stored, local_reply] if backends.config.server.local_replies else [stored]

    def _finished(self, header: Callable[[str], str | None], record: Record) -> None:
        record = self._accounting.record(record, wait_for_price=bool(self._on_complete))
        self._tracer.add(record, header)
        log_format = self._setup[0].config.server.log_format
        log.report(record, self._on_complete, to_stderr=self._standalone, log_format=log_format)
