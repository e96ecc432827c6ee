"""Reads a multipart request: its files into an `Upload`, and its other fields as if they were JSON."""

from collections.abc import Iterator

from msgspec import Raw
from werkzeug import Request
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.sansio.multipart import Data, Epilogue, Event, Field, File, MultipartDecoder, NeedData

from sseproxy.config.schema import Server
from sseproxy.core.errors import CallerError, bad_request
from sseproxy.core.jsontext import Fields, dumps
from sseproxy.upstream.bodies import Upload
from sseproxy.web.body import pieces

MAX_PARTS = 1000
MAX_FIELD_BYTES = 1 << 22  # of all that is no file


def read_form(request: Request, server: Server, upload: Upload) -> Fields:
    texts: dict[str, list[bytearray]] = {}
    text: bytearray | None = None
    size = 0
    for event in _events(request, server):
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
            raise _too_large()
    return {name: _as_json(name, values) for name, values in texts.items()}


def _events(request: Request, server: Server) -> Iterator[Event]:
    if not (boundary := request.mimetype_params.get("boundary")):
        raise bad_request("content-type", "names no multipart boundary.")
    decoder = MultipartDecoder(boundary.encode(), MAX_FIELD_BYTES, max_parts=MAX_PARTS)
    try:
        for piece in pieces(request, server):
            decoder.receive_data(piece)
            while not isinstance(event := decoder.next_event(), NeedData):
                yield event
        decoder.receive_data(None)
        while not isinstance(event := decoder.next_event(), Epilogue):
            yield event
    except RequestEntityTooLarge:
        raise _too_large() from None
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


def _too_large() -> CallerError:
    message = f"The form has more than {MAX_PARTS} parts, or more than {MAX_FIELD_BYTES} bytes that are no file."
    return CallerError(413, message, code="request_too_large")
