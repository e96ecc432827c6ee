"""Programs that some tests need and pip cannot install."""

import os
import shutil

import pytest


def program(*names):
    """The first of these on PATH. Without one the test is skipped, unless CI has said that it must run."""
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    give_up = pytest.fail if os.environ.get("SSEPROXY_TEST_REQUIRE_SERVERS") == "1" else pytest.skip
    return give_up(f"{' or '.join(names)} is not on PATH")
