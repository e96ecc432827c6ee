import json

import pytest
import trustme
from click.testing import CliRunner

from sseproxy.cli.main import main
from sseproxy.cli.probe import fetch
from tests.support import answers
from tests.support.answers import DONE
from tests.support.environment import free_port
from tests.support.provider import DROP, HANG, JSON, SSE, Provider, Reply, answering, refusal
from tests.support.questions import FORMATS

KEY = "made-up/Key-1234"
CHAT, RESPONSES, ANTHROPIC, GEMINI = map(answers.stream, FORMATS)


def check(url, *arguments, **env):
    return CliRunner().invoke(main, ["check", url, "--model", "m", *arguments], env=env, catch_exceptions=False)


def failures(url, *arguments):
    """The note of each failed case, by format and request."""
    run = check(url, "--json", *arguments)
    report = json.loads(run.stdout)
    failed = {(row["format"], row["request"]): row["note"] for row in report["checks"] if not row["passed"]}
    assert (run.exit_code, report["result"]) == ((1, "fail") if failed else (0, "pass"))
    return failed


def test_a_faultless_server_passes(provider):
    run = check(provider.url)
    assert run.exit_code == 0
    assert run.stdout.count(" pass ") == len(provider.calls) == 11
    assert run.stdout.endswith("All 11 passed.\n")


def test_sseproxy_passes_in_front_of_a_faulty_provider(provider, serve):
    provider.script("m", Reply(*ANTHROPIC.whole, DONE))
    assert failures(serve({"providers": {"p": provider.table("anthropic")}}).url) == {}


def test_it_catches_done_appended_whatever_the_format(provider):
    def faulty(call):
        if not call.stream:
            return answering(answers.TEXT)(call)
        return Reply(*(frame for frame in answers.stream(call.format).whole if frame != DONE), DONE)

    provider.script("m", faulty)
    assert failures(provider.url) == {
        ("responses", "stream: true"): "[DONE] does not belong here",
        ("anthropic", "stream: true"): "[DONE] does not belong here",
        ("gemini", "streamGenerateContent"): "[DONE] does not belong here",
    }


def test_it_catches_an_omitted_stream_taken_for_true(provider):
    def faulty(call):
        if call.format == "gemini" or "stream" in call.json:
            return answering(answers.TEXT)(call)
        return Reply(answers.body(call.format), DONE, content_type=SSE)

    provider.script("m", faulty)
    note = "[DONE] after the JSON; labelled text/event-stream"
    assert failures(provider.url) == {(format, "stream omitted"): note for format in FORMATS[:3]}
    assert "3 of 11 failed." in check(provider.url).stdout


def note_for(provider, format, stream, reply, *arguments):
    provider.script("m", lambda call: reply if call.stream == stream else answering(answers.TEXT)(call))
    notes = set(failures(provider.url, "--format", format, *arguments).values())
    return notes.pop() if notes else None


@pytest.mark.parametrize(
    ("format", "reply", "note"),
    [
        ("openai", Reply(*CHAT.unterminated), "ends without [DONE]"),
        ("openai", Reply(*CHAT.whole, DONE), "[DONE] sent 2 times"),
        ("openai", Reply(*CHAT.whole, *CHAT.output), "goes on after [DONE]"),
        ("openai", Reply(*CHAT.cut, DONE), "[DONE] without a reason for stopping, so the answer may be cut"),
        ("openai", Reply(*CHAT.unterminated, DONE[:-1]), "the last event lacks its blank line"),
        ("openai", Reply(b"data: {\n\n", *CHAT.whole), "an event that is not a JSON object"),
        ("openai", Reply(*CHAT.whole, DROP), "the connection broke"),
        ("openai", Reply(*CHAT.whole, content_type="text/plain"), "labelled text/plain"),
        ("openai", Reply(answers.body("openai")), "JSON, though a stream was asked for"),
        ("openai", Reply(before=DROP), "no HTTP answer"),
        ("responses", Reply(*RESPONSES.cut), "breaks off before its ending"),
        (
            "responses",
            Reply(*RESPONSES.cut, answers.error_frame("responses")),
            "ends in an error: Something broke",
        ),
        ("anthropic", Reply(*ANTHROPIC.unterminated), "ends without message_stop"),
        ("anthropic", Reply(*ANTHROPIC.whole, DONE[:-1]), "[DONE] does not belong here"),
        (
            "anthropic",
            Reply(*ANTHROPIC.unterminated, answers.frame({"type": "message_stop"})),
            "an event without its `event:` line, which Anthropic's SDKs skip",
        ),
        ("gemini", Reply(*GEMINI.cut), "breaks off before its ending"),
        ("gemini", Reply(*GEMINI.whole, *GEMINI.output), "goes on after finishReason"),
        ("gemini", Reply(b": ping\n\n", *GEMINI.whole), "a line other than data, which Google's SDKs reject"),
        # What the formats allow:
        ("openai", Reply(b": ping\n\n", *(frame.replace(b"\n", b"\r\n") for frame in CHAT.whole)), None),
        ("anthropic", Reply(*answers.stream("anthropic", answers.Answer(("data: [DONE]\n\n",))).whole), None),
        ("responses", Reply(*answers.stream("responses", answers.TOO_LONG).whole), None),
        ("gemini", Reply(b"\n", *GEMINI.whole, answers.frame({"usageMetadata": {}})), None),
    ],
)
def test_streams(provider, format, reply, note):
    assert note_for(provider, format, True, reply) == note


