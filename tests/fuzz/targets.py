"""What the fuzzer runs. Each target takes any bytes, and raises only if sseproxy is at fault."""

import json
import re
from codecs import BOM_UTF8
from contextlib import closing, suppress

from msgspec.structs import replace
from werkzeug import Request

from sseproxy.config.schema import Server
from sseproxy.core.errors import ApiError, CallerError
from sseproxy.engine.resume import further_request, said_so_far
from sseproxy.formats.interfaces import ClientRequest, fields_of
from sseproxy.formats.registry import FORMATS
from sseproxy.framing.bodies import AnyDeframer
from sseproxy.framing.frame import joined
from sseproxy.gate.gate import Gate
from sseproxy.gate.stream import LiveStream
from sseproxy.gate.table import State
from sseproxy.upstream.bodies import Upload
from sseproxy.upstream.lines import pieces
from sseproxy.web.bodies import read_form
from tests.fuzz import bedrock, serving
from tests.fuzz.choices import Choices, provider_body
from tests.gate.harness import new_gate, writes
from tests.support.questions import family, question

_FRAMING = (b"\n", b"\n\n", b"\r", b"\r\n", b"data: ", b"data:", b"event: ", b"error: ", b": ", b"[DONE]", BOM_UTF8)
_JSON = (b'{"a":1}', b"{", b"}", b"[", b"]", b",", b'"', b"\\", b" ", b"<")
_FORM = (
    b"; name=a",
    b'; name="stream"',
    b'; filename="f"',
    b"\r\ncontent-type: a/b",
    b"\r\n",
    b"--b",
    b"true",
    b'"',
    b"\xff",
)
_ENDINGS = {
    "anthropic": ("message_stop", "error"),
    "responses": ("response.completed", "response.incomplete", "response.failed"),
}


def framing(data):
    """However a body is split into reads, its frames are the same."""
    choose = Choices(data)
    limit, body = choose.pick((1 << 20, 40)), choose.text(_FRAMING + _JSON)
    frames, failed = _frames([body], limit)
    assert all(len(frame.raw) <= limit + 4 for frame in frames)  # closing a last frame adds its blank line
    split_frames, split_failed = _frames(choose.reads(body), limit)
    if limit > len(body):
        assert (_meaning(split_frames), split_failed) == (_meaning(frames), failed)


def _frames(reads, limit):
    deframer, frames = AnyDeframer(limit), []
    try:
        for piece in pieces(iter(reads), limit):
            frames += deframer.feed(piece)
    except ApiError:
        return frames, True
    frames += deframer.flush()
    return frames, False


def _meaning(frames):
    return [(frame.name, frame.data.split()) for frame in frames if frame.data]


def lines(data):
    """The lines that `iter_lines` gives are the body, byte for byte, however it is split into reads."""
    choose = Choices(data)
    body = b"data" + choose.text(_FRAMING + _JSON)
    found = list(pieces(iter(choose.reads(body)), 1 << 20))
    assert b"".join(map(joined, found)) == body
    assert all(len(line.splitlines()) == 1 for piece in found for line in piece)


def gate(data):
    """Whatever a provider sends, the client gets JSON or whole events, with one ending."""
    choose = Choices(data)
    upstream, client = choose.pick(list(FORMATS)), choose.pick(list(FORMATS))
    stream = choose.below(4) < 3
    array = stream and family(client) == "gemini" and choose.below(3) == 2
    options = {"wants_usage": choose.below(2) == 0, "folded": choose.pick((1 << 20,) * 7 + (1500,))}
    gate, written = new_gate(upstream, client, stream=stream, array=array, limit=1 << 20, **options), b""
    for each in writes(gate, choose.reads(provider_body(choose, upstream))):
        written += each
        if stream and gate.running and choose.below(4) == 3:
            written += gate.stream.keepalive(final=choose.below(2) == 0)
    assert not gate.running and bool(gate.error) != (gate.state is State.DONE)
    assert all(isinstance(each, str) for each in gate.dropped)
    if gate.error:
        assert 400 <= gate.error.status < 600 and _loads(FORMATS[client].wire.error_json(gate.error))["error"]
        assert stream or not written
        written += b"".join(gate.stream.fail(gate.error))
    if stream and not array:
        _check_ending(client, written, failed=bool(gate.error))
    elif stream or not gate.error:
        assert isinstance(_loads(written), list if array else dict)


def resume(data):
    """Whatever a provider sends before a cut and after it, the client gets one ending."""
    choose = Choices(data)
    client, first, second = (choose.pick(list(FORMATS)) for _ in range(3))
    stream = LiveStream(FORMATS[client], ClientRequest(id="x", model="m", stream=True), 1 << 20)
    gate = Gate(new_gate(first, client).plan, stream)
    written = b"".join(writes(gate, [(body := provider_body(choose, first))[: choose.below(len(body) + 1)]]))
    if gate.error and stream.begun and (said := said_so_far(stream)):
        asked = ClientRequest(fields=fields_of(json.dumps(question(family(client))).encode(), ""))
        editor = further_request(asked, said, choose.pick(("no", "plain")), None).editor
        plan = replace(new_gate(second, client).plan, same_family=False, editors=(editor,))
        gate = Gate(plan, stream)
        written += b"".join(writes(gate, [provider_body(choose, second)]))
    if gate.error:
        written += b"".join(stream.fail(gate.error))
    _check_ending(client, written, failed=bool(gate.error))


def form(data):
    """A multipart request is refused, or is sent on with the same fields and files."""
    choose = Choices(data)
    parts = [b"--b\r\ncontent-disposition: form-data" + choose.text(_FORM, 9) + b"\r\n\r\n" + choose.text(_FORM, 4)]
    body = b"\r\n".join(parts * choose.below(3)) + b"\r\n--b--\r\n"
    with suppress(CallerError), closing(Upload()) as upload, closing(Upload()) as again:
        fields = _form_fields(body, "multipart/form-data; boundary=b", upload)
        sent = upload.form(fields)
        assert len(sent) == len(b"".join(sent))
        assert len(_form_fields(b"".join(sent), sent.content_type, again)) == len(fields)


def _form_fields(body, content_type, upload):
    return read_form(Request.from_values(data=body, content_type=content_type), Server(), upload, lambda size: None)


def _check_ending(client, written, failed):
    datas = [data.strip() for data in re.findall(rb"(?m)^data:(.*)", written)]
    assert datas.count(b"[DONE]") == (client == "openai")
    if client == "openai":
        assert datas.pop() == b"[DONE]"
    if b"\r" in written or len(datas) != len(re.findall(rb"(?m)^data:.*\n\n", written)) - (client == "openai"):
        return  # a changed byte has spread a frame over several lines
    values = [_loads(data) for data in datas if data]
    assert [bool(value.get("error")) for value in values[-1:]] == [failed]
    assert not any(value.get("error") for value in values[:-1])
    if client in _ENDINGS:
        assert [value for value in values if value.get("type") in _ENDINGS[client]] == values[-1:]


def _loads(text):
    return json.loads(text.decode(errors="replace"))


TARGETS = {each.__name__: each for each in (framing, lines, gate, resume, form)} | serving.TARGETS | bedrock.TARGETS
