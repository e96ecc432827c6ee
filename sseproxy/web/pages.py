"""Everything that is not a POST: health, model lists, metrics, the status page and CORS."""

import re

from werkzeug import Request, Response

from sseproxy.accounting.recorder import Recorder
from sseproxy.core.errors import ApiError, CallerError
from sseproxy.core.jsontext import Json, dumps
from sseproxy.engine.backends import Backends
from sseproxy.engine.stage import StoredResponses
from sseproxy.formats import registry
from sseproxy.formats.interfaces import VERSION, Wire
from sseproxy.routing.router import Router
from sseproxy.web import own_key, status, stored_pages
from sseproxy.web.access import Access

_MODELS = re.compile(VERSION + "/models(/(?P<name>.+))?")
_OWN_KEY = re.compile(VERSION + "/key")


def respond(
    request: Request, path: str, backends: Backends, access: Access, accounting: Recorder, stored: StoredResponses
) -> Response:
    if status.is_page(request, path):
        return status.respond(request, path, backends.config, access, accounting)
    routed = registry.routed(path)
    wire = (routed[0] if routed else registry.guessed(path, request.headers.get)).wire
    try:
        access.guard(request)
        if request.method == "OPTIONS" and access.allowed_origin(request):
            return Response(status=204)
        if path == "/healthz":
            return _json({"status": "ok"})
        if request.method in ("GET", "HEAD") and path == "/metrics":
            access.require_admin(request)
            return _metrics(accounting)
        key = access.key_of(request)
        if routed and "websocket" in request.headers.get("upgrade", "").lower():
            raise CallerError(426, "WebSockets are not offered. Use POST.")  # on which Codex falls back at once
        if routed:
            raise CallerError(405, f"{request.method} is not allowed here. Use POST.")
        if request.method in ("GET", "HEAD") and (models := _MODELS.fullmatch(path)):
            return _json(_models(wire, models["name"], backends.router, access, key))
        if request.method in ("GET", "HEAD") and _OWN_KEY.fullmatch(path):
            return _json(own_key.described(key, access, accounting), {"cache-control": "no-store"})
        if found := stored_pages.ROUTE.fullmatch(path):
            return stored_pages.respond(request, found, key, stored, backends)
        raise no_route(request)
    except ApiError as error:
        headers = {"allow": "POST"} if error.status == 405 else {}
        if error.status == 401 and path == "/metrics":
            headers["www-authenticate"] = status.CHALLENGE
        return Response(wire.error_json(error), error.status, headers, content_type="application/json")


def no_route(request: Request) -> ApiError:
    return CallerError(404, f"There is no route {request.method} {request.path[:200]}.")


def allow_origin(response: Response, request: Request, origin: str) -> None:
    response.headers["access-control-allow-origin"] = origin
    response.headers["access-control-expose-headers"] = "*"
    response.vary.add("Origin")
    if request.method == "OPTIONS":
        response.headers["access-control-allow-methods"] = "GET, POST, DELETE"
        response.headers["access-control-allow-headers"] = request.headers.get("access-control-request-headers", "")


def _models(wire: Wire, name: str | None, router: Router, access: Access, key: str | None) -> Json:
    if not name:
        return wire.model_list([wire.model_entry(each) for each in router.listed() if access.may_use(key, each)])
    if not access.may_use(key, name):
        raise CallerError(403, f"This key may not use the model `{name}`.")
    router.every_target(name)  # raises for an unknown one
    return wire.model_entry(name)


def _metrics(accounting: Recorder) -> Response:
    body, content_type = accounting.exposition()
    return Response(body, content_type=content_type)


def _json(body: Json, headers: dict[str, str] | None = None) -> Response:
    return Response(dumps(body), headers=headers, content_type="application/json")
