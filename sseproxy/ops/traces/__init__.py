"""Spans for OpenTelemetry. They need the `otel` extra."""
