"""Captures, and `sseproxy replay`."""

import json
import stat
from pathlib import Path

import pytest
from click.testing import CliRunner
from werkzeug.test import Client

from sseproxy import Config, Gateway
from sseproxy.cli.main import main
from tests.support import answers
from tests.support.client import ask
from tests.support.environment import free_port, made_up_key
from tests.support.provider import JSON, Reply, answering, refusal
from tests.support.questions import FORMATS, PAIRS, key_headers, question, route, tool_declarations
from tests.support.serve import run_sseproxy

VERSION_1 = Path(__file__).with_name("capture-version-1.json")
SAME = "The client would get the same bytes as it got."
PROVIDER_KEY = 'made-up/"provider"-key'


@pytest.fixture
def captured(provider, tmp_path, monkeypatch):
    """Makes one request through an embedded gateway. Returns the response and the path of its capture."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PROVIDER_KEY", PROVIDER_KEY)

    def request(client="openai", model="openai/m", *, server=(), key=None, **fields):
        providers = {each: provider.table(each, api_key_env="PROVIDER_KEY") for each in FORMATS}
        tables = {
            "server": {"captures": "captures"} | dict(server),
            "providers": providers | {"down": {"format": "openai", "base_url": f"http://127.0.0.1:{free_port()}"}},
            "models": {"any": ["down/m", "anthropic/busy", "openai/m"]},
            "keys": {"team": {"key_env": "TEAM_KEY"}},
        }
        response = Client(Gateway(Config.from_dict(tables))).post(
            route(client, model, stream=fields.get("stream")),
            json=question(client, model, **fields),
            headers=key_headers(client, key or made_up_key("TEAM_KEY")),
            buffered=True,
        )
        return response, tmp_path / "captures" / f"{response.headers['x-sseproxy-request-id']}.json"

    return request


def replay(*arguments):
    return CliRunner().invoke(main, ["replay", *map(str, arguments)], catch_exceptions=False)


def test_serve_keeps_four_bodies_for_its_owner_and_replay_explains_the_repair(provider, serve):
    sent = answers.stream("openai").unterminated
    provider.script("m", Reply(*sent))
    gateway = serve({"server": {"captures": "captures"}, "providers": {"p": provider.table("openai")}})
    response = ask(gateway.url, "anthropic", stream=True)
    request_id, received = response.headers["x-sseproxy-request-id"], response.body
    gateway.wait_for_log(request_id)

    path = gateway.folder / "captures" / f"{request_id}.json"
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]
    capture = json.loads(path.read_bytes())
    [call] = capture["calls"]
    assert json.loads(capture["client_in"]["text"]) == question("anthropic", stream=True)
    assert call["provider_out"]["text"].encode() == provider.calls[0].body
    assert call["provider_in"]["text"].encode() == b"".join(sent)
    assert capture["client_out"]["text"].encode() == received

    assert run_sseproxy("replay", path, folder=gateway.folder).stdout.splitlines() == [
        f"Request {request_id}: anthropic client, stream, model m",
        "When captured: status 200, repaired",
        "",
        f"Call 1, to p (openai): status 200, {len(b''.join(sent)):,} bytes",
        "  Now: status 200, repaired",
        "  terminator_added: The answer was complete, but the provider did not end the stream.",
        f"  {SAME}",
    ]
    assert len(provider.calls) == 1


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(("client", "upstream"), [*PAIRS, ("cloudcode", "openai"), ("vertex", "gemini")])
def test_a_replay_gives_the_bytes_that_the_client_got(captured, provider, client, upstream, stream):
    provider.script("m", answering(answers.CALLS), answering(answers.THOUGHT))
    for _ in range(2):
        response, path = captured(client, f"{upstream}/m", stream=stream, tools=True)
        assert response.status_code == 200
        assert replay(path, "--output").stdout_bytes == response.data


def test_a_replay_restores_a_tool_name_that_the_provider_could_not_take(captured, provider):
    def calls_the_alias(call):
        alias = call.json["tools"][0]["function"]["name"]
        return answering(answers.Answer(calls=(answers.Call("id", alias, {}),), stop="calls"))(call)

    provider.script("m", calls_the_alias)
    tools = [tool_declarations("anthropic")[0] | {"name": "sky.weather"}]
    _, path = captured("anthropic", stream=True, tools=tools)
    assert b"sky.weather" not in provider.calls[0].body
    assert '"sky.weather"' in replay(path, "--output").stdout


def test_each_call_of_a_fallback_is_replayed(captured, provider):
    provider.script("busy", refusal("anthropic", 429, "Slow down"))
    provider.script("m", Reply(*answers.stream("openai").cut))
    _, path = captured(model="any", stream=True)
    _, down, busy, cut = replay(path).stdout.split("\n\n")
    assert down == "Call 1, to down (openai): no answer"
    assert "Now: status 429, failed: Slow down" in busy
    assert "Now: status 200, failed: The provider closed the stream before the answer was complete." in cut
    assert SAME in cut


def test_bytes_that_are_not_text_survive(captured, provider):
    provider.script("m", Reply(b": \xff\xfe\0\n\n", *answers.stream("openai").whole))
    response, path = captured(stream=True)
    assert b"\xff\xfe\0" in response.data
    assert replay(path, "--output").stdout_bytes == response.data


def test_no_key_is_kept_wherever_it_stood(captured, provider):
    keys = f"{PROVIDER_KEY} and {made_up_key('TEAM_KEY')}"
    error = answers.error_body("openai", 400, f"Bad {keys}").replace(b"/", b"\\/")
    provider.script(keys, Reply(error, status=400, content_type=JSON))
    _, path = captured(model=f"openai/{keys}", prompt=f"My keys are {keys}")
    assert provider.calls[0].model == keys
    assert "My keys are ***" in path.read_text()
    assert "Bad ***" in path.read_text()
    assert "made-up" not in path.read_text()


def test_each_body_is_capped_without_leaving_half_a_key(captured):
    prompt = "x" * 100 + made_up_key("TEAM_KEY") * 1000
    response, path = captured(server={"max_capture_bytes": 200}, prompt=prompt, stream=True)
    capture = json.loads(path.read_bytes())
    [call] = capture["calls"]
    for body in capture["client_in"], call["provider_out"], call["provider_in"], capture["client_out"]:
        assert (len(body["text"]), body["truncated"]) == (200, True)
    assert capture["client_in"]["text"].endswith("*" * 25)
    assert response.data.endswith(answers.DONE)
    assert "The capture stops at max_capture_bytes" in replay(path).stdout


@pytest.mark.parametrize(("options", "status"), [({"server": {"captures": None}}, 200), ({"key": "wrong"}, 401)])
def test_nothing_is_written_unasked_or_for_a_stranger(captured, tmp_path, options, status):
    assert captured(**options)[0].status_code == status
    assert not list(tmp_path.iterdir())


def test_a_capture_that_cannot_be_saved_is_reported_and_costs_no_answer(captured, tmp_path, caplog):
    (tmp_path / "captures").write_text("a file, not a folder")
    response, path = captured(stream=True)
    assert response.data.endswith(answers.DONE)
    assert f"The capture of request {path.stem} was not saved" in caplog.text


def test_a_refused_request_has_nothing_to_replay_and_its_text_is_not_obeyed(captured):
    _, path = captured(model="\x1b[2Jnone")
    assert "model \\x1b[2Jnone\nWhen captured: status 400" in replay(path).stdout
    assert "nothing to replay" in replay(path).stdout
    assert "no provider answered" in replay(path, "--output").stderr


def test_an_operation_that_is_not_replayed_has_no_output(tmp_path):
    path = tmp_path / "speech.json"
    path.write_text(VERSION_1.read_text().replace('"generate"', '"speech"'))
    result = replay(path, "--output")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "a request for speech is not replayed" in result.stderr


def test_a_version_1_capture_opens():
    assert "terminator_added" in replay(VERSION_1).stdout
    output = replay(VERSION_1, "--output").stdout
    assert '"Hello"' in output
    assert output.count("event: message_stop") == 1


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("{", "<html>", "it is not a capture file"),
        ("sseproxy_capture", "other", "it is not a capture file"),
        ('"sseproxy_capture": 1', '"sseproxy_capture": 2', "format version 2, and this release reads 1; upgrade"),
        ('"calls"', '"lost"', "it is damaged (Object missing required field `calls`)"),
        ('"format": "openai"', '"format": "telex"', "it holds the unknown format 'telex'"),
        ('"generate"', '"dance"', "'dance'"),
    ],
)
def test_a_bad_file_gets_one_line_that_says_why(tmp_path, old, new, problem):
    path = tmp_path / "bad.json"
    path.write_text(VERSION_1.read_text().replace(old, new))
    result = replay(path)
    [line] = result.output.splitlines()
    assert result.exit_code == 1
    assert line.startswith(f"Error: {path} cannot be replayed: ")
    assert problem in line
