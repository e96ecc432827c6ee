"""Makes one request and keeps the answer as it came. It follows no redirect and uses no proxy."""

import json
import time
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection, IncompleteRead
from urllib.parse import urlsplit

from sseproxy.cli.probe.cases import Case

MAX_MIB = 8


class Unreachable(Exception):
    """No connection could be made."""


@dataclass
class Answer:
    status: int | None = None
    media_type: str = ""
    body: bytearray = field(default_factory=bytearray)
    broke: str | None = None  # why the HTTP response did not reach its end


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str | None = field(default=None, repr=False)
    timeout: float = 60

    def ask(self, case: Case, model: str) -> Answer:
        answer = Answer()
        path, body = urlsplit(self.url).path + case.path(model), json.dumps(case.body(model)).encode()
        with closing(self._connect()) as connection:
            try:
                connection.request("POST", path, body, case.headers(self.key))
                with connection.getresponse() as response:
                    self._read(response, answer)
            except TimeoutError:
                answer.broke = f"{'still open' if answer.status else 'no answer'} after {self.timeout:g} s"
            except (OSError, HTTPException):
                answer.broke = "the connection broke" if answer.status else "no HTTP answer"
        return answer

    def _connect(self) -> HTTPConnection:
        address = urlsplit(self.url)
        kind = HTTPSConnection if address.scheme == "https" else HTTPConnection
        connection = kind(address.netloc, timeout=self.timeout)
        try:
            connection.connect()
        except (OSError, UnicodeError) as error:  # the second is a host name that DNS cannot carry
            connection.close()
            raise Unreachable(getattr(error, "strerror", None) or str(error)) from None
        return connection

    def _read(self, response: HTTPResponse, answer: Answer) -> None:
        answer.status = response.status
        answer.media_type = response.getheader("content-type", "").partition(";")[0].strip().lower()
        deadline = time.monotonic() + self.timeout
        while piece := response.read1(1 << 16):
            answer.body += piece
            if time.monotonic() > deadline:
                raise TimeoutError
            if len(answer.body) > MAX_MIB << 20:
                answer.broke = f"more than {MAX_MIB} MiB"
                return
        if response.length:
            raise IncompleteRead(b"")
