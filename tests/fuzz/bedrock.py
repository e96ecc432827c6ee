"""Targets for Amazon's binary stream. Messages are built with right checksums, or nothing would get past them."""

from sseproxy.config.schema import Server
from sseproxy.core.errors import ApiError
from sseproxy.engine.outbound import reply_plan
from sseproxy.formats.interfaces import ClientRequest
from sseproxy.formats.registry import FORMATS, PROVIDER_FORMATS
from sseproxy.framing.eventstream import MessageDeframer
from sseproxy.gate.gate import Gate
from sseproxy.gate.stream import ClientStream
from tests.fuzz.choices import ODD_VALUES, SAMPLES, Choices
from tests.gate.harness import writes
from tests.providers import clouds
from tests.support import reader

_EVENTS = ("messageStart", "contentBlockStart", "contentBlockDelta", "contentBlockStop", "messageStop", "metadata")
_NAMES = (
    *("contentBlockIndex", "delta", "start", "text", "toolUse", "input", "name", "toolUseId", "type", "image"),
    *("reasoningContent", "signature", "redactedContent", "citation", "stopReason", "usage", "inputTokens"),
    *("cacheDetails", "serviceTier", "bytes", "message", "originalStatusCode"),
)


def eventstream(data):
    """However the messages are split into reads, the frames and the fault are the same."""
    choose = Choices(data)
    body = _body(choose, choose.pick((clouds.converse_stream, clouds.invoke_stream)))
    assert frames_of(choose.reads(body)) == frames_of([body])


def frames_of(reads, limit=1 << 20):
    """The frames, and the fault or repair after them."""
    deframer, frames = MessageDeframer(limit), []
    try:
        for read in reads:
            for frame in deframer.feed(read):
                frames.append(frame)
    except ApiError as fault:
        return frames, fault.message
    return [*frames, *deframer.flush()], deframer.repair


def converse(data):
    """Whatever Converse sends, the client gets a stream with one ending, which is the gate's verdict."""
    choose = Choices(data)
    name, asked = choose.pick(("openai", "responses", "anthropic", "gemini")), ClientRequest(id="x", stream=True)
    plan = reply_plan(asked, FORMATS[name], PROVIDER_FORMATS["converse"], Server(), asked_stream=True)
    gate = Gate(plan, ClientStream(plan.client, asked))
    written = b"".join(writes(gate, choose.reads(_body(choose, clouds.converse_stream))))
    if gate.error:
        assert 400 <= gate.error.status < 600
        written += b"".join(gate.stream.fail(gate.error))
    *_, last = (data for _, data in reader.events(written.rpartition(b"\n\n")[0] + b"\n\n") if data != "[DONE]")
    assert ('"error":{' in last) == bool(gate.error) and not gate.running


def _body(choose, stream):
    messages = stream(choose.pick(SAMPLES)).whole
    for _ in range(choose.below(4)):
        at = choose.below(len(messages))
        messages[at : at + choose.below(2)] = [_odd_message(choose, messages)]
    body = b"".join(messages)
    return body[: choose.below(len(body))] if choose.below(8) == 7 else body


def _odd_message(choose, messages):
    match choose.below(10):
        case 0:
            return clouds.packed(choose.some_bytes(), choose.some_bytes())
        case 1:
            return clouds.prelude(choose.below(40), choose.below(40)) + choose.some_bytes()
        case 2:
            return clouds.exception("x", **{choose.pick(_NAMES[-3:]): _value(choose)})
        case 3:
            return choose.pick(messages)
        case 4:
            return clouds.chunk(choose.text((b"{", b"}", b'"type"', b":", b'"a\\n"', b"\n"), 8))
        case 5 | 6:
            return choose.pick((clouds.delta, clouds.start))(
                choose.below(3), **{choose.pick(_NAMES[3:]): _value(choose)}
            )
    return clouds.event(choose.pick((*_EVENTS, "chunk")), **{choose.pick(_NAMES): _value(choose)})


def _value(choose, depth=2):
    if depth and choose.below(2):
        return {choose.pick(_NAMES): _value(choose, depth - 1) for _ in range(choose.below(3))}
    return choose.pick([each for each in ODD_VALUES if each != "\ud83d"] + [[], [1]])


TARGETS = {each.__name__: each for each in (eventstream, converse)}
