import os
import signal
from contextlib import ExitStack
from unittest import mock

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.embedded import chain, embed, single  # noqa: E402, F401
from tests.support.environment import clean_environment  # noqa: E402
from tests.support.provider import Provider  # noqa: E402
from tests.support.serve import Served  # noqa: E402


def pytest_configure():
    # A shell's background job ignores Ctrl+C, and the servers that the tests start would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _clean_environment(tmp_path_factory):
    """No test sees a key, base URL, proxy, `.netrc` or cloud login of the person who runs it."""
    with mock.patch.dict(os.environ, clean_environment(tmp_path_factory.mktemp("home")), clear=True):
        yield


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture
def serve():
    """`serve(tables, ...)` starts `sseproxy serve` until the test ends. It takes what `Served` takes."""
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Served(*arguments, **options))
