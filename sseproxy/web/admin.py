"""The admin API, which does in JSON what the commands do, and the rules on who may change keys and teams."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from typing import Any
from urllib.parse import quote, urlencode

import msgspec
from msgspec.structs import asdict, replace
from werkzeug import Request, Response
from werkzeug.formparser import FormDataParser

from sseproxy.accounting import reports
from sseproxy.config.keys import Key
from sseproxy.config.schema import Team
from sseproxy.core.errors import CallerError, GatewayError
from sseproxy.storage.keys.manager import KeyManager
from sseproxy.storage.ledger.interface import Ledger
from sseproxy.storage.ledger.store import find, story_of
from sseproxy.storage.location import StoreError
from sseproxy.web.access import is_same_origin
from sseproxy.web.bodies import read_body
from sseproxy.web.queries import RequestQuery, catch_up, days_in, groups_in
from sseproxy.web.setup import Visit

MAX_BODY = 1 << 16
CHALLENGE = 'Basic realm="sseproxy: any name, and an admin key as the password"'

View = Callable[[Visit], Response]


@contextmanager
def managing(visit: Visit) -> Iterator[KeyManager]:
    directory = visit.setup.access.keys
    try:
        yield KeyManager(visit.setup.config, directory.location, str(visit.owner.name))
    except StoreError as error:
        raise GatewayError(503, f"The key store cannot be used: {error}", retry_after=1) from None
    if _is_change(visit.request):
        directory.refresh()


@contextmanager
def reading_ledger(visit: Visit) -> Iterator[Ledger]:
    recorder = visit.setup.resources.recorder
    catch_up(recorder)
    try:
        with recorder.ledger.reader() as ledger:
            yield ledger
    except StoreError as error:
        raise GatewayError(503, f"The ledger cannot be read: {error}", retry_after=1) from None


def own_form(visit: Visit) -> dict[str, str]:
    """The fields of a form that one of the gateway's own pages sent."""
    _check_is_named(visit)
    request = visit.request
    if not is_same_origin(request):
        raise CallerError(403, "Only the gateway's own page may send this form. A script can use /admin.")
    body = _body(visit)
    _, fields, _ = FormDataParser().parse(BytesIO(body), request.mimetype, len(body), request.mimetype_params)
    return fields.to_dict()


def _guarded(view: View, visit: Visit) -> Response:
    _check_is_named(visit)
    if _is_change(visit.request) and _may_be_forged(visit):
        raise CallerError(403, "A change needs `Authorization: Bearer KEY`. A browser's saved login is not enough.")
    response = view(visit)
    response.headers["cache-control"] = "no-store"
    return response


def _check_is_named(visit: Visit) -> None:
    """A gateway with no keys lets a caller see its pages, but that caller must not be able to lock others out."""
    if visit.owner.name is None:
        raise CallerError(403, "This needs an admin key or User. `sseproxy keys add NAME --admin` makes a key.")


def _is_change(request: Request) -> bool:
    return request.method not in ("GET", "HEAD")


def _may_be_forged(visit: Visit) -> bool:
    """Says whether another site could have sent this, with the cookie or the saved login that a browser adds."""
    headers = visit.request.headers
    scheme = headers.get("authorization", "").partition(" ")[0].lower()
    if not visit.owner.user:
        return scheme not in ("", "bearer") and not visit.setup.access.valid_keys(visit.request)
    # `identify` may have read anything. A browser sends `Origin` with every change.
    if "origin" in headers:
        return scheme != "bearer" or not is_same_origin(visit.request)
    return scheme != "bearer" and (bool(scheme) or "cookie" in headers)


def _list_keys(visit: Visit) -> Response:
    with managing(visit) as manager:
        return _json(_described_keys(visit, list(manager.keys().values())))


def _get_key(visit: Visit) -> Response:
    with managing(visit) as manager:
        return _key_response(visit, manager.key(visit.route["name"]))


def _add_key(visit: Visit) -> Response:
    settings = _json_body(visit)
    with managing(visit) as manager:
        key, secret = manager.add_key(settings.pop("name", ""), settings)
    return _key_response(visit, key, 201, key=secret, warnings=list(manager.warnings(key)))


def _change_key(visit: Visit) -> Response:
    with managing(visit) as manager:
        key = manager.change_key(visit.route["name"], _json_body(visit))
    return _key_response(visit, key, warnings=list(manager.warnings(key)))


def _rotate_key(visit: Visit) -> Response:
    body = _json_body(visit)
    if body.keys() - {"overlap"}:
        raise CallerError(400, "A rotation takes only `overlap`, in seconds.")
    with managing(visit) as manager:
        key, secret = manager.rotate_key(visit.route["name"], **body)
    return _key_response(visit, key, key=secret)


