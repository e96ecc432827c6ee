"""The views that ask no model: health, model lists, a caller's own limits, the metrics and the status pages."""

from collections.abc import Callable

from msgspec.structs import asdict
from werkzeug import Response

from sseproxy.config.keys import Key
from sseproxy.core.errors import ApiError, CallerError
from sseproxy.routing.router import allowed_by
from sseproxy.web.admin import CHALLENGE
from sseproxy.web.responses import error_response, json_response
from sseproxy.web.setup import Visit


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


def _on_first_use(name: str) -> Callable[..., Response]:
    """Returns a view of the status pages. Most workers never show a page, and so never import them or Jinja2."""

    def view(*arguments: object) -> Response:
        from sseproxy.web.status_pages import views

        response: Response = getattr(views, name)(*arguments)
        return response

    return view


PAGES = {
    "/": _on_first_use("show_overview"),
    "/requests": _on_first_use("show_requests"),
    "/requests/<id>": _on_first_use("show_requests"),
    "/spend": _on_first_use("show_spend"),
    "/spend.csv": _on_first_use("download_spend"),
    "/keys": _on_first_use("show_keys"),
    "/keys/<text:name>": _on_first_use("show_key"),
}
FORMS = {"/keys": _on_first_use("add_key"), "/keys/<text:name>": _on_first_use("edit_key")}
refuse_browser = _on_first_use("refuse")
