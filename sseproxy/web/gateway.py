"""The WSGI app."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from wsgiref.types import StartResponse, WSGIEnvironment

from werkzeug import Request, Response

from sseproxy import exchange, formats, log
from sseproxy.config import Config
from sseproxy.cooldowns import Cooldowns
from sseproxy.errors import ApiError
from sseproxy.exchange.caller import Caller
from sseproxy.exchange.capture import Capture
from sseproxy.exchange.delivery import Delivery
from sseproxy.exchange.services import Services
from sseproxy.formats.base import Format, fields_of
from sseproxy.ops import Operations
from sseproxy.record import Record
from sseproxy.signatures import MARK
from sseproxy.upstream import Waiter
from sseproxy.web import pages
from sseproxy.web.access import Access
from sseproxy.web.body import read_body
from sseproxy.web.host import Drain, client_socket
from sseproxy.web.responding import respond

_SLOT_WAIT = 0.05  # a client can be back before its last request has been cleaned up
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
        self._setup = Services(config, self._cooldowns), Access(config, self._standalone)
        self._operations = Operations(config, self._cooldowns, standalone=self._standalone)
        self._slots = threading.Semaphore(config.server.max_streams)
        self._drain = Drain(config.server.drain_timeout)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        request = Request(environ, populate_request=False)
        services, access = self._setup  # a reload leaves this request with the configuration that it began with
        path = re.sub("//+", "/", request.path).rstrip("/")
        if request.method == "POST":
            response = self._api(request, path, services, access)
        else:
            response = pages.respond(request, path, services.router, access, self._operations)
        if origin := access.allowed_origin(request):
            pages.allow_origin(response, request, origin)
        return response(environ, start_response)

    def _api(self, request: Request, path: str, services: Services, access: Access) -> Response:
        config = services.config
        client, route = formats.routed(path) or (formats.guessed(path, request.headers.get), None)
        self._drain.attach(request.environ)
        waiter = Waiter(client_socket(request.environ, config.server.send_timeout))
        delivery = Delivery(
            client, config.server, Caller(request.headers.get, waiter, self._drain.stop_at), self._finished
        )
        if config.server.captures:
            folder = config.folder / config.server.captures
            delivery.capture = Capture(folder, config.server.max_capture_bytes, services.secrets)

        def answer() -> Iterator[bytes]:
            delivery.record.key = key = access.key_of(request)
            if not route:
                raise pages.no_route(request)
            self._take_slot(delivery)
            _read(request, delivery, client, route)
            if not access.may_use(key, delivery.ask.model):
                raise ApiError(403, f"This key may not use the model `{delivery.record.model}`.", param="model")
            if key:
                self._operations.admit(key)
            yield from exchange.answer(delivery, services)

        return respond(delivery, answer())

    def _take_slot(self, delivery: Delivery) -> None:
        if not self._slots.acquire(timeout=_SLOT_WAIT):
            raise ApiError(503, "All streams are taken (max_streams). Try again shortly.", retry_after=1)
        delivery.on_settled = self._free_slot
        self._operations.opened()

    def _free_slot(self) -> None:
        self._slots.release()
        self._operations.closed()

    def _finished(self, record: Record) -> None:
        self._operations.record(record)
        log.report(record, self._on_complete, to_stderr=self._standalone)


def _read(request: Request, delivery: Delivery, client: Format, route: re.Match[str]) -> None:
    body = read_body(request, delivery.server.max_request_bytes)
    if delivery.capture:
        delivery.capture.client_asked(body)
    ask = client.wire.read(route, request.args if request.query_string else {}, fields_of(body, "body"))
    ask.has_envelopes = _ENVELOPE in body
    delivery.accept(ask)
