from contextlib import ExitStack, closing

import pytest
from click.testing import CliRunner
from werkzeug.test import Client

import sseproxy
from sseproxy.cli.main import main
from tests.ops.conftest import redis_server  # noqa: F401
from tests.support.environment import made_up_key, wait_for
from tests.support.questions import question, route


class Site:
    """A folder with a configuration, the commands that are run there, and gateways that serve it."""

    def __init__(self, folder, provider, stack):
        self.folder, self._provider, self._stack = folder, provider, stack
        self.ledger = "sseproxy.db"
        self.configure()

    def configure(self, settings=""):
        (self.folder / "sseproxy.toml").write_text(f"""
            server.ledger = "{self.ledger}"
            providers.p = {{format = "openai", base_url = "{self._provider.url}/v1"}}
            models = {{fast = "p/small", slow = "p/large"}}
            {settings}
        """)

    def run(self, words):
        return CliRunner().invoke(main, words.split(), catch_exceptions=False)

    def keys(self, words):
        done = self.run(f"keys {words}")
        assert done.exit_code == 0, done.stderr
        return done.stdout.strip()

    def gateway(self):
        return Caller(self._stack.enter_context(closing(sseproxy.create_app("sseproxy.toml"))))


class Caller:
    def __init__(self, app):
        self.app, self._client = app, Client(app)

    def ask(self, key=None, model="fast"):
        headers = {"x-api-key": key} if key else {}
        return self._client.post(route("openai"), json=question("openai", model), headers=headers, buffered=True)

    def get(self, path, key=None):
        return self._client.get(path, headers={"x-api-key": key} if key else {})

    def comes_to(self, status, key=None, model="fast"):
        wait_for(lambda: self.ask(key, model).status_code == status, f"status {status}")


@pytest.fixture
def site(tmp_path, provider, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEAM_KEY", made_up_key("TEAM_KEY"))
    monkeypatch.setattr("sseproxy.storage.keys.directory.INTERVAL", 0.02)
    with ExitStack() as stack:
        yield Site(tmp_path, provider, stack)


@pytest.fixture
def on_redis(redis_server, site):  # noqa: F811
    site.ledger = redis_server.address.url
    site.configure()
    return site


@pytest.fixture(params=["site", "on_redis"])
def anywhere(request):
    return request.getfixturevalue(request.param)
