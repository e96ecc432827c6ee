"""Spans, as an OTLP receiver on loopback gets them."""

import sys
import threading
from http.server import BaseHTTPRequestHandler

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from sseproxy import Config, ConfigError, Gateway
from sseproxy.core.record import Attempt, Tokens
from sseproxy.monitoring import spans, traces
from sseproxy.monitoring.traces import Tracer
from tests.ops.samples import record
from tests.support import answers
from tests.support.client import ask
from tests.support.environment import made_up_key, wait_for
from tests.support.provider import LoopbackServer, refusal
from tests.support.serve import run_python

TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
PROMPT = "a prompt that must stay private"


class Receiver(LoopbackServer):
    def __init__(self):
        super().__init__(_Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.calls, self.spans, self.statuses = [], [], []
        self.open = threading.Event()
        self.open.set()

    def wait_for(self, count):
        wait_for(lambda: len(self.spans) >= count, f"{count} spans")
        return self.spans


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.calls.append((self.path, self.headers, body))
        self.server.open.wait()
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status == 200:
            [resource] = ExportTraceServiceRequest.FromString(body).resource_spans
            self.server.resource = attributes(resource.resource)
            self.server.spans += resource.scope_spans[0].spans
        self.send_response(status)
        self.send_header("retry-after", "0")
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def attributes(owner):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes}


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setattr(traces, "PAUSE", 0.01)
    with Receiver() as receiver:
        yield receiver
        receiver.open.set()


def traced(receiver, headers, *records, provider=None):
    providers = {"p": provider or {"preset": "ollama"}}
    tracer = Tracer(Config.from_dict({"server": {"otlp_endpoint": receiver.url}, "providers": providers}))
    for each in records or [record()]:
        tracer.add(each, headers.get)
    return receiver.wait_for(1)


def test_a_request_and_its_attempts_join_the_callers_trace(provider, receiver, serve):
    provider.script("first", refusal("openai", 503, f"Could not answer {PROMPT}"))
    gateway = serve(
        {
            "server": {"otlp_endpoint": receiver.url, "otlp_headers_env": {"x-token": "TOKEN"}, "workers": 2},
            "providers": {"a": provider.table("openai", api_key_env="KEY"), "bedrock": provider.table("anthropic")},
            "models": {"m": ["a/first", "bedrock/second"]},
            "prices": {"*": {"input": 1e6, "output": 0}},
        },
        env={"TOKEN": "for-the-collector", "OTEL_EXPORTER_OTLP_HEADERS": "x-other=1", "OTEL_SERVICE_NAME": "other"},
    )
    headers = {"traceparent": f"00-{TRACE}-{SPAN}-01", "tracestate": "v=1", "x-sseproxy-tags": "project=atlas"}
    messages = [{"role": "user", "content": PROMPT}]
    response = ask(gateway.url, "openai", stream=True, headers=headers, messages=messages, user="u-17")
    assert response.body.endswith(b"[DONE]\n\n")
    assert gateway.stop() == 0  # which sends what is waiting
    request, failed, answered = receiver.spans
    assert [each.name for each in receiver.spans] == ["chat m", "chat first", "chat second"]
    assert [each.kind for each in receiver.spans] == [Span.SPAN_KIND_SERVER, *[Span.SPAN_KIND_CLIENT] * 2]
    assert {(each.trace_id.hex(), each.trace_state) for each in receiver.spans} == {(TRACE, "v=1")}
    assert request.parent_span_id.hex() == SPAN and failed.parent_span_id == answered.parent_span_id == request.span_id
    assert request.start_time_unix_nano < failed.start_time_unix_nano < failed.end_time_unix_nano
    assert failed.end_time_unix_nano < answered.start_time_unix_nano < request.end_time_unix_nano
    assert [each.status.code == Status.STATUS_CODE_ERROR for each in receiver.spans] == [False, True, False]
    assert attributes(failed)["error.type"] == "503"
    used = attributes(answered)
    assert (used["gen_ai.provider.name"], used["server.address"]) == ("aws.bedrock", "127.0.0.1")
    assert used["gen_ai.usage.input_tokens"] > 0 and used["gen_ai.usage.output_tokens"] > 0
    assert attributes(request).items() >= {
        ("sseproxy.request.id", response.headers["x-sseproxy-request-id"]),
        ("sseproxy.tag.project", "atlas"),
        ("user.id", "u-17"),
        ("sseproxy.usd", used["gen_ai.usage.input_tokens"]),
    }
    [(path, sent, body)] = receiver.calls
    assert (path, sent["content-type"]) == ("/v1/traces", "application/x-protobuf")
    assert (sent["x-token"], sent["x-other"]) == ("for-the-collector", None)
    assert receiver.resource["service.name"] == "sseproxy"
    assert not [text for text in (PROMPT, answers.TEXT.text[:8], made_up_key("KEY")) if text.encode() in body]