def _revoke_key(visit: Visit) -> Response:
    with managing(visit) as manager:
        return _key_response(visit, manager.revoke_key(visit.route["name"]))


def _key_response(visit: Visit, subject: Key, status: int = 200, **more: object) -> Response:
    return _json(_described_keys(visit, [subject])[0] | more, status)


def _described_keys(visit: Visit, keys: list[Key]) -> list[dict[str, Any]]:
    use = visit.setup.resources.recorder.use_of([key.name for key in keys])
    return [
        key.described()
        | {"overlap_ends": key.overlap_ends, "last_change": key.last_change, "used": use[key.name]._asdict()}
        for key in keys
    ]


def _list_teams(visit: Visit) -> Response:
    with managing(visit) as manager:
        return _json(_described_teams(visit, manager.teams()))


def _get_team(visit: Visit) -> Response:
    name = visit.route["name"]
    with managing(visit) as manager:
        return _json(_described_teams(visit, {name: manager.team(name)})[0])


def _put_team(visit: Visit) -> Response:
    name = visit.route["name"]
    with managing(visit) as manager:
        return _json(_described_teams(visit, {name: manager.set_team(name, _json_body(visit))})[0])


def _delete_team(visit: Visit) -> Response:
    with managing(visit) as manager:
        manager.delete_team(visit.route["name"])
    return _json({"name": visit.route["name"], "deleted": True})


def _described_teams(visit: Visit, teams: dict[str, Team]) -> list[dict[str, Any]]:
    use = visit.setup.resources.recorder.use_of_teams(list(teams))
    return [{"name": name, **asdict(team), "used": use[name]._asdict()} for name, team in teams.items()]


def _usage(visit: Visit) -> Response:
    query = visit.request.args
    by, (first, last) = groups_in(query.getlist("by") or ["day"]), days_in(query)
    with reading_ledger(visit) as ledger:
        groups = reports.grouped(ledger, by, first.isoformat(), last.isoformat())
    return Response(reports.usage_as_json(by, groups), content_type="application/json")


def _list_requests(visit: Visit) -> Response:
    request = visit.request
    query = RequestQuery.of(request.args)
    if query.only_open:
        running = query.matching(visit.setup.resources.recorder.open_requests())
        return _json([asdict(each) | {"open": True} for each in running])
    with reading_ledger(visit) as ledger:
        rows, older = query.page(ledger)
    response = _json([reports.request_fields(row) | {"open": False} for row in rows])
    if older:
        further = urlencode(query.parameters | {"before": older})
        response.headers["link"] = f'<{quote(request.root_path)}/admin/requests?{further}>; rel="next"'
    return response


def _get_request(visit: Visit) -> Response:
    """The open ones are read first, so that a request which ends meanwhile is found either way."""
    sought = visit.route["id"]
    running = [each for each in visit.setup.resources.recorder.open_requests() if each.id == sought]
    with reading_ledger(visit) as ledger:
        rows = find(ledger, sought, 1)
        if rows and (rows[0].id == sought or not running):
            return _json(reports.request_entry(rows[0], story_of(ledger, rows[0])) | {"open": False})
    if not running:
        raise CallerError(404, "No request has this id.")
    return _json(asdict(running[0]) | {"open": True})


def _body(visit: Visit) -> bytes:
    server = replace(visit.setup.config.server, max_request_bytes=MAX_BODY)
    return read_body(visit.request, server, hold=lambda size: None)


def _json_body(visit: Visit) -> dict[str, Any]:
    try:
        return msgspec.json.decode(_body(visit) or b"{}", type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise CallerError(400, f"The body must be a JSON object: {error}") from None


def _json(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, content_type="application/json")


_VIEWS: dict[tuple[str, str], View] = {
    ("GET", "/keys"): _list_keys,
    ("POST", "/keys"): _add_key,
    ("GET", "/keys/<text:name>"): _get_key,
    ("PATCH", "/keys/<text:name>"): _change_key,
    ("DELETE", "/keys/<text:name>"): _revoke_key,
    ("POST", "/keys/<text:name>/rotate"): _rotate_key,
    ("GET", "/teams"): _list_teams,
    ("GET", "/teams/<text:name>"): _get_team,
    ("PUT", "/teams/<text:name>"): _put_team,
    ("DELETE", "/teams/<text:name>"): _delete_team,
    ("GET", "/usage"): _usage,
    ("GET", "/requests"): _list_requests,
    ("GET", "/requests/<text:id>"): _get_request,
}
API = {(method, f"/admin{path}"): partial(_guarded, view) for (method, path), view in _VIEWS.items()}
