"""Calls providers. This package alone imports requests.

A `Session` would share cookies between callers, read `.netrc` and follow redirects with the key attached, so
prepared requests go straight to the adapter.
"""

import os
import ssl
import threading
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from requests.structures import CaseInsensitiveDict
from requests.utils import DEFAULT_CA_BUNDLE_PATH, get_environ_proxies, select_proxy
from urllib3.util import create_urllib3_context

from sseproxy.errors import ConfigError
from sseproxy.upstream.pool import Pool, via
from sseproxy.upstream.reply import Reply, keys_sent
from sseproxy.upstream.sources import Requested, unreachable
from sseproxy.upstream.waiting import ClientLeft, Waiter

__all__ = ["ClientLeft", "Reply", "RequestsResponse", "Upstream", "Waiter", "keys_sent"]

RequestsResponse = requests.Response
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")


class Upstream(HTTPAdapter):
    def __init__(self, base_urls: list[str], *, connect_timeout: float, size: int, ca_file: Path | None) -> None:
        super().__init__()
        self._connect_timeout, self._size = connect_timeout, size
        self._proxies = {urlsplit(url)[:2]: get_environ_proxies(url) for url in base_urls}
        self._ca_bundle = next(filter(None, map(os.environ.get, _CA_VARIABLES)), DEFAULT_CA_BUNDLE_PATH)
        self._origins: dict[tuple[str, ...], _Origin] = {}
        self._lock = threading.Lock()
        if ca_file:
            try:
                self._tls.load_verify_locations(ca_file)
            except OSError:
                raise ConfigError(f"server.ca_file: {ca_file} is not a readable PEM file; check the path") from None

    def post(self, url: str, headers: dict[str, str], body: bytes) -> Reply:
        request = requests.PreparedRequest()
        request.method, request.url, request.body = "POST", url, body
        request.headers = CaseInsensitiveDict({**headers, "content-length": str(len(body))})
        proxies = self._proxies[urlsplit(url)[:2]]
        try:
            response = self.send(request, stream=True, proxies=proxies)
        except (OSError, ValueError) as error:
            raise unreachable(error, via(select_proxy(url, proxies))) from None
        return response if isinstance(response, Reply) else Reply.of(response)

    def get_connection_with_tls_context(self, request: Any, verify: Any, proxies: Any = None, cert: Any = None) -> Any:
        origin = urlsplit(request.url)[:2]
        with self._lock:
            if origin not in self._origins:
                self._origins[origin] = self._new_origin(request.url, select_proxy(request.url, proxies))
            return self._origins[origin]

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        """The shared context verifies. Naming the bundle here would parse it again for each connection."""

    def build_response(self, req: Any, resp: Any) -> requests.Response:
        return Reply(resp) if isinstance(resp, Requested) else super().build_response(req, resp)

    def close(self) -> None:
        with self._lock:
            for origin in self._origins.values():
                origin.pool.close()

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        context = create_urllib3_context()
        context.load_verify_locations(**{"capath" if Path(self._ca_bundle).is_dir() else "cafile": self._ca_bundle})
        return context

    def _new_origin(self, url: str, proxy: str | None) -> "_Origin":
        scheme, host = urlsplit(url)[:2]
        proxy = f"http://{proxy}" if proxy and "://" not in proxy else proxy
        to_proxy = {"proxy_ssl_context": self._tls} if proxy and proxy.startswith("https:") else {}
        manager = self.proxy_manager_for(proxy, **to_proxy) if proxy else self.poolmanager
        factory = manager.connection_from_url(url, pool_kwargs={"ssl_context": self._tls} if scheme == "https" else {})
        forwarded = proxy and proxy.startswith("http") and scheme == "http"  # a tunnel has its own CONNECT for them
        headers = {"host": host, **(self.proxy_headers(proxy) if proxy and forwarded else {})}
        return _Origin(Pool(factory, self._connect_timeout, self._size, secure=scheme == "https"), headers)


class _Origin:
    """Stands where the adapter expects urllib3's pool, whose `urlopen` would block until the status line."""

    def __init__(self, pool: Pool, headers: dict[str, str]) -> None:
        self.pool, self._headers = pool, headers

    def urlopen(self, *, method: str, url: str, body: bytes, headers: CaseInsensitiveDict[str], **_: Any) -> Requested:
        lines = [f"{name}: {value}\r\n" for name, value in (self._headers | dict(headers.lower_items())).items()]
        return Requested(self.pool, f"{method} {url} HTTP/1.1\r\n{''.join(lines)}\r\n".encode(), body)
