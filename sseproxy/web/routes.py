"""The route map. Each rule says who may use it, and `respond` checks that before any view runs."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

from werkzeug import Request, Response
from werkzeug.exceptions import MethodNotAllowed, NotFound
from werkzeug.routing import BaseConverter, Map, Rule

from sseproxy.core.errors import ApiError, CallerError
from sseproxy.formats import registry, responses
from sseproxy.operations.conversations import DELETE_ANSWER, REJOIN, STORED_OPERATIONS
from sseproxy.web import admin, calls, views
from sseproxy.web.access import Who
from sseproxy.web.setup import Setup, Visit

_API = "/v1"
_VERSIONS = re.compile(r"(/(?P<version>v1(alpha|beta1?)?)(?=/)){0,2}")  # base URLs often lack it, or have it as well
_AZURE_ROUTES = "chat|completions|embeddings|audio|images|responses|rerank|moderations"
_AZURE = re.compile(f"(/v1)?/openai(/deployments/(?P<deployment>.+?)(?=/({_AZURE_ROUTES})(/|$)))?(?=/)")


class Endpoint(NamedTuple):
    who: Who
    view: Callable[[Visit], Response]
    refuse: Callable[[Visit, ApiError], Response] = views.refuse


class _Id(BaseConverter):
    """An id becomes a part of a provider's path, so it must not be `..`."""

    regex = r"[^/.][^/]*"
    part_isolating = True


class _Text(BaseConverter):
    """Any text, so that the view can say what is wrong with it."""

    regex = r"(?s:.+)"
    part_isolating = False


def _rules() -> Iterator[Rule]:
    for client in registry.CLIENT_FORMATS:
        model_call = Endpoint(Who.OWNER, partial(calls.post, client), partial(calls.post, client))
        for path in client.wire.paths:
            yield _api_rule("POST", path, model_call)
    for operation in STORED_OPERATIONS:
        look_up = partial(calls.without_body, responses.FORMAT, operation.name)
        yield _api_rule(operation.method, operation.path, Endpoint(Who.OWNER, look_up, look_up))
    for operation in (REJOIN, DELETE_ANSWER):
        about_answer = partial(calls.about_answer, operation.name)
        yield _api_rule(operation.method, operation.path, Endpoint(Who.OWNER, about_answer, about_answer))
    yield _api_rule("GET", "/models", Endpoint(Who.OWNER, views.model_list))
    yield _api_rule("GET", "/models/<model:name>", Endpoint(Who.OWNER, views.one_model))
    yield _api_rule("GET", "/key", Endpoint(Who.OWNER, views.own_key))

    yield _get_rule("/healthz", Endpoint(Who.ANYONE, views.health))
    yield _get_rule("/metrics", Endpoint(Who.ADMIN, views.metrics, views.refuse_scraper))
    for path, page in views.PAGES.items():
        yield _get_rule(path, Endpoint(Who.ADMIN, page, views.refuse_browser))
    for path, form in views.FORMS.items():
        yield Rule(path, methods=["POST"], endpoint=Endpoint(Who.ADMIN, form, views.refuse_browser))
    for (method, path), view in admin.API.items():
        yield Rule(path, methods=[method], endpoint=Endpoint(Who.ADMIN, view))


def _api_rule(method: str, path: str, endpoint: Endpoint) -> Rule:
    return Rule(_API + path, methods=[method], endpoint=endpoint, defaults={"path": path})


def _get_rule(path: str, endpoint: Endpoint) -> Rule:
    return Rule(path, methods=["GET"], endpoint=endpoint)


ROUTES = Map(
    _rules(),
    converters={"id": _Id, "model": _Text, "text": _Text},
    strict_slashes=False,
    merge_slashes=False,
    redirect_defaults=False,
)

_match = ROUTES.bind("").match
_API_ROOTS = {re.split("[/:]", rule.rule)[2] for rule in ROUTES.iter_rules() if rule.rule.startswith(f"{_API}/")}


def respond(request: Request, setup: Setup, *, in_view: bool) -> Response:
    access = setup.access
    origin = access.allowed_origin(request)
    is_preflight = origin and request.method == "OPTIONS"
    response = Response(status=204) if is_preflight else _dispatch(request, setup, in_view)
    if origin:
        _allow_origin(response, request, origin, with_cookies=access.allows_cookies_from(origin))
    return response


def _dispatch(request: Request, setup: Setup, in_view: bool) -> Response:
    endpoint, route = _routed(request.method, request.path)
    owner, refusal = setup.access.check(request, endpoint.who, in_view=in_view)
    visit = Visit(request, setup, owner, dict(route))
    if refusal:
        return endpoint.refuse(visit, refusal)
    try:
        return endpoint.view(visit)
    except ApiError as error:
        return endpoint.refuse(visit, error)


@lru_cache(maxsize=64)
def _routed(method: str, path: str) -> tuple[Endpoint, dict[str, str]]:
    path, in_prefix = _canonical(path)
    try:
        endpoint, route = _match(path, method)
    except (NotFound, MethodNotAllowed) as miss:
        allowed = sorted(miss.valid_methods or ()) if isinstance(miss, MethodNotAllowed) else []
        # Only an owner learns which routes there are. A POST leaves a record, since it may have been meant for a model.
        refuse = calls.refuse_unrouted if method == "POST" else views.refuse
        return Endpoint(Who.OWNER, partial(_no_route, allowed, refuse), refuse), {}
    return endpoint, {**route, **in_prefix}


def _canonical(path: str) -> tuple[str, dict[str, str]]:
    """The path as the map spells it, and what its prefix named: a `version`, or one of Azure's deployments."""
    path = re.sub("//+", "/", path).rstrip("/")
    named: dict[str, str | None] = {}
    if azure := _AZURE.match(path):
        path, named = path[azure.end() :], azure.groupdict()
    versions = _VERSIONS.match(path)
    assert versions
    path, named = path[versions.end() :], named | versions.groupdict()
    root = re.split("[/:]", path[1:], maxsplit=1)[0]
    if versions["version"] or root in _API_ROOTS:
        path = _API + path
    return path or "/", {name: value for name, value in named.items() if value}


def _no_route(allowed: list[str], refuse: Callable[[Visit, ApiError], Response], visit: Visit) -> Response:
    request = visit.request
    if "POST" in allowed and "websocket" in request.headers.get("upgrade", "").lower():
        raise CallerError(426, "WebSockets are not offered. Use POST.")  # on which Codex falls back at once
    if not allowed:
        raise CallerError(404, f"There is no route {request.method} {request.path[:200]}.")
    response = refuse(visit, CallerError(405, f"{request.method} is not allowed here. Use {' or '.join(allowed)}."))
    response.headers["allow"] = ", ".join(allowed)
    return response


def _allow_origin(response: Response, request: Request, origin: str, *, with_cookies: bool) -> None:
    headers = response.headers
    # Beside cookies, a browser takes `*` for a header's name.
    headers["access-control-expose-headers"] = ", ".join(headers.keys()) if with_cookies else "*"
    headers["access-control-allow-origin"] = origin
    response.vary.add("Origin")
    if with_cookies:
        headers["access-control-allow-credentials"] = "true"
    if request.method == "OPTIONS":
        headers["access-control-allow-methods"] = "GET, POST, DELETE"
        headers["access-control-allow-headers"] = request.headers.get("access-control-request-headers", "")
