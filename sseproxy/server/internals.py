"""Every use of gunicorn's undocumented parts. `missing_parts` looks for them before the server starts.

Gunicorn is imported only inside functions, since a gateway under another server loads this module too.
"""

import logging
import re
import selectors
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from itertools import count
from math import inf
from types import SimpleNamespace
from typing import Any, Protocol

Receive = Callable[[int], bytes]

# Each name starts at one of the objects that `_samples` makes.
_PARTS = """
    arbiter.LISTENERS arbiter.WORKERS arbiter.handle_hup arbiter.kill_workers arbiter.wait_for_signals
    worker.alive worker.cfg worker.ppid worker.sockets worker.notify worker.init_process worker.init_signals
    worker.handle_error worker.handle_exit worker.handle_quit worker.handle_request worker.log.error_log
    worker.method_queue.defer worker.method_queue.fileno worker.method_queue.run_callbacks
    parser.unreader.take_buffered parser.unreader.unread errors.NoMoreData
    sized_body.reader.length sized_body.reader.unreader.sock
    chunked_body.failed chunked_body.reader.parser chunked_body.reader.req.unreader.sock
"""


def missing_parts() -> list[str]:
    """Names what this module needs and the installed gunicorn lacks."""
    try:
        samples = _samples()
    except (ImportError, AttributeError, TypeError) as error:
        return [str(error)]
    return [name for name in _PARTS.split() if not _has(samples, name)]


def _samples() -> SimpleNamespace:
    from gunicorn.arbiter import Arbiter
    from gunicorn.config import Config
    from gunicorn.http import RequestParser, errors
    from gunicorn.workers.gthread import ThreadWorker

    cfg = Config()

    def parser_of(header: bytes) -> Any:
        client = SimpleNamespace(recv=lambda _: b"POST / HTTP/1.1\r\nhost: x\r\n" + header + b"\r\n\r\n")
        return RequestParser(cfg, client, ("127.0.0.1", 0))

    worker = ThreadWorker(0, 0, [], None, 0, cfg, cfg.logger_class(cfg))
    worker.tmp.close()
    return SimpleNamespace(
        arbiter=Arbiter,
        worker=worker,
        errors=errors,
        parser=parser_of(b""),
        sized_body=next(parser_of(b"content-length: 1")).body,
        chunked_body=next(parser_of(b"transfer-encoding: chunked")).body,
    )


def _has(root: object, dotted_name: str) -> bool:
    try:
        reduce(getattr, dotted_name.split("."), root)
    except AttributeError:
        return False
    return True


@dataclass(eq=False, slots=True)
class Connection:
    """A client's connection to a worker. Gunicorn reads `sock`, `client` and `server`."""

    sock: socket.socket
    client: Any
    server: Any
    authenticated: bool = False  # it has shown a key, or needs none
    received: bytes = b""  # the start of the next request
    to_discard: float = 0  # bytes that come before that request: the rest of a body that was refused
    deadline: float = 0  # when it is closed, if it is still waiting
    request: Any = None  # gunicorn's, while a thread serves it

    def unread_bytes(self) -> float:
        """How much of the request's body is still to come. An unfinished chunked body counts as infinite."""
        if not (request := self.request):
            return 0
        reader = request.body.reader
        if hasattr(reader, "length"):
            return int(reader.length)
        return inf if reader.parser or request.body.failed else 0


@contextmanager
def wrapped_receive(body: Any, wrap: Callable[[Receive], Receive]) -> Iterator[bool]:
    """Wraps the socket's `recv` below gunicorn's `wsgi.input`. Yields False if `body` has no such socket."""
    reader = getattr(body, "reader", None)
    unreader: Any = getattr(getattr(reader, "req", reader), "unreader", None)
    if not hasattr(unreader, "sock"):
        yield False
        return
    sock = unreader.sock
    unreader.sock = SimpleNamespace(recv=wrap(sock.recv))
    try:
        yield True
    finally:
        unreader.sock = sock


class Stoppable(Protocol):
    """A worker, ours or gunicorn's own. It is no longer alive once it has been told to stop."""

    cfg: Any

    @property
    def alive(self) -> bool: ...


def stock_worker() -> Stoppable | None:
    """Gunicorn's own worker tells an app nothing, but the handler of SIGTERM is one of its methods."""
    owner: Any = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return owner if hasattr(owner, "alive") and hasattr(owner, "cfg") else None


