"""A scripted model that is cut off, and that goes on from whatever it is given."""

import json
import re
from dataclasses import dataclass, field, replace

import responses
from werkzeug.test import Client

import sseproxy
from tests.support import answers, reader
from tests.support.questions import FORMATS, question, route
from tests.translate.rig import values

STORY = answers.Answer(("Grüße: the river rose at dawn, ", "and by noon 北🙂 the ferry ", "had left its moor", "ing."))


def given(body, text):
    """The longest start of `text` that a request holds as one string."""
    return max((each for each in values(body) if isinstance(each, str) and text.startswith(each)), key=len, default="")


def last_words(body):
    found = (re.search("<last_words>(.*)</last_words>", each, re.DOTALL) for each in values(body) if type(each) is str)
    return next((each[1] for each in found if each), "")


def rest_of(answer, body, manner="repeats", size=5):
    """`manner` is what it does first: "repeats" the words that it is asked to, "restarts", or "goes on" at once."""
    said = given(body, answer.text)
    start = {"repeats": len(said) - len(last_words(body)), "restarts": 0, "goes on": len(said)}[manner]
    text = answer.text[start:]
    return replace(answer, pieces=tuple(text[at : at + size] for at in range(0, len(text), size)))


def whole(format, answer):
    return b"".join(answers.stream(format, answer).whole)


def cut_after(format, answer, marker):
    """Up to the end of the first frame that holds `marker`."""
    frames = answers.stream(format, answer).whole
    return b"".join(frames[: next(at for at, frame in enumerate(frames) if marker.encode() in frame) + 1])


@dataclass
class Run:
    client: str
    status: int = 0
    body: bytes = b""
    content_type: str = ""
    calls: list = field(default_factory=list)  # (provider, body)
    records: list = field(default_factory=list)

    @property
    def result(self):
        return reader.read(self.client, self.body, self.content_type)

    @property
    def events(self):
        return [json.loads(data) for _, data in reader.events(self.body) if data != "[DONE]"]

    @property
    def record(self):
        return self.records[-1]


def run(client, targets, plays, *, on_cut="continue", array=False, fields=None, server=None, **provider):
    """Each call gets the next play: bytes, (status, bytes), or a function of the provider's format and the body."""
    tables = {
        "server": server or {},
        "providers": {name: {"format": name, "base_url": f"http://{name}.invalid", **provider} for name in FORMATS},
        "models": {"m": {"targets": [f"{name}/m{at}" for at, name in enumerate(targets)], "on_cut": on_cut}},
    }
    done = Run(client)
    gateway = sseproxy.Gateway(sseproxy.Config.from_dict(tables), on_complete=done.records.append)

    def answer(request):
        format, body = re.match(r"http://(\w+)", request.url)[1], json.loads(request.body)
        play = plays[min(len(done.calls), len(plays) - 1)]
        done.calls.append((format, body))
        reply = play(format, body) if callable(play) else play
        return (reply[0], {}, reply[1]) if isinstance(reply, tuple) else (200, {}, reply)

    usage = {"stream_options": {"include_usage": True}} if client == "openai" else {}
    with responses.RequestsMock(assert_all_requests_are_fired=False) as mock:
        mock.add_callback("POST", re.compile(".*"), answer)
        body = question(client, stream=True, **usage, **(fields or {}))
        got = Client(gateway).post(route(client, stream=True, array=array), json=body, buffered=True)
    gateway.close()
    done.status, done.body, done.content_type = got.status_code, got.data, got.content_type
    return done
