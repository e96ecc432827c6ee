"""The gate's rules on Bedrock's replies, through Converse and Invoke."""

import base64

import pytest
from click.testing import CliRunner

from sseproxy.cli.main import main
from tests.providers.clouds import (
    CLAUDE,
    NOVA,
    binary,
    chunk,
    converse_body,
    converse_stream,
    delta,
    event,
    exception,
    invoke_stream,
    packed,
    start,
    stop,
    valid,
    whole,
)
from tests.support import answers
from tests.support.client import ask
from tests.support.environment import wait_for
from tests.support.provider import RESET
from tests.support.questions import FORMATS
from tests.support.reader import assert_same

DOORS = pytest.mark.parametrize("model, frames", [(NOVA, converse_stream()), (CLAUDE, invoke_stream())], ids=["C", "I"])
OPENING, _, FINISH, USAGE = converse_stream()
THROTTLED = exception("throttlingException", message="Slow down.")


def read(gateway, client="openai", model=NOVA, stream=True, **fields):
    usage = {"stream_options": {"include_usage": True}} if stream and client == "openai" else {}
    return ask(gateway.url, client, model, stream=stream, **usage, **fields).read()


@pytest.mark.parametrize("client", FORMATS)
@pytest.mark.parametrize("model", [NOVA, CLAUDE])
def test_every_kind_of_answer_arrives(bedrock, cloud, client, model):
    gateway = bedrock()
    for cloud.answer in (answers.TEXT, answers.CALLS, answers.THOUGHT, answers.TOO_LONG):
        for stream in (True, False):
            assert_same(read(gateway, client, model, stream, tools=True), cloud.answer)
    gateway.record(8)
    assert {record.ending for record in gateway.records} == {"clean"}


def test_an_anthropic_client_gets_claudes_events_as_they_were(bedrock, cloud):
    frames = invoke_stream(answers.THOUGHT)
    cloud.replies = [binary(*frames.cut, chunk(b'{"amazon-bedrock-trace": {}}'), *frames.finish, *frames.terminator)]
    body = ask(bedrock().url, "anthropic", CLAUDE, stream=True).body
    assert body == b"".join(answers.stream("anthropic", answers.THOUGHT).whole)


@DOORS
@pytest.mark.parametrize("client", FORMATS)
def test_a_broken_stream_never_looks_finished(bedrock, cloud, client, model, frames):
    gateway, [last], rest = bedrock(), frames.finish, frames.terminator
    faults = [
        ("before the answer was complete", []),
        ("before the answer was complete", [last[:-1]]),
        ("before the answer was complete", [last[:7]]),
        ("ChecksumMismatch", [last[:-1] + bytes([last[-1] ^ 1]), *rest]),
        ("ChecksumMismatch", [last[:3] + bytes([last[3] ^ 1]) + last[4:], *rest]),
        ("Slow down.", [THROTTLED, last, *rest]),
        ("Gone.", [packed({":message-type": "error", ":error-code": "Oops", ":error-message": "Gone."}, b""), last]),
    ]
    for words, steps in faults:
        cloud.replies = [binary(*frames.cut, *steps)]
        result = read(gateway, client, model)
        assert (result.text, result.stop) == (answers.TEXT.text, None) and words in result.error


@DOORS
def test_a_complete_answer_does_not_need_its_last_message(bedrock, cloud, model, frames):
    cloud.replies = [binary(*frames.unterminated, frames.terminator[0][:20], 0.05, RESET)]
    gateway = bedrock()
    assert read(gateway, model=model).stop == "end"
    assert gateway.record().repairs == ["partial_frame_dropped", "terminator_added"]


