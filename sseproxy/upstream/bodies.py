"""Request bodies that are more than one piece of JSON: a form with uploaded files, and a series of batches."""

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from io import BytesIO
from tempfile import SpooledTemporaryFile

from msgspec import Struct
from requests import Response
from urllib3.exceptions import HTTPError
from urllib3.fields import RequestField

from sseproxy.core.errors import ApiError, GatewayError, bad_answer
from sseproxy.core.jsontext import Json, as_text
from sseproxy.formats.interfaces import plain
from sseproxy.operations.operation import Batches
from sseproxy.translate.estimate import prompt_tokens
from sseproxy.upstream.client import broken
from sseproxy.upstream.connections import Lease
from sseproxy.upstream.reader import READ_SIZE

IN_MEMORY = 1 << 18
_STEP = 1 << 16


class _File(Struct):
    head: bytes
    start: int
    size: int = 0


class Upload:
    """A request's files, one after another in one temporary file."""

    def __init__(self) -> None:
        self._spool = SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115 (it lives as long as the request)
        self._files: list[_File] = []
        self._reading = threading.Lock()  # an attempt that was given up may still be sending

    @property
    def size(self) -> int:
        return sum(file.size for file in self._files)

    def begin_file(self, name: str, filename: str, content_type: str | None) -> None:
        self._files.append(_File(_head(name, filename, content_type), self._spool.tell()))

    def write(self, data: bytes) -> None:
        try:
            self._files[-1].size += self._spool.write(data)
            self._spool.flush()  # a full disk must show now, or the provider would get the blame
        except OSError:
            message = "The gateway cannot store the upload. Its temporary folder (TMPDIR) is full or not writable."
            raise GatewayError(503, message) from None

    def form(self, fields: Json) -> "FormBody":
        return FormBody(fields, self._files, self)

    def read(self, start: int, size: int) -> bytes:
        with self._reading:
            self._spool.seek(start)
            return self._spool.read(size)

    def close(self) -> None:
        with suppress(OSError):  # it tries again to write what a full disk refused
            self._spool.close()


class FormBody:
    """A multipart body. It has a length, and can be iterated again for each call."""

    def __init__(self, fields: Json, files: list[_File], upload: Upload) -> None:
        boundary = secrets.token_hex(16)
        self.content_type = f"multipart/form-data; boundary={boundary}"
        self._files, self._upload = files, upload
        self._opening, self._closing = f"--{boundary}\r\n".encode(), f"--{boundary}--\r\n".encode()
        self._fields = b"".join(
            self._opening + _head(name) + text.encode(errors="replace") + b"\r\n"
            for name, value in fields.items()
            for text in _texts(plain(value))
        )

    def __len__(self) -> int:
        files = sum(len(self._opening) + len(file.head) + file.size + 2 for file in self._files)
        return len(self._fields) + files + len(self._closing)

    def __iter__(self) -> Iterator[bytes]:
        yield self._fields
        for file in self._files:
            yield self._opening + file.head
            for done in range(0, file.size, _STEP):
                yield self._upload.read(file.start + done, min(_STEP, file.size - done))
            yield b"\r\n"
        yield self._closing


def _head(name: str, filename: str | None = None, content_type: str | None = None) -> bytes:
    field = RequestField(name, b"", filename)
    field.make_multipart(content_type=content_type)
    return field.render_headers().encode(errors="replace")


def _texts(value: object) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [each if isinstance(each, str) else as_text(each) for each in values if each is not None]


def gathered(batches: Batches, post: Callable[[bytes], Response], lease: Lease, limit: int) -> Response:
    """Posts each batch. Returns the first HTTP error, or else the joined answer under the last call's headers."""
    whole = Response()
    for body in batches.bodies:
        batches.used.append(prompt_tokens(body))
        try:
            response = post(body)
        except ApiError as error:
            if error.status != 504:  # a provider that is only slow still does the work
                batches.used.pop()
            raise
        if response.status_code >= 300:
            batches.used.pop()
            return response
        with closing(response):
            batches.add(_content(response, lease, limit), response.headers)
        lease.release()
        _check_size(batches.size, limit)
        whole.headers = response.headers
    whole.status_code, whole.raw = 200, BytesIO(batches.answer())
    return whole


def _content(response: Response, lease: Lease, limit: int) -> bytes:
    content = bytearray()
    try:
        for data in response.iter_content(READ_SIZE):
            content += data
            if lease.on_read:
                lease.on_read(len(data))
            _check_size(len(content), limit)
    except (OSError, ValueError, HTTPError) as error:
        raise broken(error) from None
    return bytes(content)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise bad_answer(f"sent more than max_folded_bytes ({limit}) to rebuild")
