"""Reads a request's body, within the limit both before and after decoding."""

import gzip
import sys
import zlib
from codecs import BOM_UTF8
from io import BufferedIOBase, BytesIO
from typing import IO

from werkzeug import Request

from sseproxy.core.errors import ApiError, CallerError
from sseproxy.server.host import STALLED

_STEP = 1 << 20


def read_body(request: Request, limit: int) -> bytes:
    """Werkzeug's own reader truncates a chunked body at the limit, and accepts one that is too short."""
    length = request.content_length
    if length is not None and length > limit:
        raise _too_large(limit)
    chunked = length is None and request.environ.get("wsgi.input_terminated")
    try:
        body = _read(request.input_stream, limit + 1 if chunked else length or 0)
    except STALLED:
        raise CallerError(408, "The request body did not arrive in time (send_timeout).") from None
    except Exception:  # each WSGI server has its own errors for a broken upload
        raise CallerError(400, "The request body broke off.") from None
    if len(body) < (length or 0):
        raise CallerError(400, "The request body is shorter than its Content-Length.")
    encoding = request.environ.get("HTTP_CONTENT_ENCODING", "").strip().lower()
    if len(body) <= limit and encoding not in ("", "identity"):
        body = _decoded(body, encoding, limit + 1)
    if len(body) > limit:
        raise _too_large(limit)
    return body.removeprefix(BOM_UTF8)


def _read(stream: IO[bytes] | BufferedIOBase, size: int) -> bytes:
    pieces = []
    while size and (piece := stream.read(min(size, _STEP))):
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


def _decoded(body: bytes, encoding: str, size: int) -> bytes:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    if encoding not in ("gzip", "x-gzip", "zstd"):
        raise CallerError(415, f"The content encoding `{encoding[:40]}` is not supported. Use gzip, zstd or none.")
    try:
        return _read(zstd.ZstdFile(BytesIO(body)) if encoding == "zstd" else gzip.GzipFile(fileobj=BytesIO(body)), size)
    except (OSError, EOFError, zlib.error, zstd.ZstdError):
        raise CallerError(400, f"The request body is not valid {encoding}.") from None


def _too_large(limit: int) -> ApiError:
    return CallerError(413, f"The request is larger than max_request_bytes ({limit}).", code="request_too_large")
