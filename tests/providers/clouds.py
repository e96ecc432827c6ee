"""A cloud on loopback, what Bedrock sends, and a check of requests against botocore's own model of the service."""

import base64
import json
import re
import struct
import zlib
from functools import cache

from tests.support import answers
from tests.support.provider import JSON, Provider, Reply

BINARY = "application/vnd.amazon.eventstream"
NOVA, LLAMA, CLAUDE = "us.amazon.nova-pro-v1:0", "meta.llama3-3-70b-instruct-v1:0", "us.anthropic.claude-sonnet-4-6"

_REASONS = {"end": "end_turn", "calls": "tool_use", "length": "max_tokens", "filtered": "guardrail_intervened"}


class Cloud(Provider):
    """Gives `replies` in turn, and repeats the last. Without any, it gives `answer` as each path asks for it."""

    answer, replies = answers.TEXT, ()

    def reply_to(self, call):
        self.calls.append(call)
        reply = self.replies[min(len(self.calls), len(self.replies)) - 1] if self.replies else self._usual
        return reply(call) if callable(reply) else reply

    def _usual(self, call):
        verb, answer = re.split("[/:]", call.path)[-1], self.answer
        if verb == "converse-stream":
            return binary(*converse_stream(answer).whole)
        if verb == "converse":
            return whole(converse_body(answer))
        if verb == "invoke-with-response-stream":
            return binary(*invoke_stream(answer).whole)
        format = "anthropic" if verb in ("invoke", "rawPredict", "streamRawPredict") else call.format
        return Reply(*answers.stream(format, answer).whole) if call.stream else whole(answers.body(format, answer))


def binary(*steps):
    return Reply(*steps, content_type=BINARY)


def whole(body, **options):
    return Reply(body if isinstance(body, bytes) else answers.encode(body), content_type=JSON, **options)


def packed(headers, payload):
    """One message. `headers` is a dict of strings, or bytes as they are."""
    if isinstance(headers, dict):
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        headers = b"".join(bytes([len(k)]) + k + struct.pack(">BH", 7, len(v)) + v for k, v in pairs)
    return checked(prelude(len(headers) + len(payload) + 16, len(headers)) + headers + payload)


def prelude(total, headers):
    return checked(struct.pack(">II", total, headers))


def checked(data):
    return data + struct.pack(">I", zlib.crc32(data))


def event(name, /, **payload):
    return packed({":message-type": "event", ":event-type": name}, answers.encode(payload | {"p": "padding"}))


def exception(name, /, **payload):
    return packed({":message-type": "exception", ":exception-type": name}, answers.encode(payload))


def delta(index, **fields):
    return event("contentBlockDelta", contentBlockIndex=index, delta=fields)


def start(index, **fields):
    return event("contentBlockStart", contentBlockIndex=index, start=fields)


def stop(index):
    return event("contentBlockStop", contentBlockIndex=index)


def chunk(data):
    return event("chunk", bytes=base64.b64encode(data).decode())


def converse_stream(answer=answers.TEXT):
    output = []
    if answer.reasoning:
        pieces = [{"text": answer.reasoning}, {"signature": answers.SIGNATURE}]
        output += [*(delta(0, reasoningContent=piece) for piece in pieces), stop(0)]
    output += [*(delta(1, text=piece) for piece in answer.pieces), stop(1)]
    for index, call in enumerate(answer.calls, 2):
        text = json.dumps(call.arguments)
        output.append(start(index, toolUse={"toolUseId": call.id, "name": call.name}))
        output += [delta(index, toolUse={"input": text[:5]}), delta(index, toolUse={"input": text[5:]}), stop(index)]
    finish, usage = event("messageStop", stopReason=_REASONS[answer.stop]), event("metadata", usage=_usage(answer))
    return answers.Stream([event("messageStart", role="assistant")], output, [finish], [usage])


def converse_body(answer=answers.TEXT):
    thought = {"reasoningContent": {"reasoningText": {"text": answer.reasoning, "signature": answers.SIGNATURE}}}
    calls = [{"toolUse": {"toolUseId": id, "name": name, "input": input}} for id, name, input in answer.calls]
    message = {"role": "assistant", "content": [thought] * bool(answer.reasoning) + [{"text": answer.text}, *calls]}
    return {"output": {"message": message}, "stopReason": _REASONS[answer.stop], "usage": _usage(answer)}


def invoke_stream(answer=answers.TEXT):
    parts = answers.stream("anthropic", answer)
    return answers.Stream(*([chunk(frame.partition(b"data: ")[2].strip()) for frame in part] for part in parts))


def _usage(answer):
    total, output, cached, _ = answer.usage
    return {"inputTokens": total - cached, "cacheReadInputTokens": cached, "outputTokens": output}


def valid(call):
    """The body of a call to Converse or CountTokens, once botocore's model has accepted it."""
    from botocore.validate import validate_parameters

    name = {"converse": "Converse", "converse-stream": "ConverseStream", "count-tokens": "CountTokens"}
    shape = _service().operation_model(name[call.path.rpartition("/")[2]]).input_shape
    validate_parameters(call.json | {"modelId": "m"}, shape)
    _check_strings(call.json, shape)
    return call.json


def _check_strings(value, shape):
    """botocore leaves patterns, enumerations and maximum lengths to the service."""
    if shape.type_name == "structure" and not shape.is_document_type:
        for name, each in value.items():
            _check_strings(each, shape.members[name])
    elif shape.type_name == "list":
        for each in value:
            _check_strings(each, shape.member)
    elif shape.type_name == "string":
        assert value in (shape.enum or [value]) and len(value) <= shape.metadata.get("max", len(value))
        assert re.fullmatch(shape.metadata.get("pattern", "(?s).*"), value)
    elif shape.type_name in ("integer", "float"):
        assert value <= shape.metadata.get("max", value)


@cache
def _service():
    from botocore.loaders import Loader
    from botocore.model import ServiceModel

    return ServiceModel(Loader().load_service_model("bedrock-runtime", "service-2"))
