"""Sends each request's spans to a collector, as OTLP over HTTP.

OpenTelemetry's own exporter is not used: it adds headers and settings from the environment that no argument turns off.
"""

import logging
import re
import threading
import time
from collections.abc import Callable
from contextlib import closing
from urllib.parse import urlsplit

from sseproxy.config import Config
from sseproxy.core.errors import ApiError, ConfigError
from sseproxy.core.record import Record
from sseproxy.monitoring.parent import Parent, parent_of
from sseproxy.monitoring.spool import EXIT_WAIT, Spool
from sseproxy.upstream.client import HttpClient
from sseproxy.upstream.connections import Lease

MAX_WAITING = 10_000  # requests
PAUSE = 0.5  # seconds between batches
TIMEOUT = 5.0
RETRY_SECONDS = (1.0, 4.0)
_WORTH_RETRYING = (429, 502, 503, 504)
_PATH = "/v1/traces"
_ADDRESS = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[\w./~%-]*)?", re.ASCII)

log = logging.getLogger("sseproxy")


class Tracer:
    """Without `otlp_endpoint` it does nothing."""

    def __init__(self, config: Config) -> None:
        self._spool: Spool[tuple[Record, Parent]] | None = None
        if endpoint := config.server.otlp_endpoint:
            self._spool = Spool(_Collector(config, endpoint).send, limit=MAX_WAITING, pause=PAUSE)

    def add(self, record: Record, header: Callable[[str], str | None]) -> None:
        """`header` gives the request's headers, in which its caller may have chosen not to sample it."""
        if self._spool and (parent := parent_of(header)).sampled:
            self._spool.put((record, parent))

    def close(self) -> None:
        if self._spool:
            self._spool.drain(time.monotonic() + EXIT_WAIT)


class _Collector:
    def __init__(self, config: Config, endpoint: str) -> None:
        server = config.server
        if not _ADDRESS.fullmatch(endpoint):  # not repeated, since it may hold a password
            raise ConfigError("server.otlp_endpoint: write http(s)://host[:port][/path], as in http://collector:4318")
        try:
            from sseproxy.monitoring.spans import encode
        except ImportError:
            raise ConfigError(
                "server.otlp_endpoint: traces need a further package; run pip install 'sseproxy[otel]'"
            ) from None
        self._config, self._encode = config, encode
        self._url = endpoint.rstrip("/").removesuffix(_PATH) + _PATH
        self._headers = {name: config.secrets[variable] for name, variable in server.otlp_headers_env.items()}
        self._headers["content-type"] = "application/x-protobuf"
        ca_file = config.folder / server.ca_file if server.ca_file else None
        self._http = HttpClient([self._url], connect_timeout=TIMEOUT, size=1, ca_file=ca_file)
        self._failing = False

    def send(self, requests: list[tuple[Record, Parent]]) -> None:
        body = self._encode(requests, self._config)
        status = self._post(body)
        for seconds in RETRY_SECONDS:
            if status is None or status in _WORTH_RETRYING:
                time.sleep(seconds)
                status = self._post(body)
        was_failing, self._failing = self._failing, not (status and status < 300)
        host = urlsplit(self._url).netloc
        if self._failing and not was_failing:
            log.error("Spans are being dropped: %s %s", host, f"answers {status}" if status else "does not answer")
        elif was_failing and not self._failing:
            log.warning("Spans reach %s again", host)

    def _post(self, body: bytes) -> int | None:
        """The status, or None if there was none in time."""
        lease = Lease()
        timer = threading.Timer(TIMEOUT, lease.cancel)
        timer.daemon = True
        timer.start()
        try:
            with closing(self._http.post(self._url, self._headers, body, lease)) as response:
                return response.status_code
        except ApiError:
            return None
        finally:
            timer.cancel()
