"""What the fuzzer runs. Each target takes any bytes, and raises only if sseproxy is at fault."""

import json
import re
from codecs import BOM_UTF8

from sseproxy.errors import ApiError
from sseproxy.formats import FORMATS
from sseproxy.formats.base import Ask
from sseproxy.framing import Deframer
from sseproxy.gate import Gate, Leg, State
from sseproxy.upstream.http1 import ResponseParser
from tests.fuzz.choices import Choices, provider_body
from tests.support.questions import family

_FRAMING = (b"\n", b"\n\n", b"\r", b"\r\n", b"data: ", b"data:", b"event: ", b"error: ", b": ", b"[DONE]", BOM_UTF8)
_JSON = (b'{"a":1}', b"{", b"}", b"[", b"]", b",", b'"', b"\\", b" ", b"<")
_HTTP = (b"\r\n", b"\n", b"\r\n\r\n", b"0", b"1", b"a", b"f" * 16, b";x", b" ", b"-", b"x" * 600, b"content-length: ")
_HEADS = (
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n",
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n",
    b"HTTP/1.1 200 OK\r\n",
    b"HTTP/1.0 204\n",
    b"",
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
    deframer, frames = Deframer(limit, []), []
    try:
        for read in reads:
            deframer.feed(read, frames)
    except ApiError:
        return frames, True
    deframer.flush(frames)
    return frames, False


def _meaning(frames):
    return [(frame.name, frame.data.split()) for frame in frames if frame.data]


def http(data):
    """Well-formed chunks give back their body, done exactly at their end. Nothing else depends on the reads."""
    choose = Choices(data)
    head, chunks = choose.pick(_HEADS), [choose.text(_HTTP, 4) or b"x" for _ in range(choose.below(5))]
    framed = [b"%x%b\r\n%b\r\n" % (len(each), choose.pick((b"", b" ", b";a=b")), each) for each in chunks]
    whole = head + b"".join(framed) + choose.pick((b"0\r\n\r\n", b"000\r\ntrailer: x\r\n\r\n"))
    at = choose.below(len(whole))
    if b"chunked" in head:
        assert _response(choose.reads(whole)) == (200, b"".join(chunks), "done")
        _, body, state = _response(choose.reads(whole[:at]))
        assert b"".join(chunks).startswith(body) and state == "open"
    broken = whole[:at] + choose.text(_HTTP, 8) + whole[at + choose.below(8) :]
    at_once, split = _response([broken]), _response(choose.reads(broken))
    assert split == at_once or split[2] == "garbled"  # a line that is too long is given up only between reads


def _response(reads):
    parser, body = ResponseParser(), b""
    for read in reads:
        body += parser.feed(read)
        if parser.done or parser.garbled:
            return parser.status, body, "done" if parser.done else "garbled"
    return parser.status, body, "open"


def gate(data):
    """Whatever a provider sends, the client gets JSON or whole events, with one ending."""
    choose = Choices(data)
    upstream, client = choose.pick(list(FORMATS)), choose.pick(list(FORMATS))
    stream = choose.below(4) < 3
    array = stream and family(client) == "gemini" and choose.below(3) == 2
    ask = Ask(id="id", model="m", stream=stream, array=array, wants_usage=choose.below(2) == 0)
    limits = {"max_event_bytes": 1 << 20, "max_folded_bytes": choose.pick((1 << 20,) * 7 + (1500,))}
    gate = Gate(Leg(ask=ask, client=FORMATS[client], upstream=FORMATS[upstream], asked_stream=stream, **limits))
    written = b""
    for read in choose.reads(provider_body(choose, upstream)):
        written += gate.feed(read)
        if stream and gate.running and choose.below(4) == 3:
            written += gate.keepalive(final=choose.below(2) == 0)
    written += gate.close()
    assert not gate.running and bool(gate.error) != (gate.state is State.DONE)
    assert all(isinstance(each, str) for each in gate.leg.dropped)
    if gate.error:
        assert 400 <= gate.error.status < 600 and _loads(FORMATS[client].wire.error_json(gate.error))["error"]
        assert stream or not written
        written += b"".join(gate.error_ending(gate.error))
    if stream and not array:
        _check_ending(client, written, failed=bool(gate.error))
    elif stream or not gate.error:
        assert isinstance(_loads(written), list if array else dict)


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


TARGETS = {each.__name__: each for each in (framing, http, gate)}
