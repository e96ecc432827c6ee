"""The call that one target gets."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from sseproxy.config.schema import Server
from sseproxy.core.errors import bad_request
from sseproxy.core.jsontext import dumps
from sseproxy.exchange import headers
from sseproxy.exchange.backends import Backends
from sseproxy.formats.interfaces import ClientRequest, Destination, Format
from sseproxy.gate.plan import ReplyPlan
from sseproxy.operations.registry import OPERATIONS
from sseproxy.providers.credentials.kinds import Credentials
from sseproxy.routing.router import Target
from sseproxy.upstream.client import HttpClient
from sseproxy.upstream.connections import Lease
from sseproxy.upstream.given import Response


class Outbound(Struct, frozen=True, kw_only=True):
    target: Target
    url: str
    headers: dict[str, str]
    body: bytes
    credentials: Credentials
    plan: ReplyPlan
    dropped: list[str]

    def send(self, http: HttpClient, lease: Lease) -> Response:
        signed = self.credentials.sign(self.url, self.headers, self.body)
        response = http.post(self.url, signed, self.body, lease)
        if response.status_code == 401 and self.credentials.refused(signed):
            response.close()
            response = http.post(self.url, self.credentials.sign(self.url, self.headers, self.body), self.body, lease)
        return response


def prepare(
    asked: ClientRequest, client: Format, target: Target, backends: Backends, client_header: Callable[[str], str | None]
) -> Outbound:
    """Raises a `CallerError` if this target cannot take the request."""
    operation, provider, config = OPERATIONS[asked.operation], target.provider, backends.config
    endpoint = operation.endpoint(asked, client, provider, target.model)
    upstream, stream = endpoint.format, operation.streams(asked, provider)
    if (url := endpoint.url(asked, stream)) is None:
        raise operation.unsupported(upstream)
    issuer = f"{target.name}#{target.key_name}" if upstream.wire.signs_per_key and target.key_name else target.name
    to = Destination(
        model=target.model, quirks=provider, issuer=issuer, operation=asked.operation, first_choice=target.first_choice
    )
    try:
        translation = operation.body(asked, client, upstream, to)
        body = dumps(endpoint.body(translation.body, asked, stream))
    except RecursionError:
        raise bad_request("body", "is nested too deeply.") from None
    details = {"deframer": endpoint.deframer, "editors": translation.editors, "issuer": issuer}
    plan = reply_plan(asked, client, upstream, config.server, asked_stream=stream, **details)
    return Outbound(
        target=target,
        url=url,
        headers=headers.to_provider(endpoint, config.secrets, client_header, plan.same_family),
        body=body,
        credentials=backends.keyring.credentials(target.name, target.key_name, endpoint),
        plan=plan,
        dropped=translation.dropped,
    )


def reply_plan(asked: ClientRequest, client: Format, upstream: Format, server: Server, **details: Any) -> ReplyPlan:
    operation = OPERATIONS[asked.operation]
    return ReplyPlan(
        asked=asked,
        client=client,
        upstream=upstream,
        max_event_bytes=server.max_event_bytes,
        max_folded_bytes=server.max_folded_bytes,
        classifier=operation.classifier,
        converter=operation.converter,
        **details,
    )
