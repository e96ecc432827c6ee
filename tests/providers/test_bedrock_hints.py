"""Hints that Bedrock refuses are left out of a second try."""

import base64

import pytest

from tests.providers.clouds import CLAUDE, NOVA, converse_body, valid, whole
from tests.support import answers
from tests.support.client import ask, send
from tests.support.questions import question

BETAS = {"anthropic-beta": "context-management-2025-06-27,new-2027"}


def refusing(cloud, marks, message, answer):
    refusal = whole({"message": message}, status=400)
    cloud.replies = [lambda call: refusal if any(mark in call.body for mark in marks) else whole(answer)]


@pytest.mark.parametrize(
    "mark, message",
    [
        (b"cachePoint", "You invoked an unsupported model or your request did not allow prompt caching."),
        (b"cachePoint", "Malformed input request: extraneous key [cachePoint] is not permitted."),
        (b"reasoningConfig", "Malformed input request: extraneous key [reasoningConfig] is not permitted."),
        (b"topP", "This model doesn't support the topP field. Remove topP and try again."),
    ],
)
def test_a_refused_hint_is_left_out_and_remembered(bedrock, cloud, mark, message):
    refusing(cloud, [mark], message, converse_body())
    gateway, fields = bedrock(), {"top_p": 0.5, "reasoning_effort": "low"}
    for number in (1, 2):
        assert ask(gateway.url, "openai", "amazon.nova-2-lite-v1:0", **fields).read().stop
        assert gateway.record(number).dropped  # by the time of the record, the refusal has been remembered
    assert len(list(map(valid, cloud.calls))) == 3


def test_reasoning_that_cannot_be_verified_is_left_out(bedrock, cloud):
    refusing(cloud, [b"signature"], "Invalid `signature` in `thinking` block", converse_body(answers.THOUGHT))
    gateway, asked = bedrock(), {"role": "user", "content": "Well?"}
    answer = {"role": "assistant", "content": ask(gateway.url, "anthropic", NOVA).json["content"]}
    assert ask(gateway.url, "anthropic", NOVA, messages=[asked, answer, asked]).read().stop
    assert valid(cloud.calls[2])["messages"][1]["content"] == [{"text": "Four."}]


def test_unnamed_betas_go_with_their_fields_and_other_callers_keep_theirs(bedrock, cloud):
    refusing(cloud, [b"new-2027"], "invalid beta flag", answers.body("anthropic"))
    gateway = bedrock()
    for number in (1, 2):
        assert ask(gateway.url, "anthropic", CLAUDE, headers=BETAS, context_management={}).read().stop
        assert "beta new-2027" in gateway.record(number).dropped
    assert ask(gateway.url, "anthropic", CLAUDE, headers={"anthropic-beta": "old-2025"}).read().stop
    assert [call.json.get("anthropic_beta") for call in cloud.calls[1:]] == [None, None, ["old-2025"]]
    assert "context_management" not in cloud.calls[1].json


def test_the_counter_is_asked_again_without_betas(bedrock, cloud):
    cloud.replies = [whole({"message": "invalid beta flag"}, status=400), whole({"inputTokens": 42})]
    response = send(bedrock().url + "/v1/messages/count_tokens", question("anthropic", CLAUDE), headers=BETAS)
    assert response.json == {"input_tokens": 42}
    assert b"beta" not in base64.b64decode(cloud.calls[1].json["input"]["invokeModel"]["body"])
