"""Two ways to run a provider's bytes to a client, without a socket. Each returns a `Run`."""

import re
from dataclasses import dataclass

import responses
from werkzeug.test import Client

import sseproxy
from sseproxy.formats import FORMATS
from sseproxy.formats.base import Ask
from sseproxy.gate import Gate, Leg
from sseproxy.upstream import Reply
from tests.support import reader
from tests.support.questions import question, route

SSE, JSON = "text/event-stream", "application/json"
ANY_URL = re.compile("http://provider.test/.*")


@dataclass
class Run:
    client: str
    status: int
    content_type: str
    body: bytes
    repairs: list[str]

    def read(self):
        return reader.read(self.client, self.body, self.content_type)


def new_gate(provider, client=None, *, stream=True, limit=1 << 25, **ask):
    leg = Leg(
        ask=Ask(id="x", model="m", stream=stream, **ask),
        client=FORMATS[client or provider],
        upstream=FORMATS[provider],
        asked_stream=stream,
        max_event_bytes=limit,
        max_folded_bytes=1 << 27,
    )
    return Gate(leg, Reply.holding().split)


def gate_alone(provider, reads, client=None, *, stream=True, **options):
    gate, client = new_gate(provider, client, stream=stream, **options), client or provider
    body = b"".join(map(gate.feed, reads)) + gate.close()
    if gate.error and not gate.released:
        return Run(client, gate.error.status, JSON, gate.leg.client.wire.error_json(gate.error), gate.leg.repairs)
    if gate.error:
        body += b"".join(gate.error_ending(gate.error))
    return Run(client, 200, SSE if stream and not gate.leg.ask.array else JSON, body, gate.leg.repairs)


def whole_app(provider, reads, client=None, *, stream=True):
    client, records = client or provider, []
    fields = {"stream_options": {"include_usage": True}} if stream and client == "openai" else {}
    with responses.RequestsMock() as upstream:
        upstream.post(ANY_URL, b"".join(reads), content_type=SSE)
        app = Client(gateway(provider, on_complete=records.append))
        response = app.post(route(client, stream=stream), json=question(client, stream=stream, **fields), buffered=True)
    [record] = records
    return Run(client, response.status_code, response.content_type, response.data, record.repairs)


def gateway(provider, *, on_complete=None, **tables):
    providers = {"p": {"format": provider, "base_url": "http://provider.test"}}
    return sseproxy.Gateway(sseproxy.Config.from_dict({"providers": providers, **tables}), on_complete=on_complete)
