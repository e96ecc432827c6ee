"""The private folder in which the workers of one gunicorn master leave their metrics for each other.

Each process that uses the folder holds a shared lock on it, and the last one to leave removes it. That needs no
help from the master, which under stock gunicorn runs none of our code.
"""

import atexit
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_PREFIX = "sseproxy-workers-"

log = logging.getLogger("sseproxy")


def shared_folder() -> Path | None:
    """Returns None outside gunicorn. Its workers have only their parent in common, so that names the folder."""
    if not os.environ.get("SERVER_SOFTWARE", "").startswith("gunicorn/"):
        return None
    try:
        folder = _folder_of(os.getppid())
        _use_until_exit(folder)
    except OSError as error:
        log.warning("/metrics will show one worker at a time: %s", error)
        return None
    return folder


@contextmanager
def shared_between_workers() -> Iterator[None]:
    """Wraps a master's run, so that its counters start at zero and outlast any one worker."""
    with ExitStack() as stack:
        with suppress(OSError):  # each worker meets the same error, and reports it
            folder = _folder_of(os.getpid())
            _remove_if_unused(folder)
            stack.callback(_leave, folder, _join(folder))
        yield


def _folder_of(master: int) -> Path:
    return Path(tempfile.gettempdir(), f"{_PREFIX}{master}")


@cache
def _use_until_exit(folder: Path) -> None:
    atexit.register(_leave, folder, _join(folder))
    for other in folder.parent.glob(f"{_PREFIX}*"):  # a gateway that was killed could not remove its own
        _remove_if_unused(other)


def _join(folder: Path) -> int:
    """Returns the descriptor that holds the lock."""
    while True:  # another process may remove the folder before the lock is ours
        folder.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileNotFoundError), ExitStack() as unless_joined:
            descriptor = _open_private(folder)
            unless_joined.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if os.path.samestat(os.fstat(descriptor), folder.lstat()):
                unless_joined.pop_all()
                return descriptor


def _leave(folder: Path, descriptor: int) -> None:
    os.close(descriptor)
    _remove_if_unused(folder)


def _remove_if_unused(folder: Path) -> None:
    with suppress(OSError):  # it is in use, gone, or another user's
        descriptor = _open_private(folder)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
        finally:
            os.close(descriptor)


def _open_private(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    found = os.fstat(descriptor)
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        os.close(descriptor)
        raise PermissionError(f"{folder} is not private to this user")
    return descriptor
