"""GET and DELETE of a stored response, and the list of its input items."""

import re
from urllib.parse import quote, urlencode

from werkzeug import Request, Response

from sseproxy.core.errors import CallerError, bad_request
from sseproxy.core.jsontext import Json, dumps
from sseproxy.engine.backends import Backends
from sseproxy.engine.conversation import listed_id
from sseproxy.engine.holder import ask_holder, is_configured
from sseproxy.engine.stage import StoredResponses, why_unknown
from sseproxy.formats.interfaces import VERSION
from sseproxy.formats.responses.history import as_listed, page_of
from sseproxy.storage.responses.store import Account, Kept

ROUTE = re.compile(VERSION + r"/responses/(?P<id>[^/.][^/]*)(?P<items>/input_items)?")
_PASSED_QUERY = ("after", "limit", "order", "include", "include[]")  # never `key`


def respond(
    request: Request, route: re.Match[str], key: str | None, stored: StoredResponses, backends: Backends
) -> Response:
    id, store, deletes = route["id"], stored.store, request.method == "DELETE" and not route["items"]
    if not deletes and request.method not in ("GET", "HEAD"):
        raise CallerError(404, f"There is no route {request.method} {request.path[:200]}.")
    if request.args.get("stream", "").lower() == "true":
        raise bad_request("stream", "is not offered for a stored response. Ask for it as JSON.")
    found = store.response(key, id) if store else None
    if not (store and found) or (isinstance(found, Account) and not is_configured(found, backends)):
        raise CallerError(404, f"Response with id '{id[:200]}' not found. {why_unknown(store)}")
    if isinstance(found, Account):
        body = ask_holder(found, backends, "DELETE" if deletes else "GET", _providers_path(request, route))
    elif deletes:
        body = {"id": id, "object": "response.deleted", "deleted": True}
    else:
        body = _input_items(request, found) if route["items"] else found.response
    if deletes:
        store.delete(key, id, found.response["output"] if isinstance(found, Kept) else ())
    return Response(dumps(body), headers={"cache-control": "no-store"}, content_type="application/json")


def _input_items(request: Request, kept: Kept) -> Json:
    items = [as_listed(item, listed_id(kept.response["id"], place)) for place, item in enumerate(kept.input)]
    query = request.args
    return page_of(items, query.get("order", "desc"), query.get("after"), query.get("limit", "20"))


def _providers_path(request: Request, route: re.Match[str]) -> str:
    query = urlencode([(name, value) for name, value in request.args.items(multi=True) if name in _PASSED_QUERY])
    return f"/responses/{quote(route['id'], safe='')}{route['items'] or ''}{'?' if query else ''}{query}"
