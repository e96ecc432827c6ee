import threading

import pytest

from tests.engine.resume.model import STORY, rest_of
from tests.ops.conftest import redis_server  # noqa: F401
from tests.support import answers
from tests.support.client import ask, send
from tests.support.provider import Reply, answering

NAME = {"idempotency-key": "first"}
ADDRESS = "/v1/answers/first"


@pytest.fixture(params=["sqlite", "redis"])
def store(request, tmp_path):
    """A value for `stored_responses`."""
    is_file = request.param == "sqlite"
    return str(tmp_path / "responses.db") if is_file else request.getfixturevalue("redis_server").address.url


@pytest.fixture
def file(tmp_path):
    return str(tmp_path / "responses.db")


@pytest.fixture
def go_on():
    return threading.Event()


def paused(until, marker=b"ferry"):
    """The story, with a pause after the first frame that holds `marker`."""

    def reply(call):
        frames = answers.stream(call.format, STORY).whole
        at = next(place for place, frame in enumerate(frames) if marker in frame) + 1
        return Reply(*frames[:at], until, *frames[at:])

    return reply


def the_rest(call):
    return answering(rest_of(STORY, call.json))(call)


def post(gateway, format="openai", model="m", headers=NAME, stream=True, **options):
    return ask(gateway.url, format, model, headers=headers, stream=stream, **options)


def get(gateway, format="openai", address=ADDRESS, method="GET", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return send(gateway.url + address, headers=headers, format=format, method=method)


def leave_early(gateway, *arguments, **options):
    """Returns what the client had."""
    response = post(gateway, *arguments, **options)
    seen = response.read_until(b"ferry")
    response.close()
    return seen
