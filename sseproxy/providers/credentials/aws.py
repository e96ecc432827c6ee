"""SigV4 signatures, with the credentials that botocore's chain finds."""

import threading
from collections import deque
from collections.abc import Iterable
from hashlib import sha256
from typing import Any
from urllib.parse import urlsplit

from sseproxy.config.schema import Provider
from sseproxy.core.errors import ProviderError
from sseproxy.providers.credentials.kinds import Body, Credentials, Headers


class AwsSignature(Credentials):
    def __init__(self, provider: Provider) -> None:
        self._region, self._service, self._profile = provider.region, provider.aws_service, provider.aws_profile
        self._login: Any = None  # botocore renews it when it is temporary
        self._recent: deque[str] = deque(maxlen=8)
        self._searches = 0
        self._lock = threading.Lock()

    def sign(self, url: str, headers: Headers, body: Body, method: str = "POST") -> Headers:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        # A proxy on the way may change other headers, which would spoil a signature that covered them.
        covered = {name: value for name, value in headers.items() if name.startswith(("content-type", "x-amz"))}
        if not isinstance(body, bytes):
            covered["x-amz-content-sha256"], body = _digest(body), b""
        request = AWSRequest(method, url, covered | {"host": urlsplit(url).netloc}, body)
        SigV4Auth(self._current(), self._service, self._region).add_auth(request)
        return headers | {name.lower(): value for name, value in request.headers.items()}

    def secrets(self) -> tuple[str, ...]:
        return tuple(self._recent)

    def _current(self) -> Any:
        try:
            login = self._login or self._found()
            current = login.get_frozen_credentials()
        except Exception as error:  # each source in the chain raises its own, and their texts may hold a secret
            raise ProviderError(502, f"No AWS credentials could be had ({type(error).__name__}).") from None
        known = self.secrets()
        self._recent.extend([each for each in (current.secret_key, current.token) if each and each not in known])
        return current

    def _found(self) -> Any:
        from botocore.exceptions import NoCredentialsError
        from botocore.session import Session

        searches = self._searches
        with self._lock:
            if not self._login and searches == self._searches:  # those who waited share a search that failed
                try:
                    session = Session(profile=self._profile)
                    session.set_config_variable("region", self._region)  # for the call that assumes a role
                    self._login = session.get_credentials()
                finally:
                    self._searches += 1
        if not self._login:
            raise NoCredentialsError
        return self._login


def _digest(pieces: Iterable[bytes]) -> str:
    digest = sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()
