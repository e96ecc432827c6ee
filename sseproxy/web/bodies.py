"""Reads a request's body, JSON or multipart, within the limits on its size, its pace and what it holds."""

import gzip
import logging
import sys
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from time import monotonic

from msgspec import Raw
from werkzeug import Request
from werkzeug.datastructures import CombinedMultiDict
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.sansio.multipart import Data, Epilogue, Event, Field, File, MultipartDecoder, NeedData

from sseproxy.config.schema import Server
from sseproxy.core.errors import ApiError, CallerError, bad_request
from sseproxy.core.jsontext import VALUE_BYTES, Fields, Hold, check_size, dumps
from sseproxy.server.host import STALLED, upload_reader
from sseproxy.upstream.bodies import Upload

LEAST_RATE = 4096  # bytes a second, on average
GRACE = 20.0  # seconds before that counts, unless `send_timeout` is less
MAX_PARTS = 1000
MAX_FIELD_BYTES = 1 << 22  # of all in a form that is no file
_STEP = 1 << 16  # a piece is in memory before it is counted
_MAX_UNPARSED = 2 * _STEP  # of a form, such as a part's headers

log = logging.getLogger("sseproxy")


def read_body(request: Request, server: Server, hold: Hold) -> bytes:
    """A JSON body, decoded. `hold` is told each number of bytes before they are kept, and may refuse them."""
    body = _kept(_pieces(request, server), hold)
    encoding = request.environ.get("HTTP_CONTENT_ENCODING", "").strip().lower()
    if encoding not in ("", "identity"):
        body = _kept(_decoded(body, encoding, server.max_request_bytes), hold)
    hold(check_size(body) * VALUE_BYTES)
    return body.removeprefix(BOM_UTF8)


def read_form(request: Request, server: Server, upload: Upload, hold: Hold) -> Fields:
    """Puts a form's files into `upload`, and returns its other fields as if they were JSON."""
    texts: dict[str, list[bytearray]] = {}
    text: bytearray | None = None
    size = 0
    for event in _events(request, server):
        before = size
        if isinstance(event, File):
            text = None
            upload.begin_file(event.name, event.filename, event.headers.get("content-type"))
        elif isinstance(event, Field):
            texts.setdefault(event.name, []).append(text := bytearray())
        elif isinstance(event, Data) and text is None:
            upload.write(event.data)
        elif isinstance(event, Data) and text is not None:
            text += event.data
            size += len(event.data)
        if isinstance(event, File | Field):
            size += sum(len(value) for _, value in event.headers)
            _check_name(event)
        if size > MAX_FIELD_BYTES:
            raise _form_too_large()
        hold(size - before)
    return {name: _as_json(name, values) for name, values in texts.items()}


def as_own_request(request: Request, path: str | None) -> Request:
    """A fresh request for one that a framework has routed, and may have read.

    `path` is the end of the request's path that is the gateway's. What comes before it is the mount point.
    """
    environ = dict(request.environ)
    if path is not None:
        own = "/" + path.lstrip("/").encode().decode("latin-1")
        whole = environ.get("SCRIPT_NAME", "") + environ.get("PATH_INFO", "")
        environ["SCRIPT_NAME"] = whole.removesuffix(own) if whole.endswith(own) else environ.get("SCRIPT_NAME", "")
        environ["PATH_INFO"] = own
    if "stream" in vars(request):  # Werkzeug keeps it there from its first use. Unread, our own limit applies
        body = request.get_data()
        if not body and request.mimetype == "multipart/form-data":
            environ["CONTENT_TYPE"], body = _form_again(request)
        elif not body and request.content_length:
            log.error("The body was read before Gateway.handle and not kept; call request.get_data() before that")
        environ.pop("HTTP_TRANSFER_ENCODING", None)
        environ |= {"wsgi.input": BytesIO(body), "CONTENT_LENGTH": str(len(body) or request.content_length or 0)}
    return Request(environ, populate_request=False)


def _pieces(request: Request, server: Server) -> Iterator[bytes]:
    """The body as it was sent, in small pieces.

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


def _events(request: Request, server: Server) -> Iterator[Event]:
    if not (boundary := request.mimetype_params.get("boundary")):
        raise bad_request("content-type", "names no multipart boundary.")
    decoder = MultipartDecoder(boundary.encode(), _MAX_UNPARSED, max_parts=MAX_PARTS)
    try:
        for piece in _pieces(request, server):
            decoder.receive_data(piece)
            while not isinstance(event := decoder.next_event(), NeedData):
                yield event
        decoder.receive_data(None)
        while not isinstance(event := decoder.next_event(), Epilogue):
            yield event
    except RequestEntityTooLarge:
        raise _form_too_large() from None
    except ValueError:
        raise bad_request("body", "is not a whole multipart form.") from None


def _check_name(part: File | Field) -> None:
    if not part.name:
        raise bad_request("body", "has a part without a name.")
    if isinstance(part, File) and part.name.casefold() == "model":  # some servers would read it as the field
        raise bad_request("model", "must be text, not a file.")


def _as_json(name: str, values: list[bytearray]) -> Raw:
    try:
        texts = [value.decode() for value in values]
    except UnicodeDecodeError:
        raise bad_request(name[:100], "is not UTF-8 text; a file needs a filename.") from None
    if name == "stream" and texts[-1].lower() in ("true", "false"):
        return Raw(texts[-1].lower().encode())
    return Raw(dumps(texts[0] if len(texts) == 1 else texts))


def _form_too_large() -> CallerError:
    message = f"The form has more than {MAX_PARTS} parts, or more than {MAX_FIELD_BYTES} bytes that are no file."
    return CallerError(413, message, code="request_too_large")


def _form_again(request: Request) -> tuple[str, bytes]:
    """Werkzeug does not keep the bytes of a form that it has parsed, as a CSRF check makes it do."""
    from werkzeug.test import encode_multipart

    for _, files in request.files.lists():
        for file in files:
            file.seek(0)
    boundary, body = encode_multipart(CombinedMultiDict([request.form, request.files]))
    return f"multipart/form-data; boundary={boundary}", body
