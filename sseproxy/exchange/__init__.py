"""Gets a request its answer: from the first target that gives one."""

import time
from collections.abc import Generator, Iterator

from sseproxy import local, translate
from sseproxy.errors import ApiError, bad_request
from sseproxy.exchange import headers
from sseproxy.exchange.delivery import MAX_RECORDED_TEXT, Delivery
from sseproxy.exchange.outbound import Outbound, prepare
from sseproxy.exchange.pump import Stopping
from sseproxy.exchange.services import Services
from sseproxy.gate import Gate, Leg
from sseproxy.jsontext import dumps
from sseproxy.record import Attempt
from sseproxy.routing import Target, moves_on
from sseproxy.translate.estimate import estimate
from sseproxy.upstream import Reply
from sseproxy.upstream.google import GoogleTokens

_NO_COUNTER = (404, 405, 501)


def answer(delivery: Delivery, services: Services) -> Iterator[bytes]:
    ask = delivery.ask
    if delivery.server.local_replies and (body := local.reply(ask, delivery.client)):
        delivery.record.local = True
        yield from relayed(delivery, Reply.holding(body), delivery.leg(delivery.client, asked_stream=False))
        return
    targets = services.router.targets(ask.model, ask.fields.get(delivery.client.wire.history_field))
    refusals: list[ApiError] = []
    failure: ApiError | None = None
    for target in targets:
        try:
            outbound = prepare(delivery, target, services)
        except ApiError as refusal:  # a later target may be able to express the request
            refusals.append(refusal)
            continue
        if outbound:
            gate = yield from _attempt(delivery, services, target, outbound, final=target is targets[-1])
            if not (failure := gate.error):
                return
        if not (outbound and failure) or (ask.operation == "count" and _cannot_count(delivery, failure)):
            yield _estimated(delivery)
            return
        if (gate.released and gate.progress) or not moves_on(failure) or isinstance(failure, Stopping):
            break
        services.cooldowns.failed(target.cooling_name, failure.retry_after)
    raise failure or refusals[0]


def relayed(delivery: Delivery, reply: Reply, leg: Leg) -> Iterator[bytes]:
    """The answer from a reply that is already at hand."""
    gate = yield from delivery.carry(reply, leg)
    if gate.error:
        raise gate.error


def _attempt(
    delivery: Delivery, services: Services, target: Target, outbound: Outbound, final: bool
) -> Generator[bytes, None, Gate]:
    attempt = Attempt(provider=target.name, model=target.model, key=target.key_name)
    delivery.record.attempts.append(attempt)
    delivery.record.target, began = attempt.target, time.monotonic()
    google = services.google if target.provider.google_auth else None
    reply = _post(delivery, services, outbound, google, renew=False)
    gate = yield from delivery.carry(reply, outbound.leg, final)
    if google and reply.source.head.status == 401:
        gate = yield from delivery.carry(_post(delivery, services, outbound, google, renew=True), outbound.leg, final)
    if not gate.error:
        services.cooldowns.succeeded(target.cooling_name, time.monotonic() - began)
    elif not isinstance(gate.error, Stopping):
        attempt.ending, attempt.seconds = "failed", time.monotonic() - began
        attempt.status, attempt.error = gate.error.status, gate.error.message[:MAX_RECORDED_TEXT]
    return gate


def _post(
    delivery: Delivery, services: Services, outbound: Outbound, google: GoogleTokens | None, renew: bool
) -> Reply:
    leg, body = outbound.leg, outbound.body
    try:
        if google:
            token = google.token(refused=leg.secrets[0] if renew else None)
            leg.secrets = (token, *leg.secrets)
            outbound.headers = headers.with_key(outbound.headers, "authorization", token)
        else:
            outbound.body = b""  # it may be large, and the stream long
        reply = services.upstream.post(outbound.url, outbound.headers, body)
    except ApiError as error:
        reply = Reply.failing(error)
    if delivery.capture:
        delivery.capture.provider_asked(leg, body, reply.source.head)
    return reply


def _cannot_count(delivery: Delivery, failure: ApiError) -> bool:
    return failure.status in _NO_COUNTER or delivery.provider_status == 200


def _estimated(delivery: Delivery) -> bytes:
    try:
        tokens = estimate(translate.neutral(delivery.ask, delivery.client))
    except RecursionError:
        raise bad_request("body", "is nested too deeply.") from None
    delivery.record.local = True
    delivery.headers["x-sseproxy-estimate"] = "true"
    return delivery.send(dumps({delivery.client.wire.count_field: tokens}))
