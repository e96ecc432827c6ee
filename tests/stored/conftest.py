import pytest

from tests.ops.conftest import redis_server  # noqa: F401


@pytest.fixture
def file(tmp_path):
    return tmp_path / "responses.db"


@pytest.fixture(params=["sqlite", "redis"])
def location(request, file):
    return file if request.param == "sqlite" else request.getfixturevalue("redis_server").address
