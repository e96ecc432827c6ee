"""The views that ask no model: health, model lists, a caller's own limits, the metrics and the status pages."""

from urllib.parse import quote

from werkzeug import Response

from sseproxy.config.keys import Key
from sseproxy.core.errors import ApiError, CallerError
from sseproxy.routing.router import allowed_by
from sseproxy.web.responses import error_response, json_response
from sseproxy.web.setup import Visit
from sseproxy.web.status_pages import keys, overview, rendering, requests

CHALLENGE = 'Basic realm="sseproxy: any name, and an admin key as the password"'
_PAGE_HEADERS = {
    "content-security-policy": rendering.POLICY,
    "cache-control": "no-store",
    "referrer-policy": "no-referrer",
}


def health(visit: Visit) -> Response:
    return json_response({"status": "ok"})


def model_list(visit: Visit) -> Response:
    wire, is_allowed = visit.guessed_client().wire, allowed_by(visit.owner.settings.models)
    entries = [
        wire.model_entry(name) | ({wire.context_field: size} if size else {})
        for name, size in visit.setup.backends.catalog.models().items()
        if is_allowed(name)
    ]
    return json_response(wire.model_list(entries))


def one_model(visit: Visit) -> Response:
    name = visit.route["name"]
    if not allowed_by(visit.owner.settings.models)(name):
        raise CallerError(403, f"This key may not use the model `{name}`.")
    visit.setup.backends.router.every_target(name)  # raises for an unknown one
    return json_response(visit.guessed_client().wire.model_entry(name))


def own_key(visit: Visit) -> Response:
    owner, setup = visit.owner, visit.setup
    if owner.name is None:
        raise CallerError(404, "This gateway has no keys, so there are no limits. `sseproxy keys add NAME` makes one.")
    key = setup.access.keys.named(owner.name) or Key(owner.name, owner.settings)
    used = setup.resources.recorder.use_of([owner.name])[owner.name]
    return json_response(key.described() | {"used": used._asdict()}, {"cache-control": "no-store"})


def metrics(visit: Visit) -> Response:
    body, content_type = visit.setup.resources.recorder.exposition()
    return Response(body, content_type=content_type)


def refuse(visit: Visit, error: ApiError) -> Response:
    return error_response(visit.guessed_client(), error)


def refuse_scraper(visit: Visit, error: ApiError) -> Response:
    response = refuse(visit, error)
    if error.status == 401:
        response.headers["www-authenticate"] = CHALLENGE
    return response


def refuse_browser(visit: Visit, error: ApiError) -> Response:
    """A browser asks for another key only after a 401."""
    has_keys = visit.setup.access.keys.needed
    status = 401 if has_keys and "sign-in" in visit.request.args else error.status
    response = _html(rendering.refusal(quote(visit.request.root_path), status, error.message, has_keys), status)
    if has_keys and status == 401:
        response.headers["www-authenticate"] = CHALLENGE
    return response


def _overview(visit: Visit) -> Response:
    return _html(overview.overview(_site(visit), visit.request.args), 200)


def _keys(visit: Visit) -> Response:
    return _html(*keys.keys_page(_site(visit), visit.request.args))


def _requests(visit: Visit) -> Response:
    query = visit.request.args
    if sought := visit.route.get("id") or query.get("id", "").strip():
        return _html(*requests.request_page(_site(visit), sought))
    return _html(*requests.requests_page(_site(visit), query))


PAGES = {"/": _overview, "/keys": _keys, "/requests": _requests, "/requests/<id>": _requests}


def _site(visit: Visit) -> rendering.Site:
    setup, directory = visit.setup, visit.setup.access.keys
    site = rendering.Site(
        config=setup.config,
        recorder=setup.resources.recorder,
        keys=directory.listed(),
        keys_needed=directory.needed,
        origin=visit.request.host_url.rstrip("/"),
        prefix=quote(visit.request.root_path),
        key_store_error=directory.error,
        reload_failure=setup.resources.reload_failure,
    )
    site.catch_up()
    return site


def _html(page: str, status: int) -> Response:
    return Response(page.encode(errors="replace"), status, _PAGE_HEADERS, mimetype="text/html")
