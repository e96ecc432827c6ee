"""Queues finished requests for tracing. A background thread makes their spans and sends them to the collector."""

import re
import time
from collections.abc import Callable

from sseproxy.config import Config
from sseproxy.core.errors import ConfigError, needs_extra
from sseproxy.core.record import Record
from sseproxy.monitoring.spool import EXIT_WAIT, Spool

MAX_WAITING = 10_000  # requests
PAUSE = 0.5  # seconds between batches
MAX_HEADER = 512  # characters; a longer trace header is ignored
_TRACE_HEADERS = ("traceparent", "tracestate")
_ADDRESS = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[\w./~%-]*)?", re.ASCII)

_Traced = tuple[Record, dict[str, str]]  # a request and its trace headers


class Tracer:
    """For a configuration that has an `otlp_endpoint`.

    A spool stands in for the SDK's batch processor, which keeps a thread for ever and can hold up an exit for 30 s.
    """

    def __init__(self, config: Config) -> None:
        assert config.server.otlp_endpoint
        self._spool = _spool_to(config.server.otlp_endpoint, config)

    def add(self, record: Record, header: Callable[[str], str | None]) -> None:
        """`header` looks up the request's headers, which may name the caller's trace."""
        headers = {name: value for name in _TRACE_HEADERS if (value := header(name)) and len(value) <= MAX_HEADER}
        self._spool.put((record, headers))

    def close(self) -> None:
        self._spool.drain(time.monotonic() + EXIT_WAIT)


def _spool_to(endpoint: str, config: Config) -> Spool[_Traced]:
    if not _ADDRESS.fullmatch(endpoint):  # the error does not repeat it, since it may hold a password
        raise ConfigError("server.otlp_endpoint: write http(s)://host[:port][/path], as in http://collector:4318")
    try:
        from sseproxy.monitoring.spans import THREAD_NAME, Collector
    except ImportError:
        raise ConfigError(f"server.otlp_endpoint: this {needs_extra('otel')}") from None
    return Spool(Collector(endpoint, config).send, limit=MAX_WAITING, pause=PAUSE, thread_name=THREAD_NAME)
