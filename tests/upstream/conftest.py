import pytest
import trustme

from tests.support.provider import Provider


@pytest.fixture(scope="module")
def ca():
    return trustme.CA()


@pytest.fixture
def ca_file(ca, tmp_path):
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    return str(tmp_path / "ca.pem")


@pytest.fixture
def secure(ca):
    with Provider(ca=ca) as provider:
        yield provider


@pytest.fixture
def use_proxy(monkeypatch):
    def use(url, variable="HTTPS_PROXY"):
        monkeypatch.delenv("NO_PROXY")
        monkeypatch.setenv(variable, url)

    return use
