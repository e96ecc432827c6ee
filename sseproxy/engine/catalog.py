"""The names that a model picker gets: the configured ones, and a provider's own where any name is passed on."""

import logging
import threading
import time
from contextlib import closing
from dataclasses import dataclass, field

from sseproxy.config import Config
from sseproxy.core.errors import ApiError, bad_answer
from sseproxy.core.forks import PerProcess
from sseproxy.core.jsontext import loads
from sseproxy.core.profile import matches
from sseproxy.engine import headers
from sseproxy.formats.interfaces import count
from sseproxy.providers.credentials import Keyring
from sseproxy.providers.endpoints import endpoint_for
from sseproxy.routing.router import Router
from sseproxy.upstream.client import HttpClient
from sseproxy.upstream.connections import Lease

WAIT_SECONDS = 3.0  # for all providers together
FRESH_SECONDS = 300
RETRY_SECONDS = 30
MAX_BYTES = 16 << 20

_CONTEXT_FIELDS = (
    "context_length", "context_window", "max_context_length", "max_model_len", "max_input_tokens", "inputTokenLimit",
)  # fmt: skip

log = logging.getLogger("sseproxy")

Sizes = dict[str, int]  # each model's context in tokens, or 0 where it is not known


@dataclass
class _Listing:
    models: Sizes = field(default_factory=dict)
    stale_at: float = 0
    wait_until: float = 0
    done: threading.Event = field(default_factory=threading.Event)
    lease: Lease = field(default_factory=Lease)


class Catalog:
    """Each provider is asked once in a while, however many callers want the list. A failure keeps its last one."""

    def __init__(self, config: Config, router: Router, keyring: Keyring, http: HttpClient) -> None:
        self._config, self._router, self._keyring, self._http = config, router, keyring, http
        self._listings: PerProcess[dict[str, _Listing]] = PerProcess(dict)
        self._lock = PerProcess(threading.Lock)

    def models(self) -> Sizes:
        models = dict.fromkeys(self._router.listed(), 0)
        listings = [(pattern, self._listing(provider)) for pattern, provider in self._router.passed_on()]
        for pattern, listing in listings:
            if not listing.done.wait(max(listing.wait_until - time.monotonic(), 0)):
                listing.lease.cancel()
            for name, size in listing.models.items():
                if matches(name, [pattern]):
                    models.setdefault(name, size)
        return models

    def _listing(self, provider: str) -> _Listing:
        with self._lock.get():
            listings, now = self._listings.get(), time.monotonic()
            old = listings.get(provider, _Listing())
            if old.stale_at <= now:
                listings[provider] = new = _Listing(
                    old.models, stale_at=now + RETRY_SECONDS, wait_until=now + WAIT_SECONDS
                )
                threading.Thread(target=self._refresh, args=(provider, new), daemon=True).start()
            return listings[provider]

    def _refresh(self, provider: str, listing: _Listing) -> None:
        try:
            listing.models = _read_models(self._fetch(provider, listing.lease))
            listing.stale_at = time.monotonic() + FRESH_SECONDS
        except (ApiError, OSError, ValueError, RecursionError):  # their words might hold a key
            log.warning("The provider %s gave no list of its models", provider)
        finally:
            listing.done.set()

    def _fetch(self, name: str, lease: Lease) -> bytes:
        provider = self._config.providers[name]
        endpoint = endpoint_for(provider, "")
        if not endpoint.models_path:
            return b"{}"
        url = endpoint.url_of(endpoint.models_path)
        credentials = self._keyring.credentials(name, next(iter(provider.key_names), None), endpoint)
        unsigned = headers.to_provider(endpoint, self._config.secrets, client_header=lambda _: None, same_family=False)
        sent = credentials.sign(url, unsigned, b"", "GET")
        body = bytearray()
        with closing(self._http.post(url, sent, b"", lease, method="GET")) as response:
            for piece in response.iter_content(1 << 16):
                body += piece
                if len(body) > MAX_BYTES:
                    raise bad_answer("sent too long a list")
        if response.status_code != 200:
            raise bad_answer(f"answered {response.status_code}")
        return bytes(body)


def _read_models(body: bytes) -> Sizes:
    entries = loads(body)
    if isinstance(entries, dict):  # Together sends the list bare
        entries = entries.get("data") or entries.get("models") or []
    if not isinstance(entries, list):
        raise bad_answer("sent no list")
    return {
        name.removeprefix("models/"): max(count(entry, each) for each in _CONTEXT_FIELDS)
        for entry in entries
        if isinstance(entry, dict) and isinstance(name := entry.get("id") or entry.get("name"), str)
    }
