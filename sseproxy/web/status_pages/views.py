"""The views of the status pages and their forms. `web/views.py` has their paths."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlencode

from werkzeug import Request, Response
from werkzeug.utils import redirect

from sseproxy.config.keys import Key
from sseproxy.config.schema import ClientKey
from sseproxy.core.errors import ApiError, CallerError
from sseproxy.storage.keys.manager import KEY_SETTINGS, settings_from_text
from sseproxy.web.admin import CHALLENGE, managing, own_form, reading_ledger
from sseproxy.web.queries import catch_up
from sseproxy.web.setup import Visit
from sseproxy.web.status_pages import keys, overview, rendering, requests, spend

_HEADERS = {
    "content-security-policy": rendering.POLICY,
    "cache-control": "no-store",
    "referrer-policy": "same-origin",  # with none, a browser would hide the origin of our own forms
}


def show_overview(visit: Visit) -> Response:
    return _html(overview.overview(_site(visit), visit.request.args), 200)


def show_requests(visit: Visit) -> Response:
    query = visit.request.args
    if sought := visit.route.get("id") or query.get("id", "").strip():
        return _html(*requests.request_page(_site(visit), sought))
    return _html(*requests.requests_page(_site(visit), query))


def show_spend(visit: Visit) -> Response:
    return _html(*spend.spend_page(_site(visit), visit.request.args))


def download_spend(visit: Visit) -> Response:
    with reading_ledger(visit) as ledger:
        text, name = spend.spend_csv(ledger, visit.request.args)
    headers = _HEADERS | {"content-disposition": f'attachment; filename="{name}"'}
    return Response(text, headers=headers, mimetype="text/csv")


def show_keys(visit: Visit) -> Response:
    return _html(*keys.keys_page(_site(visit), visit.request.args))


def show_key(visit: Visit) -> Response:
    with managing(visit) as manager:
        key = manager.key(visit.route["name"])
    return _key_page(visit, key, warnings=list(manager.warnings(key)))


def add_key(visit: Visit) -> Response:
    form = own_form(visit)
    try:
        with managing(visit) as manager:
            key, secret = manager.add_key(form.get("name", "").strip(), _changed_settings(form))
    except ApiError as error:
        return _html(*keys.keys_page(_site(visit), {}, error.status, mistake=error.message, sent=form))
    return _key_page(visit, key, secret=secret, warnings=list(manager.warnings(key)))


def edit_key(visit: Visit) -> Response:
    form, name = own_form(visit), visit.route["name"]
    action = form.get("do")
    secret = None
    with managing(visit) as manager:
        key = manager.key(name)
        try:
            match action:
                case "change":
                    manager.change_key(name, _changed_settings(form))
                case "rotate":
                    key, secret = manager.rotate_key(name, **settings_from_text({"overlap": form.get("overlap", "0")}))
                case "revoke":
                    manager.revoke_key(name)
                case _:
                    raise CallerError(400, "The form does not say what to do.")
        except CallerError as error:
            return _key_page(visit, key, error.status, mistake=error.message, sent=form if action == "change" else None)
    if secret:
        return _key_page(visit, key, secret=secret)
    return redirect(quote(f"{visit.request.root_path}/keys/{name}"), 303)


def refuse(visit: Visit, error: ApiError) -> Response:
    """A browser asks for another key only after a 401, so the link to sign in again turns a 403 into one."""
    request, directory = visit.request, visit.setup.access.keys
    needs_key = directory.needed and error.status in (401, 403)
    status = 401 if needs_key and "sign-in" in request.args else error.status
    sign_in = _sign_in_address(request) if needs_key else None
    page = rendering.refusal(quote(request.root_path), error.message, sign_in, has_key_store=bool(directory.location))
    response = _html(page, status)
    if needs_key and status == 401:
        response.headers["www-authenticate"] = CHALLENGE
    return response


def _sign_in_address(request: Request) -> str:
    """Returns the same page's address, without a key in its query, which would win over the login."""
    query = [(name, text) for name, text in request.args.items(multi=True) if name not in ("key", "sign-in")]
    return f"?{urlencode([*query, ('sign-in', '')])}"


def _key_page(visit: Visit, key: Key, status: int = 200, **more: Any) -> Response:
    return _html(*keys.key_page(_site(visit), key, status, shown=_form_fields(key.settings), **more))


def _form_fields(settings: ClientKey) -> dict[str, str]:
    values = {name: getattr(settings, name) for name in KEY_SETTINGS}
    fields = {name: "" if value is None else str(value) for name, value in values.items()}
    fields["models"] = ", ".join(settings.models or ())
    fields["expires"] = f"{settings.expires:%Y-%m-%dT%H:%M:%S}" if settings.expires else ""
    fields["admin"] = "true" if settings.admin else ""
    return fields


def _changed_settings(form: Mapping[str, str]) -> dict[str, Any]:
    """Only the fields that the admin changed count, so that an old page does not undo what others have changed."""
    texts = {name: form.get(name, "") for name in KEY_SETTINGS if form.get(name, "") != form.get(f"was_{name}", "")}
    settings = settings_from_text(texts)
    if "admin" in texts:
        settings["admin"] = bool(texts["admin"])  # a box that is not ticked sends no field
    return settings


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
    return Response(page.encode(errors="replace"), status, _HEADERS, mimetype="text/html")