class BaseWorker:
    """Drives gunicorn's threaded worker. A subclass brings the loop."""

    def __init__(self, worker: Any) -> None:
        from gunicorn import http

        self._worker, self._http = worker, http
        self.cfg = worker.cfg
        self.index: int = worker.index  # its number among the running workers
        self.master_pid: int = worker.ppid
        self.listeners: Sequence[socket.socket] = worker.sockets
        worker.log.error_log.addFilter(_without_the_request)

    def start(self) -> None:
        """Runs before the loop. An error here stops the whole server."""
        raise NotImplementedError

    def run(self) -> None:
        raise NotImplementedError

    def on_reload(self) -> None:
        """Runs on the loop's thread after SIGHUP."""
        raise NotImplementedError

    def on_interrupt(self) -> None:
        """Runs in the handler of SIGINT and SIGQUIT, so it may take no lock."""
        raise NotImplementedError

    @property
    def alive(self) -> bool:
        return self._worker.alive  # type: ignore[no-any-return]

    def stop(self) -> None:
        self._worker.handle_exit(signal.SIGTERM, None)

    def heartbeat(self) -> None:
        self._worker.notify()

    def defer(self, callback: Callable[..., None], *args: object) -> None:
        """Has the loop make the call. Any thread or signal handler may ask."""
        self._worker.method_queue.defer(callback, *args)

    def watch_deferred(self, poller: selectors.BaseSelector) -> None:
        queue = self._worker.method_queue
        poller.register(queue.fileno(), selectors.EVENT_READ, queue.run_callbacks)

    def respond(self, conn: Connection) -> bool:
        """Serves the request whose head has arrived, and returns whether the connection can take another.

        Raises OSError if the client has left or stalled.
        """
        parser = self._http.RequestParser(self.cfg, conn.sock, conn.client)
        parser.unreader.unread(conn.received)
        try:
            conn.request = next(parser)
            keep_open = self._worker.handle_request(conn.request, conn)
            conn.received = parser.unreader.take_buffered()
            conn.to_discard = conn.unread_bytes()
        except (OSError, StopIteration, self._http.errors.NoMoreData):
            raise ConnectionError from None
        except Exception as error:
            self._worker.handle_error(conn.request, conn.sock, conn.client, error)
            return False
        return bool(keep_open) and conn.to_discard < inf


def _without_the_request(entry: logging.LogRecord) -> bool:
    """Gunicorn quotes the URL or the header that it could not parse, and either may hold a key."""
    if harmless := re.match(r"Invalid request from ip=\S*: [A-Za-z ]*|Error handling request", str(entry.msg)):
        entry.msg, entry.args = harmless[0], ()
    return True


def worker_settings(make_worker: Callable[[Any], BaseWorker]) -> dict[str, Any]:
    """The settings with which gunicorn runs one of our workers in each of its own."""
    from gunicorn.workers.gthread import ThreadWorker

    class Worker(ThreadWorker):  # type: ignore[misc]
        def init_process(self) -> None:
            self.delegate = make_worker(self)
            super().init_process()

        def init_signals(self) -> None:
            super().init_signals()
            signal.signal(signal.SIGHUP, lambda *_: self.delegate.defer(self.delegate.on_reload))

        def handle_quit(self, *_: object) -> None:
            self.delegate.on_interrupt()

        def run(self) -> None:
            self.delegate.run()

    return {"worker_class": Worker, "post_worker_init": lambda worker: worker.delegate.start()}


def assign_index(arbiter: Any, worker: Any) -> int:
    """Gives a worker that is about to be forked the lowest number that no running worker has."""
    taken = {each.index for each in arbiter.WORKERS.values()}
    worker.index = index = next(number for number in count() if number not in taken)
    return index


def run_master(
    application: Any, on_turn: Callable[[Sequence[socket.socket]], bool], on_hup: Callable[[], None]
) -> None:
    """`on_turn` gets the listeners in each turn of the master's loop, and returns whether it has more to do."""
    from gunicorn.arbiter import Arbiter

    class Master(Arbiter):  # type: ignore[misc]
        def wait_for_signals(self, timeout: float = 1.0) -> Any:
            is_busy = on_turn(self.LISTENERS)
            return super().wait_for_signals(0 if is_busy else timeout)

        def handle_hup(self) -> None:
            """Gunicorn would replace the workers, and cut the streams that outlast `graceful_timeout`."""
            on_hup()
            self.kill_workers(signal.SIGHUP)

    Master(application).run()
