"""Turns records into spans with the OpenTelemetry SDK, in its GenAI conventions, and exports them.

Tokens are on the attempts' spans alone, so that no sum counts them twice. No error's text goes into a span, because
providers quote the prompt in theirs.
"""

import logging
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, TracerProvider
from opentelemetry.sdk.trace.sampling import DEFAULT_ON
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from sseproxy.config import Config
from sseproxy.config.schema import Provider
from sseproxy.core.forks import PerProcess
from sseproxy.core.record import Attempt, Record, Tokens
from sseproxy.core.version import __version__
from sseproxy.upstream.client import FixedSession, HttpClient

# The conventions spell these names differently.
OPERATIONS = {"generate": "chat", "complete": "text_completion", "embed": "embeddings", "count": "count_tokens"}
VENDORS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}
PORTS = {"http": 80, "https": 443}
MAX_INTEGER = 2**63 - 1
TIMEOUT = 10.0  # seconds for a batch, with its retries
THREAD_NAME = "sseproxy-traces"
_PATH = "/v1/traces"

# These loggers quote callers' headers and OTEL_ variables, and report each retry. They are silent on our thread only.
_SDK_LOGGERS = ("opentelemetry.trace.span", "opentelemetry.util.re", OTLPSpanExporter.__module__)
for _name in _SDK_LOGGERS:
    logging.getLogger(_name).addFilter(lambda entry: entry.threadName != THREAD_NAME)

log = logging.getLogger("sseproxy")


class Collector:
    """The collector that the configuration names.

    The SDK's exporter would add headers and certificates from OTEL_ variables, so it gets a session that ignores them.
    """

    def __init__(self, endpoint: str, config: Config) -> None:
        server = config.server
        self._config = config
        self._url = endpoint.rstrip("/").removesuffix(_PATH) + _PATH
        headers = {name: config.secrets[variable] for name, variable in server.otlp_headers_env.items()}
        headers["content-type"] = "application/x-protobuf"
        client = HttpClient([self._url], connect_timeout=TIMEOUT, size=1, ca_file=config.ca_file)
        self._session = FixedSession(client, self._url, headers)
        self._tracer = PerProcess(self._new_tracer)
        self._exporter = PerProcess(self._new_exporter)
        self._is_failing = False

    def send(self, requests: list[tuple[Record, dict[str, str]]]) -> None:
        """Takes each request's record and trace headers."""
        spans: list[Span] = []
        for record, headers in requests:
            caller = TraceContextTextMapPropagator().extract(headers)
            spans += _spans(self._tracer.get(), record, caller, self._config.providers)
        if sampled := [span for span in spans if isinstance(span, ReadableSpan)]:
            self._exporter.get().export(sampled)
            self._report(self._session.last_status)

    def _new_tracer(self) -> Tracer:
        service = {"service.name": self._config.server.otlp_service_name, "service.version": __version__}
        limits = SpanLimits(max_span_attributes=SpanLimits.UNSET, max_span_attribute_length=SpanLimits.UNSET)
        provider = TracerProvider(DEFAULT_ON, Resource(service), shutdown_on_exit=False, span_limits=limits)
        return provider.get_tracer("sseproxy", __version__)

    def _new_exporter(self) -> OTLPSpanExporter:
        return OTLPSpanExporter(
            self._url, timeout=TIMEOUT, compression=Compression.NoCompression, session=self._session
        )

    def _report(self, status: int | None) -> None:
        """Logs the start and the end of an outage."""
        is_failing = status is None or status >= 300
        host = urlsplit(self._url).netloc
        if is_failing and not self._is_failing:
            log.error("Spans are being dropped: %s %s", host, f"answers {status}" if status else "does not answer")
        elif self._is_failing and not is_failing:
            log.warning("Spans reach %s again", host)
        self._is_failing = is_failing


def _spans(tracer: Tracer, record: Record, caller: Context, providers: Mapping[str, Provider]) -> Iterator[Span]:
    operation = OPERATIONS.get(record.operation, record.operation)

    def span_of(work: Record | Attempt, kind: SpanKind, parent: Context, began: float, facts: dict[str, Any]) -> Span:
        facts |= {
            "gen_ai.operation.name": operation,
            "gen_ai.request.model": work.model,
            "sseproxy.ending": work.ending,
        }
        name = _encodable(f"{operation} {work.model or ''}".strip())
        attributes = {_encodable(key): _encodable(value) for key, value in facts.items() if value is not None}
        span = tracer.start_span(name, parent, kind, attributes, start_time=int(began * 1e9))
        if work.ending == "failed":
            is_http_error = work.status and work.status >= 400
            span.set_attribute("error.type", str(work.status) if is_http_error else "broken_answer")
            span.set_status(StatusCode.ERROR)
        span.end(int((began + work.seconds) * 1e9))
        return span

    request = span_of(record, SpanKind.SERVER, caller, record.started_at, _of_request(record))
    yield request
    for attempt in record.attempts:
        facts = _of_attempt(attempt, providers.get(attempt.provider))
        if attempt.tokens and record.operation != "count":
            facts |= _usage(attempt.tokens)
        began = record.started_at + attempt.after_seconds
        yield span_of(attempt, SpanKind.CLIENT, set_span_in_context(request, caller), began, facts)


def _of_request(record: Record) -> dict[str, Any]:
    return {
        "gen_ai.request.stream": record.stream,
        "gen_ai.response.time_to_first_chunk": record.first_output_seconds,
        "http.response.status_code": record.status,
        "user.id": record.user,
        "sseproxy.request.id": record.id,
        "sseproxy.caller_request.id": record.caller_request_id,
        "sseproxy.key": record.key,
        "sseproxy.format": record.client_format,
        "sseproxy.target": record.target,
        "sseproxy.repairs": record.repairs or None,
        "sseproxy.usd": record.usd,
        **{f"sseproxy.tag.{name}": value for name, value in record.tags.items()},
    }


def _of_attempt(attempt: Attempt, provider: Provider | None) -> dict[str, Any]:
    """`provider` is None if a reload has removed it."""
    address = urlsplit(provider.base_url if provider else "")
    vendor = attempt.provider
    if provider and provider.preset:
        vendor = provider.preset.partition("-")[0]  # a vendor's further presets are named like bedrock-mantle
    return {
        "gen_ai.provider.name": VENDORS.get(vendor, vendor),
        "gen_ai.response.time_to_first_chunk": attempt.first_output_seconds,
        "server.address": address.hostname,
        "server.port": address.port or PORTS.get(address.scheme),
        "sseproxy.provider": attempt.provider,
        "sseproxy.provider_request.id": attempt.request_id,
        "sseproxy.resumed": attempt.resumed or None,
        "sseproxy.usd": attempt.usd,
    }


def _usage(tokens: Tokens) -> dict[str, Any]:
    return {
        "gen_ai.usage.input_tokens": tokens.input,
        "gen_ai.usage.output_tokens": tokens.output,
        "gen_ai.usage.cache_read.input_tokens": tokens.cached or None,
        "gen_ai.usage.cache_write.input_tokens": tokens.cache_write or None,
        "gen_ai.usage.reasoning.output_tokens": tokens.reasoning or None,
    }


def _encodable(value: Any) -> Any:
    """Protocol buffers refuse a lone surrogate, which a caller can send, and a huge count, which a provider can."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if type(value) is int:
        return min(max(value, 0), MAX_INTEGER)
    return value
