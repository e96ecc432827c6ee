"""Reads a request's body, within the limits on its size, its pace and what it holds."""

import gzip
import sys
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from time import monotonic

from werkzeug import Request

from sseproxy.config.schema import Server
from sseproxy.core.errors import ApiError, CallerError
from sseproxy.core.jsontext import check_size
from sseproxy.server.host import STALLED, upload_reader

LEAST_RATE = 4096  # bytes a second, on average
GRACE = 20.0  # seconds before that counts, unless `send_timeout` is less
VALUE_BYTES = 25  # once parsed, a value takes as much memory as so many bytes of text do
_STEP = 1 << 20

Hold = Callable[[int], None]


def read_body(request: Request, server: Server, hold: Hold) -> bytes:
    """A JSON body, decoded. `hold` is told each number of bytes before they are kept, and may refuse them."""
    body = _kept(pieces(request, server), hold)
    encoding = request.environ.get("HTTP_CONTENT_ENCODING", "").strip().lower()
    if encoding not in ("", "identity"):
        body = _kept(_decoded(body, encoding, server.max_request_bytes), hold)
    hold(check_size(body) * VALUE_BYTES)
    return body.removeprefix(BOM_UTF8)


def pieces(request: Request, server: Server) -> Iterator[bytes]:
    """The body as it was sent, in pieces of 1 MiB at most.

    Werkzeug's own reader truncates a chunked body at the limit, and accepts one that is too short.
    """
    length, limit = request.content_length, server.max_request_bytes
    if length is not None and length > limit:
        raise _too_large(limit)
    chunked = length is None and request.environ.get("wsgi.input_terminated")
    wanted, size = limit + 1 if chunked else length or 0, 0
    with upload_reader(request.environ, _Pace(min(GRACE, server.send_timeout)).note) as read:
        while size < wanted and (piece := _next_piece(read, min(wanted - size, _STEP))):
            size += len(piece)
            if size > limit:
                raise _too_large(limit)
            yield piece
    if size < (length or 0):
        raise CallerError(400, "The request body is shorter than its Content-Length.")


class _Pace:
    """A time-out for each read does not stop a caller who sends a byte now and then."""

    def __init__(self, grace: float) -> None:
        self._due = monotonic() + grace

    def note(self, size: int) -> None:
        self._due += size / LEAST_RATE
        if monotonic() > self._due:
            raise TimeoutError


def _next_piece(read: Callable[[int], bytes], size: int) -> bytes:
    try:
        return read(size)
    except STALLED:
        problem = f"it stalled for send_timeout, or came at under {LEAST_RATE} bytes a second"
        raise CallerError(408, f"The request body did not arrive in time: {problem}.") from None
    except Exception:  # each WSGI server has its own errors for a broken upload
        raise CallerError(400, "The request body broke off.") from None


def _kept(pieces: Iterable[bytes], hold: Hold) -> bytes:
    kept = []
    for piece in pieces:
        hold(len(piece))
        kept.append(piece)
    return b"".join(kept)


def _decoded(body: bytes, encoding: str, limit: int) -> Iterator[bytes]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    if encoding not in ("gzip", "x-gzip", "zstd"):
        raise CallerError(415, f"The content encoding `{encoding[:40]}` is not supported. Use gzip, zstd or none.")
    file, size = zstd.ZstdFile(BytesIO(body)) if encoding == "zstd" else gzip.GzipFile(fileobj=BytesIO(body)), 0
    try:
        while piece := file.read(_STEP):
            size += len(piece)
            if size > limit:
                raise _too_large(limit)
            yield piece
    except (OSError, EOFError, zlib.error, zstd.ZstdError):
        raise CallerError(400, f"The request body is not valid {encoding}.") from None


def _too_large(limit: int) -> ApiError:
    return CallerError(413, f"The request is larger than max_request_bytes ({limit}).", code="request_too_large")