@pytest.mark.parametrize(
    ("body", "note"),
    [
        (b"".join(CHAT.whole), "a stream that nobody asked for"),
        (b"<html>\xff", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"{}", "JSON without `choices`"),
        (answers.error_body("openai"), "an error with status 200: Something broke"),
        (answers.body("openai", answers.Answer(("data: [DONE]",))), None),
    ],
    ids=["stream", "html", "deep", "empty", "error", "sentinel as content"],
)
def test_json(provider, body, note):
    assert note_for(provider, "openai", False, Reply(body, content_type=JSON)) == note


def test_a_body_shorter_than_its_length(provider):
    reply = Reply(*GEMINI.whole, chunked=False, headers={"content-length": "99999"})
    assert note_for(provider, "gemini", True, reply) == "the connection broke"


def test_a_stream_that_stays_open(provider):
    provider.script("m", Reply(*GEMINI.whole, HANG))
    failed = failures(provider.url, "--format", "gemini", "--timeout", "1")
    assert failed["gemini", "streamGenerateContent"].endswith("after 1 s")


def test_an_endless_answer_is_not_read_for_ever(provider, monkeypatch):
    monkeypatch.setattr(fetch, "MAX_MIB", 1)
    assert "more than 1 MiB" in note_for(provider, "openai", True, Reply(b"x" * (2 << 20), HANG))


def test_unreachable():
    url = f"http://127.0.0.1:{free_port()}"
    run = check(url)
    assert (run.exit_code, run.stdout) == (2, "")
    assert run.stderr.startswith(f"Cannot reach {url}: ")
    assert json.loads(check(url, "--json").stdout)["result"] == "unreachable"


def test_certificates_are_verified():
    ca = trustme.CA()
    with Provider(ca) as provider, ca.cert_pem.tempfile() as trusted:
        assert "certificate verify failed" in check(provider.url).stderr
        assert check(provider.url, "--format", "gemini", SSL_CERT_FILE=trusted).exit_code == 0


@pytest.mark.parametrize("path", ["/llm", "/llm/", "/llm/v1", "/llm/v1beta/"])
def test_a_prefix_is_kept_and_a_version_is_not_doubled(provider, path):
    check(provider.url + path, "--format", "anthropic")
    assert {call.path for call in provider.calls} == {"/llm/v1/messages"}


def test_the_key_goes_in_each_formats_header_and_only_when_named(provider):
    def keys():
        names = ("authorization", "x-api-key", "x-goog-api-key")
        return {
            (call.format, name, call.headers[name]) for call in provider.calls for name in names if name in call.headers
        }

    check(provider.url, OPENAI_API_KEY=KEY, ANTHROPIC_API_KEY=KEY, GEMINI_API_KEY=KEY)
    assert keys() == set()
    check(provider.url, "--key-env", "KEY", KEY=KEY)
    assert keys() == {
        ("openai", "authorization", f"Bearer {KEY}"),
        ("responses", "authorization", f"Bearer {KEY}"),
        ("anthropic", "x-api-key", KEY),
        ("gemini", "x-goog-api-key", KEY),
    }


def test_a_redirect_is_not_followed(provider):
    with Provider() as elsewhere:
        provider.script("m", Reply(status=307, headers={"location": elsewhere.url + "/v1/messages"}))
        assert set(failures(provider.url).values()) == {"HTTP 307"}
        assert elsewhere.calls == []


def test_a_servers_words_stay_text_and_lose_the_key(provider):
    provider.script("m", refusal("openai", 401, f"\x1b[2J{KEY} is\nwrong" + "!" * 500))
    run = check(provider.url, "--key-env", "KEY", KEY=KEY)
    assert "HTTP 401: \\x1b[2J[redacted] is wrong!" in run.stdout
    assert KEY not in run.output and "!" * 500 not in run.output


@pytest.mark.parametrize(
    ("address", "arguments", "message"),
    [
        ("127.0.0.1:{port}", [], "write http(s)://"),
        ("http://user:secret@127.0.0.1:{port}", [], "no password"),
        ("http://127.0.0.1:{port}?key=secret", [], "no password or query"),
        ("http://127.0.0.1:99999", [], "write http(s)://"),
        ("http://127.0.0.1:{port}", ["--key-env", "sk-secret"], "not the key"),
        ("http://127.0.0.1:{port}", ["--key-env", "BROKEN"], "line break"),
    ],
)
def test_bad_arguments_are_explained_and_not_repeated(provider, address, arguments, message):
    run = check(address.format(port=provider.server_address[1]), *arguments, BROKEN="secret\nmore")
    assert run.exit_code == 2 and message in run.stderr
    assert "secret" not in run.output and provider.calls == []
