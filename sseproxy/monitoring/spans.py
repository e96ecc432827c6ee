"""A record as spans, in OpenTelemetry's GenAI conventions.

Tokens are on the attempts' spans alone, so that no sum counts them twice. No error's text goes into a span, because
providers quote the prompt in theirs.
"""

import os
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, InstrumentationScope, KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span, Status

from sseproxy.config import Config
from sseproxy.config.schema import Provider
from sseproxy.core.record import Attempt, Record, Tokens
from sseproxy.core.version import __version__
from sseproxy.monitoring.parent import Parent

# Ours that the conventions spell differently.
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


def encode(requests: list[tuple[Record, Parent]], config: Config) -> bytes:
    spans = [span for record, parent in requests for span in _spans(record, parent, config.providers)]
    service = {"service.name": config.server.otlp_service_name, "service.version": __version__}
    scoped = ScopeSpans(scope=InstrumentationScope(name="sseproxy", version=__version__), spans=spans)
    resource = ResourceSpans(resource=Resource(attributes=_attributes(service)), scope_spans=[scoped])
    return bytes(ExportTraceServiceRequest(resource_spans=[resource]).SerializeToString())


def _spans(record: Record, parent: Parent, providers: Mapping[str, Provider]) -> Iterator[Span]:
    operation = OPERATIONS.get(record.operation, record.operation)
    trace_id = parent.trace_id or os.urandom(16)

    def span(of: Record | Attempt, began: float, facts: dict[str, Any], **fields: Any) -> Span:
        failed = of.ending == "failed"
        facts |= {
            "gen_ai.operation.name": operation,
            "gen_ai.request.model": of.model,
            "sseproxy.ending": of.ending,
            "error.type": (str(of.status) if of.status and of.status >= 400 else "broken_answer") if failed else None,
        }
        return Span(
            trace_id=trace_id,
            span_id=os.urandom(8),
            trace_state=parent.state,
            name=_text(f"{operation} {of.model or ''}".strip()),
            start_time_unix_nano=int(began * 1e9),
            end_time_unix_nano=int((began + of.seconds) * 1e9),
            attributes=_attributes(facts),
            status=Status(code=Status.STATUS_CODE_ERROR) if failed else None,
            **fields,
        )

    facts = _of_request(record)
    request = span(record, record.started_at, facts, kind=Span.SPAN_KIND_SERVER, parent_span_id=parent.span_id)
    yield request
    for attempt in record.attempts:
        facts = _of_attempt(attempt, providers.get(attempt.provider))
        if attempt.tokens and record.operation != "count":
            facts |= _usage(attempt.tokens)
        began = record.started_at + attempt.after_seconds
        yield span(attempt, began, facts, kind=Span.SPAN_KIND_CLIENT, parent_span_id=request.span_id)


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
    """A reload may have removed the provider."""
    address, vendor = (
        urlsplit(provider.base_url if provider else ""),
        (provider and provider.preset) or attempt.provider,
    )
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


def _attributes(facts: Mapping[str, Any]) -> list[KeyValue]:
    return [KeyValue(key=_text(name), value=_value(value)) for name, value in facts.items() if value is not None]


def _value(value: bool | float | str | list[str]) -> AnyValue:
    match value:
        case bool():
            return AnyValue(bool_value=value)
        case int():
            return AnyValue(int_value=min(max(value, 0), MAX_INTEGER))  # a provider can report any number
        case float():
            return AnyValue(double_value=value)
        case str():
            return AnyValue(string_value=_text(value))
        case _:
            return AnyValue(array_value=ArrayValue(values=map(_value, value)))


def _text(text: str) -> str:
    """Protocol buffers refuse a lone surrogate, which a caller's JSON can hold."""
    return text.encode(errors="replace").decode()
