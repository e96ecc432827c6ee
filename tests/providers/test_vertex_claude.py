"""Claude on Vertex."""

import pytest

from tests.providers.clouds import whole
from tests.support import answers
from tests.support.client import ask, send
from tests.support.environment import made_up_key
from tests.support.questions import FORMATS, question
from tests.support.reader import assert_same

MODELS = "/v1/projects/p/locations/us-east5/publishers/anthropic/models"
CLAUDE = "claude-sonnet-4-5@20250929"


@pytest.fixture
def gateway(embed, cloud):
    return embed({"vertex": {"base_url": cloud.url, "project": "p", "location": "us-east5", "api_key_env": "KEY_A"}})


@pytest.mark.parametrize("client", FORMATS)
def test_any_client_reaches_claude(gateway, cloud, client):
    for stream, verb in ((True, "streamRawPredict"), (False, "rawPredict")):
        assert_same(ask(gateway.url, client, CLAUDE, stream=stream).read(), answers.TEXT, usage=False)
        call = cloud.calls[-1]
        assert (call.path, call.json["anthropic_version"]) == (f"{MODELS}/{CLAUDE}:{verb}", "vertex-2023-10-16")
        assert "model" not in call.json and bool(call.json.get("stream")) == stream
        assert call.headers["authorization"] == f"Bearer {made_up_key('KEY_A')}"


def test_betas_stay_in_their_header(gateway, cloud):
    assert ask(gateway.url, "anthropic", CLAUDE, headers={"anthropic-beta": "a,b"}).read().stop
    assert cloud.calls[0].headers["anthropic-beta"] == "a,b" and "anthropic_beta" not in cloud.calls[0].json


def test_the_counter_takes_the_model_in_the_body(gateway, cloud):
    cloud.replies = [whole({"input_tokens": 42})]
    assert send(gateway.url + "/v1/messages/count_tokens", question("anthropic", CLAUDE)).json == {"input_tokens": 42}
    assert (cloud.calls[0].path, cloud.calls[0].json["model"]) == (f"{MODELS}/count-tokens:rawPredict", CLAUDE)


def test_googles_error_reaches_an_anthropic_client_in_its_own_shape(gateway, cloud):
    cloud.replies = [whole(b"[%b]" % answers.error_body("vertex", 429, "Quota"), status=429)]
    assert ask(gateway.url, "anthropic", CLAUDE).json["error"] == {"type": "rate_limit_error", "message": "Quota"}


def test_without_a_project_the_error_says_so(embed, cloud):
    response = ask(embed({"vertex": {"base_url": cloud.url}}).url, "anthropic", CLAUDE)
    assert "`project`" in response.read().error and not cloud.calls
