"""Asks the provider that holds a response for it, or to delete it."""

from contextlib import closing
from functools import partial
from time import monotonic

from sseproxy.core.errors import ApiError, ProviderError, bad_answer
from sseproxy.core.jsontext import Json, as_object
from sseproxy.engine import headers
from sseproxy.engine.backends import Backends
from sseproxy.formats import responses
from sseproxy.formats.failures import read_failure
from sseproxy.formats.interfaces import ClientRequest
from sseproxy.framing.frame import joined, too_large
from sseproxy.providers.endpoints import endpoint_for
from sseproxy.storage.responses.store import Account
from sseproxy.upstream.connections import Lease
from sseproxy.upstream.reader import Response, ResponseReader

PATIENCE = 30  # seconds; nothing is generated, and the request holds no place under max_streams


def is_configured(account: Account, backends: Backends) -> bool:
    provider = backends.config.providers.get(account.provider)
    return provider is not None and account.key_name in (provider.key_names or (None,))


def ask_holder(account: Account, backends: Backends, method: str, path: str) -> Json:
    reader = ResponseReader(partial(_send, account, backends, method, path))
    try:
        with closing(reader):
            body = _whole_body(reader, backends.config.server.max_event_bytes)
        if (status := reader.status or 0) >= 400:
            raise read_failure(responses.FORMAT.wire, body, status)
        if status >= 300 or (answer := as_object(body)) is None:
            raise bad_answer("did not answer with a JSON body")
    except ApiError as error:
        error.scrub(backends.keyring.secrets())
        raise
    return answer


def _send(account: Account, backends: Backends, method: str, path: str, lease: Lease) -> Response:
    endpoint = endpoint_for(backends.config.providers[account.provider], "", responses.FORMAT.wire.name)
    url = endpoint.url(ClientRequest(operation="stored", route={"path": path}), stream=False)
    assert url
    plain = headers.to_provider(endpoint, backends.config.secrets, lambda name: None, same_family=True)
    signed = backends.keyring.credentials(*account, endpoint).sign(url, plain, b"", method)
    return backends.http.post(url, signed, b"", lease, method=method)


def _whole_body(reader: ResponseReader, limit: int) -> bytes:
    reader.start(None)
    body, deadline = bytearray(), monotonic() + PATIENCE
    while not reader.ended:
        if (left := deadline - monotonic()) <= 0:
            raise ProviderError(504, "The provider did not give the stored response in time.")
        body += b"".join(map(joined, reader.take(left)))
        if len(body) > limit:
            raise too_large(limit)
    if reader.failure:
        raise reader.failure
    return bytes(body)
