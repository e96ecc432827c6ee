import socket
import subprocess
from contextlib import ExitStack, closing, suppress

import pytest
import redis

from sseproxy.accounting import writer
from sseproxy.storage.ledger.store import open_ledger
from sseproxy.storage.location import RedisAddress
from tests.ops import samples
from tests.ops.programs import program
from tests.support.environment import free_port, made_up_key, wait_for


class RedisServer:
    def __init__(self, program, folder, cluster=False):
        self.port = free_port()
        self.address = RedisAddress(f"redis://127.0.0.1:{self.port}/0", None)
        self._command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--dir", folder]
        if cluster:
            self._command += ["--cluster-enabled", "yes", "--cluster-port", str(free_port())]

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_for(self._answers, "Redis to start")

    def client(self):
        return redis.Redis("127.0.0.1", self.port, decode_responses=True)

    def stop(self):
        self.process.terminate()  # it saves its data first
        self.process.wait()

    def _answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(b"PING\r\n")
            return connection.recv(100).startswith(b"+PONG")


@pytest.fixture
def redis_server(tmp_path):
    server = RedisServer(program("redis-server", "valkey-server"), tmp_path)
    server.start()
    yield server
    server.process.kill()
    server.process.wait()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "ledger.db"


@pytest.fixture(params=["sqlite", "redis"])
def location(request, file):
    return file if request.param == "sqlite" else request.getfixturevalue("redis_server").address


@pytest.fixture
def ledger(location):
    with closing(open_ledger(location)) as ledger:
        yield ledger


@pytest.fixture
def operations():
    """Takes what `samples.operations` takes, and closes them when the test ends."""
    with ExitStack() as stack:
        yield lambda *arguments, **more: stack.enter_context(closing(samples.operations(*arguments, **more)))


@pytest.fixture(autouse=True)
def _key_and_quick_retries(monkeypatch):
    monkeypatch.setenv("TEAM_KEY", made_up_key("TEAM_KEY"))
    monkeypatch.setattr(writer, "RETRY_SECONDS", 0)
    monkeypatch.setattr("sseproxy.accounting.writer.INTERVAL", 0.02)
