"""Fixtures that serve a `Gateway` in the tests' own process."""

from contextlib import ExitStack

import pytest

import sseproxy
from sseproxy.web.threaded import serving
from tests.support.environment import made_up_key, wait_for

KEYS = ("KEY_A", "KEY_B", "KEY_C", "TEAM_KEY", "ADMIN_KEY")


class Embedded:
    """A `Gateway` in this process. It starts sooner than `sseproxy serve`, and its records are at hand."""

    def __init__(self, tables):
        self.records, self.url = [], None
        self.app = sseproxy.Gateway(sseproxy.Config.from_dict(tables), on_complete=self.records.append)

    def record(self, number=1):
        wait_for(lambda: len(self.records) >= number, f"record {number}")
        return sorted(self.records, key=lambda record: record.started_at)[number - 1]


@pytest.fixture
def embed(monkeypatch):
    """`embed(providers, models, keys, **server)` serves a gateway until the test ends."""
    for variable in KEYS:
        monkeypatch.setenv(variable, made_up_key(variable))

    def start(providers, models=None, keys=None, *, hide_socket=False, **server):
        gateway = Embedded({"providers": providers, "models": models or {}, "keys": keys or {}, "server": server})

        def app(environ, start_response):
            hidden = {"werkzeug.socket": None} if hide_socket else {}
            return gateway.app(environ | hidden, start_response)

        gateway.url = f"http://127.0.0.1:{stack.enter_context(serving(app))}"
        return gateway

    with ExitStack() as stack:
        yield start


@pytest.fixture
def single(embed, provider):
    """`single(format, **server)` is a gateway that sends every model to the provider, with KEY_A."""
    return lambda format="openai", **server: embed({"p": provider.table(format, api_key_env="KEY_A")}, **server)


@pytest.fixture
def chain(embed, provider):
    """`chain(format, format, **server)` is a gateway that tries the model `m` as a/first, then as b/second."""

    def start(first="openai", second=None, **server):
        providers = {"a": provider.table(first, api_key_env="KEY_A"), "b": provider.table(second or first)}
        return embed(providers, {"m": ["a/first", "b/second"]}, **server)

    return start
