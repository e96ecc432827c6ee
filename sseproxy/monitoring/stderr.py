"""A standard error that never blocks, so that a log which nobody reads cannot stop the service."""

import io
import json
import os
import select
import time
from collections.abc import Iterator
from typing import Any

from sseproxy.monitoring.spool import Spool

MAX_WAITING = 10_000  # lines
_ATOMIC = getattr(select, "PIPE_BUF", 512)  # a longer write to a pipe may be mixed with another worker's


def timestamp() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def json_line(**fields: Any) -> str:
    return json.dumps({"time": timestamp(), **fields}, separators=(",", ":"))


class Stderr(io.TextIOBase):
    """Lines wait in memory for a thread to write them. Past `MAX_WAITING` they are dropped and counted."""

    encoding, errors = "utf-8", "backslashreplace"

    def __init__(self, descriptor: int = 2) -> None:
        self.as_json = False
        self.dropped = self._reported = 0
        self._descriptor = descriptor
        self._spool = Spool(self._deliver, limit=MAX_WAITING, pause=0.02)
        self._unfinished = ""

    def fileno(self) -> int:
        return self._descriptor

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        """For text from anywhere in the process: gunicorn, a warning, a traceback."""
        whole, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
        if newline:
            self.line(json_line(message=whole) if self.as_json else whole)
        return len(text)

    def line(self, text: str) -> None:
        if not self._spool.put(text):
            self.dropped += 1

    def _deliver(self, lines: list[str]) -> None:
        if lost := self.dropped - self._reported:
            self._reported += lost
            message = f"{lost} log lines were dropped, because nothing read the log"
            lines = [json_line(level="warning", message=message) if self.as_json else message, *lines]
        try:
            for data in _writes(lines):
                while data:
                    data = data[self._write_some(data) :]
        except OSError:
            pass  # the log is closed or its disk is full, and there is nowhere to say so

    def _write_some(self, data: bytes) -> int:
        try:
            return os.write(self._descriptor, data)
        except BlockingIOError:  # another process has made the shared pipe non-blocking
            time.sleep(0.02)
            return 0


def _writes(lines: list[str]) -> Iterator[bytes]:
    data = b""
    for line in lines:
        encoded = f"{line}\n".encode(Stderr.encoding, Stderr.errors)
        if len(data) + len(encoded) > _ATOMIC:
            yield data
            data = b""
        data += encoded
    yield data


STDERR = Stderr()
