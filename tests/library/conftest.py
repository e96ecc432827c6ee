from contextlib import ExitStack, closing

import pytest

import sseproxy
from sseproxy.testing import FakeProvider
from tests.support.questions import question


def body(format="openai", **fields):
    """What `gateway.call` takes."""
    return question(format, "m", **fields) | {"model": "m", "stream": fields.get("stream", False)}


@pytest.fixture
def fake():
    with FakeProvider() as fake:
        yield fake


@pytest.fixture
def records():
    return []


@pytest.fixture
def make(fake, records):
    """`make(config, **hooks)` is a gateway until the test ends, by default on the fake provider."""
    with ExitStack() as stack:

        def start(config=None, **hooks):
            gateway = sseproxy.Gateway(config or fake.config(), on_complete=records.append, **hooks)
            return stack.enter_context(closing(gateway))

        yield start