@pytest.mark.parametrize(
    "failure, status, words",
    [
        (THROTTLED, 429, "Slow down."),
        (exception("validationException", message="No."), 400, "No."),
        (exception("modelTimeoutException"), 408, "modelTimeoutException"),
        (exception("modelStreamErrorException", message="Broke.", originalMessage="Why."), 502, "Broke. Why."),
        (exception("modelStreamErrorException", message="Busy.", originalStatusCode=503), 503, "Busy."),
        (event("messageStop", stopReason="malformed_tool_use"), 502, "malformed_tool_use"),
        (event("messageStop", stopReason="added_next_year"), 502, "added_next_year"),
        (event("metadata", usage={"inputTokens": 1}), 502, "before any output"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failure_before_output_is_an_http_error(bedrock, cloud, failure, status, words):
    cloud.replies = [binary(*OPENING, delta(0, text=""), stop(0), failure)]
    response = ask(bedrock().url, "openai", NOVA, stream=True)
    assert response.status == status and words in response.read().error


@pytest.mark.parametrize(
    "failure",
    [
        binary(*OPENING, THROTTLED),
        whole({"message": "The model failed."}, status=424),
        whole({"message": "The provided model identifier is invalid."}, status=400),
        whole({"Message": "Invalid API Key format."}, status=403),
    ],
)
def test_the_next_target_takes_over(embed, cloud, failure):
    cloud.replies = [failure, binary(*invoke_stream().whole)]
    gateway = embed({"bedrock": {"base_url": cloud.url}}, {"m": [f"bedrock/{NOVA}", f"bedrock/{CLAUDE}"]})
    assert_same(read(gateway, "anthropic", "m"), answers.TEXT)


def test_novas_own_calls_are_not_the_clients(bedrock, cloud):
    own_call = start(0, toolUse={"toolUseId": "a", "name": "nova_code_interpreter", "type": "server_tool_use"})
    own_result = [start(1, toolResult={"toolUseId": "a"}), delta(1, toolResult=[{"text": "4"}]), stop(1)]
    text = [delta(2, citation={"title": "t"}), delta(2, text="Four."), stop(2)]
    steps = [own_call, delta(0, toolUse={"input": "{}"}), stop(0), *own_result, *text]
    cloud.replies = [binary(*OPENING, *steps, *FINISH, *USAGE)]
    gateway = bedrock()
    result = read(gateway)
    assert (result.text, result.calls, result.stop) == ("Four.", [], "end")
    assert "server_tool_use" in gateway.record().dropped


def test_cited_text_in_a_whole_reply_is_kept(bedrock, cloud):
    body = converse_body()
    cited = {"content": [{"text": "Cited."}], "citations": [{"location": {"web": {"url": "https://page.invalid"}}}]}
    body["output"]["message"]["content"] = [{"citationsContent": cited}]
    cloud.replies = [whole(body)]
    response = ask(bedrock().url, "openai", NOVA)
    assert response.read().text == "Cited." and b"https://page.invalid" in response.body


def test_cached_tokens_are_part_of_the_input(bedrock, cloud):
    usage = {"inputTokens": 3, "cacheReadInputTokens": 1712, "cacheWriteInputTokens": 236, "outputTokens": 121}
    usage["cacheDetails"] = [{"ttl": "1h", "inputTokens": 200}, {"ttl": "5m", "inputTokens": 36}]
    cloud.replies = [whole(converse_body() | {"usage": usage, "serviceTier": {"type": "flex"}})]
    gateway = bedrock()
    read(gateway, stream=False)
    tokens = gateway.record().tokens
    assert (tokens.input, tokens.cached, tokens.cache_write, tokens.output) == (1951, 1712, 236, 121)
    billing = gateway.record().attempts[0].billing
    assert (billing.units, billing.terms) == ({"cache_write_1h_tokens": 200}, {"service_tier": "flex"})


@pytest.mark.parametrize("model", [NOVA, CLAUDE])
def test_an_answer_has_a_list_price(embed, cloud, tmp_path, model):
    gateway = embed({"bedrock": {"base_url": cloud.url}}, ledger=str(tmp_path / "ledger.db"))
    read(gateway, model=model)
    assert 0 < gateway.record().usd < 0.001


@pytest.mark.parametrize("on_cut", ["hold", "continue"])
@pytest.mark.parametrize("model, stream", [(NOVA, converse_stream), (CLAUDE, invoke_stream)])
def test_a_cut_call_is_never_seen_when_answers_resume(embed, cloud, on_cut, model, stream):
    frames = stream(answers.CALLS)
    cloud.replies = [binary(*frames.cut[:-2], THROTTLED), binary(*frames.whole)]
    gateway = embed({"bedrock": {"base_url": cloud.url}}, on_cut=on_cut)
    assert_same(read(gateway, model=model, tools=True), answers.CALLS, usage=False)
    assert (gateway.record().ending, len(cloud.calls)) == ("repaired", 2)


def test_signed_and_redacted_reasoning_return_on_the_next_turn(bedrock, cloud):
    hidden = [delta(0, reasoningContent={"redactedContent": base64.b64encode(each).decode()}) for each in (b"a", b"bc")]
    signed = [delta(1, reasoningContent=piece) for piece in ({"text": "Hm."}, {"signature": "si"}, {"signature": "g"})]
    cloud.replies = [binary(*OPENING, *hidden, stop(0), *signed, stop(1), delta(2, text="Yes."), *FINISH, *USAGE)]
    gateway, question = bedrock(), {"role": "user", "content": "Well?"}
    content = ask(gateway.url, "anthropic", NOVA).json["content"]
    read(gateway, "anthropic", messages=[question, {"role": "assistant", "content": content}, question])
    assert valid(cloud.calls[1])["messages"][1]["content"] == [
        {"reasoningContent": {"redactedContent": base64.b64encode(b"abc").decode()}},
        {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "sig"}}},
        {"text": "Yes."},
    ]


@DOORS
def test_a_capture_replays(embed, cloud, tmp_path, model, frames):
    gateway = embed({"bedrock": {"base_url": cloud.url}}, captures=str(tmp_path))
    response = ask(gateway.url, "anthropic", model, stream=True)
    body, path = response.body, tmp_path / f"{response.headers['x-sseproxy-request-id']}.json"
    wait_for(lambda: path.exists() and path.read_bytes().endswith(b"}\n"))
    assert CliRunner().invoke(main, ["replay", str(path), "--output"]).stdout_bytes == body
    report = CliRunner().invoke(main, ["replay", str(path)], catch_exceptions=False).output
    assert "The client would get the same bytes as it got." in report
