"""A provider's error is read by what it means, whatever its status and words."""

import gzip
import json
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import ResponseError

from sseproxy.core.errors import CallerError, Overflow, ProviderError
from sseproxy.formats.failures import read_failure
from sseproxy.formats.registry import FORMATS
from tests.support import answers
from tests.translate.rig import BASE_URL, asked, send, through


def read(body, status=400):
    if isinstance(body, str):
        body = {"error": {"message": body, "type": "invalid_request_error"}}
    return read_failure(FORMATS["openai"].wire, body if isinstance(body, bytes) else json.dumps(body).encode(), status)


@pytest.mark.parametrize("status", [400, 413, 422, 500, None])
@pytest.mark.parametrize(
    "words",
    [
        "This model's maximum context length is 8192 tokens. However, you requested 9000 tokens.",
        "prompt is too long: 3333404 tokens > 200000 maximum",
        "input length and `max_tokens` exceed context limit: 199000 + 8192 > 200000",
        "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).",
        "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",
        "Please reduce the length of the messages or completion.",
        "Context size has been exceeded.",
        "the request exceeds the available context size, try increasing it",
        "The number of tokens to keep from the initial prompt is greater than the context length",
        "Range of input length should be [1, 8000]",
        "Your request exceeded model token limit: 8000",
        "invalid params, context window exceeds limit",
        "prompt token count of 130000 exceeds the limit of 128000",
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096.",
        "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
        "The decoder prompt (length 9000) is longer than the maximum model length of 8192.",
        "Prompt exceeds max length",
        "Input is too long for requested model.",
        "too many input tokens",
        "Input Tokens Exceeded",
        "The conversation is too long for this model.",
        "Error code: 400 - {'error': {'message': 'No.', 'code': 'context_length_exceeded'}}",
    ],
)
def test_an_overflow_is_recognised_in_any_servers_words(words, status):
    error = read(words, status)
    assert (type(error), error.status) == (Overflow, 400)


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("Request too large for model `m` on tokens per minute (TPM): Limit 6000, Requested 9000, please reduce", 413),
        ("This request would exceed the rate limit of 40,000 input tokens per minute. Reduce the prompt length", 400),
        ("Too many tokens, please wait before trying again.", None),
        ("Too many input tokens", 429),
        ("max_tokens: 64000 > 32000, which is the maximum allowed number of output tokens for this model", 400),
        ("max_tokens is too large: 100000. This model supports at most 16384 completion tokens.", 400),
        ("max_tokens exceeds the model's limit of 8192 tokens", 400),
        ("`max_tokens` must be less than or equal to `8192`, which is less than the `context_window`", 400),
        ("Invalid 'input[3].call_id': string too long. Expected a string with maximum length 64.", 400),
        ("messages.0.content.1.image.source.base64: image exceeds 5 MB maximum: 6000000 bytes > 5242880 bytes", 400),
        ("Request exceeds the maximum allowed number of bytes.", 413),
        ("Post http://backend: context deadline exceeded", 500),
        ("Failed to reach the model: <html>", 500),
    ],
)
def test_a_rate_a_cap_on_output_or_one_long_field_is_no_overflow(words, status):
    assert not read(words, status).overflow


GOOGLE = {"code": 400, "message": "No.", "status": "INVALID_ARGUMENT", "details": [{"reason": "API_KEY_INVALID"}]}


@pytest.mark.parametrize(
    "body",
    [
        {"error": GOOGLE},
        [{"error": GOOGLE}],
        "API key not valid. Please pass a valid API key.",
        "API key expired. Please renew the API key.",
        {
            "code": "invalid-argument",
            "error": "Incorrect API key provided: xa***bc. You can obtain an API key from us.",
        },
        "This organization has been disabled.",
        "Your credit balance is too low to access the Anthropic API. Please go to Plans & Billing.",
        "You have reached your specified workspace API usage limits. You will regain access on 2027-01-01.",
        "Billing hard limit has been reached",
        "Insufficient Balance",
        {
            "error": {
                "code": "Arrearage",
                "message": "Access denied, please make sure your account is in good standing.",
            }
        },
        "User location is not supported for the API use.",
        {"message": "The provided model identifier is invalid."},
        {"Message": "Invocation of model ID m with on-demand throughput isn\u2019t supported."},
    ],
    ids=str,
)
def test_a_400_about_the_key_the_account_or_the_model_is_the_providers(body):
    assert type(read(body)) is ProviderError


