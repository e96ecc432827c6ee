"""The views that make a `Call` of a request for the engine. A refused request goes there too, for its record."""

from collections.abc import Callable, Mapping
from functools import partial

from msgspec import Raw
from msgspec.structs import replace
from werkzeug import Request, Response

from sseproxy.core.errors import ApiError
from sseproxy.core.jsontext import Fields, dumps
from sseproxy.engine.attribution import Attribution, request_id_of, tags_of, user_of
from sseproxy.engine.call import Call, Caller
from sseproxy.formats.interfaces import ClientRequest, Format, Wire, fields_of
from sseproxy.upstream.bodies import Upload
from sseproxy.web.bodies import read_body, read_form
from sseproxy.web.responses import as_response, watch_client
from sseproxy.web.setup import Visit


def post(client: Format, visit: Visit, refusal: ApiError | None = None) -> Response:
    request, wire = visit.request, client.wire
    upload = Upload() if wire.takes_forms and request.mimetype == "multipart/form-data" else None
    query = request.args if request.query_string else {}
    call = _call(visit, client, ClientRequest(operation=wire.operation(visit.route)), refusal)
    read = partial(_read, wire, visit.route, query, upload)
    receive = partial(_receive, request, visit.route.get("deployment"), upload, read)
    response = as_response(visit.setup.engine.open(replace(call, path=visit.route, receive=receive)))
    if upload:
        response.call_on_close(upload.close)
    return response


def without_body(client: Format, operation: str, visit: Visit, refusal: ApiError | None = None) -> Response:
    query = tuple(visit.request.args.items(multi=True))
    asked = ClientRequest(operation=operation, route=dict(visit.route), query=query)
    return as_response(visit.setup.engine.open(_call(visit, client, asked, refusal)))


def about_answer(operation: str, visit: Visit, refusal: ApiError | None = None) -> Response:
    """The name is taken from the path as it came, since routing merges slashes."""
    asked = ClientRequest(operation=operation, route={"name": visit.request.path.partition("/answers/")[2]})
    return as_response(visit.setup.engine.open(_call(visit, visit.guessed_client(), asked, refusal)))


def refuse_unrouted(visit: Visit, refusal: ApiError) -> Response:
    return as_response(visit.setup.engine.open(_call(visit, visit.guessed_client(), ClientRequest(), refusal)))


def _call(visit: Visit, client: Format, asked: ClientRequest, refusal: ApiError | None) -> Call:
    """All that the request's head says."""
    request, setup, owner = visit.request, visit.setup, visit.owner
    keys = setup.access.valid_keys(request) if owner.name else ()
    caller = Caller(request.environ, keys, setup.resources.drain.stop_at)
    watch_client(caller, request.environ, setup.config.server.send_timeout)
    try:
        tags = tags_of(caller.header) if owner.name or not refusal else {}  # a stranger must not fill the reports
    except ApiError as bad_tags:
        tags, refusal = {}, refusal or bad_tags
    return Call(
        client=client,
        server=setup.config.server,
        caller=caller,
        owner=owner,
        attribution=Attribution(tags=tags, user=owner.user, caller_request_id=request_id_of(caller.header)),
        refusal=refusal,
        secrets=setup.backends.keyring.secrets,
        asked=asked,
    )


def _receive(
    request: Request,
    deployment: str | None,
    upload: Upload | None,
    read: Callable[[Fields], ClientRequest],
    call: Call,
) -> Call:
    if upload:
        text = dumps(read_form(request, call.server, upload, call.hold))
        call.hold(len(text))
    else:
        text = read_body(request, call.server, call.hold)
    if call.capture:
        call.capture.client_asked(text)
    body = fields_of(text, "body")
    if deployment:
        body["model"] = Raw(dumps(deployment))
    asked = read(body)
    attribution = replace(call.attribution, user=call.owner.user or user_of(asked.fields))
    return replace(call, receive=None, body=body, read=read, attribution=attribution).asking(asked)


def _read(
    wire: Wire, route: Mapping[str, str], query: Mapping[str, str], upload: Upload | None, body: Fields
) -> ClientRequest:
    asked = wire.read(route, query, body)
    return replace(asked, upload=upload) if upload else asked
