"""What Bedrock is sent. `valid` checks each Converse body against botocore's model of the service."""

import base64
import json

import pytest

from tests.providers.clouds import CLAUDE, LLAMA, NOVA, valid, whole
from tests.support.client import ask, send
from tests.support.environment import made_up_key
from tests.support.questions import FORMATS, TOOLS, question

CACHE_POINT = {"cachePoint": {"type": "default"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
TURNS = [
    {"role": "user", "content": [IMAGE, PDF, PDF]},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "a|" * 40, "name": "weather", "input": {"n": 1}}]},
    {
        "role": "user",
        "content": [
            {
                "type": "tool_result",
                "tool_use_id": "a|" * 40,
                "is_error": True,
                "content": [{"type": "text", "text": "Fog"}, IMAGE],
            },
            {"type": "text", "text": "And now?"},
        ],
    },
]


@pytest.fixture
def sent(bedrock, cloud):
    def sent(client, model, settings=(), **fields):
        response = ask(bedrock(**dict(settings)).url, client, model, **fields)
        if b"that the request forces" not in response.body:  # the scripted answer calls no tool
            assert response.status == 200, response.body
            assert response.read().stop
        return valid(cloud.calls[-1])

    return sent


def kinds(body):
    return [(each["role"], *(next(iter(block)) for block in each["content"])) for each in body["messages"]]


@pytest.mark.parametrize("client", FORMATS)
def test_a_plain_question(sent, cloud, client):
    body = sent(client, LLAMA, tools=True, stream=True)
    assert body["messages"] == [{"role": "user", "content": [{"text": "Say hello."}]}]
    assert [tool["toolSpec"]["inputSchema"]["json"] for tool in body["toolConfig"]["tools"]] == list(TOOLS.values())
    assert cloud.calls[0].path == "/model/meta.llama3-3-70b-instruct-v1%3A0/converse-stream"
    assert cloud.calls[0].headers["authorization"] == f"Bearer {made_up_key('KEY_A')}"


def test_nova_gets_rich_results_and_cache_points_after_text(sent):
    body = sent("anthropic", NOVA, messages=TURNS, tools=True, system="Be brief.")
    assert kinds(body) == [
        ("user", "image", "document", "document", "text", "cachePoint"),
        ("assistant", "toolUse"),
        ("user", "toolResult", "text", "cachePoint"),
    ]
    first, call, result = (each["content"] for each in body["messages"])
    assert first[1]["document"]["name"] != first[2]["document"]["name"]
    assert result[0]["toolResult"] == {
        "toolUseId": call[0]["toolUse"]["toolUseId"],
        "status": "error",
        "content": [{"text": "Fog"}, {"image": {"format": "png", "source": {"bytes": "AAAA"}}}],
    }
    assert body["system"] == [{"text": "Be brief."}, CACHE_POINT]


def test_llama_gets_plain_results_in_a_turn_of_their_own(sent):
    body = sent("anthropic", LLAMA, messages=TURNS, tools=True)
    assert kinds(body)[2:] == [("user", "toolResult"), ("assistant", "text"), ("user", "image", "text")]
    assert body["messages"][2]["content"][0]["toolResult"]["content"] == [{"text": "Error: Fog"}]
    assert "cachePoint" not in json.dumps(body)


@pytest.mark.parametrize("fields", [{}, {"tools": True, "tool_choice": {"type": "none"}}])
def test_where_no_tool_may_be_called_past_calls_become_text(sent, fields):
    text = json.dumps(sent("anthropic", NOVA, messages=TURNS, **fields))
    assert "tool" not in text and "weather" in text and "Fog" in text


def test_a_conversation_starts_with_the_user(sent):
    messages = [{"role": "assistant", "content": "Welcome."}, {"role": "user", "content": "Hi."}]
    assert [role for role, *_ in kinds(sent("openai", LLAMA, messages=messages))] == ["user", "assistant", "user"]


def test_settings(sent):
    output = {"type": "json_schema", "json_schema": {"name": "city", "schema": TOOLS["weather"]}}
    tool = {"type": "function", "function": {"name": "a.b", "description": ""}}
    fields = {"max_tokens": 9, "temperature": 1.5, "top_p": 0.5, "stop": ["END"], "response_format": output}
    body = sent("openai", NOVA, tools=[tool], tool_choice={"type": "function", "function": {"name": "a.b"}}, **fields)
    assert body["inferenceConfig"] == {"maxTokens": 9, "temperature": 1, "topP": 0.5, "stopSequences": ["END"]}
    assert body["toolConfig"]["toolChoice"] == {"tool": {"name": body["toolConfig"]["tools"][0]["toolSpec"]["name"]}}
    assert json.loads(body["outputConfig"]["textFormat"]["structure"]["jsonSchema"]["schema"])["required"] == ["city"]


