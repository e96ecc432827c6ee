"""Two ways to run a provider's bytes to a client, without a socket. Each returns a `Run`."""

import re
from dataclasses import dataclass

import responses
from werkzeug.test import Client

import sseproxy
from sseproxy.config.schema import Server
from sseproxy.core.errors import ApiError
from sseproxy.engine.outbound import reply_plan
from sseproxy.formats.interfaces import ClientRequest
from sseproxy.formats.registry import FORMATS
from sseproxy.gate.gate import Gate
from sseproxy.gate.stream import ClientStream
from sseproxy.upstream.lines import pieces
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


def new_gate(provider, client=None, *, stream=True, limit=1 << 25, folded=1 << 27, **fields):
    asked, client = ClientRequest(id="x", model="m", stream=stream, **fields), FORMATS[client or provider]
    server = Server(max_event_bytes=limit, max_folded_bytes=folded)
    return Gate(reply_plan(asked, client, FORMATS[provider], server, asked_stream=stream), ClientStream(client, asked))


def writes(gate, reads):
    """What the client gets for each piece of these reads, and then for the close."""
    try:
        for piece in pieces(iter(reads), gate.plan.max_event_bytes):
            gate.feed(piece)
            yield gate.stream.take()
    except ApiError as fault:
        gate.close(fault)
    gate.close()
    yield gate.stream.take()


def gate_alone(provider, reads, client=None, *, stream=True, **options):
    gate, client = new_gate(provider, client, stream=stream, **options), client or provider
    body = b"".join(writes(gate, reads))
    if gate.error and not gate.stream.begun:
        return Run(client, gate.error.status, JSON, gate.plan.client.wire.error_json(gate.error), gate.repairs)
    if gate.error:
        body += b"".join(gate.stream.fail(gate.error))
    return Run(client, 200, SSE if stream and not gate.plan.asked.array else JSON, body, gate.repairs)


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
