"""One request through a `Gateway` in this process, with a mock as its provider.

    trip = through("anthropic", "openai", {"temperature": 0}, reply=answers.CALLS, stream=True)
    trip.sent      # the body that the provider got
    trip.result    # what the client got, strictly read; also .json, .events and .status
    trip.record

`fields` go over a plain question in the client's format, and further keywords into the provider's table.
`reply` is an `Answer`, a JSON body, a list of stream events, or bytes.
"""

import json
import re
from dataclasses import dataclass

import responses
from werkzeug.test import Client

import sseproxy
from tests.support import answers, reader
from tests.support.questions import FORMATS, PAIRS, family, question, route

CROSS = [(client, provider) for client, provider in PAIRS if client != provider]
BASE_URL = "http://provider.invalid"
STOP = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}


def others(format):
    return [each for each in FORMATS if each != family(format)]


@dataclass
class Trip:
    client: str
    status: int
    headers: dict
    body: bytes
    record: sseproxy.Record
    calls: list  # the requests that the provider got

    @property
    def sent(self):
        assert self.calls, self.body
        return json.loads(self.calls[-1].body)

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        return [json.loads(data) for _, data in reader.events(self.body) if data != "[DONE]"]

    @property
    def result(self):
        return reader.read(self.client, self.body, self.headers["content-type"])

    @property
    def dropped(self):
        # The default reply is plain text, which is flawed where JSON or a call was demanded.
        assert self.status == 200 or self.record.flaw, self.body
        return self.record.dropped

    def assert_refused(self, field):
        assert (self.status, self.calls) == (400, [])
        assert f"`{field}`" in self.result.error


def through(client, provider, fields=None, reply=answers.TEXT, *, stream=False, model="m", status=200, **settings):
    tables = {"providers": {"p": {"format": provider, "base_url": BASE_URL, **settings}}}
    return send(tables, client, asked(client, fields, model, stream), [(status, provider, reply)], model, stream)


def asked(client, fields, model="m", stream=False):
    body = question(client, model, **({"stream": True} if stream else {}))
    if client == "openai" and stream:
        body["stream_options"] = {"include_usage": True}
    (body["request"] if client == "cloudcode" else body).update(fields or {})
    return body


def send(tables, client, body, replies, model="m", stream=False, *, path=None, headers=None):
    """`replies` has a (status, format, reply) for each call to a provider, and maybe headers. The last repeats."""
    records, calls = [], []
    gateway = sseproxy.Gateway(sseproxy.Config.from_dict(tables), on_complete=records.append)

    def answer(request):
        status, format, reply, *more = replies[min(len(calls), len(replies) - 1)]
        calls.append(request)
        reply = reply(json.loads(request.body)) if callable(reply) else reply
        streamed = "streamGenerate" in request.url or json.loads(request.body).get("stream")
        return status, dict(*more), _spelled(format, reply, streamed)

    with responses.RequestsMock(assert_all_requests_are_fired=False) as mock:
        mock.add_callback("POST", re.compile(".*"), answer, content_type="application/json")
        path = path or route(client, model, stream=stream)
        got = Client(gateway).post(path, data=json.dumps(body), headers=headers, buffered=True)
    [record] = records
    return Trip(client, got.status_code, got.headers, got.data, record, calls)


def _spelled(format, reply, streamed):
    if isinstance(reply, answers.Answer):
        return b"".join(answers.stream(format, reply).whole) if streamed else answers.body(format, reply)
    if isinstance(reply, list):
        return b"".join(each if isinstance(each, bytes) else answers.frame(each, each.get("type")) for each in reply)
    return reply if isinstance(reply, bytes) else json.dumps(reply).encode()


def values(node):
    """Everything in a JSON value, at any depth."""
    yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from values(child)


def having(node, name):
    """The values of every field of this name."""
    return [each[name] for each in values(node) if isinstance(each, dict) and name in each]


# Replies that no `Answer` describes


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def completion(finish_reason="stop", usage=None, **message):
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish_reason}
    return {"id": "c", "object": "chat.completion", "choices": [choice], "usage": usage}


def chat_call(arguments, id="a", name="weather"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def message(*content, stop_reason="end_turn", **usage):
    head = {"id": "msg", "type": "message", "role": "assistant", "model": "m", "content": list(content)}
    return head | {"stop_reason": stop_reason, "usage": {"input_tokens": 1, "output_tokens": 1} | usage}


def response(*output, **fields):
    return {"id": "resp", "object": "response", "status": "completed", "output": list(output), **fields}


def candidate(*parts, reason="STOP", **fields):
    return {"candidates": [{"content": {"role": "model", "parts": list(parts)}, "finishReason": reason}], **fields}
