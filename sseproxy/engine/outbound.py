"""The call that one target gets."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from sseproxy.config import Config
from sseproxy.config.schema import Server
from sseproxy.core.errors import bad_request
from sseproxy.core.events import Editor
from sseproxy.core.jsontext import Json
from sseproxy.engine import headers
from sseproxy.engine.call import Call
from sseproxy.engine.catalog import Catalog
from sseproxy.engine.defaults import with_model_settings
from sseproxy.engine.hints import Lessons
from sseproxy.engine.negotiation import Hints
from sseproxy.formats.interfaces import ClientRequest, Destination, Format
from sseproxy.gate.converters import ReplyPlan
from sseproxy.operations.operation import Batches
from sseproxy.operations.registry import OPERATIONS
from sseproxy.providers.credentials import Credentials, Keyring
from sseproxy.providers.profiles import profile_for
from sseproxy.routing.cooldowns import Cooldowns
from sseproxy.routing.router import Route, Router, Target
from sseproxy.translate.editors import ThinkTags
from sseproxy.upstream.bodies import FormBody, gathered
from sseproxy.upstream.client import HttpClient
from sseproxy.upstream.connections import Lease
from sseproxy.upstream.reader import Response


class Backends:
    """The providers' side of one configuration, which all requests share."""

    def __init__(self, config: Config, cooldowns: Cooldowns) -> None:
        server = config.server
        self.config, self.cooldowns = config, cooldowns
        self.router = Router(config, cooldowns)
        self.lessons = Lessons()
        self.reason_givers: set[tuple[str, str]] = set()  # each provider and model that has said why it stopped
        self.keyring = Keyring(config)
        self.http = HttpClient(
            [provider.base_url for provider in config.providers.values()],
            connect_timeout=server.connect_timeout,
            size=server.max_streams,
            ca_file=config.ca_file,
        )
        self.catalog = Catalog(config, self.router, self.keyring, self.http)

    def route_for(self, call: Call) -> Route:
        history = call.asked.fields.get(call.client.wire.history_field)
        return self.router.route(call.asked.model, history, call.asked.operation, call.operation.may_replace)


class Variation(Struct, frozen=True):
    """What one attempt asks, which after a cut is not what the client asked."""

    asked: ClientRequest
    amend: Callable[[Json], Json] | None = None  # edits the body, in the provider's format
    editor: Callable[[], Editor] | None = None  # with one, the reply is rebuilt as if it were translated
    repair: str | None = None  # after a cut: what the record calls this attempt's taking over


class Outbound(Struct, frozen=True, kw_only=True):
    target: Target
    url: str
    headers: dict[str, str]
    body: bytes
    credentials: Credentials
    plan: ReplyPlan
    dropped: list[str]
    method: str = "POST"
    form: FormBody | None = None  # what is sent in place of `body`, which then shows its text fields
    batches: Batches | None = None  # several calls in place of one; `body` then shows them, one a line

    def send(self, http: HttpClient, lease: Lease) -> Response:
        if self.batches or self.credentials.may_wait:
            lease.will_block()
        if self.batches:
            return gathered(self.batches, partial(self._post, http, lease), lease, self.plan.max_folded_bytes)
        return self._post(http, lease, self.body)

    def _post(self, http: HttpClient, lease: Lease, body: bytes) -> Response:
        post = partial(
            http.post,
            self.url,
            body=self.form or body,
            lease=lease,
            method=self.method,
            connect_timeout=self.target.provider.connect_timeout,
        )
        response = post(signed := self.credentials.sign(self.url, self.headers, self.form or body, self.method))
        if response.status_code == 401 and self.credentials.refused(signed):
            response.close()
            response = post(self.credentials.sign(self.url, self.headers, self.form or body, self.method))
        return response


def prepare(call: Call, variation: Variation, target: Target, backends: Backends, hints: Hints) -> Outbound:
    """Raises a `CallerError` if this target cannot take the request."""
    asked, client, editors = variation.asked, call.client, call.editors
    operation, provider, config = OPERATIONS[asked.operation], target.provider, backends.config
    endpoint = operation.endpoint(asked, client, provider, target.model)
    upstream, stream = endpoint.format, operation.streams(asked, provider)
    sent = headers.to_provider(endpoint, config.secrets, call.caller.header, client.wire.family == upstream.wire.family)
    credentials = backends.keyring.credentials(target.name, target.key_name, endpoint)
    outbound = partial(Outbound, target=target, credentials=credentials)
    if batches := operation.batches(asked, client, endpoint):
        plan = reply_plan(asked, client, upstream, config.server, asked_stream=False, issuer=target.name)
        plan = replace(plan, max_event_bytes=plan.max_folded_bytes)  # the one body is the gateway's own
        body = b"\n".join(batches.bodies)
        return outbound(url=batches.url, headers=sent, body=body, plan=plan, dropped=batches.dropped, batches=batches)
    if (url := endpoint.url(asked, stream)) is None:
        raise operation.unsupported(upstream)
    if not operation.names_model:  # then it has no body
        plan = reply_plan(asked, client, upstream, config.server, asked_stream=stream, issuer=target.name)
        return outbound(url=url, headers=sent, body=b"", plan=plan, dropped=[], method=operation.method)
    issuer = f"{target.name}#{target.key_name}" if upstream.wire.signs_per_key and target.key_name else target.name
    to = Destination(
        model=target.model,
        quirks=provider,
        issuer=issuer,
        operation=asked.operation,
        first_choice=target.first_choice,
        profile=hints.narrowed(profile_for(provider, target.model)),
    )
    try:
        filled = with_model_settings(asked, client, upstream, backends.router.settings(asked.model), to.profile)
        translation = operation.body(filled, client, upstream, to)
        details = {"deframer": endpoint.deframer, "editors": (*translation.editors, *editors), "issuer": issuer}
        plan = reply_plan(asked, client, upstream, config.server, asked_stream=stream, **details)
        sent, fields = endpoint.arrange(sent, translation.body)
        fields = endpoint.body(variation.amend(fields) if variation.amend else fields, asked, stream)
        fields = hints.applied(fields, sent, plan, call.caller.header("anthropic-beta"))
        body = endpoint.encode(fields, asked)
    except RecursionError:
        raise bad_request("body", "is nested too deeply.") from None
    if variation.editor:
        needs_untagging = plan.same_family and provider.think_tags  # a translation has that editor already
        untag = (partial(ThinkTags, issuer),) if needs_untagging else ()
        plan = replace(plan, same_family=False, editors=(*untag, *translation.editors, variation.editor, *editors))
    form = asked.upload.form(fields) if asked.upload else None
    if form:
        sent = sent | {"content-type": form.content_type}
    dropped = translation.dropped + hints.dropped
    return outbound(url=url, headers=sent, body=body, form=form, plan=plan, dropped=dropped)


def reply_plan(asked: ClientRequest, client: Format, upstream: Format, server: Server, **details: Any) -> ReplyPlan:
    operation = OPERATIONS[asked.operation]
    return ReplyPlan(
        asked=asked,
        client=client,
        upstream=upstream,
        same_family=client.wire.family == upstream.wire.family,
        max_event_bytes=server.max_event_bytes,
        max_folded_bytes=server.max_folded_bytes,
        classifier=operation.classifier,
        converter=operation.converter,
        **details,
    )
