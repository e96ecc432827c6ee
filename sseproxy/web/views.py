"""The views that ask no model: health, model lists, a caller's own limits, the metrics and the status pages."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlencode

from msgspec.structs import asdict
from werkzeug import Request, Response
from werkzeug.utils import redirect

from sseproxy.config.keys import Key
from sseproxy.core.errors import ApiError, CallerError, GatewayError
from sseproxy.routing.router import allowed_by
from sseproxy.storage.keys.manager import KEY_SETTINGS, settings_from_text
from sseproxy.storage.location import StoreError
from sseproxy.web.admin import managing, own_form
from sseproxy.web.queries import catch_up
from sseproxy.web.responses import error_response, json_response
from sseproxy.web.setup import Visit
from sseproxy.web.status_pages import keys, overview, rendering, requests, spend

CHALLENGE = 'Basic realm="sseproxy: any name, and an admin key as the password"'
_PAGE_HEADERS = {
    "content-security-policy": rendering.POLICY,
    "cache-control": "no-store",
    "referrer-policy": "same-origin",  # with none, a browser would hide the origin of our own forms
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
        advice = "`sseproxy keys add NAME` makes one" if setup.access.keys.location else "They go under [keys]"
        raise CallerError(404, f"This gateway has no keys, so there are no limits. {advice}.")
    key = setup.access.keys.named(owner.name) or Key(owner.name, owner.settings)
    recorder, team = setup.resources.recorder, owner.settings.team
    described = key.described() | {"used": recorder.use_of([owner.name])[owner.name]._asdict()}
    if team and owner.team_limits:
        described["team_limits"] = asdict(owner.team_limits) | {"used": recorder.use_of_teams([team])[team]._asdict()}
    return json_response(described, {"cache-control": "no-store"})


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
    request, directory = visit.request, visit.setup.access.keys
    needs_key = directory.needed and error.status in (401, 403)
    status = 401 if needs_key and "sign-in" in request.args else error.status
    sign_in = _sign_in_address(request) if needs_key else None
    response = _html(
        rendering.refusal(quote(request.root_path), error.message, sign_in, bool(directory.location)), status
    )
    if needs_key and status == 401:
        response.headers["www-authenticate"] = CHALLENGE
    return response


def _sign_in_address(request: Request) -> str:
    """The same page. A key in the query would win over the login."""
    query = [(name, text) for name, text in request.args.items(multi=True) if name not in ("key", "sign-in")]
    return f"?{urlencode([*query, ('sign-in', '')])}"


def _overview(visit: Visit) -> Response:
    return _html(overview.overview(_site(visit), visit.request.args), 200)


def _keys(visit: Visit) -> Response:
    return _html(*keys.keys_page(_site(visit), visit.request.args))


def _requests(visit: Visit) -> Response:
    query = visit.request.args
    if sought := visit.route.get("id") or query.get("id", "").strip():
        return _html(*requests.request_page(_site(visit), sought))
    return _html(*requests.requests_page(_site(visit), query))


def _spend(visit: Visit) -> Response:
    return _html(*spend.spend_page(_site(visit), visit.request.args))


def _spend_csv(visit: Visit) -> Response:
    try:
        text, name = spend.spend_csv(_site(visit), visit.request.args)
    except StoreError as error:
        raise GatewayError(503, f"The ledger cannot be read: {error}") from None
    headers = _PAGE_HEADERS | {"content-disposition": f'attachment; filename="{name}"'}
    return Response(text, headers=headers, mimetype="text/csv")


def _key(visit: Visit) -> Response:
    with managing(visit) as manager:
        key = manager.key(visit.route["name"])
    return _key_page(visit, key, warnings=list(manager.warnings(key)))


def _add_key(visit: Visit) -> Response:
    form = own_form(visit)
    try:
        with managing(visit) as manager:
            key, secret = manager.add_key(form.get("name", "").strip(), _changed_settings(form))
    except ApiError as error:
        return _html(*keys.keys_page(_site(visit), {}, error.status, mistake=error.message, sent=form))
    return _key_page(visit, key, secret=secret, warnings=list(manager.warnings(key)))


def _edit_key(visit: Visit) -> Response:
    form, name, secret = own_form(visit), visit.route["name"], None
    with managing(visit) as manager:
        key = manager.key(name)
        try:
            match form.get("do"):
                case "change":
                    manager.change_key(name, _changed_settings(form))
                case "rotate":
                    key, secret = manager.rotate_key(name, **settings_from_text({"overlap": form.get("overlap", "0")}))
                case "revoke":
                    manager.revoke_key(name)
                case _:
                    raise CallerError(400, "The form does not say what to do.")
        except CallerError as error:
            return _key_page(visit, key, error.status, mistake=error.message, sent=form if "team" in form else None)
    if secret:
        return _key_page(visit, key, secret=secret)
    return redirect(quote(f"{visit.request.root_path}/keys/{name}"), 303)


def _key_page(visit: Visit, key: Key, status: int = 200, **more: Any) -> Response:
    settings = key.settings
    shown = {name: "" if (value := getattr(settings, name)) is None else str(value) for name in KEY_SETTINGS}
    shown["models"] = ", ".join(settings.models or ())
    shown["expires"] = f"{settings.expires:%Y-%m-%dT%H:%M:%S}" if settings.expires else ""
    shown["admin"] = "true" if settings.admin else ""
    return _html(*keys.key_page(_site(visit), key, status, shown=shown, **more))


def _changed_settings(form: Mapping[str, str]) -> dict[str, Any]:
    """So that a page which has been open for long does not undo what others have changed."""
    texts = {name: form.get(name, "") for name in KEY_SETTINGS if form.get(name, "") != form.get(f"was_{name}", "")}
    return settings_from_text(texts) | ({"admin": bool(texts["admin"])} if "admin" in texts else {})


PAGES = {
    "/": _overview,
    "/requests": _requests,
    "/requests/<id>": _requests,
    "/spend": _spend,
    "/spend.csv": _spend_csv,
    "/keys": _keys,
    "/keys/<text:name>": _key,
}
FORMS = {"/keys": _add_key, "/keys/<text:name>": _edit_key}


def _site(visit: Visit) -> rendering.Site:
    setup, directory = visit.setup, visit.setup.access.keys
    catch_up(setup.resources.recorder)
    return rendering.Site(
        config=setup.config,
        recorder=setup.resources.recorder,
        keys=directory.listed(),
        keys_needed=directory.needed,
        origin=visit.request.host_url.rstrip("/"),
        prefix=quote(visit.request.root_path),
        teams=directory.teams(),
        has_key_store=bool(directory.location),
        may_change=bool(directory.location and visit.owner.name),
        key_store_error=directory.error,
        reload_failure=setup.resources.reload_failure,
    )


def _html(page: str, status: int) -> Response:
    return Response(page.encode(errors="replace"), status, _PAGE_HEADERS, mimetype="text/html")