def test_the_environment_alone_sends_nothing(single, receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    gateway = single()
    assert ask(gateway.url, "openai").read().text
    gateway.record()
    gateway.app.close()
    assert not receiver.calls


def test_an_unsampled_request_has_no_span_and_one_without_a_parent_starts_a_trace(single, receiver):
    gateway = single(otlp_endpoint=receiver.url + "/otel/v1/traces/")
    ask(gateway.url, "openai", "unsampled", headers={"traceparent": f"00-{TRACE}-{SPAN}-00"}).read()
    gateway.record()
    ask(gateway.url, "openai", "sampled").read()
    request, attempt = receiver.wait_for(2)
    assert (request.name, request.parent_span_id, len(request.trace_id)) == ("chat sampled", b"", 16)
    assert attempt.trace_id == request.trace_id and receiver.calls[0][0] == "/otel/v1/traces"


@pytest.mark.parametrize(
    "given",
    [
        "",
        f"ff-{TRACE}-{SPAN}-01",
        f"00-{'0' * 32}-{SPAN}-01",
        f"00-{TRACE}-{'0' * 16}-01",
        f"00-{TRACE.upper()}-{SPAN}-01",
        f"00-{TRACE}-{SPAN}-01-more",
        f"00-{TRACE}-{SPAN}-1",
    ],
)
def test_a_traceparent_that_is_not_valid_is_ignored(receiver, given):
    request = traced(receiver, {"traceparent": given, "tracestate": "v=1"})[0]
    assert (request.parent_span_id, request.trace_state) == (b"", "") and request.trace_id.hex() != TRACE


def test_a_later_version_may_have_more_fields(receiver):
    assert traced(receiver, {"traceparent": f"01-{TRACE}-{SPAN}-03-more"})[0].parent_span_id.hex() == SPAN


def test_otel_variables_change_nothing_and_the_log_quotes_neither_them_nor_the_caller(receiver, monkeypatch, caplog):
    with Receiver() as other:
        variables = {
            "EXPORTER_OTLP_TRACES_ENDPOINT": other.url,
            "EXPORTER_OTLP_TRACES_HEADERS": "authorization=private,private and malformed",
            "EXPORTER_OTLP_CLIENT_CERTIFICATE": "missing.pem",
            "EXPORTER_OTLP_COMPRESSION": "gzip",
            "RESOURCE_ATTRIBUTES": "token=private",
            "TRACES_SAMPLER": "always_off",
            "ATTRIBUTE_COUNT_LIMIT": "1",
        }
        for name, value in variables.items():
            monkeypatch.setenv(f"OTEL_{name}", value)
        request = traced(receiver, {"traceparent": f"00-{TRACE}-{SPAN}-01", "tracestate": "private text"})[0]
    [(_, headers, body)] = receiver.calls
    assert not other.calls and not request.dropped_attributes_count
    assert "private" not in f"{headers}{body}{caplog.text}"
    assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


@pytest.mark.parametrize(("preset", "vendor"), [("openai-responses", "openai"), ("bedrock-mantle", "aws.bedrock")])
def test_every_preset_of_a_vendor_gets_its_name(receiver, monkeypatch, preset, vendor):
    monkeypatch.setenv("KEY", made_up_key("KEY"))
    provider = {"preset": preset, "base_url": receiver.url, "api_key_env": "KEY"}
    _, attempt = traced(receiver, {}, record(attempts=[Attempt(provider="p", model="m")]), provider=provider)
    assert attributes(attempt)["gen_ai.provider.name"] == vendor


def test_what_protocol_buffers_cannot_hold_costs_no_span(receiver):
    attempt = Attempt(provider="p", model="m", ending="clean", tokens=Tokens(input=2**70, output=1))
    request, answered = traced(receiver, {}, record("\ud83d", attempts=[attempt], tokens=attempt.tokens))
    assert request.name == "chat ?" and attributes(answered)["gen_ai.usage.input_tokens"] == 2**63 - 1


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
def test_a_tracer_starts_nothing_and_after_a_fork_each_process_sends_its_own_spans(receiver, tmp_path):
    program = """if True:
        import os, sys, threading
        from sseproxy import Config
        from sseproxy.monitoring.traces import Tracer
        from tests.ops.samples import record

        tracer = Tracer(Config.from_dict({"server": {"otlp_endpoint": sys.argv[1]}, "providers": {"ollama": {}}}))
        print(threading.active_count(), flush=True)
        tracer.add(record("sent"), {}.get)
        tracer.close()
        tracer.add(record("queued"), {}.get)
        child = os.fork()
        tracer.add(record("parent" if child else "child"), {}.get)
        if child:
            os.wait()
    """
    assert run_python("-c", program, receiver.url, folder=tmp_path).stdout == "1\n"
    requests = [each for each in receiver.spans if each.kind == Span.SPAN_KIND_SERVER]
    assert sorted(each.name for each in requests) == ["chat child", "chat parent", "chat queued", "chat sent"]
    assert len({each.trace_id for each in requests}) == 4


def test_a_collector_that_hangs_or_fails_holds_up_no_request(single, receiver, caplog):
    gateway = single(otlp_endpoint=receiver.url)
    receiver.open.clear()
    receiver.statuses = [503] * 7  # the exporter tries a batch six times
    ask(gateway.url, "openai", "lost").read()
    wait_for(lambda: receiver.calls)
    assert all(ask(gateway.url, "openai").read().text for _ in range(5))
    receiver.open.set()
    assert {each.name for each in receiver.wait_for(10)} == {"chat m"}
    wait_for(lambda: "again" in caplog.text)
    assert caplog.text.count("Spans are being dropped") == 1


def test_a_silent_collector_is_given_up_on(single, receiver, monkeypatch, caplog):
    monkeypatch.setattr(spans, "TIMEOUT", 0.05)
    receiver.open.clear()
    ask(single(otlp_endpoint=receiver.url).url, "openai").read()
    wait_for(lambda: "does not answer" in caplog.text)


@pytest.mark.parametrize(
    ("endpoint", "advice"),
    [
        ("collector:4317", "write http"),
        ("http://me:secret@127.0.0.1", "write http"),
        ("http://127.0.0.1:4318", r"pip install '\.\[otel\]'"),
    ],
)
def test_what_cannot_work_stops_the_start(monkeypatch, endpoint, advice):
    monkeypatch.setitem(sys.modules, "sseproxy.monitoring.spans", None)
    with pytest.raises(ConfigError, match=advice) as raised:
        Gateway(Config.from_dict({"server": {"otlp_endpoint": endpoint}, "providers": {"ollama": {}}}))
    assert "secret" not in str(raised.value)
