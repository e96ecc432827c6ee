"""Starts the provider, and a fresh process of each gateway for whoever asks."""

import io
import resource
import statistics
import tempfile
import time
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import trustme

from tests.benchmark.job import Job
from tests.benchmark.load import Load
from tests.benchmark.plain import THREADS
from tests.benchmark.processes import Tree
from tests.benchmark.report import attempt
from tests.support.environment import free_port, wait_for
from tests.support.questions import FORMATS
from tests.support.serve import Served

MODEL = "bench-{format}"
PLAIN = "plain loop"


class Scale(NamedTuple):
    """Factors on the amount of work, the length of paced streams and their number."""

    work: float = 1
    length: float = 1
    streams: float = 1
    settle: float = 0.3  # seconds for what a gateway does after its last answer, such as writing a ledger
    rounds: int = 1


def scaled(number, factor):
    return max(1, round(number * factor))


@dataclass
class Gateway:
    name: str
    url: str
    pid: int | None = None
    model: str = MODEL
    headers: dict = field(default_factory=dict)


class Rig(ExitStack):
    def __init__(self, scale, other=None, provider_port=0):
        super().__init__()
        self.scale, self.other, self._port = scale, other, provider_port

    def __enter__(self):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="sseproxy-")))
        ca, pem_file, tls_port = trustme.CA(), folder / "provider.pem", free_port()
        self._ca_file = str(folder / "ca.pem")
        ca.cert_pem.write_to_path(self._ca_file)
        ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem_file)
        provider = self.enter_context(_served(arguments=["tests.benchmark.provider", self._port, tls_port, pem_file]))
        self.direct = Gateway("direct", provider.url)
        self._tls_url = f"https://127.0.0.1:{tls_port}"
        return self

    @contextmanager
    def sseproxy(self, tls=False, tables=None, headers=None, **server):
        url = self._tls_url if tls else self.direct.url
        suffixes = {"openai": "/v1", "responses": "/v1"}
        usual = {
            "server": server | ({"ca_file": self._ca_file} if tls else {}),
            "providers": {
                format: {"format": format, "base_url": url + suffixes.get(format, ""), "api_key_env": "KEY"}
                for format in FORMATS
            },
            "models": {MODEL.format(format=format): [f"{format}/m"] for format in FORMATS},
        }
        with _served(usual | (tables or {})) as served:
            wait_for(lambda: len(Tree(served.process.pid).pids) > server.get("workers", 1), "every worker")
            yield self._warm(Gateway("sseproxy", served.url, served.process.pid, headers=headers or {}))
            served.stop()  # so that it removes its temporary files

    @contextmanager
    def plain(self, tls=False):
        app = f"tests.benchmark.plain:create_app({self._tls_url if tls else self.direct.url!r})"
        options = ["--bind=127.0.0.1:0", f"--threads={THREADS}", "--keep-alive=75", "--no-control-socket"]
        with _served(arguments=["gunicorn", *options, app], env={"REQUESTS_CA_BUNDLE": self._ca_file}) as served:
            yield self._warm(Gateway(PLAIN, served.url, served.process.pid))

    @contextmanager
    def gateways(self, tls=False):
        """sseproxy, the plain loop and the other gateway, if there is one. That one knows only the plain port."""
        with self.sseproxy(tls) as sseproxy, self.plain(tls) as plain:
            yield [sseproxy, plain, *([self._warm(self.other)] if self.other and not tls else [])]

    def cpu(self, gateway, load, settle=1):
        """Seconds of the gateway's CPU for this load: the median of the rounds. `settle` is a factor on the scale's."""
        tree, found = Tree(gateway.pid), []
        for _ in range(self.scale.rounds):
            before = tree.cpu()
            calls = load.send(gateway)
            time.sleep(self.scale.settle * settle)
            found.append(tree.cpu() - before)
            load.verify(calls)
        return statistics.median(found)

    def rest(self, gateway):
        """Waits, for 20 s at most, until the gateway has worked off what came before."""
        if not gateway.pid:
            return
        tree, deadline, before = Tree(gateway.pid), time.monotonic() + 20, float("-inf")
        while (now := tree.cpu()) - before > 0.02 and time.monotonic() < deadline:
            before = now
            time.sleep(self.scale.settle)

    def _warm(self, gateway):
        for stream in (False, True):
            attempt(gateway.name, Load(Job(stream=stream), repeats=scaled(50, self.scale.work)).run, gateway)
        self.rest(gateway)
        return gateway


@contextmanager
def _served(*arguments, **options):
    served = Served(*arguments, **options).__enter__()
    try:
        yield served
    finally:
        with redirect_stdout(io.StringIO()):  # it prints its log, which does not belong among the tables
            served.__exit__()
