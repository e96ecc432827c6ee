"""What a worker has room for, given the system's limits on descriptors and threads."""

import logging
import resource
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sseproxy.config.schema import Server

SPARE_THREADS = 64  # for refusals and /healthz while every stream is taken
OWN_DESCRIPTORS = 48  # the ledger, the log, name look-ups, modules that load late
DESCRIPTORS_PER_STREAM = 4  # the client's, the provider's, and an idle one on each side
AMPLE_DESCRIPTORS = 1 << 16  # each provider may have idle connections of its own
WAITING = 1024  # connections that may wait beside those, if there are descriptors to spare

log = logging.getLogger("sseproxy")


class Capacity(NamedTuple):
    streams: int
    threads: int  # that serve requests; each call to a provider has one more
    connections: int  # of clients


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
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(wanted, hard) if hard > 0 else wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _thread_limit() -> int | None:
    limits = [resource.getrlimit(resource.RLIMIT_NPROC)[0]]
    with suppress(OSError, ValueError):  # no control group, or no limit in it
        group = Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip()
        limits.append(int(Path(f"/sys/fs/cgroup{group}/pids.max").read_text()))
    return min((limit for limit in limits if limit > 0), default=None)
