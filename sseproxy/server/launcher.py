"""Runs the gateway under gunicorn, tuned for many long streams. Only here do process-wide settings change."""

import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable
from itertools import count
from math import ceil
from typing import Protocol

from gunicorn.app.base import BaseApplication
from gunicorn.arbiter import Arbiter
from msgspec.structs import replace

from sseproxy.config import Config
from sseproxy.config.schema import Server
from sseproxy.core.errors import ConfigError
from sseproxy.server.capacity import claim_capacity
from sseproxy.server.folder import shared_between_workers
from sseproxy.server.host import KILL_MARGIN
from sseproxy.server.overflow import Overflow
from sseproxy.server.shares import Shares
from sseproxy.server.worker import StreamWorker

SWITCH_INTERVAL = 0.1  # at the default, a saturated worker spends its time handing the lock around
_NEED_A_RESTART = ("host", "port", "workers", "pin_workers", "max_streams", "drain_timeout")


logger = logging.getLogger("sseproxy")


class App(Protocol):
    """A WSGI app that can run as a whole program."""

    def start(self, worker: StreamWorker) -> None: ...

    def reload(self, config: Config) -> None: ...

    def reload_failed(self, error: ConfigError) -> None: ...


def launch(app: App, server: Server, listener: socket.socket, load: Callable[[], Config]) -> None:
    sys.setswitchinterval(SWITCH_INTERVAL)
    gc.freeze()  # so that collections in a worker leave the pages that it shares with the master alone
    with shared_between_workers():
        _Master(_Application(app, server, listener.detach(), load)).run()


class _Application(BaseApplication):  # type: ignore[misc]
    def __init__(self, gateway: App, server: Server, fd: int, load: Callable[[], Config]) -> None:
        self._gateway, self.server, self._fd, self._load = gateway, server, fd, load
        self.shares = Shares(server.workers)
        self.capacity = claim_capacity(server)
        super().__init__()

    def load_config(self) -> None:
        settings = {
            "bind": f"fd://{self._fd}",
            "workers": self.server.workers,
            "worker_class": StreamWorker,
            "threads": self.capacity.threads,
            "worker_connections": self.capacity.threads + self.capacity.connections,
            "graceful_timeout": ceil(self.server.drain_timeout) + KILL_MARGIN,
            "timeout": 120,
            "limit_request_line": 8190,
            "control_socket_disable": True,
            "loglevel": "warning",
            "pre_fork": _seat,
            "post_fork": lambda master, _: master.overflow.leave_to_master(),
            "post_worker_init": lambda worker: self._gateway.start(worker),
        }
        for name, value in settings.items():
            self.cfg.set(name, value)

    def load(self) -> App:
        return self._gateway

    def reconfigure(self, *, announce: bool = False) -> None:
        try:
            config = self._load()
            self._gateway.reload(config)
        except ConfigError as error:
            self._gateway.reload_failed(error)
            if announce:
                logger.error("sseproxy keeps its old configuration: %s", error)
            return
        at_start = {name: getattr(self.server, name) for name in _NEED_A_RESTART}
        self.server = replace(config.server, **at_start)
        if announce:
            waiting = [name for name, value in at_start.items() if getattr(config.server, name) != value]
            logger.warning(
                "sseproxy has reloaded its configuration%s",
                f"; {', '.join(waiting)} will change at a restart" if waiting else "",
            )


def _seat(master: Arbiter, worker: StreamWorker) -> None:
    taken = {each.seat for each in master.WORKERS.values()}
    worker.seat = next(seat for seat in count() if seat not in taken)
    master.app.shares.note(worker.seat, 0)


class _Master(Arbiter):  # type: ignore[misc]
    def start(self) -> None:
        super().start()
        self.overflow = Overflow(self.LISTENERS, self.app.shares, self.app.capacity.connections)

    def wait_for_signals(self, timeout: float = 1.0) -> list[int]:
        return super().wait_for_signals(0 if self.overflow.serve() else timeout)  # type: ignore[no-any-return]

    def handle_hup(self) -> None:
        """Gunicorn would replace the workers, and cut the streams that outlast `graceful_timeout`."""
        self.app.reconfigure(announce=True)
        self.kill_workers(signal.SIGHUP)  # after a failure too, which each worker's status page and metrics must show
