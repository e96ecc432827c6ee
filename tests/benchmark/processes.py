"""CPU time, memory and connections of a process and all its descendants, from Linux's /proc."""

import re
import time
from contextlib import suppress
from pathlib import Path

PROC = Path("/proc")


class Tree:
    def __init__(self, root):
        parents = {}
        for stat in PROC.glob("[0-9]*/stat"):
            with suppress(OSError):
                parents[int(stat.parent.name)] = int(stat.read_bytes().rpartition(b")")[2].split()[1])
        self.pids = [root]
        for pid in self.pids:
            self.pids += [child for child, parent in parents.items() if parent == pid]

    def cpu(self):
        """Seconds. A process's CPU clock counts ended threads too, and in nanoseconds where /proc has 10 ms ticks."""
        return sum(time.clock_gettime(~pid * 8 + 2) for pid in self.pids)  # Python lacks clock_getcpuclockid

    def megabytes(self):
        """The proportional set size, which counts the pages that workers share once."""
        texts = [(PROC / f"{pid}/smaps_rollup").read_text() for pid in self.pids]
        return sum(int(re.search(r"\nPss: *(\d+)", text)[1]) for text in texts) * 1024 / 1e6

    def peak_added(self, work):
        """Megabytes by which the resident size of the last process rose at its highest while `work` ran."""
        folder = PROC / str(self.pids[-1])

        def peak():
            return int(re.search(r"VmHWM:\s*(\d+)", (folder / "status").read_text())[1]) * 1024 / 1e6

        (folder / "clear_refs").write_text("5")  # sets the peak to the present size
        before = peak()
        work()
        return peak() - before

    def connections(self, port):
        """How many connections to this port each descendant holds."""
        rows = [line.split() for line in (PROC / "net/tcp").read_text().splitlines()]
        established = {f"socket:[{row[9]}]" for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "01"}
        return [len(established.intersection(_open_files(pid))) for pid in self.pids[1:]]


def _open_files(pid):
    for link in (PROC / f"{pid}/fd").iterdir():
        with suppress(OSError):
            yield str(link.readlink())


class Theft:
    """The share of CPU time that a virtual machine's host withheld, which distorts every figure."""

    def __init__(self):
        self._stolen = self._all = 0
        self.since_last_look()

    def since_last_look(self):
        ticks = list(map(int, (PROC / "stat").read_text().split()[1:9]))
        share = (ticks[7] - self._stolen) / max(sum(ticks) - self._all, 1)
        self._stolen, self._all = ticks[7], sum(ticks)
        return share
