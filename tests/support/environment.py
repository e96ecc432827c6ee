"""Keeps tests apart from the machine that runs them.

`conftest.py` applies `clean_environment` to every test. Pass it to each subprocess too. A switch that a
test must still see, such as one for a long run, needs a name that starts with `SSEPROXY_TEST_`.
"""

import os
import socket
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 30  # seconds; only a failing test waits this long

_KEPT = {"PATH", "LANG", "TZ", "TMPDIR", "TEMP", "TMP", "SYSTEMROOT", "LD_LIBRARY_PATH", "CI"}
_KEPT_PREFIXES = ("SSEPROXY_TEST_", "PYTEST_", "COVERAGE_", "HYPOTHESIS_", "PLAYWRIGHT_", "LC_")
_NO_METADATA = {  # the clouds' libraries would otherwise ask a metadata address, or a developer's tools, for a login
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
}


def clean_environment(home, **extra):
    kept = {name: value for name, value in os.environ.items() if name in _KEPT or name.startswith(_KEPT_PREFIXES)}
    # NO_PROXY also turns off the proxy that macOS and Windows keep outside the environment.
    own = {"HOME": str(home), "USERPROFILE": str(home), "PYTHONPATH": str(ROOT), "NO_PROXY": "127.0.0.1"}
    return kept | own | _NO_METADATA | extra


def made_up_key(variable):
    """The value that `Served` gives to the key variable of this name."""
    return f"made-up-{variable.lower()}-7f3a"


def free_port():
    """A loopback port on which nothing listens."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, what="the condition"):
    """Returns the first true value of `condition()`. Use this instead of a sleep."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value
