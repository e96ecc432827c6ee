import pytest

from tests.providers.clouds import Cloud


@pytest.fixture
def cloud():
    with Cloud() as cloud:
        yield cloud


@pytest.fixture
def bedrock(embed, cloud):
    """`bedrock(**settings)` is a gateway that sends every model to `cloud`, with a bearer key."""
    table = {"base_url": cloud.url, "api_key_env": "KEY_A"}
    return lambda **settings: embed({"bedrock": table | settings})
