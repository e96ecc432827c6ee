"""What a running gateway holds, read from Linux's /proc."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.environment import wait_for

needs_proc = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads Linux's /proc")


class Holdings(NamedTuple):
    threads: int
    descriptors: int
    megabytes: float
    peak_megabytes: float


def workers(gateway):
    pid = gateway.process.pid
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def holdings(gateway):
    [worker] = wait_for(lambda: workers(gateway), "a worker")
    status = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{worker}/status").read_text()))
    descriptors = len(list(Path(f"/proc/{worker}/fd").iterdir()))
    return Holdings(int(status["Threads"]), descriptors, int(status["VmRSS"]) / 1024, int(status["VmHWM"]) / 1024)
