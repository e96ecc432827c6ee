"""Starts the gateway under gunicorn, sized for many long streams. Only here do process-wide settings change."""

import gc
import logging
import platform
import resource
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any, Protocol

import gunicorn
from gunicorn.app.base import BaseApplication
from msgspec.structs import replace

from sseproxy.config import Config
from sseproxy.config.schema import Server
from sseproxy.core.errors import ConfigError
from sseproxy.server import internals
from sseproxy.server.folder import shared_between_workers
from sseproxy.server.host import KILL_MARGIN
from sseproxy.server.load import WorkerLoads
from sseproxy.server.refusals import LoadShedder
from sseproxy.server.worker import Capacity, StreamWorker

GUNICORN = "gunicorn>=27.0.1,<27.1"
SPARE_THREADS = 64  # for refusals and /healthz while every stream is taken
OWN_DESCRIPTORS = 48  # the ledger, the log, name look-ups, modules that load late
DESCRIPTORS_PER_STREAM = 4  # the client's, the provider's, and an idle one on each side
AMPLE_DESCRIPTORS = 1 << 16  # each provider may have idle connections of its own
WAITING = 1024  # connections that may wait beside those, if there are descriptors to spare
SWITCH_INTERVAL = 0.1  # at the default, a saturated worker spends its time handing the interpreter's lock around
LARGE_BLOCK = 1 << 21  # bytes; a larger one goes back to the system once it is freed
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from malloc.h
_NEED_A_RESTART = ("host", "port", "workers", "pin_workers", "max_streams", "drain_timeout")

log = logging.getLogger("sseproxy")


class App(Protocol):
    """A WSGI app that can run as a whole program."""

    def start(self, worker: StreamWorker) -> None: ...

    def reload(self, config: Config) -> None: ...

    def reload_failed(self, error: ConfigError) -> None: ...


def check_system() -> None:
    """Raises ConfigError if the server cannot run here."""
    try:
        tempfile.TemporaryFile().close()  # gunicorn keeps each worker's heartbeat in one
    except OSError:
        raise ConfigError("there is no writable temporary folder; set TMPDIR to one, such as /dev/shm") from None
    if missing := internals.missing_parts():
        raise ConfigError(
            f"gunicorn {gunicorn.__version__} lacks what sseproxy needs ({', '.join(missing)}); "
            f"run pip install '{GUNICORN}'"
        )


def launch(app: App, server: Server, listener: socket.socket, load: Callable[[], Config]) -> None:
    sys.setswitchinterval(SWITCH_INTERVAL)
    _keep_little_free_memory()
    gc.freeze()  # so that collections in a worker leave the pages that it shares with the master alone
    with shared_between_workers():
        _Application(app, server, listener.detach(), load).run()


def _keep_little_free_memory() -> None:
    """Left alone, glibc keeps freed blocks of up to 32 MB for each thread's arena, and no limit of ours sees those."""
    if platform.libc_ver()[0] == "glibc":
        with suppress(ImportError):  # Python can be built without it
            import ctypes

            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, LARGE_BLOCK)
            mallopt(_M_TRIM_THRESHOLD, LARGE_BLOCK)
            mallopt(_M_ARENA_MAX, 1)  # one thread runs Python at a time, so more arenas only keep more free memory


class _Application(BaseApplication):  # type: ignore[misc]
    def __init__(self, gateway: App, server: Server, fd: int, load: Callable[[], Config]) -> None:
        self._gateway, self.server, self._fd, self._load = gateway, server, fd, load
        self.loads = WorkerLoads(server.workers)
        self.capacity = claim_capacity(server)
        self._shedder = LoadShedder(self.loads, self.capacity.connections)
        super().__init__()

    def run(self) -> None:
        # The workers reload after the master, even if that failed, since their status pages must show the failure.
        internals.run_master(self, on_turn=self._shedder.serve, on_hup=partial(self.reconfigure, announce=True))

    def load_config(self) -> None:
        settings = {
            "bind": f"fd://{self._fd}",
            "workers": self.server.workers,
            "threads": self.capacity.threads,
            "worker_connections": self.capacity.threads + self.capacity.connections,
            "graceful_timeout": ceil(self.server.drain_timeout) + KILL_MARGIN,
            "timeout": 120,
            "limit_request_line": 8190,
            "control_socket_disable": True,
            "loglevel": "warning",
            "pre_fork": self._before_fork,
            "post_fork": lambda _master, _worker: self._shedder.close_inherited(),
            **internals.worker_settings(partial(StreamWorker, self)),
        }
        for name, value in settings.items():
            self.cfg.set(name, value)

    def load(self) -> App:
        return self._gateway

    def _before_fork(self, master: Any, worker: Any) -> None:
        self.loads.publish(internals.assign_index(master, worker), connections=0)

    def start_worker(self, worker: StreamWorker) -> None:
        self._gateway.start(worker)

    def reconfigure(self, *, announce: bool = False) -> None:
        try:
            config = self._load()
            self._gateway.reload(config)
        except ConfigError as error:
            self._gateway.reload_failed(error)
            if announce:
                log.error("sseproxy keeps its old configuration: %s", error)
            return
        at_start = {name: getattr(self.server, name) for name in _NEED_A_RESTART}
        self.server = replace(config.server, **at_start)
        if announce:
            waiting = [name for name, value in at_start.items() if getattr(config.server, name) != value]
            log.warning(
                "sseproxy has reloaded its configuration%s",
                f"; {', '.join(waiting)} will change at a restart" if waiting else "",
            )


def claim_capacity(server: Server) -> Capacity:
    """Raises the limit on open files as far as needed, and warns of any limit that stays too low."""
    needed = OWN_DESCRIPTORS + DESCRIPTORS_PER_STREAM * server.max_streams
    files = _raise_file_limit(max(2 * needed, AMPLE_DESCRIPTORS))
    streams = max(min(server.max_streams, (files - OWN_DESCRIPTORS) // DESCRIPTORS_PER_STREAM), 1)
    if streams < server.max_streams:
        log.warning(
            "The limit of %d open files leaves a worker room for %d streams, and more get a 503. "
            "For max_streams = %d, raise it to %d (ulimit -n, LimitNOFILE).",
            *(files, streams, server.max_streams, needed),
        )
    threads = server.workers * (2 * streams + SPARE_THREADS)
    if (allowed := _thread_limit()) and allowed < threads:
        log.warning(
            "The limit of %d threads is too low for max_streams, and requests past it get a 503. "
            "Raise it to %d (ulimit -u, TasksMax, --pids-limit).",
            *(allowed, threads),
        )
    connections = min(files - OWN_DESCRIPTORS - 2 * streams, 2 * streams + WAITING)
    return Capacity(streams, streams + SPARE_THREADS, max(connections, streams + 2))


def _raise_file_limit(wanted: int) -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return wanted
    with suppress(ValueError, OSError):
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _thread_limit() -> int | None:
    limits = [resource.getrlimit(resource.RLIMIT_NPROC)[0]]
    with suppress(OSError, ValueError):  # no control group, or no limit in it
        group = Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip()
        limits.append(int(Path(f"/sys/fs/cgroup{group}/pids.max").read_text()))
    return min((limit for limit in limits if limit > 0), default=None)
