import pytest


@pytest.fixture(autouse=True)
def _no_delay(monkeypatch):
    monkeypatch.setattr("sseproxy.engine.targets.FIRST_DELAY", 0)