@pytest.mark.parametrize(
    "words",
    [
        "Invalid value: 'API key not valid'. Supported values are: 'auto' and 'none'.",
        "invalid api key: Extra inputs are not permitted",
        "Unrecognized request argument supplied: insufficient balance",
        'Invalid JSON payload received. Unknown name "x\\" API key expired": Cannot find field.',
        "Duplicate name 'your credit balance is too low'",
        "Error from the MCP server: invalid access token",
        "temperature: range: 0..1",
    ],
)
def test_a_caller_cannot_make_a_target_look_dead(words):
    assert type(read(words)) is CallerError


def chain(first, provider="openai"):
    providers = {name: {"format": provider, "base_url": BASE_URL} for name in "ab"}
    tables = {"providers": providers, "models": {"m": ["a/m", "b/m"]}}
    return send(tables, "anthropic", asked("anthropic", {}), [first, (200, provider, answers.TEXT)])


def test_a_dead_key_moves_on():
    assert chain((400, "gemini", {"error": GOOGLE}), "gemini").result.text == answers.TEXT.text


PROVIDERS_CODES = {"server_error", "rate_limit_exceeded", "vector_store_timeout", "data_residency_mismatch"}


@pytest.mark.parametrize("code", get_args(ResponseError.model_fields["code"].annotation))
def test_an_error_in_a_responses_stream_moves_on_unless_it_is_the_callers(code):
    failed = {"type": "response.failed", "response": {"status": "failed", "error": {"code": code, "message": "No."}}}
    trip = chain((200, "responses", [failed]), "responses")
    assert (trip.status, len(trip.calls)) == ((200, 2) if code in PROVIDERS_CODES else (400, 1))


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        ('This model requires moderation. Your input was flagged for "violence".', CallerError),
        ("Content violates usage guidelines.", CallerError),
        ("Your access was terminated for violating our usage policies.", ProviderError),
        ("Denied by a service control policy.", ProviderError),
    ],
)
def test_a_403_is_the_callers_only_if_it_refuses_the_content(words, kind):
    assert type(read(words, 403)) is kind


def test_a_424_is_the_providers_unless_the_callers_own_server_failed():
    for error in (read({"message": "The model failed."}, 424), read({"error": {"status_code": 424}}, None)):
        assert (type(error), error.status) == (ProviderError, 502)
    assert type(read("Error retrieving tool list from MCP server: 'mine'.", 424)) is CallerError


WHY = {"error": {"message": "prompt is too long"}}


@pytest.mark.parametrize("raw", [json.dumps(WHY), WHY, json.dumps([WHY]), "prompt is too long"], ids=str)
def test_a_nested_reason_is_shown_and_understood(raw):
    error = read({"error": {"code": 400, "message": "Provider returned error", "metadata": {"raw": raw}}})
    assert (type(error), error.message) == (Overflow, "Provider returned error: prompt is too long")


def test_an_error_that_a_proxy_gives_as_json_text_is_unwrapped():
    assert read(json.dumps(WHY)).message == "prompt is too long"


def test_the_whole_body_is_kept_without_the_key():
    error = read({"detail": [{"loc": ["body", "top_k"], "input": "sk-a/secret"}], "hint": "more"}, 422)
    error.scrub(["sk-a/secret"])
    assert '"hint":"more"' in error.body and "secret" not in error.body + error.message


def test_a_body_that_is_not_text_is_not_shown():
    trip = through("anthropic", "openai", reply=gzip.compress(b"Bad gateway"), status=502)
    assert (trip.status, trip.result.error) == (502, "The provider failed, with a body that is not text.")


def test_a_page_is_told_by_its_words():
    page = b"<html><style>p { color: red }</style><script>if (a < b) go()</script><p>Bad Gateway</p></html>"
    assert read(page, 502).message == "The provider failed: Bad Gateway"


NAMES = "error message detail code type status param details metadata raw response choices innererror reason"
BODIES = st.recursive(
    st.none() | st.integers() | st.text('{["a\ud800 ', max_size=4) | st.just(json.dumps(WHY)),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES.split()), inner, max_size=3),
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(BODIES, st.sampled_from([None, 400, 403, 500]))
def test_any_body_gives_an_error_that_every_client_can_be_told(body, status):
    error = read(json.dumps(body).encode(), status)
    assert error.message and 400 <= error.status < 600
    assert all(
        json.loads(format.wire.error_json(error))["error"]
        for format in map(FORMATS.get, ("openai", "anthropic", "gemini"))
    )
