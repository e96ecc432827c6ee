"""A provider's key stays inside the gateway, and goes only to the address that the operator gave."""

import logging
from urllib.parse import quote, unquote

import pytest

import sseproxy
from tests.support import answers
from tests.support.client import ask, send
from tests.support.environment import made_up_key
from tests.support.provider import JSON, Reply, refusal
from tests.support.questions import question
from tests.support.sockets import refusing_port, table_for

KEY = made_up_key("KEY_A")
SAID = f"The key {KEY} is not valid"
ECHOES = {
    "an HTTP error": refusal("openai", 401, SAID),
    "an error after output": Reply(*answers.stream("openai").cut, answers.error_frame("openai", 401, SAID)),
    "an error inside a 200": Reply(answers.error_body("openai", 401, SAID), content_type=JSON),
    "a web page": Reply(f"<p>{SAID}</p>".encode(), status=502, content_type="text/html"),
    "JSON escapes": Reply(answers.error_body("openai", 401, SAID).replace(b"-", b"\\u002d"), status=401),
    "another field": Reply(answers.encode({"error": {"message": "No", "type": "x", "param": KEY}}), status=401),
    "a header": refusal("openai", 401, headers={"x-request-id": KEY}),
}


@pytest.mark.parametrize("client", ["openai", "anthropic"])
@pytest.mark.parametrize("echo", ECHOES)
def test_a_key_that_the_provider_repeats_reaches_neither_client_nor_record_nor_log(
    provider, single, caplog, client, echo
):
    caplog.set_level(logging.DEBUG)
    provider.script("m", ECHOES[echo])
    gateway = single()
    response = ask(gateway.url, client, stream=True)
    told = f"{response.read().error} {response.headers} {response.body} {gateway.record()} {caplog.text}"
    assert gateway.record().error and "ending=failed" in caplog.text and KEY not in told


def test_a_connection_error_does_not_repeat_the_url(embed):
    with refusing_port() as port:
        table = table_for(port)
        gateway = embed({"p": table | {"base_url": table["base_url"] + "?key=made-up-query-key"}})
        response = ask(gateway.url, "openai")
    assert response.status == 502 and "made-up-query-key" not in f"{response.body}{gateway.record()}"


def test_a_key_that_cannot_be_a_header_stops_the_start_without_being_shown(single, monkeypatch):
    monkeypatch.setenv("KEY_A", "made-up\nsecret")
    with pytest.raises(sseproxy.ConfigError, match="KEY_A") as refused:
        single()
    assert "secret" not in str(refused.value)


@pytest.mark.parametrize("format", ["gemini", "vertex"])
@pytest.mark.parametrize(
    "model",
    ["a/b", "/a", "a?alt=x", "a#", "a:countTokens?", "%2e%2e%2fa", "..\\a", "a b HTTP/1.1", "@a.invalid", "a;b", "é"],
)
def test_a_model_name_stays_one_segment_of_the_path(provider, single, format, model):
    gateway = single(format)
    assert ask(gateway.url, "openai", model).read().stop
    folder, _, last = provider.calls[0].path.rpartition("/")
    name, verb = last.split(":")
    assert (folder, verb) == (
        "/v1beta/models" if format == "gemini" else "/v1/publishers/google/models",
        "generateContent",
    )
    assert unquote(name) == model and not set(name) & set("?# \\;")


@pytest.mark.parametrize("model", ["..", "../files", "a/../../b", "p/./a", "a\r\nx-injected: 1", "a\0", "a" * 513])
def test_a_model_name_that_climbs_or_breaks_a_line_is_refused(provider, single, model):
    gateway = single("gemini")
    in_path = send(f"{gateway.url}/v1beta/models/{quote(model, safe='')}:generateContent", question("gemini"))
    for response in (in_path, ask(gateway.url, "openai", model)):
        assert response.status == 400 and "`model`" in response.json["error"]["message"]
    assert not provider.calls


def test_a_client_cannot_choose_the_operators_vertex_project(provider, embed):
    assert ask(embed({"p": provider.table("vertex", project="ours")}).url, "vertex").read().stop
    assert provider.calls[0].path.startswith("/v1/projects/ours/")