@pytest.mark.parametrize(
    "model, fields, expected",
    [
        (NOVA, {}, None),
        ("openai.gpt-oss-120b-1:0", {}, {"reasoning_effort": "high"}),
        ("openai.gpt-5.6", {}, {"reasoning": {"effort": "high"}}),
        ("amazon.nova-2-lite-v1:0", {}, {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": "high"}}),
        (
            "amazon.nova-2-lite-v1:0",
            {"max_tokens": 9},
            {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": "medium"}},
        ),
        (CLAUDE, {}, {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": "high"}}),
    ],
)
def test_each_family_has_its_words_for_reasoning(sent, model, fields, expected):
    body = sent("openai", model, {"claude_models": []}, reasoning_effort="high", **fields)
    assert body.get("additionalModelRequestFields") == expected


def test_an_image_at_a_web_address_is_refused(bedrock, cloud):
    content = [{"type": "image_url", "image_url": {"url": "https://images.invalid/a.png"}}]
    response = ask(bedrock().url, "openai", NOVA, messages=[{"role": "user", "content": content}])
    assert (response.status, cloud.calls) == (400, []) and "web address" in response.read().error


@pytest.mark.parametrize("version, in_body", [("2023-06-01", "bedrock-2023-05-31"), ("2026-10-21", "2026-10-21")])
def test_invoke_takes_the_version_and_betas_in_the_body(bedrock, cloud, version, in_body):
    headers = {"anthropic-version": version, "anthropic-beta": "b, a,,b"}
    assert (
        ask(bedrock().url, "anthropic", CLAUDE, headers=headers, stream=True, anthropic_beta=["a"], new=1).read().stop
    )
    [call], expected = cloud.calls, question("anthropic", new=1, anthropic_version=in_body, anthropic_beta=["a", "b"])
    assert call.json | {"model": "m"} == expected and "model" not in call.json
    assert not {"anthropic-version", "anthropic-beta", "x-api-key"} & {name.lower() for name in call.headers}


def test_an_arn_is_one_segment_and_can_be_named_as_claude(bedrock, cloud):
    arn = "arn:aws:bedrock:eu-west-1:1:application-inference-profile/abc"
    assert ask(bedrock(claude_models=["*/abc"]).url, "openai", arn).read().stop
    assert (
        cloud.calls[0].path == "/model/arn%3Aaws%3Abedrock%3Aeu-west-1%3A1%3Aapplication-inference-profile%2Fabc/invoke"
    )


@pytest.mark.parametrize("model", [NOVA, CLAUDE])
def test_tokens_are_counted_for_the_model_behind_a_profile(bedrock, cloud, model):
    cloud.replies = [whole({"inputTokens": 42})]
    body = {"model": model, "messages": TURNS, "thinking": {"type": "enabled", "budget_tokens": 5000}}
    assert send(bedrock().url + "/v1/messages/count_tokens", body).json == {"input_tokens": 42}
    [call] = cloud.calls
    assert call.path.startswith("/model/a") and valid(call)
    if model == CLAUDE:
        inner = json.loads(base64.b64decode(call.json["input"]["invokeModel"]["body"]))
        assert (inner["max_tokens"], inner["messages"], "model" in inner) == (5001, TURNS, False)


def test_a_model_without_a_counter_gets_an_estimate(bedrock, cloud):
    cloud.replies = [whole({"message": "The provided model doesn't support counting tokens."}, status=400)]
    response = send(bedrock().url + "/v1/messages/count_tokens", question("anthropic", NOVA))
    assert response.json["input_tokens"] > 0 and response.headers["x-sseproxy-estimate"] == "true"


def test_the_gateway_applies_stop_sequences_that_a_model_refuses(bedrock, cloud):
    assert ask(bedrock().url, "openai", LLAMA, stop=[","], stream=True).read().text == "Hello"
    assert "inferenceConfig" not in valid(cloud.calls[0])


@pytest.mark.parametrize("model", [NOVA, CLAUDE])
def test_converse_has_no_web_search(bedrock, cloud, model):
    response = ask(bedrock(claude_models=[]).url, "openai", model, web_search_options={})
    assert (response.status, cloud.calls) == (400, [])
