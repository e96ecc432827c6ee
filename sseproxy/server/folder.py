"""The private folder in which the workers of one gunicorn master leave their metrics for each other."""

import logging
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

log = logging.getLogger("sseproxy")


def shared_folder() -> Path | None:
    """None outside gunicorn. Its workers have nothing in common but their parent, which names the folder."""
    if not os.environ.get("SERVER_SOFTWARE", "").startswith("gunicorn/"):
        return None
    try:
        folder = _folder_of(os.getppid())
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        if found.st_uid != os.getuid() or stat.S_ISLNK(found.st_mode) or found.st_mode & 0o077:
            raise PermissionError(f"{folder} is not private to this user")
    except OSError as error:
        log.warning("/metrics will show one worker at a time: %s", error)
        return None
    return folder


@contextmanager
def shared_between_workers() -> Iterator[None]:
    """Wraps a master's run, so that its counters start at zero and its folder does not outlive it."""
    master = os.getpid()
    _remove(master)
    try:
        yield
    finally:
        if os.getpid() == master:  # a forked worker leaves through this block too
            _remove(master)


def _remove(master: int) -> None:
    with suppress(OSError):  # there may be no temporary folder at all
        shutil.rmtree(_folder_of(master))


def _folder_of(master: int) -> Path:
    return Path(tempfile.gettempdir(), f"sseproxy-workers-{master}")
